"""Questions about a text or a picture: a dynamic memory network (Xiong, Merity and Socher, 2016).

It is written as a user would write it, on the public API alone. docs/speech-and-pictures.md is its manual.
"""

import collections
import dataclasses
import functools
import json
import logging
import re
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import seqjax
from seqjax import images
from seqjax.decoding import Tokenizer
from seqjax.interop.linen import Recurrent, RNNCell
from seqjax.tasks import table

MAX_QUESTION_TOKENS, MAX_SENTENCES = 512, 2048
# A longer sentence is read in parts, so that it does not widen all the others.
SENTENCE_TOKENS = 32
SENTENCE = re.compile(r"\S.*?(?:(?<![.!?])[.!?]++[\"'”’)]*+(?=\s)|[。！？]+|$)", re.MULTILINE)  # noqa: RUF001


@dataclasses.dataclass(frozen=True, kw_only=True)
class Format(table.Format):
    context_column: str | None = table.column("the texts that are asked about", "context")
    image_column: str | None = table.column("the paths of the pictures", "image")
    question_column: str | None = table.column("the questions", "question")
    answer_column: str | None = table.column("the answers", "answer")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(table.Config, Format, images.ImageConfig):
    vocab_size: int = seqjax.setting(
        4000, "Maximum number of BPE subwords.", at_least=256, at_most=10**6, section="Tokenisation"
    )
    hops: int = seqjax.setting(
        3, "Passes of attention over the sentences or regions.", at_least=1, at_most=32, section="Model"
    )
    dropout: float = seqjax.setting(
        0.1,
        "Dropout on the sentences or regions, and on the answer's layer.",
        at_least=0,
        below=1,
        section="Loss and regularisation",
    )
    select_by: str = seqjax.setting(
        "accuracy",
        "The validation metric for checkpoint selection and early stopping.",
        choices=("accuracy", "loss"),
        section="Validation, checkpoints and logging",
    )
    hidden_size: int = 64

    def check_layers(self) -> None:
        super().check_layers()
        self.check_causal("the memory")


class Answerer(nn.Module):
    """The question, the sentences and the memory each have recurrent layers of their own."""

    vocab_size: int
    answers: int
    config: Config

    @nn.compact
    def __call__(self, batch: Any, deterministic: bool = True) -> tuple[jax.Array, jax.Array]:
        """The logits of the answers `[B, A]`, and each hop's attention `[B, hops, S]`."""
        config, cells = self.config, self.config.make_cells()
        size, dropout = config.hidden_size, nn.Dropout(config.dropout, deterministic=deterministic)
        embed = nn.Embed(self.vocab_size, size, embedding_init=nn.initializers.normal(1.0), name="embedding")
        options: Any = {"deterministic": deterministic, "implementation": config.implementation}

        lengths = batch["question_lengths"]
        encoder = Recurrent(config.make_stack(cells), name="question")
        _, states = encoder(embed(batch["question"]), lengths=lengths, **options)
        question = nn.LayerNorm()(
            nn.Dense(size)(jnp.take_along_axis(states, lengths[:, None, None] - 1, 1)[:, 0])
        )

        if "image" in batch:
            grid = images.RegionEncoder(size, config.augmentation, config.image_channels, name="encoder")(
                batch["image"], deterministic
            )
            facts = dropout(grid.reshape(grid.shape[0], -1, size))
            real = jnp.ones(facts.shape[:2], bool)
        else:
            tokens, lengths = batch["context"], batch["context_lengths"]
            sentences = dropout(nn.LayerNorm()(position_encoded(embed(jnp.maximum(tokens, 0)), tokens >= 0)))
            # The input fusion layer tells each sentence what came before it, and after.
            fusion = Recurrent(
                config.make_stack([seqjax.Bidirectional(cell) for cell in cells]), name="fusion"
            )
            facts = nn.Dense(size)(fusion(sentences, lengths=lengths, **options)[1])
            facts = nn.LayerNorm()(facts + sentences)
            real = jnp.arange(facts.shape[1])[None] < lengths[:, None]

        recurrent = RNNCell(config.make_stack(cells), deterministic, name="memory")
        carry, memory, attention = None, question, []
        for _ in range(config.hops):
            q, m = question[:, None], memory[:, None]
            matches = jnp.concatenate([facts * q, facts * m, jnp.abs(facts - q), jnp.abs(facts - m)], -1)
            scores = nn.Dense(1, use_bias=False)(jnp.tanh(nn.Dense(size)(matches)))[..., 0]
            attention.append(weights := jax.nn.softmax(scores, where=real))
            episode = jnp.concatenate([jnp.einsum("bs,bsh->bh", weights, facts), question], -1)
            carry = recurrent.initialize_carry(jax.random.key(0), episode.shape) if carry is None else carry
            carry, state = recurrent(carry, episode)
            memory = nn.LayerNorm()(nn.Dense(size)(state) + episode[:, :size])
        both = dropout(jnp.concatenate([memory, question, memory * question], -1))
        return nn.Dense(self.answers, name="output")(nn.relu(nn.Dense(2 * size)(both))), jnp.stack(
            attention, 1
        )


def position_encoded(words: jax.Array, real: jax.Array) -> jax.Array:
    """The sum of a sentence's words `[B, S, W, H]`, weighted by their places (Sukhbaatar et al., 2015)."""
    places = (jnp.cumsum(real, -1) / jnp.maximum(real.sum(-1, keepdims=True), 1))[..., None]
    features = jnp.linspace(0, 1, words.shape[-1])[None, None, None]
    return jnp.sum(words * ((1 - places) - features * (1 - 2 * places)), -2, where=real[..., None])


class TrainedModel(table.TrainedModel):
    noun, formats = "an answerer", ("jsonl", "text", "csv")
    evaluate_settings, predict_settings = (Format,), (Format, table.Plot)

    def draw(self, split: table.Split) -> Any:
        if "image" not in split.rows:
            raise seqjax.UsageError(
                "--plot draws on a picture. --output_format=jsonl has each hop's sentence"
            )
        (found,) = self.task.map_rows(self.task.outcomes, self.params, split, [0])
        title = f"{split.rows['question'][0]} {self.task.answers[found['best']]}"
        hops = [f"hop {number}" for number in range(1, self.config.hops + 1)]
        grids = as_grids(found["attention"])
        return images.draw_attention(split.rows["image"][0], hops, grids, title, self.config.image_size)

    def token_vectors(self) -> tuple[list[str], np.ndarray]:
        return self.task.tokenizer.tokens(), np.asarray(self.params["embedding"]["embedding"])


@dataclasses.dataclass(frozen=True, eq=False)
class Task(table.Task):
    """A batch has an `image` or a `context`, a `question`, their lengths, and the number of the `answer`.

    A context is `[sentences, tokens]`, with -1 after each sentence. An answer that training lacks is -1 too.
    """

    config: Config = Config()

    command, trained_class = "train_answerer", TrainedModel
    inputs, output, file_kinds = (("context", "image"), "question"), "answer", {"image": images.PICTURE}
    model_settings = ("vocab_size", "hops", "hub_model", "image_size", "image_channels")
    reported_metrics = ("accuracy", "majority_accuracy", "loss")
    default_epochs, default_batches, default_learning_rate = 30, (3000, 8000), 0.002

    def configure(self, rows: table.Rows) -> Config:
        if "image" in rows:
            return self.config.with_image_defaults()
        for name, default in images.ImageConfig().as_dict().items():
            if getattr(self.config, name) != default:
                raise seqjax.UsageError(f"--{name} is for pictures, and {rows.name} asks about texts")
        return self.config

    def make_assets(self, rows: table.Rows) -> dict[str, Any]:
        contexts = dict.fromkeys(rows["context"]) if "context" in rows else ()
        texts = [*(sentence for each in contexts for sentence in SENTENCE.findall(each)), *rows["question"]]
        tokenizer = Tokenizer.train_on_lines("bpe", map(folded, texts), self.config.vocab_size)
        answers = json.dumps(sorted(set(rows.lines("answer"))))
        return {"tokenizer.json": tokenizer.to_json(), "answers.json": answers} | self.config.image_assets()

    def make_facts(self, rows: table.Rows) -> dict[str, Any]:
        counts = collections.Counter(rows.lines("answer"))
        rows.check_known(1 - sum(counts[answer] for answer in self.answers) / len(rows), "answers")
        spellings = collections.defaultdict(list)
        for answer in counts:
            spellings[answer.casefold().removesuffix(".")].append(answer)
        if alike := [each for each in spellings.values() if each[1:]]:
            message = "These answers differ only in case or a full stop, and count as separate ones: %s."
            logging.getLogger(__name__).warning(message, str(alike[:5])[1:-1])
        return {"commonest": max(sorted(counts), key=lambda answer: counts[answer])}

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.from_json("bpe", self.assets["tokenizer.json"])

    @functools.cached_property
    def answers(self) -> list[str]:
        return json.loads(self.assets["answers.json"])

    def sentences(self, rows: table.Rows) -> list[list[tuple[str, np.ndarray]]]:
        """For each row, each sentence of its context with its tokens. A long one comes once for each part."""
        contexts = {context: SENTENCE.findall(context) for context in rows["context"]}
        texts = list({text: None for each in contexts.values() for text in each})
        parts = {
            text: [
                (text, tokens[:-1][at : at + SENTENCE_TOKENS])
                for at in range(0, len(tokens) - 1, SENTENCE_TOKENS)
            ]
            for text, tokens in zip(texts, self.tokenizer.encode_lines(map(folded, texts)), strict=True)
        }
        found = {
            context: [part for text in each for part in parts[text]] for context, each in contexts.items()
        }
        return [found[context] for context in rows["context"]]

    def encode(self, rows: table.Rows) -> dict[str, Any]:
        questions = table.Ragged.of(self.tokenizer.encode_lines(map(folded, rows["question"])))
        for row in np.flatnonzero(questions.lengths - 1 > MAX_QUESTION_TOKENS):
            raise rows.error(row, f"the question has more than the limit of {MAX_QUESTION_TOKENS} tokens")
        arrays: dict[str, Any] = {"question": questions}
        if "answer" in rows:
            numbers = {answer: number for number, answer in enumerate(self.answers)}
            arrays["answer"] = np.array(
                [numbers.get(answer, -1) for answer in rows.lines("answer")], np.int32
            )
        if "image" in rows:
            return arrays | {"image": self.config.encode_images(rows, "image", self.assets)}
        counts = np.array(list(map(len, contexts := self.sentences(rows))))
        for row in np.flatnonzero(counts > MAX_SENTENCES):
            raise rows.error(row, f"the context has more than the limit of {MAX_SENTENCES:,} sentences")
        parts = table.Ragged.of([tokens + 1 for context in contexts for _, tokens in context])
        tokens = parts.padded(np.arange(len(parts)), parts.lengths.max()) - 1
        return {"context": table.Ragged(tokens, counts)} | arrays

    def make_model(self) -> Answerer:
        return Answerer(self.tokenizer.vocab_size, len(self.answers), self.config)

    def init(self, key: jax.Array) -> Any:
        return self.model.init(key, self.example())["params"]

    def predict(self, params: Any, batch: Any) -> dict[str, jax.Array]:
        return dict(zip(("logits", "attention"), self.bound(params)(batch), strict=True))

    def loss(self, params: Any, batch: Any, key: jax.Array | None) -> Any:
        """Fine-tuning may meet answers that the model lacks. They teach it nothing."""
        logits, _ = self.bound(params, key)(batch, key is None)
        nats = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(batch["answer"], 0))
        return jnp.where(batch["answer"] >= 0, nats, 0), {"accuracy": logits.argmax(-1) == batch["answer"]}

    def outcomes(self, params: Any, batch: Any) -> dict[str, jax.Array]:
        logits, attention = self.bound(params)(batch)
        log_p = jax.nn.log_softmax(logits)
        found = {"best": logits.argmax(-1), "probability": jnp.exp(log_p.max(-1)), "attention": attention}
        return found | (
            {"nats": -log_p[jnp.arange(len(log_p)), batch["answer"]]} if "answer" in batch else {}
        )

    def evaluate(self, params: Any, state: Any, split: table.Split) -> dict[str, Any]:
        """An answer that training lacks counts as missed, and is left out of the loss."""
        found, answers = self.map_rows(self.outcomes, params, split), split.arrays["answer"]
        best, nats = (np.array([row[name] for row in found], float) for name in ("best", "nats"))
        return {
            "loss": float(nats[answers >= 0].mean()) if np.any(answers >= 0) else np.nan,
            "accuracy": float(np.mean(best == answers)),
            "majority_accuracy": split.rows.lines("answer").count(self.facts["commonest"]) / len(split),
            "unknown_share": float(np.mean(answers < 0)),
        }

    def validate(self, params: Any, state: Any, step: int) -> tuple[Any, dict[str, Any]]:
        """A loss over no rows is no sign of divergence."""
        metrics = self.evaluate(params, state, self.splits["valid"])
        return state, metrics | ({"loss": 0.0} if metrics["unknown_share"] == 1 else {})

    def answer(self, params: Any, split: table.Split) -> list[dict[str, Any]]:
        """Each hop has what it attended to most, that one's weight, and all the weights."""
        contexts, rows = self.sentences(split.rows) if "context" in split.rows else None, []
        for row, found in enumerate(self.map_rows(self.outcomes, params, split)):
            attention, hops = found["attention"].astype(float), []
            for weights in attention[:, : len(contexts[row])] if contexts else as_grids(attention):
                place = np.unravel_index(weights.argmax(), weights.shape)
                most = (
                    {"sentence": contexts[row][place[0]][0].strip()}
                    if contexts
                    else {"region": [*map(int, place)]}
                )
                hops.append(most | {"weight": round(weights.max(), 4), "weights": weights.round(4).tolist()})
            probability = round(float(found["probability"]), 6)
            rows.append({"answer": self.answers[found["best"]], "probability": probability, "hops": hops})
        return rows


def folded(text: str) -> str:
    return " ".join(text.lower().split())


def as_grids(attention: np.ndarray) -> np.ndarray:
    side = round(attention.shape[-1] ** 0.5)
    return attention.reshape(-1, side, side)


train, load = Task.train, Task.load
