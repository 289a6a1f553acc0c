import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqjax
from seqjax.training.checkpoints import Checkpoints
from seqjax.training.config import TrainingConfig
from seqjax.training.stepper import Stepper
from tests import sequences
from tests.arrays import assert_close, random_like
from tests.test_precision import ROUNDED, operand_types, product
from tests.texts import logged, write
from tests.training.parallel_cases import cases, write_data

NAMES = ["words", "masked", "classifier", "memory", "tagger", "translator", "forecaster"]
NAMES += ["captioner", "answerer"]


class Stop(Exception):
    pass


def training_step(name, folder, dtype="bfloat16", **settings):
    """A task's compiled step, its arguments and its model, as a run has them."""
    write_data(folder)
    task, config = cases(folder)[name]

    def stop(stepper, state, schedule):
        raise Stop(*stepper._call(state, config.accumulation_steps - 1, schedule, None), stepper._task.model)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Stop) as stopped:
        patch.setattr(Stepper, "plans", stop)
        task.train(dataclasses.replace(config, dtype=dtype, **settings), folder / "run")
    return stopped.value.args


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_every_product_of_a_training_step_is_rounded(name, tmp_path):
    """The cell has no field `dtype`. The tagger's CRF is left out, since it stays exact."""
    settings = {"crf": False} if name == "tagger" else {"weight_dropout": 0} if name == "words" else {}
    step, arguments, model = training_step(name, tmp_path, cell="tests.own_cells:Leaky", **settings)
    assert operand_types(step.trace(*arguments).lower(lowering_platforms=("tpu",))) == ROUNDED
    assert getattr(model, "dtype", "bfloat16") == "bfloat16"


@pytest.mark.slow
def test_a_loaded_run_computes_what_training_did(tmp_path):
    """The cell has no field `dtype`, and the translator's scores have a softmax of their own."""
    write_data(tmp_path)
    task, config = cases(tmp_path)["translator"]
    test = write(tmp_path / "test.tsv", sequences.as_tsv(sequences.pairs(20, seed=1)))
    changes = {"cell": "min_gru", "steps": 1, "select_by": "loss", "dtype": "bfloat16", "test": test}
    result = task.train(dataclasses.replace(config, **changes), tmp_path / "run")
    function, params = seqjax.load(tmp_path / "run")
    assert function.trained.evaluate(test)["loss"] == pytest.approx(result["test"]["loss"], rel=1e-7)
    inputs = function.encode([("eins zwei", "two one")])
    assert (
        operand_types(jax.jit(function).trace(params, inputs).lower(lowering_platforms=("tpu",))) == ROUNDED
    )


class Regression(seqjax.Task):
    """A task that knows nothing of precision."""

    x, w, y = random_like([np.zeros(shape) for shape in ((8, 5), (5, 3), (8, 3))], 0)

    def data(self):
        return dict.fromkeys(["train", "valid"], (self.x, self.y))

    def init(self, key):
        return {"w": jnp.asarray(self.w) @ jnp.eye(3)}

    def loss(self, params, batch, key):
        return 4 * jnp.sum((jnp.dot(batch[0], params["w"]) - batch[1]) ** 2, 1)


@pytest.mark.slow
def test_any_task_is_trained_validated_and_scored_in_mixed_precision(tmp_path):
    task, rate = Regression(), 0.125
    config = TrainingConfig(
        dtype="bfloat16", batch_size=8, optimizer="sgd", momentum=0, schedule="constant", clip_norm=0
    )
    result = seqjax.train(Regression(config=config), tmp_path / "run", steps=1, learning_rate=rate)
    after = task.w - rate * product(task.x.T, product(task.x, task.w) - task.y)
    losses = [np.sum((product(task.x, w) - task.y) ** 2) / 2 for w in (task.w, after)]
    assert_close(jax.tree.leaves(Checkpoints(tmp_path / "run")._load(1, "params")), [after], 1e-6)
    assert_close([row["valid_loss"] for row in logged(tmp_path / "run")], losses, 1e-6)
    assert_close(result["valid"]["loss"], losses[1], 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["words", "classifier", "memory"])
def test_bfloat16_rounds_the_products_and_nothing_that_is_kept(name, tmp_path):
    write_data(tmp_path)
    task, config = cases(tmp_path)[name]
    config = dataclasses.replace(config, cell="lstm", num_layers=1, steps=3, implementation="scan")
    task.train(config, tmp_path / "exact")
    rounded = dataclasses.replace(config, dtype="bfloat16", matmul_precision="high", deterministic=True)
    task.train(rounded, tmp_path / "rounded")
    exact, losses = ([row["loss"] for row in logged(tmp_path / run)[1:]] for run in ("exact", "rounded"))
    assert losses != exact and losses == pytest.approx(exact, rel=0.02)
    stored = [Checkpoints(tmp_path / "rounded")._load(3, part) for part in ("params", "training")]
    assert {str(leaf.dtype) for leaf in jax.tree.leaves(stored)} == {"float32", "int32"}
    record = json.loads((tmp_path / "rounded/run.json").read_text())
    assert (record["settings"]["matmul_precision"], record["devices"][0]["platform"]) == (
        "high",
        jax.default_backend(),
    )
