import dataclasses
import json
import math

import pytest

import seqjax
from seqjax.settings import Declaration, Spec
from seqjax.studies import Range, ReportConfig, report, sweep
from seqjax.studies.edges import edge
from seqjax.tasks import lm
from tests.studies.own_tasks import Line

BOUNDS = {item.name: item.bounds() for item in lm.Config.declarations()}


@pytest.mark.parametrize(
    ("name", "value", "tried", "expected"),
    [
        ("learning_rate", 0.1, [0.1, 0.01, None], "highest"),
        ("learning_rate", 0.01, {0.1, 0.01}, "lowest"),
        ("learning_rate", 0.03, [0.1, 0.01, 0.03], None),
        ("learning_rate", None, [0.1, 0.01, None], None),
        ("learning_rate", 0.1, [0.1, None], None),
        ("learning_rate", 0.0012, Range(0.001, 0.1, log=True), "lowest"),
        ("learning_rate", 0.003, Range(0.001, 0.1, log=True), None),
        ("learning_rate", 0.003, Range(0.001, 0.1), "lowest"),
        ("dropout", 0.0, [0.0, 0.5], None),
        ("dropout", 0.01, Range(0.0, 0.5), None),
        ("dropout", 0.5, [0.0, 0.5], "highest"),
        ("num_layers", 1, [1, 2], None),
        ("num_layers", 64, [1, 64], None),
        ("residual", True, [True, False], None),
        ("cell", "lstm", ["gru", "lstm"], None),
        ("undeclared", 0, [0, 1], "lowest"),
    ],
)
def test_the_rule(name, value, tried, expected):
    assert edge(value, tried, BOUNDS.get(name, {})) == expected


@pytest.mark.parametrize(
    ("kind", "spec", "expected"),
    [
        (int, {"above": 0, "below": 5}, {"lowest": 1, "highest": 4}),
        (int, {"at_least": 0.5, "at_most": math.inf}, {"lowest": 1}),
        (int, {"choices": range(2, 9), "at_most": 7}, {"lowest": 2, "highest": 7}),
        (float, {"at_least": 0, "below": 1}, {"lowest": 0, "highest": 1 - 2**-53}),
        (float, {"choices": [None, 0.5]}, {"lowest": 0.5, "highest": 0.5}),
        (float, {}, {}),
        (str, {"choices": ["a"]}, {}),
    ],
)
def test_bounds(kind, spec, expected):
    assert Declaration("x", kind, False, False, None, Spec("", **spec)).bounds() == expected


@dataclasses.dataclass(frozen=True)
class Offset(Line):
    bounded: float = seqjax.setting(0.0, at_least=0)
    free: float = 0.0

    select_by = "mae"

    def loss(self, params, batch, key):
        loss, metrics = super().loss(params, batch, key)
        return loss, metrics | {"mae": metrics["mae"] + self.bounded + self.free}


@pytest.mark.slow
def test_a_users_field_at_its_bound_is_at_no_edge(tmp_path, caplog):
    result = sweep(Offset, {}, {"bounded": [0, 1], "free": [0, 1]}, workdir=tmp_path)
    assert result["best"]["at_edge"] == {"free": "lowest"}
    caplog.clear()
    report(ReportConfig(runs=tmp_path, by="width"))
    assert "--free=0" in caplog.text and "--bounded" not in caplog.text


@pytest.mark.slow
def test_a_sweep_says_so_but_not_of_what_sets_its_groups_apart(trained, cli, tmp_path):
    flags = "--vary_hidden_size=2,4", "--vary_learning_rate=0.01,10,0.001", "--vary_length=5,500"
    _, output, log = cli("sweep", "train_memory", *flags, f"--workdir={tmp_path}")
    found = [group["best"]["at_edge"] for group in json.loads(output)["groups"]]
    assert found == [{"hidden_size": "highest"}] * 2
    assert "at the edge of its range: --hidden_size=4 (highest)." in log
