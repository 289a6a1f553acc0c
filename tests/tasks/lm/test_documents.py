"""Resetting the state between documents, against each document read alone."""

import dataclasses
import json
import random
import signal

import jax
import numpy as np
import pytest

import seqjax
from seqjax.data.text.windows import TrainingWindows
from seqjax.errors import Interrupted, UsageError
from seqjax.kernels import fused
from seqjax.tasks import lm
from seqjax.training.run_directory import RunDirectory
from tests import reference
from tests.arrays import assert_close, random_like
from tests.texts import config, logged, outcome, sentences, write

END = "<|endoftext|>"


def stories(count, seed, end=""):
    rng = random.Random(seed)
    return [sentences(rng.randint(1, 3), rng.random()) + end for _ in range(count)]


def losses_alone(trained, document):
    """By the equations in float64, with no resets."""
    tokens = np.insert(trained.tokenizer.encode(document), 0, trained.tokenizer.start_id)
    params, reader = reference.to_float64(trained.params), trained.model.reader
    carry = trained.model.initial_carry(trained.params, 1)
    xs = params["embedding"][None, tokens[:-1]]
    states = reference.unroll(reader.stack, reader.weights(params["reader"]), xs, carry)[1][0]
    logits = states @ params["output_table"].T + params["output_bias"]
    return np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), tokens[1:]]


def loss_alone(trained, documents):
    return pytest.approx(np.concatenate([losses_alone(trained, each) for each in documents]).mean(), rel=1e-5)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    workdir, text = tmp_path_factory.mktemp("documents"), "".join(stories(200, 0, f"{END}\n"))
    settings = config(document_separator=END, tokenizer="word", learning_rate=0.05, eval_every=12)
    lm.train(settings, workdir, data={"train": text})
    return workdir


@pytest.fixture(scope="module")
def trained(run):
    """With large weights, so that the state matters, and a separator that is often drawn."""
    trained = lm.load(run)
    params = random_like(trained.params, 0, scale=1.0)
    params["output_bias"][trained.tokenizer.encode(f"{END}\n")] += 6
    return dataclasses.replace(trained, params=params)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("end", "settings"),
    [
        ("", {"documents": "files", "cell": "gru", "tokenizer": "bpe", "num_layers": 2, "residual": True}),
        ("", {"documents": "lines", "tokenizer": "word", "cell": "layer_norm_lstm"}),
        ("\n", {"documents": "paragraphs", "cell": "elman", "implementation": "scan"}),
        (END, {"document_separator": END}),
    ],
    ids=["files", "lines", "paragraphs", "separator"],
)
def test_every_score_is_that_of_each_document_alone(end, settings, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("seqjax.tasks.lm.task._MIN_VALIDATION_STREAM_LENGTH", 100)
    kind, held_out, paths = settings.get("documents"), [*dict.fromkeys(stories(30, 1, end))], {}
    for split, documents in (("train", stories(60, 0, end)), ("valid", held_out)):
        (folder := tmp_path / split).mkdir()
        documents = [each for each in documents if split == "valid" or each not in held_out]
        for index, each in enumerate(documents if kind == "files" else ["".join(documents)]):
            paths[split] = write(folder / f"{index:02}.txt", each).parent
    result = lm.train(config(**paths, **settings, learning_rate=0.05), tmp_path / "run")
    held_out = "".join(held_out).splitlines(keepends=True) if kind == "lines" else held_out
    expected = loss_alone(trained := lm.load(tmp_path / "run"), held_out)
    scores = json.loads(cli("evaluate", f"--workdir={tmp_path}/run", f"--test={paths['valid']}")[1])
    assert result["step"] and logged(tmp_path / "run")[result["step"]]["valid_loss"] == expected
    assert result["valid"]["loss"] == expected == scores["loss"] != loss_alone(trained, ["".join(held_out)])
    assert scores["tokens"] == len(trained.tokenizer.encode("".join(held_out)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"cell": "lstm"}, id="folded"),
        pytest.param({"cell": "gru", "num_layers": 2, "vocab": 99}, id="embedded"),
        pytest.param({"cell": "min_gru", "implementation": "associative"}, id="associative"),
        pytest.param({"model": "feedforward", "order": 4}, id="feedforward"),
    ],
)
def test_training_has_the_loss_and_gradients_of_each_document_alone(settings):
    words = settings.get("vocab", 5)
    settings = config(**{k: v for k, v in settings.items() if k != "vocab"}, dropout=0, temporal_penalty=3)
    task, model = lm.Task(settings), settings.make_model(words)
    vars(task)["model"] = model
    params = random_like(jax.eval_shape(model.init_params, jax.random.key(0)), 0)
    # Two rows of two windows. Documents start at a window's first step, at its last, and side by side.
    tokens, firsts = np.random.default_rng(0).integers(words, size=33), [1, 4, 5, 9, 17, 24, 30, 33]
    windows = TrainingWindows(tokens[:32], 2, 8, 0, False, 3, np.isin(np.arange(32), firsts))
    tokens[32] = tokens[0]

    def in_windows(params):
        carry, total = task.initial_carry(params, 2), 0
        for step in range(2):
            loss, _, carry = task.batch_loss(
                params, windows.batch(step), jax.random.key(0), np.ones(2) / 2, carry
            )
            total += loss
        return total

    def alone(params):
        bound, total = model.bind({"params": params}), 0
        inputs = np.array([np.resize(np.insert(tokens[first:], 0, 3), 8) for first in firsts[:-1]])
        states = bound.hidden_states(inputs)[1]
        logs, changes = jax.nn.log_softmax(bound.logits(states)), (states[:, 1:] - states[:, :-1]) ** 2
        for row, count in enumerate(np.diff(firsts)):
            places = firsts[row] + np.arange(count)
            total -= logs[row, np.arange(count), tokens[places]].sum() / 16
            total += 3 * changes[row, np.flatnonzero(places[1:] % 8 != 1)].mean(-1).sum() / 14
        return total

    found = jax.jit(jax.value_and_grad(in_windows))
    assert_close(found(params), jax.jit(jax.value_and_grad(alone))(params))
    if settings.cell == "lstm" and settings.model == "rnn" and jax.default_backend() == "cpu":
        program = found.lower(params).as_text()
        assert fused.build_error() or ("seqjax_unroll" in program and "2x8x8xf32" not in program)


@pytest.mark.slow
def test_dynamic_evaluation_carries_neither_state_nor_weights_into_the_next_document(trained):
    documents = stories(5, 1, f"{END}\n")
    dynamic = lm.DynamicConfig(dynamic_length=7, dynamic_learning_rate=0.05)
    together, *alone = (trained.evaluate(each, dynamic=dynamic) for each in ("".join(documents), *documents))
    expected = sum(each["dynamic_loss"] * each["tokens"] for each in alone) / together["tokens"]
    assert together["dynamic_loss"] == pytest.approx(expected, rel=1e-6)
    assert together["loss"] == loss_alone(trained, documents) != expected


@pytest.mark.slow
def test_each_sampled_token_is_drawn_from_its_own_document_alone(trained):
    tokenizer, prompt = trained.tokenizer, f"the dog {END}\nthe owl"
    apply = jax.jit(lambda tokens: trained.model.apply({"params": trained.params}, tokens)[1])
    ends = 0
    for text in trained.generate(prompt, lm.SamplingConfig(length=40, num_samples=8, top_k=3, temperature=5)):
        ids, document = tokenizer.encode(text).tolist(), tokenizer.encode("the owl").tolist()
        for token in ids[len(tokenizer.encode(prompt)) :]:
            logits = np.asarray(apply(np.resize([tokenizer.start_id, *document], 64)))[len(document), 1:]
            assert token - 1 in np.argsort(-logits)[:3]
            document.append(token)
            if document[-2:] == tokenizer.encode(f"{END}\n").tolist():
                document, ends = [], ends + 1
    assert ends > 5


@pytest.mark.slow
def test_predictions_states_and_logits_are_of_each_document_alone(trained):
    first, second = f"the dog sees {END}", " the owl"
    assert trained.predict(first + second).candidates == trained.predict(second).candidates
    assert trained.predict(first).candidates == trained.predict("").candidates
    assert trained.predict("the dog sees" + second).candidates != trained.predict(second).candidates
    states = [trained.states(each)[1] for each in (first + second, first, second)]
    assert_close(states[0], np.concatenate(states[1:]))
    inputs = trained.encode([first + second, "the"])
    logs = jax.nn.log_softmax(jax.jit(trained.as_function())(trained.params, inputs)[1][0, :-1])
    losses = -np.take_along_axis(logs, inputs.tokens[0, 1:, None], 1)
    assert losses.mean() == loss_alone(trained, [first, second])


def test_the_splits_have_the_same_tokens_with_and_without_resets(tmp_path):
    plain, reset = (
        lm.Task(config(tokenizer="bpe", documents=kind), in_memory={"train": stories(60, 0)}).prepare(
            RunDirectory(tmp_path)
        )
        for kind in (None, "files")
    )
    assert plain.sources() == reset.sources() and plain.files() == reset.files()
    assert all(np.array_equal(text.tokens, reset.splits[name].tokens) for name, text in plain.splits.items())
    assert plain.batch(0)[np.arange(4)].resets is None
    assert sum(np.count_nonzero(text.starts) for text in reset.splits.values()) == 61  # The cut splits one.


@pytest.mark.slow
def test_a_run_resumes_only_with_the_same_documents(tmp_path):
    settings, items = config(documents="files", steps=4, log_every=1), stories(60, 0)
    lm.train(settings, tmp_path / "whole", data={"train": items})

    def interrupt(row):
        if row["step"] == 1:
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(Interrupted):
        lm.train(settings, tmp_path / "resumed", data={"train": items}, on_log=interrupt)
    with pytest.raises(UsageError, match="the same text in other documents"):
        lm.train(settings, tmp_path / "resumed", data={"train": [items[0] + items[1], *items[2:]]})
    with pytest.raises(UsageError, match="it has --documents=files, not --documents=lines"):
        seqjax.train(lm.Task(settings, in_memory={"train": items}), tmp_path / "resumed", documents="lines")
    lm.train(settings, tmp_path / "resumed", data={"train": items})
    assert outcome(tmp_path / "resumed") == outcome(tmp_path / "whole")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--documents=lines --model=ngram", "--documents resets the state of a causal network"),
        ("--document_separator=x --objective=masked", "--objective=masked is none"),
        ("--documents=lines --document_separator=x", "give only one"),
        (f"--document_separator={END}", "train.txt never has"),
        ('--document_separator:=""', "is empty"),
    ],
)
def test_what_cannot_work_is_refused(flags, message, cli, text_file, tmp_path):
    status, _, log = cli("train_lm", f"--train={text_file}", f"--workdir={tmp_path}/run", *flags.split())
    assert status == 2 and message in log and not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("given", "expected"),
    [((), (None, END)), (("--documents=lines",), ("lines", None)), (("--documents=",), (None, None))],
    ids=str,
)
def test_init_from_brings_the_documents_unless_they_are_given(given, expected, run, cli, tmp_path):
    (tmp_path / "new.txt").write_text("".join(stories(60, 5, f"{END}\n")))
    flags = f"--train={tmp_path}/new.txt", f"--init_from={run}", "--steps=1", "--sequence_length=8", *given
    for _ in range(2):  # The second finds it finished.
        status, _, log = cli("train_lm", *flags, f"--workdir={tmp_path}/run")
        assert status == 0, log
    tuned = lm.load(tmp_path / "run").config
    assert (tuned.documents, tuned.document_separator) == expected


@pytest.mark.slow
def test_analyze_reads_each_document_alone(run, cli, tmp_path):
    def analysis(text):
        flags = f"--gates={tmp_path}/a.png", f"--gradient_flow={tmp_path}/b.png", f"--text={text}"
        return json.loads(cli("analyze", f"--workdir={run}", *flags)[1])

    def forget(found):
        return found["gates"]["activity"]["forget"]["mean"]

    both, first, second = map(analysis, [f"the owl {END}\nfog the", f"the owl {END}", "\nfog the"])
    assert both["gradient_flow"]["norms"] == pytest.approx([*second["gradient_flow"]["norms"], 0, 0, 0], 1e-4)
    assert forget(both) == pytest.approx((forget(first) + forget(second)) / 2, 1e-6)
