"""Runs that were stored in each format still load, predict and resume."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import seqjax
from seqjax import interop
from seqjax.commands import TRAINING_COMMANDS
from seqjax.tasks import classifier
from seqjax.training.migration import FORMAT_VERSION
from tests.arrays import assert_equal
from tests.formats.make import INPUTS, KINDS, LAYERS
from tests.marks import slow_but
from tests.texts import logged, snapshot

HERE = Path(__file__).parent
RUNS = sorted(path.parent.relative_to(HERE) for path in HERE.glob("*/*/run.json"))
QUICK = [*map(Path, ("1/lm", "1/classifier", "1/tagger", "1/ar", "2/own_task"))]
NUMBER = r"-?\d+\.\d+(?:e-?\d+)?"


# Where today's definitions differ from those of format 1. `None` is a figure that is no longer given.
WITH_A_VOCABULARY = {"unknown_share": 0.0}
CORRECTED_EVERYWHERE = {"train_lm": WITH_A_VOCABULARY, "train_translator": WITH_A_VOCABULARY}
CORRECTED_IN_VALIDATION = {"train_forecaster": {"coverage": None}}
# From scikit-learn's ridge regression on the same windows.
CORRECTED_RESULTS = {"forecaster": {"linear_start_mse": 0.1505936, "linear_start_mae": 0.2976592}}


@pytest.fixture
def run(request, tmp_path, monkeypatch):
    name = request.param.name
    others = shutil.ignore_patterns(*(other for other in KINDS if other not in f"{name} {KINDS[name]}"))
    monkeypatch.chdir(shutil.copytree(HERE / request.param.parent, tmp_path / "copy", ignore=others))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield Path(request.param.name)
    sys.modules.pop("stored_cell", None)
    sys.modules.pop("stored_task", None)


def command_of(run):
    return KINDS[run.name].split()[0]


def trust(run):
    return ["--trust_code"] if run.name.startswith("own_") else []


def corrected(stored, changes, prefix=""):
    expected = figures(stored) | {prefix + name: value for name, value in changes.items()}
    return pytest.approx({name: value for name, value in expected.items() if value is not None}, rel=1e-4)


def figures(scores):
    return {name: value for name, value in scores.items() if not name.endswith("_signature")}


def test_the_current_format_has_a_stored_run_of_every_kind():
    assert {run.name for run in RUNS if run.parent.name == str(FORMAT_VERSION)} == KINDS.keys()
    assert {command.split()[0] for command in KINDS.values()} == TRAINING_COMMANDS.keys()


@pytest.mark.parametrize("run", slow_but(RUNS, *QUICK), indirect=True, ids=str)
def test_a_stored_run_evaluates_and_predicts_and_is_not_written_to(run, cli):
    before, changes = snapshot(Path()), CORRECTED_EVERYWHERE.get(command_of(run), {})
    status, output, log = cli("evaluate", f"--workdir={run}", f"--test={INPUTS[run.name]}", *trust(run))
    assert status == 0, log
    assert figures(json.loads(output)) == corrected(
        json.loads(Path(f"{run}.evaluate.txt").read_text()), changes
    )

    status, output, log = cli("predict", f"--workdir={run}", f"--input={INPUTS[run.name]}", *trust(run))
    expected = Path(f"{run}.predict.txt").read_text(encoding="utf-8")
    assert (status, re.sub(NUMBER, "", output)) == (0, re.sub(NUMBER, "", expected)), log
    numbers = [[*map(float, re.findall(NUMBER, text))] for text in (output, expected)]
    assert numbers[0] == pytest.approx(numbers[1], rel=1e-4, abs=1e-5)
    assert snapshot(Path()) == before


def assert_resumes(run, cli, *arguments):
    rows, result = logged(run), json.loads((run / "result.json").read_text())
    (run / "result.json").unlink()
    shutil.rmtree(max((run / "checkpoints").iterdir()))
    saved = max((int(path.name) for path in (run / "checkpoints").iterdir()), default=0)
    status, output, log = cli(*arguments, f"--workdir={run}")
    assert status == 0 and (len(rows) == 1 or f"from step {saved}" in log) and saved < rows[-1]["step"], log
    changes = CORRECTED_EVERYWHERE.get(command_of(run), {}) | CORRECTED_IN_VALIDATION.get(command_of(run), {})
    # Format 1 logged none of the metrics that a loss gives.
    found = [
        {name: value for name, value in new.items() if name in old or name.startswith("valid_")}
        for new, old in zip(logged(run), rows, strict=True)
    ]
    assert found == [
        corrected(row, changes if row["step"] > saved and "valid_loss" in row else {}, "valid_")
        for row in rows
    ]
    changes |= CORRECTED_RESULTS.get(run.name, {})
    assert figures(json.loads(output)["valid"]) == corrected(result["valid"], changes)


@pytest.mark.parametrize("run", slow_but(RUNS, Path("1/lm"), Path("1/continued")), indirect=True, ids=str)
def test_a_stored_run_resumes_from_its_flags(run, cli):
    assert_resumes(run, cli, command_of(run), f"--flagfile={run}/flags.cfg", *trust(run))


@pytest.mark.slow
@pytest.mark.parametrize(
    "run", [Path("1", kind) for kind in ("classifier", "continued", "translator")], indirect=True, ids=str
)
def test_a_stored_run_resumes_by_its_first_command_although_defaults_have_changed(run, cli):
    assert_resumes(run, cli, *KINDS[run.name].split())


@pytest.mark.parametrize("run", [Path("1/memory")], indirect=True, ids=str)
@pytest.mark.parametrize("name", ["try[1]", "a\\b"])
def test_a_run_that_was_stored_under_an_odd_path_opens(run, name):
    expected = seqjax.load(run)[1]
    # As format 1 left it: with no index of its arrays, which after a backslash went elsewhere.
    for part in list(shutil.copytree(run, Path(name)).glob("checkpoints/*/*/")):
        (part / "manifest.ocdbt").unlink()
        shutil.rmtree(part / "d")
        if "\\" in name:
            stray = Path(f"a/b/checkpoints/{part.parent.name}.orbax-checkpoint-tmp")
            os.renames(part / "ocdbt.process_0", stray / f"{part.name}.orbax-checkpoint-tmp/ocdbt.process_0")
    assert_equal(seqjax.load(name)[1], expected)


@pytest.mark.parametrize(
    "path", slow_but(sorted(HERE.glob("*/*.safetensors"))), ids=lambda path: f"{path.parent.name}/{path.stem}"
)
def test_a_stored_weight_file_gives_its_outputs(path):
    layer, params = interop.load_safetensors(path)
    with np.load(path.with_suffix(".npz")) as arrays:
        assert layer == LAYERS[path.stem]
        np.testing.assert_allclose(seqjax.unroll(layer, params, arrays["xs"])[1], arrays["ys"], atol=1e-6)


@pytest.mark.parametrize("run", [Path("1/lm")], indirect=True, ids=str)
@pytest.mark.parametrize(
    "command", ["train_lm --train=text.txt --workdir=lm", "generate --workdir=lm", "report lm"]
)
def test_a_newer_format_is_refused_by_name(run, cli, command):
    (run / "run.json").write_text('{"format_version": 99}')
    status, _, log = cli(*command.split())
    assert status == 2 and re.search("lm has format version 99.*Upgrade seqjax", log)


@pytest.mark.parametrize("run", [Path("1/classifier")], indirect=True, ids=str)
@pytest.mark.parametrize("fault", ["other rows", "ids"])
def test_a_run_whose_file_was_misread_predicts_and_does_not_resume(run, cli, fault):
    record = json.loads((run / "run.json").read_text())
    if fault == "ids":
        record["settings"]["text_column"] = "id"
    else:  # The same bytes gave it something else.
        record["data_sha256"]["train"] = "0" * 64
    (run / "run.json").write_text(json.dumps(record))
    assert len(classifier.load(run).predict(["the spy"]).labels) == 1
    status, _, log = cli("train_classifier", f"--flagfile={run}/flags.cfg", f"--workdir={run}")
    assert status == 2 and re.search("cannot resume.*rows.csv, was misread: .*an earlier seqjax", log)
