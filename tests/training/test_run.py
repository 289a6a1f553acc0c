"""The run directory, and what may and may not resume it."""

import hashlib
import io
import json
import re
import shutil
from pathlib import Path

import jax
import matplotlib.image
import numpy as np
import pytest

from seqjax.errors import Diverged, UsageError
from seqjax.pictures import to_png
from seqjax.tasks import lm
from seqjax.training import curves
from seqjax.training.checkpoints import Checkpoints
from tests.texts import config, logged, outcome, sentences, snapshot, write


@pytest.fixture
def copied_run(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "copy")


def test_the_directory_holds_what_it_should(finished_run, text_file):
    record, result = (json.loads((finished_run / name).read_text()) for name in ("run.json", "result.json"))
    characters = len(sentences(400))
    assert record["examples"] == {"train": characters * 9 // 10, "valid": characters - characters * 9 // 10}
    assert record["data_files"] == {str(text_file): hashlib.sha256(text_file.read_bytes()).hexdigest()}
    assert (record["format_version"], record["device_count"]) == (2, 1)
    rows = logged(finished_run)
    assert [row["step"] for row in rows] == list(range(13))
    best = min((row for row in rows if "valid_loss" in row), key=lambda row: row["valid_loss"])
    assert (result["step"], result["valid"]["loss"]) == (best["step"], best["valid_loss"])
    assert (finished_run / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_the_curves_are_a_picture_with_every_label_inside_it(finished_run, monkeypatch):
    figures = []
    monkeypatch.setattr(curves, "to_png", lambda figure: figures.append(figure) or to_png(figure))
    rows = [row | {"learning_rate": 0.00012, "grad_norm": 123456} for row in logged(finished_run)]
    assert matplotlib.image.imread(io.BytesIO(curves.draw_curves(rows, 12))).std() > 0.05
    loss, rate, norm = (axes.get_tightbbox() for axes in figures[0].axes)
    assert all(figures[0].bbox.contains(*corner) for box in (loss, rate, norm) for corner in box.corners())
    assert not loss.overlaps(rate) and not loss.overlaps(norm)


def test_a_finished_run_is_left_as_it_is(copied_run, tmp_path):
    before = snapshot(copied_run)
    resaved = write(tmp_path / "moved.txt", sentences(400).replace("\n", "\r\n").encode("utf-8-sig"))
    assert lm.train(config(train=resaved, log_every=5), copied_run) == json.loads(
        before[copied_run / "result.json"]
    )
    assert snapshot(copied_run) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_size": 17}, "--hidden_size=16, not --hidden_size=17"),
        ({"tokenizer": "word"}, "--tokenizer=char, not --tokenizer=word"),
        ({"seed": 1}, "--seed=0, not --seed=1"),
        ({"steps": 40}, "--steps=12, not --steps=40, which changes learning rates"),
        ({"steps": 6}, "cannot be shortened"),
        ({"train": "other.txt"}, "the --train data, .*other.txt, differs"),
        ({"test": "other.txt"}, "it has no --test data"),
    ],
    ids=str,
)
def test_a_different_run_cannot_resume(copied_run, text_file, tmp_path, monkeypatch, change, message):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "other.txt", sentences(400, seed=1))
    before = snapshot(copied_run)
    with pytest.raises(UsageError, match=f"{message}.*--init_from"):
        lm.train(config(**{"train": text_file} | change), copied_run)
    assert snapshot(copied_run) == before


@pytest.mark.slow
def test_a_constant_rate_lets_a_run_go_on(text_file, tmp_path):
    settings = {
        "train": text_file,
        "schedule": "constant",
        "eval_every": 3,
        "log_every": 3,
        "optimizer": "sgd",
    }
    lm.train(config(**settings, steps=6), tmp_path / "extended")
    for name in ("extended", "whole"):
        lm.train(config(**settings), tmp_path / name)
    assert outcome(tmp_path / "extended") == outcome(tmp_path / "whole")


@pytest.mark.slow
def test_a_default_that_moves_with_the_steps_is_named(text_file, tmp_path):
    settings = {"train": text_file, "schedule": "constant", "averaging": "tail"}
    lm.train(config(**settings, steps=4), tmp_path)
    with pytest.raises(UsageError, match="to raise its --steps, keep --average_start=3"):
        lm.train(config(**settings, steps=8), tmp_path)


def truncate(folder):
    for path in filter(Path.is_file, folder.rglob("*")):
        path.write_bytes(path.read_bytes()[:5])


def flip_a_weight(folder):
    weights = max(jax.tree.leaves(lm.load(folder.parents[1]).params), key=np.size).tobytes()[:32]
    for path in filter(Path.is_file, folder.rglob("*")):
        path.write_bytes(path.read_bytes().replace(weights, bytes([weights[0] ^ 1]) + weights[1:]))


@pytest.mark.slow
@pytest.mark.parametrize("harm", [truncate, lambda folder: truncate(folder / "params"), flip_a_weight])
def test_a_damaged_newest_checkpoint_is_made_again(copied_run, finished_run, text_file, harm):
    harm(copied_run / "checkpoints/12")
    with pytest.raises(UsageError, match=r"cannot read the checkpoint .*12.*repeat the training command"):
        lm.load(copied_run)
    # The log is torn too, in the row of the checkpoint before.
    log = (copied_run / "metrics.jsonl").read_text()
    write(copied_run / "metrics.jsonl", log[: log.index('"step": 10') + 15])
    lm.train(config(train=text_file), copied_run)
    assert outcome(copied_run) == outcome(finished_run)
    assert (copied_run / "checkpoints/12.damaged").is_dir()


def test_with_two_damaged_checkpoints_nothing_is_touched(copied_run, text_file):
    truncate(copied_run / "checkpoints")
    before = snapshot(copied_run)
    with pytest.raises(UsageError, match=r"checkpoints/10.*restore it from a copy"):
        lm.train(config(train=text_file), copied_run)
    assert snapshot(copied_run) == before


def test_a_url_is_no_directory(text_file):
    with pytest.raises(UsageError, match="gs://bucket/run is a URL"):
        lm.train(config(train=text_file), "gs://bucket/run")


def test_an_absent_platform_is_an_error(text_file, tmp_path):
    with pytest.raises(UsageError, match="--platform=tpu: JAX finds no such device"):
        lm.train(config(train=text_file, platform="tpu"), tmp_path)


@pytest.mark.parametrize("name", ["notes.txt", "run.json", "result.json"])
def test_other_peoples_files_are_left_alone(text_file, tmp_path, name):
    write(tmp_path / name, '{"mine": 1}')
    with pytest.raises(UsageError, match=f"is not a run directory.*{name}"):
        lm.train(config(train=text_file), tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: '{"mine": 1}'}


@pytest.mark.slow
def test_the_best_checkpoint_outlives_worse_ones(tmp_path):
    # Learning one text makes the model worse at the other.
    train, valid = write(tmp_path / "t.txt", "abc" * 300), write(tmp_path / "v.txt", "cba" * 30)
    result = lm.train(
        config(train=train, valid=valid, test=valid, steps=40, learning_rate=0.03), tmp_path / "run"
    )
    assert result["step"] < 30 and result["valid"] == result["test"]
    assert Checkpoints(tmp_path / "run").steps() == [result["step"], 36, 40]
    assert lm.load(tmp_path / "run").evaluate(valid)["loss"] == result["valid"]["loss"]


@pytest.mark.slow
def test_divergence_names_its_step_and_keeps_a_good_checkpoint(text_file, tmp_path):
    # A decay this strong multiplies the weights by about -100 at every step.
    settings = {"cell": "elman", "learning_rate": 1, "weight_decay": 101, "schedule": "constant", "steps": 60}
    with pytest.raises(Diverged, match=r"not finite.*--learning_rate") as caught:
        lm.train(config(train=text_file, checkpoint_every=2, log_every=50, **settings), tmp_path)
    failed, kept = map(int, re.findall(r"step (\d+)", str(caught.value)))
    assert failed - 2 <= kept < failed < 60
    assert Checkpoints(tmp_path).latest().step == kept
    assert len(lm.load(tmp_path).generate(sampling=lm.SamplingConfig(length=5))[0]) == 5
