import json

import flax.linen as nn
import jax
import numpy as np
import pytest

import seqjax
from seqjax.errors import Interrupted, UsageError
from seqjax.tasks import classifier
from tests.labelled import as_csv, config, flags, rows
from tests.tasks.classifier.test_training import LINEAR, interrupt_at, outcome
from tests.texts import logged, write


class Counts(nn.Module):
    size: int

    @nn.compact
    def __call__(self, inputs):
        is_real = np.arange(inputs.width)[None] < inputs.lengths[:, None]
        return (nn.Embed(50, self.size, name="votes")(inputs.tokens) * is_real[..., None]).sum(1)


class Counting(classifier.Task):
    def make_model(self):
        return Counts(self.output_size)


class TooWide(classifier.Task):
    def make_model(self):
        return Counts(7)


class Upper(classifier.Task):
    def loss(self, params, batch, key):
        error = batch.labels - self.outputs(params, batch.inputs, key)[:, 0, 0]
        return jax.numpy.maximum(0.9 * error, -0.1 * error), {"below": error < 0}


@pytest.mark.slow
def test_another_model_serves_every_use_of_its_run(cli, table_file, tmp_path, monkeypatch):
    run, test = tmp_path / "a", write(tmp_path / "test.csv", as_csv(made := rows(30, 1)))
    settings = {"train": table_file, "test": test, "learning_rate": 0.2}
    status, output, _ = cli("train", f"--task={__name__}:Counting", *flags(**settings), f"--workdir={run}")
    assert status == 0 and (scores := json.loads(output)["test"])["accuracy"] == 1
    assert scores.items() <= json.loads(cli("evaluate", f"--workdir={run}", f"--test={test}")[1]).items()
    lines = cli("predict", f"--workdir={run}", f"--input={test}", "--output_format=jsonl")[1].splitlines()
    assert [json.loads(line)["label"] for line in lines] == [label for _, label in made]
    function, params = seqjax.load(run)
    assert set(params) == {"votes"} and function(params, function.encode(["spy"])).argmax() == 0

    task = Counting(config(**settings))
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        interrupt_at(patch, 22)
        seqjax.train(task, tmp_path / "b")
    seqjax.train(task, tmp_path / "b")
    assert outcome(tmp_path / "b") == outcome(run)

    seqjax.train(task, tmp_path / "c", init_from=run, steps=1, learning_rate=1e-9)
    tuned = seqjax.load(tmp_path / "c")[1]
    np.testing.assert_allclose(tuned["votes"]["embedding"], params["votes"]["embedding"], atol=1e-6)


def test_a_model_that_does_not_suit_is_refused_before_training(table_file, tmp_path):
    with pytest.raises(UsageError, match=r"TooWide.make_model gave .* \(8, 1, 7\) .* expected \(8, 1, 3\)"):
        seqjax.train(TooWide(config(train=table_file)), tmp_path / "run")
    with pytest.raises(UsageError, match="--adversarial needs a model that takes a `perturbation`"):
        seqjax.train(Counting(config(train=table_file, adversarial=0.1)), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_another_loss_is_what_is_minimised(tmp_path):
    table = write(tmp_path / "a.csv", as_csv(("same words", label) for label in range(100)))
    settings = config(train=table, valid=table, regression=True, batch_size=100, steps=200, **LINEAR)
    # Selection goes by the stock metrics, for which these labels favour a high answer too.
    valid = write(tmp_path / "b.csv", as_csv([("same words", 200)]))
    seqjax.train(Upper(settings), tmp_path / "run", valid=valid, eval_every=200)
    assert classifier.load(tmp_path / "run").predict(["same words"]).labels == pytest.approx([89.5], abs=3)
    assert logged(tmp_path / "run")[-1]["below"] == pytest.approx(0.9, abs=0.03)
