import sys

import pytest

from seqjax import decoding
from seqjax.errors import UsageError
from seqjax.experiments import captioner, transcriber
from seqjax.studies import SweepConfig
from seqjax.studies.plan import Plan

CASES = {
    "jiwer soundfile": lambda: transcriber.train(transcriber.Config(train="absent.csv"), "run"),
    "sacrebleu huggingface_hub": lambda: captioner.train(
        captioner.Config(train="absent.csv", hub_model="a/b"), "run"
    ),
    "sacrebleu": lambda: decoding.bleu_and_chrf(["a"], [["a"]]),
    "optuna jiwer soundfile": lambda: Plan.of("train_transcriber", {}, {"dropout": [0, 0.1]}, SweepConfig()),
}


@pytest.mark.parametrize("libraries", CASES)
def test_one_command_installs_all_that_is_missing_before_any_data_is_read(libraries, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in libraries.split():
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(UsageError, match=rf"extras?\): pip install {libraries}$"):
        CASES[libraries]()
