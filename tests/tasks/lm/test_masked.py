import io
import json
import random

import jax
import numpy as np
import pytest

from seqjax.data.text.corpus import Text
from seqjax.data.text.tokenizer import Tokenizer
from seqjax.errors import UsageError
from seqjax.models.language_model import corrupt
from seqjax.tasks import lm
from seqjax.tasks.lm import fill_mask
from tests.arrays import assert_close
from tests.texts import config, sentences, write

SOUNDS = {"cat": "purrs", "dog": "barks", "owl": "hoots"}


def lines(count, seed=0):
    """An animal can be told only from the word after it."""
    return "".join(
        f"the {animal} {SOUNDS[animal]}\n" for animal in random.Random(seed).choices([*SOUNDS], k=count)
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("masked")
    options = {
        "steps": 250,
        "batch_size": 16,
        "learning_rate": 0.03,
        "eval_every": 250,
        "checkpoint_every": 250,
    }
    lm.train(
        config(train=write(root / "a.txt", lines(500)), objective="masked", tokenizer="word", **options),
        root / "run",
    )
    return root / "run"


def test_training_hides_a_share_of_each_row_in_berts_proportions():
    tokens = np.random.default_rng(0).integers(1000, size=(500, 40), dtype=np.int32)
    shown, at = map(np.asarray, corrupt(jax.random.key(0), tokens, 0.15, 1000))
    asked = np.zeros(tokens.shape, bool)
    np.put_along_axis(asked, at, True, 1)
    assert (asked.sum(1) == 6).all() and asked.any(0).all() and (shown == tokens)[~asked].all()
    assert [(shown == kind)[asked].mean() for kind in (1000, tokens)] == pytest.approx([0.8, 0.1], abs=0.02)


def test_every_token_is_scored_once_and_unseen(run, tmp_path):
    trained, text = lm.load(run), lines(9, seed=1) + "dog dog"
    tokens, losses = trained.tokenizer.encode(text), []
    logits = jax.jit(lambda shown: trained.model.apply({"params": trained.params}, shown)[1])
    for index, token in enumerate(tokens):
        shown, place = tokens[index // 16 * 16 :][:16].copy(), index % 16
        shown[place % 7 :: 7] = trained.tokenizer.vocab_size
        losses.append(-jax.nn.log_softmax(logits(shown)[place])[token])
    metrics = trained.evaluate(write(tmp_path / "test.txt", text))
    assert (metrics["tokens"], metrics["loss"]) == (38, pytest.approx(np.mean(losses), rel=1e-5))
    scores = trained.evaluate(write(tmp_path / "test.txt", text + " moos"))
    spelling = scores["bits_per_character"] * np.log(2) * len(text + " moos") - 39 * scores["loss"]
    assert (scores["unknown_share"], spelling) == pytest.approx(
        (1 / 39, trained.tokenizer.spelling(text + " moos").nats())
    )


def test_blanks_are_filled_from_either_side(run, cli, tmp_path, monkeypatch):
    path = write(
        tmp_path / "in.txt", "the <mask> barks\r\n\r\nthe  owl <mask>\r\n<mask> cat <mask>\r\nno blank"
    )
    status, output, _ = cli("predict", f"--workdir={run}", f"--input={path}")
    assert (status, output) == (0, "the dog barks\n\nthe  owl hoots\nthe cat purrs\nno blank\n")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"the ___ purrs\n")))
    row = json.loads(
        cli("predict", f"--workdir={run}", "--blank=___", "--output_format=jsonl", "--candidates=2")[1]
    )
    ((first, second),) = row["candidates"]
    assert (row["text"], first["token"]) == ("the cat purrs", "cat")
    assert first["probability"] > 0.8 > 1 - first["probability"] > second["probability"]
    assert "No line holds ___" in cli("predict", f"--workdir={run}", f"--input={path}", "--blank=___")[2]


def test_a_blank_after_a_space_stands_for_a_subword_with_that_space():
    tokenizer = Tokenizer.train("bpe", Text.of("text", sentences(200)), 400)
    whole = tokenizer.encode("the owl sees fog")

    def probabilities(ids, places):
        assert ids.tolist() == [whole[0], tokenizer.vocab_size, *whole[2:]] and places == [1]
        return np.eye(tokenizer.vocab_size)[whole[places]]

    assert fill_mask.fill("the _ sees fog", "_", tokenizer, probabilities, 1).text == "the owl sees fog"


def test_states_see_both_sides_and_no_padding(run):
    trained = lm.load(run)
    tokens, states = trained.states("the owl hoots")
    between_line_breaks = trained.tokenizer.encode("\nthe owl hoots\n")
    assert tokens == ["the", "owl", "hoots"]
    assert_close(
        states, trained.model.bind({"params": trained.params}).hidden_states(between_line_breaks)[1][1:-1]
    )
    assert np.abs(states[0] - trained.states("the cat purrs")[1][0]).max() > 0.01
    tokens, blanked = trained.states("the <mask> hoots")
    between_line_breaks[2] = trained.tokenizer.vocab_size
    assert tokens == ["the", "<mask>", "hoots"]
    assert_close(
        blanked, trained.model.bind({"params": trained.params}).hidden_states(between_line_breaks)[1][1:-1]
    )


def test_what_needs_a_next_token_is_refused(run):
    with pytest.raises(UsageError, match="predict fills in its masks"):
        lm.load(run).generate()
    with pytest.raises(UsageError, match="needs --model=rnn"):
        lm.Config(objective="masked", model="feedforward")
