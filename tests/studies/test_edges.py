import json

import pytest

from seqjax.studies import Range
from seqjax.studies.edges import edge
from seqjax.tasks import lm

DECLARED = {item.name: item for item in lm.Config.declarations()}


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
    assert edge(value, tried, DECLARED.get(name)) == expected


@pytest.mark.slow
def test_a_sweep_says_so_but_not_of_what_sets_its_groups_apart(trained, cli, tmp_path):
    flags = "--vary_hidden_size=2,4", "--vary_learning_rate=0.01,10,0.001", "--vary_length=5,500"
    _, output, log = cli("sweep", "train_memory", *flags, f"--workdir={tmp_path}")
    found = [group["best"]["at_edge"] for group in json.loads(output)["groups"]]
    assert found == [{"hidden_size": "highest"}] * 2
    assert "at the edge of its range: --hidden_size=4 (highest)." in log
