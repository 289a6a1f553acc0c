import itertools
import math
import shutil
import signal

import jax
import numpy as np
import pytest

from seqjax.data.text.corpus import Text
from seqjax.data.text.windows import TrainingBatch
from seqjax.errors import Interrupted, UsageError
from seqjax.tasks import lm
from seqjax.tasks.lm.scoring import score_causal
from seqjax.training.checkpoints import Checkpoints
from seqjax.training.schedule_state import schedule_state
from tests import reference
from tests.arrays import assert_close
from tests.texts import config, logged, outcome, sentences, write


def reference_losses(trained, tokens):
    """The loss of each token but the first."""
    params, stack = reference.to_float64(trained.params), trained.model.reader.stack
    weights = trained.model.reader.weights(params["reader"])
    carry = trained.model.initial_carry(trained.params, 1)
    states = reference.unroll(stack, weights, params["embedding"][None, tokens[:-1]], carry)[1][0]
    logits = states @ params["output_table"].T + params["output_bias"]
    return np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), tokens[1:]]


def test_a_text_is_scored_as_one_stream(finished_run, tmp_path):
    trained, text = lm.load(finished_run), sentences(130, seed=5) + "§"
    losses = reference_losses(trained, trained.tokenizer.encode("\n" + text))
    loss = losses.mean()
    bits = loss / math.log(2) + 16 / len(text)  # The unknown character has two bytes.
    expected = {
        "loss": loss,
        "perplexity": math.exp(loss),
        "bits_per_character": bits,
        "unknown_share": 1 / len(text),
    }
    metrics = trained.evaluate(write(tmp_path / "test.txt", text))
    assert metrics == pytest.approx(expected | {"tokens": len(text), "unknown_tokens": 1}, rel=1e-6)
    in_streams = score_causal(
        trained.model, trained.params, trained.tokenizer.tokenize(Text.of("", text)), streams=3
    )
    assert in_streams == pytest.approx(expected, rel=1e-5)


def test_the_state_is_carried_between_windows(finished_run):
    trained = lm.load(finished_run)
    task = lm.Task(config(dropout=0), preprocessor=trained.tokenizer)
    tokens = trained.tokenizer.encode(sentences(2))

    def loss(carry, start, continues):
        batch = TrainingBatch(tokens[None, start : start + 8], tokens[None, start + 1 : start + 9], continues)
        return task.batch_loss(trained.params, batch, jax.random.key(0), np.ones(1), carry)

    *_, carry = loss(task.initial_carry(trained.params, 1), 0, False)
    assert_close(loss(carry, 8, True)[0], reference_losses(trained, tokens)[8:16].mean())
    assert_close(loss(carry, 8, False)[0], reference_losses(trained, tokens[8:17]).mean())


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"cell": "lstm", "tokenizer": "word", "tie_output": True, "num_layers": 2},
        {"cell": "gru", "tokenizer": "char", "dtype": "bfloat16"},
        {"cell": "elman", "tokenizer": "bpe", "cell_options": ["activation=relu"]},
        {"model": "feedforward", "tokenizer": "word", "order": 3, "optimizer": "muon"},
    ],
    ids=str,
)
def test_models_come_close_to_the_texts_entropy(settings, text_file, tmp_path):
    held_out = sentences(100, seed=1)
    valid = write(tmp_path / "valid.txt", held_out)
    options = {"hidden_size": 32, "batch_size": 16, "steps": 300, "learning_rate": 0.02, "dropout": 0}
    quiet = {"eval_every": 100, "checkpoint_every": 300}
    result = lm.train(config(train=text_file, valid=valid, **options, **quiet, **settings), tmp_path / "run")
    entropy = 100 * 3 * math.log2(4) / len(held_out)
    assert 0.97 * entropy < result["valid"]["bits_per_character"] < 1.12 * entropy
    (text,) = lm.load(tmp_path / "run").generate("the owl", lm.SamplingConfig(length=60, temperature=0.5))
    assert set(text.splitlines()[:-1]) <= set(sentences(2000).splitlines()) and text.count("\n") > 1


@pytest.mark.slow
def test_the_vocabulary_comes_from_the_training_split_alone(tmp_path):
    lm.train(config(train=write(tmp_path / "a.txt", "ab" * 45 + "z" * 10), steps=1), tmp_path / "run")
    assert lm.load(tmp_path / "run").tokenizer.encode("abz").tolist() == [1, 2, 0]


def test_a_moved_run_generates_from_any_prompt(finished_run, tmp_path):
    trained = lm.load(shutil.copytree(finished_run, tmp_path / "elsewhere"))
    three = lm.SamplingConfig(length=20, num_samples=3)
    for prompt in ("", "the 😀 %s {x}"):
        samples = trained.generate(prompt, three)
        assert len(set(samples)) == 3
        assert all(text.startswith(prompt) and len(text) == len(prompt) + 20 for text in samples)
    assert trained.generate("", three) == lm.load(finished_run).generate("", three)
    assert trained.generate("", three) != trained.generate(
        "", lm.SamplingConfig(length=20, num_samples=3, seed=1)
    )


@pytest.mark.slow
@pytest.mark.slow
def test_a_run_can_start_from_another(finished_run, tmp_path):
    other = write(tmp_path / "other.txt", sentences(100, seed=2) + "NEW")
    # The model's sizes come with it.
    settings = {"train": other, "valid": other, "learning_rate": 1e-9, "steps": 1, "averaging": "tail"}
    result = lm.train(lm.Config(init_from=finished_run, **settings), tmp_path / "run")
    assert result["valid"]["loss"] == pytest.approx(lm.load(finished_run).evaluate(other)["loss"])
    assert [row["step"] for row in logged(tmp_path / "run")] == [0, 1]
    with pytest.raises(UsageError, match="To match it, give --hidden_size=16"):
        lm.train(config(train=other, init_from=finished_run, hidden_size=4), tmp_path / "second")


def test_a_flag_at_its_default_does_not_give_way_to_the_source(finished_run, cli, text_file, tmp_path):
    arguments = f"--init_from={finished_run}", f"--train={text_file}", f"--workdir={tmp_path}"
    status, _, log = cli("train_lm", *arguments, f"--hidden_size={lm.Config().hidden_size}")
    assert status == 2 and "To match it, give --hidden_size=16" in log


@pytest.mark.slow
def test_a_model_with_an_empty_carry_resumes(text_file, tmp_path):
    settings = {
        "train": text_file,
        "model": "feedforward",
        "order": 2,
        "schedule": "constant",
        "eval_every": 2,
    }
    for name, steps in (("extended", 2), ("extended", 4), ("whole", 4)):
        lm.train(config(**settings, steps=steps), tmp_path / name)
    assert outcome(tmp_path / "extended") == outcome(tmp_path / "whole")


@pytest.mark.slow
def test_a_signal_in_the_last_step_or_in_scoring_is_heeded(text_file, tmp_path, monkeypatch):
    def signalling(function, call):
        calls = itertools.count()

        def wrapped(*arguments):
            if next(calls) == call:
                signal.raise_signal(signal.SIGINT)
            return function(*arguments)

        return wrapped

    # The first validation is of step 0.
    for method, call, stop in (("validate", 1, Interrupted), ("score", 0, KeyboardInterrupt)):
        with monkeypatch.context() as patch, pytest.raises(stop):
            patch.setattr(lm.Task, method, signalling(getattr(lm.Task, method), call))
            lm.train(config(train=text_file, steps=1), tmp_path)
    assert lm.train(config(train=text_file, steps=1), tmp_path)["step"] == 1


def test_validation_reads_the_start_of_a_long_text_and_the_result_all_of_it(text_file, tmp_path, monkeypatch):
    monkeypatch.setattr("seqjax.tasks.lm.task._MAX_VALIDATION_TOKENS", 50)
    text = sentences(9, seed=1) + "z" * 50
    result = lm.train(
        config(train=text_file, valid=write(tmp_path / "v.txt", text), steps=1), tmp_path / "run"
    )
    trained = lm.load(tmp_path / "run")
    losses = reference_losses(trained, trained.tokenizer.encode("\n" + text))
    assert logged(tmp_path / "run")[result["step"]]["valid_loss"] == pytest.approx(
        losses[:50].mean(), rel=1e-5
    )
    assert result["valid"]["loss"] == pytest.approx(losses.mean(), rel=1e-5)


EVERYTHING = {
    "num_layers": 2,
    "last_hidden_size": 8,
    "tie_output": True,
    "locked_dropout": True,
    "embedding_dropout": 0.1,
    "weight_dropout": 0.3,
    "activation_penalty": 2,
    "temporal_penalty": 1,
    "accumulation_steps": 2,
    "optimizer": "muon",
    "schedule": "plateau",
    "averaging": "nonmonotone",
    "average_patience": 1,
    "learning_rate": 0.1,
    "eval_every": 2,
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        EVERYTHING,
        {
            "objective": "masked",
            "averaging": "tail",
            "average_start": 3,
            "schedule": "step",
            "decay_every": 8,
            "eval_every": 12,
        },
    ],
    ids=["causal", "masked"],
)
def test_a_run_resumes_bit_for_bit(settings, tmp_path):
    # Learning one text makes the model worse at the other, so validation soon stalls.
    texts = {"train": write(tmp_path / "t.txt", "abc" * 300), "valid": write(tmp_path / "v.txt", "cba" * 30)}
    texts |= {"steps": 24, "checkpoint_every": 24}
    lm.train(config(**texts, **settings), tmp_path / "whole")

    def interrupt(row):
        if row["step"] == 18:
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(Interrupted, match="Saved step 19 "):
        lm.train(config(**texts, **settings), tmp_path / "resumed", on_log=interrupt)
    if settings is EVERYTHING:
        schedule = schedule_state(config(**settings), Checkpoints(tmp_path / "resumed").latest().history)
        assert schedule.average_start < 18 and schedule.lr_scale < 0.5
        assert logged(tmp_path / "whole")[19]["learning_rate"] == pytest.approx(0.1 * schedule.lr_scale)
        with pytest.raises(UsageError, match="--eval_every=2, not --eval_every=3"):
            lm.train(config(**texts, **settings | {"eval_every": 3}), tmp_path / "resumed")
    lm.train(config(**texts, **settings), tmp_path / "resumed")
    assert outcome(tmp_path / "resumed") == outcome(tmp_path / "whole")


@pytest.mark.slow
def test_a_sampled_softmax_learns_the_true_frequencies(tmp_path):
    # Words drawn independently, so that nothing beats their entropy, and a biased estimate falls short of it.
    shares = 1 / np.arange(1, 201) ** 1.3
    shares /= shares.sum()
    train, valid = (np.random.default_rng(size).choice(200, size, p=shares) for size in (60_000, 3000))
    files = {
        name: write(tmp_path / name, " ".join(map(str, ids)))
        for name, ids in (("train", train), ("valid", valid))
    }
    options = {
        "init": "uniform",
        "batch_size": 2,
        "steps": 600,
        "learning_rate": 0.03,
        "checkpoint_every": 600,
    }
    result = lm.train(
        config(**files, tokenizer="word", softmax_samples=16, eval_every=600, **options), tmp_path / "run"
    )
    assert result["valid"]["loss"] == pytest.approx(-np.log(shares[valid]).mean(), abs=0.05)


def test_defaults_follow_the_size_of_the_text():
    small, large = (lm.Config().with_training_defaults(350_000, size, size // 9) for size in (90_000, 10**8))
    assert small.steps < large.steps and small.dropout > large.dropout == 0
    assert large.eval_every == large.steps
    assert (
        lm.Config(epochs=2.5, batch_size=10, sequence_length=10).with_training_defaults(1, 1000, 1).steps
        == 25
    )
