import json
import re
import sys

import pandas as pd
import pytest

from seqjax.errors import UsageError
from seqjax.studies import SweepConfig
from seqjax.studies.plan import Plan
from seqjax.studies.summaries import summary
from tests import sequences
from tests.texts import write


@pytest.mark.parametrize(
    ("command", "settings", "metric"),
    [
        ("train_forecaster", {}, "loss"),
        ("train_tagger", {}, "accuracy"),
        ("train_translator", {"select_by": "chrf"}, "chrf"),
    ],
)
def test_the_default_metric(command, settings, metric):
    assert Plan.of(command, settings, {"dropout": [0.1, 0.2]}, SweepConfig()).config.metric == metric


@pytest.mark.parametrize(("tag", "metric"), [(r"\g<0>", "span_f1"), ("NAME", "accuracy")])
def test_a_taggers_default_metric_follows_its_tags(tmp_path, tag, metric):
    path = write(tmp_path / "a.txt", re.sub(".-PER", tag, sequences.as_columns(sequences.tagged(30))))
    for settings, vary in (({"train": str(path)}, {"dropout": [0.1, 0.2]}), ({}, {"train": [str(path)]})):
        assert Plan.of("train_tagger", settings, vary, SweepConfig()).metric == metric
        begun = {"search": "grid", "metric": "accuracy"}
        assert Plan.of("train_tagger", settings, vary, SweepConfig(), begun).metric == "accuracy"


@pytest.mark.slow
def test_many_series_rank_by_the_metric_that_selects_their_checkpoints(cli, tmp_path):
    pd.concat(sequences.series(80, key).assign(shop=key) for key in (1, 2)).to_csv(
        tmp_path / "a.csv", index=False
    )
    command = ["sweep", "train_forecaster", f"--train={tmp_path}/a.csv", "--id_column=shop", "--steps=2"]
    command += ["--vary_hidden_size=2"]
    status, output, log = cli(*command, f"--workdir={tmp_path}/new")
    assert status == 0 and json.loads(output)["metric"] == "mae", log
    assert summary(tmp_path / "new/trial-001-seed-0").metric == "mae"
    # A sweep that began with another keeps it.
    path = tmp_path / "new/sweep.json"
    path.write_text(path.read_text().replace('"metric": "mae"', '"metric": "loss"'))
    status, output, log = cli(*command, f"--workdir={tmp_path}/new")
    assert status == 0 and json.loads(output)["metric"] == "loss", log


def test_a_metric_that_lacks_its_library_is_refused_before_any_trial(monkeypatch):
    monkeypatch.setitem(sys.modules, "sacrebleu", None)
    with pytest.raises(UsageError, match="pip install sacrebleu"):
        Plan.of("train_translator", {}, {"dropout": [0.1, 0.2]}, SweepConfig(metric="bleu"))
