import sys

import pytest

from seqjax.errors import UsageError
from seqjax.studies import SweepConfig
from seqjax.studies.plan import Plan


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


def test_a_metric_that_lacks_its_library_is_refused_before_any_trial(monkeypatch):
    monkeypatch.setitem(sys.modules, "sacrebleu", None)
    with pytest.raises(UsageError, match="pip install sacrebleu"):
        Plan.of("train_translator", {}, {"dropout": [0.1, 0.2]}, SweepConfig(metric="bleu"))
