"""Every task goes on from a checkpoint to the very bits of a run that was never stopped."""

import dataclasses
import shutil

import pytest

from seqjax.commands import TRAINING_COMMANDS
from seqjax.training.checkpoints import Checkpoints
from seqjax.training.record import warn_if_not_reproducible
from tests.marks import slow_but
from tests.texts import logged
from tests.training.parallel_cases import cases, write_data

NAMES = ["words", "masked", "classifier", "memory", "tagger", "translator", "forecaster"]
NAMES += ["transcriber", "captioner", "answerer"]


def everything(workdir):
    parts = [Checkpoints(workdir)._load(6, part) for part in ("params", "training")]
    arrays = [{name: array.tobytes() for name, array in part.items()} for part in parts]
    return (workdir / "result.json").read_text(), logged(workdir), arrays


def test_every_task_has_a_case(tmp_path):
    tasks = {cases(tmp_path)[name][0].Task.command for name in NAMES}
    assert tasks == set(TRAINING_COMMANDS) - {"train"}


@pytest.mark.parametrize("name", slow_but(NAMES, "words"))
def test_a_resumed_run_has_the_same_bits(name, tmp_path, caplog):
    write_data(tmp_path)
    task, config = cases(tmp_path)[name]
    config = dataclasses.replace(config, steps=6, eval_every=3, checkpoint_every=3, log_every=2)

    def crash(row):
        if row["step"] == 4:
            shutil.copytree(tmp_path / "whole", tmp_path / "resumed")

    task.train(config, tmp_path / "whole", on_log=crash)
    with caplog.at_level("INFO", "seqjax"):
        task.train(config, tmp_path / "resumed")
    assert "from step 3" in caplog.text
    assert everything(tmp_path / "resumed") == everything(tmp_path / "whole")


@pytest.mark.parametrize(
    ("earlier", "is_format_1", "warns"),
    [("reference", True, True), ("fused", True, False), ("fused", False, True), ("fused+scan", False, False)],
)
def test_another_implementation_is_a_warning(earlier, is_format_1, warns, caplog):
    now = {"implementation": "fused+scan", "device_count": 1, "settings": {"chunk_size": None}}
    now["devices"] = [{"platform": "cpu"}]
    pinned = {"former_readers": True} if is_format_1 else {}
    warn_if_not_reproducible(now | {"implementation": earlier, "pinned": pinned}, now)
    assert ("will differ by rounding" in caplog.text) == warns


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("flags", [(False, False), (False, True), (True, False), (True, True)], ids=str)
def test_a_resume_on_a_gpu_is_a_warning_unless_both_parts_are_deterministic(platform, flags, caplog):
    record = {"implementation": "scan", "device_count": 1, "devices": [{"platform": platform}], "pinned": {}}
    warn_if_not_reproducible(
        *(record | {"settings": {"chunk_size": None, "deterministic": x}} for x in flags)
    )
    assert ("--deterministic" in caplog.text) == (platform == "gpu" and not all(flags))
