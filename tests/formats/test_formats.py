"""Runs that were stored in each format still load, predict and resume."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import seqjax
from seqjax import interop
from seqjax.tasks import TRAINING_COMMANDS
from tests.formats.make import INPUTS, LAYER
from tests.texts import logged

HERE = Path(__file__).parent
RUNS = sorted(path.parent.relative_to(HERE) for path in HERE.glob("*/*/run.json"))
NUMBER = r"-?\d+\.\d+(?:e-?\d+)?"


@pytest.fixture
def run(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / request.param.parent, tmp_path / "copy"))
    return Path(request.param.name)


@pytest.mark.parametrize("version", {run.parent for run in RUNS}, ids=str)
def test_every_task_has_a_run_in_each_format(version):
    records = (HERE / version).glob("*/run.json")
    assert {json.loads(path.read_text())["command"] for path in records} == set(TRAINING_COMMANDS)


@pytest.mark.parametrize("run", RUNS, indirect=True, ids=str)
def test_a_stored_run_predicts_and_resumes(run, cli):
    for command, flag in (("evaluate", "test"), ("predict", "input")):
        status, output, log = cli(command, f"--workdir={run}", f"--{flag}={INPUTS[run.name]}")
        expected = Path(f"{run}.{command}.txt").read_text(encoding="utf-8")
        assert (status, re.sub(NUMBER, "", output)) == (0, re.sub(NUMBER, "", expected)), log
        numbers = [[*map(float, re.findall(NUMBER, text))] for text in (output, expected)]
        assert numbers[0] == pytest.approx(numbers[1], rel=1e-4, abs=1e-5)

    rows, result = logged(run), json.loads((run / "result.json").read_text())
    (run / "result.json").unlink()
    shutil.rmtree(max((run / "checkpoints").iterdir()))
    command = json.loads((run / "run.json").read_text())["command"]
    status, output, log = cli(command, f"--flagfile={run}/flags.cfg", f"--workdir={run}")
    assert status == 0 and (len(rows) == 1 or "from step 2" in log), log
    assert logged(run) == [pytest.approx(row, rel=1e-4) for row in rows]
    assert json.loads(output)["valid"] == pytest.approx(result["valid"], rel=1e-4)


@pytest.mark.parametrize("path", sorted(HERE.glob("*/layer.safetensors")), ids=lambda path: path.parent.name)
def test_a_stored_weight_file_gives_its_outputs(path):
    layer, params = interop.load_safetensors(path)
    with np.load(path.with_suffix(".npz")) as arrays:
        assert layer == LAYER
        np.testing.assert_allclose(seqjax.unroll(layer, params, arrays["xs"])[1], arrays["ys"], atol=1e-6)


@pytest.mark.parametrize("run", [Path("1/lm")], indirect=True, ids=str)
@pytest.mark.parametrize(
    "command", ["train_lm --train=text.txt --workdir=lm", "generate --workdir=lm", "report lm"]
)
def test_a_newer_format_is_refused_by_name(run, cli, command):
    (run / "run.json").write_text('{"format_version": 99}')
    status, _, log = cli(*command.split())
    assert status == 2 and re.search("lm has format version 99.*Upgrade seqjax", log)
