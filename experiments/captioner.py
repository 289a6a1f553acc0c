"""A picture to a sentence: a recurrent decoder that attends over the picture's regions (Xu et al., 2015).

It is written as a user would write it, on the public API alone. docs/speech-and-pictures.md is its manual.
"""

import dataclasses
import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import seqjax
from seqjax import decoding, images
from seqjax.interop import Signature
from seqjax.tasks import table

MAX_TOKENS = 512


@dataclasses.dataclass(frozen=True, kw_only=True)
class Format(table.Format):
    image_column: str | None = table.column("the paths of the pictures", "image")
    caption_column: str | None = table.column("the captions", "caption")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(table.Config, Format, images.ImageConfig, decoding.SearchConfig):
    tokenizer: str = seqjax.setting(
        "bpe",
        "BPE subwords, words between spaces, or characters.",
        choices=("bpe", "word", "char"),
        section="Tokenisation",
    )
    vocab_size: int = seqjax.setting(2000, "Maximum vocabulary size.", at_least=3, at_most=10**6)
    embedding_size: int = seqjax.setting(
        192, "Dimension of the embeddings and the regions.", at_least=1, at_most=2**14, section="Model"
    )
    dropout: float = seqjax.setting(
        0.25,
        "Dropout on the regions, the embeddings and each layer's output.",
        at_least=0,
        below=1,
        section="Loss and regularisation",
    )
    label_smoothing: float = seqjax.setting(
        0.1, "Label smoothing: the probability mass that is spread over all tokens.", at_least=0, below=1
    )
    select_by: str = seqjax.setting(
        "bleu",
        "The validation metric for checkpoint selection and early stopping. bleu and chrf use greedy "
        "decoding.",
        choices=("bleu", "chrf", "loss"),
        section="Validation, checkpoints and logging",
    )
    cell: Any = "gru"
    batch_size: int = 64
    optimizer: str = "muon"
    averaging: str = "ema"  # Without it, BLEU swings by several points between validations.

    def check_layers(self) -> None:
        super().check_layers()
        self.check_causal("a decoder")


class Captioner(nn.Module):
    encoder: images.RegionEncoder
    decoder: decoding.AttentionDecoder

    def __call__(self, image: jax.Array, caption: jax.Array, deterministic: bool = True) -> Any:
        """Each token's logits `[B, T, V]`, and its attention `[B, T, rows, columns]`."""
        memory = self.encode(image, deterministic)
        logits, weights = self.decoder(memory, caption, deterministic)
        side = round(weights.shape[-1] ** 0.5)
        return logits, weights.reshape(*caption.shape, side, side)

    @nn.compact
    def encode(self, image: jax.Array, deterministic: bool = True) -> decoding.Memory:
        grid = self.encoder(image, deterministic)
        regions = grid.reshape(grid.shape[0], -1, grid.shape[-1])
        dropout = nn.Dropout(self.decoder.dropout, broadcast_dims=(1,), deterministic=deterministic)
        regions = dropout(regions)
        summary = nn.Dense(grid.shape[-1])(regions.mean(1, keepdims=True))
        return decoding.Memory(regions, jnp.ones(regions.shape[:2], bool), summary)


class TrainedModel(table.TrainedModel):
    noun = "a captioner"
    evaluate_settings, predict_settings = (
        (Format, decoding.SearchConfig),
        (Format, decoding.SearchConfig, table.Plot),
    )

    def draw(self, split: table.Split) -> Any:
        """Where each word of the first picture's caption attends: the mean over its subwords."""
        task, first = self.task, np.arange(1)
        (tokens,) = task.search(self.params, split, first)
        caption = np.append(tokens, task.tokenizer.end_id)[None]
        weights = np.asarray(jax.jit(task.attention)(self.params, split.batch(first)["image"], caption))[0]
        words = (text := task.tokenizer.decode_line(tokens)).split()
        # The word that each token ends in.
        ends = np.array(
            [len(task.tokenizer.decode_line(tokens[: end + 1]).split()) - 1 for end in range(len(tokens))]
        )
        grids = [weights[:-1][ends == ends[ends >= index].min()].mean(0) for index in range(len(words))]
        return images.draw_attention(split.rows["image"][0], words, grids, text, task.config.image_size)

    def signature(self) -> Signature:
        """The whole beam search, with the run's settings."""
        example, facts = {"image": self.task.example()["image"]}, {"end_id": self.task.tokenizer.end_id}
        return Signature(lambda batch: self.task.beam_search(self.params, batch), example, facts=facts)

    def token_vectors(self) -> tuple[list[str], np.ndarray]:
        return self.task.tokenizer.tokens(), np.asarray(self.params["decoder"]["target_embedding"])


@dataclasses.dataclass(frozen=True, eq=False)
class Task(table.Task):
    """A batch has each row's `image`, as pixels or features, its `caption`'s tokens and their lengths."""

    config: Config = Config()

    command, trained_class = "train_captioner", TrainedModel
    inputs, output, file_kinds = ("image",), "caption", {"image": images.PICTURE}
    model_settings = (
        "tokenizer",
        "vocab_size",
        "embedding_size",
        "hub_model",
        "image_size",
        "image_channels",
    )
    reported_metrics = ("bleu", "chrf", "shuffled_bleu", "loss")
    metric_needs = {"bleu": "sacrebleu", "chrf": "sacrebleu"}  # noqa: RUF012
    default_epochs, default_batches, default_learning_rate = 10, (500, 5000), 0.004

    @classmethod
    def comparison_basis(cls, run: Any, metric: str) -> dict[str, Any]:
        """Until a run has finished, its BLEU is of a greedy search."""
        return {"tokens": run.file("tokenizer.json")} if metric == "loss" else {"search": run.is_finished}

    def configure(self, rows: table.Rows) -> Config:
        return self.config.with_image_defaults().or_else(beam_size=3, length_penalty=1.0)

    def make_assets(self, rows: table.Rows) -> dict[str, Any]:
        config, texts = self.config, rows.lines("caption")
        tokenizer = decoding.Tokenizer.train_on_lines(config.tokenizer, texts, config.vocab_size)
        return {"tokenizer.json": tokenizer.to_json()} | config.image_assets()

    def make_facts(self, rows: table.Rows) -> dict[str, Any]:
        tokens = table.Ragged.of(self.tokenizer.encode_lines(rows.lines("caption")))
        rows.check_known(float(np.mean(tokens.values == self.tokenizer.unknown_id)), "tokens")
        return {"longest": int(tokens.lengths.max())}

    @functools.cached_property
    def tokenizer(self) -> decoding.Tokenizer:
        return decoding.Tokenizer.from_json(self.config.tokenizer, self.assets["tokenizer.json"])

    def encode(self, rows: table.Rows) -> dict[str, Any]:
        arrays = {}
        if "caption" in rows:
            arrays["caption"] = tokens = table.Ragged.of(self.tokenizer.encode_lines(rows.lines("caption")))
            for row in np.flatnonzero(tokens.lengths - 1 > MAX_TOKENS):
                raise rows.error(row, f"the caption has more than the limit of {MAX_TOKENS} tokens")
        return arrays | {"image": self.config.encode_images(rows, "image", self.assets)}

    def make_model(self) -> Captioner:
        config, tokenizer = self.config, self.tokenizer
        decoder = decoding.AttentionDecoder(
            tuple(config.make_cells()),
            tokenizer.vocab_size,
            tokenizer.end_id,
            config.embedding_size,
            residual=config.residual,
            dropout=config.dropout,
            implementation=config.implementation,
        )
        return Captioner(
            images.RegionEncoder(config.embedding_size, config.augmentation, config.image_channels), decoder
        )

    def init(self, key: jax.Array) -> Any:
        return self.model.init(key, self.example()["image"], self.example()["caption"])["params"]

    def predict(self, params: Any, batch: Any, key: jax.Array | None = None) -> jax.Array:
        """The logits `[B, T, V]` of each token of the caption, given those before it."""
        return self.bound(params, key)(batch["image"], batch["caption"], key is None)[0]

    def attention(self, params: Any, image: jax.Array, caption: jax.Array) -> jax.Array:
        return self.bound(params)(image, caption)[1]

    def row_weights(self, batch: Any) -> Any:
        return batch["caption_lengths"]

    def loss(self, params: Any, batch: Any, key: jax.Array | None) -> Any:
        nats, uniform = self.cross_entropies(params, batch, key)
        # The logged loss has no smoothing, so it compares with validation's.
        return nats + self.config.label_smoothing * (uniform - nats), {"loss": nats}

    def cross_entropies(self, params: Any, batch: Any, key: jax.Array | None = None) -> Any:
        """Each row's nats a token, for its caption and for tokens that are drawn uniformly."""
        logits, caption = self.predict(params, batch, key), batch["caption"]
        real = jnp.arange(caption.shape[1])[None] < batch["caption_lengths"][:, None]
        nats = optax.softmax_cross_entropy_with_integer_labels(logits, caption)
        uniform = nats + jnp.take_along_axis(logits, caption[..., None], -1)[..., 0] - logits.mean(-1)
        return nats.mean(1, where=real), uniform.mean(1, where=real)

    def beam_search(self, params: Any, batch: Any, beams: int | None = None) -> decoding.SearchResult:
        """No caption is longer than the longest in training."""
        memory, width = self.bound(params).encode(batch["image"]), self.facts["longest"]
        options: Any = {"beams": beams or self.config.beam_size, "length_penalty": self.config.length_penalty}
        limits = jnp.full(batch["image"].shape[0], width)
        return decoding.decode(self.model.decoder, params["decoder"], memory, limits, width=width, **options)

    def greedy_search(self, params: Any, batch: Any) -> decoding.SearchResult:
        return self.beam_search(params, batch, beams=1)

    def search(
        self, params: Any, split: table.Split, rows: np.ndarray, greedy: bool = False
    ) -> list[np.ndarray]:
        """The tokens of these rows' captions, without the end token."""
        pictures = table.Split(split.rows, {"image": split.arrays["image"]})
        found = self.map_rows(self.greedy_search if greedy else self.beam_search, params, pictures, rows)
        return [row.tokens[: row.lengths - 1] for row in found]

    def answer(self, params: Any, split: table.Split) -> list[dict[str, Any]]:
        numbers, firsts = split.rows.numbered("image")
        texts = list(map(self.tokenizer.decode_line, self.search(params, split, firsts)))
        return [{"caption": texts[number]} for number in numbers]

    def likelihood(self, params: Any, split: table.Split) -> dict[str, Any]:
        nats = np.array(self.map_rows(self.cross_entropies, params, split), float)[:, 0]
        return {"loss": float(np.average(nats, weights=split.arrays["caption"].lengths))}

    def validate(self, params: Any, state: Any, step: int) -> tuple[Any, dict[str, Any]]:
        """Searching is slow, so it is greedy, and done only if it selects the checkpoint."""
        if self.config.select_by == "loss":
            return state, self.likelihood(params, self.splits["valid"])
        return state, self.evaluate(params, state, self.splits["valid"], greedy=True)

    def evaluate(self, params: Any, state: Any, split: table.Split, greedy: bool = False) -> dict[str, Any]:
        """Each picture's caption is scored once, against all of its references."""
        numbers, firsts = split.rows.numbered("image")
        references: list[list[str]] = [[] for _ in firsts]
        for number, caption in zip(numbers, split.rows.lines("caption"), strict=True):
            references[number].append(caption)
        texts = list(map(self.tokenizer.decode_line, self.search(params, split, firsts, greedy)))
        # What the model scores when each picture is swapped for another.
        order = np.random.default_rng(0).permutation(len(texts))
        swapped = decoding.bleu_and_chrf(
            [texts[i] for i in np.roll(order, 1)], [references[i] for i in order]
        )
        scores = decoding.bleu_and_chrf(texts, references) | {"shuffled_bleu": swapped["bleu"]}
        return self.likelihood(params, split) | scores


train, load = Task.train, Task.load
