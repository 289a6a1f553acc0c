"""--schedule=wsd, and raising the steps of such a run."""

import dataclasses
import itertools
import logging
import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import seqjax
from seqjax.errors import UsageError
from seqjax.training.checkpoints import Checkpoints
from seqjax.training.config import TrainingConfig
from seqjax.training.optimizers import learning_rate
from tests.texts import logged, snapshot
from tests.training.small import Stop, stop_at


@dataclasses.dataclass(frozen=True)
class Walk(seqjax.Task):
    """A weight that climbs by about the rate at each step. Validation is best where it passes `best`."""

    best: float = 100.0

    def data(self):
        return {"train": np.random.default_rng(0).uniform(0.9, 1.1, 12), "valid": np.ones(2)}

    def init(self, key):
        return jnp.zeros(())

    def loss(self, params, batch, key):
        return batch * (abs(params - self.best) + 1 if key is None else 1 - params)


def train(workdir, steps, **flags):
    settings = {"schedule": "wsd", "learning_rate": 0.05, "batch_size": 4, "checkpoint_every": 1000}
    return seqjax.train(Walk(), workdir, steps=steps, **settings | flags)


def outcome(workdir):
    weights = seqjax.load(workdir, task=Walk)[1]
    return (workdir / "result.json").read_text(), logged(workdir), np.asarray(weights).tobytes()


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Of 20 and 30 steps. The shorter keeps step 12, its best before the decay, 16, 18 and 20."""
    folder = tmp_path_factory.mktemp("wsd")
    for steps in (20, 30):
        train(folder / str(steps), steps, eval_every=6)
    return folder


@pytest.fixture
def short(runs, tmp_path):
    return Path(shutil.copytree(runs / "20", tmp_path / "run"))


@pytest.mark.parametrize(
    ("steps", "warmup", "fraction", "decay"),
    [(50, 4, 0.2, 10), (50, 0, 1.0, 50), (12, 11, 0.5, 6), (2, 0, 0.2, 1)],
)
def test_the_rates_rise_stay_and_fall_in_a_line_to_zero(steps, warmup, fraction, decay):
    config = TrainingConfig(schedule="wsd", warmup_steps=warmup, decay_fraction=fraction)
    expected = [0.3 * min(1, (t + 1) / (warmup + 1)) * min(1, (steps - t) / decay) for t in range(steps)]
    found = learning_rate(config.with_defaults(steps, 0.3), np.arange(steps))
    np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "lengths", "best"),
    [
        ({"averaging": "tail"}, (40, 131, 257), 257),
        ({"averaging": "ema", "accumulation_steps": 2, "log_every": 7}, (20, 21), 21),
        # The shorter run's best lies in its decay, and the longer run's is one that this had beaten.
        ({"best": 0.62, "eval_every": 15, "decay_fraction": 0.25}, (20, 40), 15),
        ({"best": 0.2, "eval_every": 2, "patience": 2}, (20, 40), 8),
        ({"best": 0.6, "eval_every": 1, "patience": 2, "decay_fraction": 0.5}, (24, 60), 17),
        ({"best": 0.2, "eval_every": 2, "averaging": "nonmonotone", "average_patience": 1}, (20, 25), 8),
        ({"decay_fraction": 1.0}, (3, 5), 5),
    ],
)
def test_an_extended_run_ends_as_a_fresh_one(tmp_path, flags, lengths, best):
    for steps in lengths:
        train(tmp_path / "extended", steps, **flags)
    assert train(tmp_path / "fresh", lengths[-1], **flags)["step"] == best
    assert outcome(tmp_path / "extended") == outcome(tmp_path / "fresh")


@pytest.mark.slow
def test_only_the_decay_is_taken_again_and_the_shorter_run_is_kept(short, runs, caplog):
    seen = []
    with caplog.at_level(logging.INFO, "seqjax"):
        train(short, 30, eval_every=6, on_log=seen.append)
    assert [row["step"] for row in seen] == [
        *range(17, 31)
    ] and f"kept in {short / 'steps-20'}" in caplog.text
    assert outcome(short) == outcome(runs / "30") and outcome(short / "steps-20") == outcome(runs / "20")
    assert train(short / "steps-20", 20, eval_every=6)["step"] == 20
    with pytest.raises(UsageError, match="cannot be shortened"):
        train(short, 20, eval_every=6)
    with pytest.raises(UsageError, match="to raise its --steps, keep --warmup_steps=10"):
        train(short, 40, eval_every=6, warmup_steps=3)


@pytest.mark.slow
@pytest.mark.parametrize(("stop", "is_copied"), [(14, False), (17, False), (19, True)])
def test_an_unfinished_run_is_extended(tmp_path, runs, stop, is_copied):
    with pytest.raises(Stop):
        train(tmp_path, 20, eval_every=6, on_log=stop_at(stop))
    train(tmp_path, 30, eval_every=6)
    assert outcome(tmp_path) == outcome(runs / "30") and (tmp_path / "steps-20").exists() == is_copied


@pytest.mark.slow
@pytest.mark.parametrize("then", [30, 20])
def test_either_command_goes_on_after_a_kill_in_the_rewind(runs, tmp_path, monkeypatch, then):
    """The rewind renames the copy and two checkpoints. It is stopped before and after each."""
    rename = Path.rename
    for moment in range(6):
        run, moments = Path(shutil.copytree(runs / "20", tmp_path / str(moment))), itertools.count(-moment)

        def dying(source, target, moments=moments):
            if next(moments) == 0 or (rename(source, target) and next(moments) == 0):
                raise Stop
            return target

        with monkeypatch.context() as patch, pytest.raises(Stop):
            patch.setattr(Path, "rename", dying)
            train(run, 30, eval_every=6)
        train(run, then, eval_every=6)
        assert outcome(run) == outcome(runs / str(then))
        if then == 30:
            assert [outcome(copy) for copy in run.glob("steps-*")] == [outcome(runs / "20")]


@pytest.mark.slow
def test_a_folder_with_the_name_of_the_copy_is_left_alone(short, runs):
    (short / "steps-20").mkdir()
    (short / "steps-20/notes.txt").write_text("mine")
    train(short, 30, eval_every=6)
    assert (short / "steps-20/notes.txt").exists() and outcome(short / "steps-20-2") == outcome(runs / "20")


def truncate(folder):
    for path in filter(Path.is_file, folder.rglob("*")):
        path.write_bytes(path.read_bytes()[:5])


@pytest.mark.slow
@pytest.mark.parametrize("harm", [truncate, shutil.rmtree])
def test_an_earlier_checkpoint_stands_in_for_that_of_the_decay(short, runs, harm, caplog):
    assert Checkpoints(short).steps() == [12, 16, 18, 20]
    harm(short / "checkpoints/16")
    train(short, 30, eval_every=6)
    assert outcome(short) == outcome(runs / "30") and "checkpoints/16" in caplog.text


@pytest.mark.slow
def test_without_the_best_weights_from_before_the_decay_nothing_is_changed(short):
    truncate(short / "checkpoints/12")
    before = snapshot(short)
    with pytest.raises(UsageError, match=r"cannot be extended: .*checkpoints/12"):
        train(short, 30, eval_every=6)
    assert snapshot(short) == before


@pytest.mark.slow
def test_the_refusal_to_extend_a_cosine_run_names_wsd(tmp_path):
    train(tmp_path, 3, schedule="cosine")
    with pytest.raises(UsageError, match="--schedule=wsd"):
        train(tmp_path, 6, schedule="cosine")
