"""Speech to text: a recurrent encoder of log-mel features, trained with CTC (Graves et al., 2006).

It is written as a user would write it, on the public API alone. docs/speech-and-pictures.md is its manual.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.typing import ArrayLike

import seqjax
from seqjax import audio
from seqjax.decoding import Tokenizer
from seqjax.interop import Signature
from seqjax.interop.linen import Recurrent
from seqjax.tasks import table

# Of the normalised features. It is 16 nats, or 70 dB, below the loudest band.
SILENCE = 3 - 16 / 3
# Nobody speaks so fast, so the row has the wrong recording or the wrong text.
MAX_CHARACTERS_PER_SECOND = 50
CHANNELS, STREAM_STEPS = 32, 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class Format(table.Format):
    audio_column: str | None = table.column("the paths of the recordings", "audio")
    text_column: str | None = table.column("the transcripts", "text")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(table.Config, Format):
    tokenizer: str = seqjax.setting(
        "char",
        "What the model writes: characters, BPE subwords or whole words.",
        choices=("char", "bpe", "word"),
        section="Tokenisation",
    )
    vocab_size: int | None = seqjax.setting(
        None, "Maximum vocabulary size. Default: 10,000, or 500 subwords.", at_least=3, at_most=10**5
    )
    subsampling: int = seqjax.setting(
        3, "Frames of 10 ms in each step of the encoder.", at_least=1, at_most=16, section="Model"
    )
    bidirectional: bool = seqjax.setting(
        True, "Use bidirectional layers. Without them, the model can stream."
    )
    dropout: float = seqjax.setting(
        0.3, "Dropout on each layer's input.", at_least=0, below=1, section="Loss and regularisation"
    )
    spec_augment: bool = seqjax.setting(True, "SpecAugment: mask random bands and frames in training.")
    tempo_perturbation: float = seqjax.setting(
        0.15, "Stretch time in training, by up to this fraction.", at_least=0, at_most=0.5
    )
    frequency_warping: float = seqjax.setting(
        0.08, "Stretch the mel axis in training (VTLP), by up to this fraction.", at_least=0, at_most=0.5
    )
    low_pass_share: float = seqjax.setting(
        0.3,
        "The share of training rows that lose their highest bands, as at a sample rate of 8 kHz or more.",
        at_least=0,
        at_most=1,
    )
    select_by: str = seqjax.setting(
        "wer",
        "The validation metric for checkpoint selection and early stopping.",
        choices=("wer", "cer", "loss"),
        section="Validation, checkpoints and logging",
    )
    cell: Any = "gru"
    hidden_size: int = 128
    batch_size: int = 16

    default_layers = 2


class Encoder(nn.Module):
    """Two convolutions along the bands of each step's frames, then the recurrent layers."""

    stack: seqjax.Stack
    vocab_size: int
    config: Config

    @nn.compact
    def __call__(self, frames: Any, steps: Any, carry: Any = None, deterministic: bool = True) -> Any:
        """From frames `[B, T, F]` and each row's real steps, to the carry and logits `[B, steps, V]`."""
        config, (rows, count, bands) = self.config, frames.shape
        dropout, size = nn.Dropout(config.dropout, deterministic=deterministic), config.subsampling
        frames = jnp.pad(frames, [(0, 0), (0, (width := -(-count // size)) * size - count), (0, 0)])
        x = frames.reshape(rows, width, size, bands).swapaxes(2, 3)
        for stride in (4, 2):
            # Each window is two strides wide. On a CPU, one GEMM trains faster than XLA's convolution.
            x = jnp.pad(x, [(0, 0), (0, 0), (0, -x.shape[2] % stride), (0, 0)])
            x = x.reshape(rows, width, x.shape[2] // stride, stride * x.shape[3])
            x = nn.relu(nn.Dense(CHANNELS)(jnp.concatenate([x[:, :, :-1], x[:, :, 1:]], -1)))
        x = nn.LayerNorm()(nn.Dense(config.hidden_size)(jax.lax.collapse(x, 2)))
        options = {"lengths": steps, "deterministic": deterministic, "implementation": config.implementation}
        carry, states = Recurrent(self.stack, name="recurrent")(dropout(x), carry, **options)
        return carry, nn.Dense(self.vocab_size, name="output")(dropout(states))


def normalised(frames: Any, level: Any) -> jax.Array:
    """Relative to `level`, that of the loudest band, so that the recording's volume makes no difference."""
    return jnp.maximum(3 + (frames - level[..., None]) / 3, SILENCE)  # Speech is then about 0 ± 1.


def collapsed(path: Iterable[int], blank: int, before: int) -> list[int]:
    """CTC's tokens, from each step's likeliest: repeats are merged, and blanks are dropped."""
    return [now for last, now in itertools.pairwise([before, *path]) if now not in (last, blank)]


class TrainedModel(table.TrainedModel):
    noun = "a transcriber"
    evaluate_settings, predict_settings = (Format,), (Format,)

    def stream(self, pieces: Iterable[ArrayLike], sample_rate: int) -> Iterator[str]:
        """The transcript so far, after each piece of samples and at the end, when it is that of `predict`."""
        if not self.model.stack.is_causal:
            raise seqjax.UsageError(
                "this model reads ahead, so it cannot stream. Train it with --nobidirectional"
            )
        return self._stream(audio.stream_log_mel(pieces, sample_rate))

    def signature(self) -> Signature:
        def function(batch: Any, carry: Any = None) -> Any:
            after, (logits, steps) = self.task.advance(self.params, batch, carry)
            outputs = {"logits": logits, "steps": steps}
            return (after, outputs) if carry else outputs

        example = {"frames": np.zeros((1, 1, audio.MEL_BANDS)), "frames_lengths": np.ones(1, int)}
        return Signature(function, example, self._start, {"blank_id": self.task.tokenizer.end_id})

    def _stream(self, features: Iterator[np.ndarray]) -> Iterator[str]:
        size, blank, tokens = self.config.subsampling, self.task.tokenizer.end_id, list[int]()
        waiting, carry, last = np.zeros((0, audio.MEL_BANDS), np.float32), self._start, blank
        for frames in features:
            waiting = np.concatenate([waiting, frames])
            while steps := min(len(waiting) // size, STREAM_STEPS):
                block, waiting = np.split(waiting, [steps * size])
                block = np.pad(block, [(0, (STREAM_STEPS - steps) * size), (0, 0)])
                batch = {"frames": block[None], "frames_lengths": np.array([steps * size])}
                carry, (logits, _) = self._advance(self.params, batch, carry)
                path = np.asarray(logits)[0, :steps].argmax(-1).tolist()
                tokens, last = tokens + collapsed(path, blank, last), path[-1]
            yield self.task.tokenizer.decode_line(tokens)

    @property
    def _start(self) -> Any:
        """The carry that a stream starts from."""
        if not self.model.stack.is_causal:
            return None
        layers = self.model.stack.initial_carry(self.params["recurrent"]["weights"], (1,))
        return {"level": np.full(1, -np.inf, np.float32), "layers": layers}

    @functools.cached_property
    def _advance(self) -> Any:
        return jax.jit(seqjax.mixed_precision(self.config.dtype)(self.task.advance))


@dataclasses.dataclass(frozen=True, eq=False)
class Task(table.Task):
    """A batch has the log-mel `frames`, the tokens of the `text`, their lengths, and the `fewest_steps`."""

    config: Config = Config()

    command, trained_class = "train_transcriber", TrainedModel
    inputs, output, file_kinds = ("audio",), "text", {"audio": audio.RECORDING}
    model_settings = ("tokenizer", "vocab_size", "subsampling", "bidirectional")
    reported_metrics = ("wer", "cer", "loss")
    metric_needs = {"wer": "jiwer", "cer": "jiwer"}  # noqa: RUF012
    default_epochs, default_batches, default_learning_rate = 200, (1500, 10_000), 0.003

    @classmethod
    def comparison_basis(cls, run: Any, metric: str) -> dict[str, Any]:
        return {"tokens": run.file("tokenizer.json")} if metric == "loss" else {}

    def selection_metric(self, metrics: Any) -> float:
        """Error rates often tie, so the loss breaks ties."""
        return metrics[self.config.select_by] + 1e-9 * metrics["loss"]

    def configure(self, rows: table.Rows) -> Config:
        return self.config.or_else(vocab_size=500 if self.config.tokenizer == "bpe" else 10_000)

    def make_assets(self, rows: table.Rows) -> dict[str, str]:
        kind, size = self.config.tokenizer, self.config.vocab_size or 0
        return {"tokenizer.json": Tokenizer.train_on_lines(kind, rows.lines("text"), size).to_json()}

    def make_facts(self, rows: table.Rows) -> dict[str, Any]:
        tokens = np.concatenate([line[:-1] for line in self.tokenizer.encode_lines(rows.lines("text"))])
        rows.check_known(float(np.mean(tokens == self.tokenizer.unknown_id)), "tokens")
        return {}

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """Its `end_id` is in no transcript, and serves as CTC's blank."""
        return Tokenizer.from_json(self.config.tokenizer, self.assets["tokenizer.json"])

    def encode(self, rows: table.Rows) -> dict[str, Any]:
        frames = rows.read_files("audio", audio.read_log_mel, key="log-mel 1")
        if "text" not in rows:
            return {"frames": frames}
        texts, steps = rows.lines("text"), frames.lengths // self.config.subsampling
        tokens = [line[line != self.tokenizer.end_id] for line in self.tokenizer.encode_lines(texts)]
        # A token that is repeated needs a blank between.
        fewest = np.array([len(each) + np.sum(each[1:] == each[:-1]) for each in tokens], np.int32)
        for row, text in enumerate(texts):
            seconds = int(frames.lengths[row]) / audio.FRAMES_PER_SECOND
            is_speakable = len(text) <= MAX_CHARACTERS_PER_SECOND * seconds
            if fewest[row] > steps[row] or not is_speakable:
                advice = f". CTC needs {fewest[row]:,} steps, and has {steps[row]:,}. Lower --subsampling"
                raise rows.error(
                    row,
                    f"the transcript, of {len(text):,} characters, is too long for its recording, "
                    f"{rows.cells('audio')[row]!r}, of {seconds:.2f} seconds{advice * is_speakable}",
                )
        return {"frames": frames, "text": table.Ragged.of(tokens), "fewest_steps": fewest}

    def make_model(self) -> Encoder:
        config, cells = self.config, self.config.make_cells()
        layers = [seqjax.Bidirectional(cell) for cell in cells] if config.bidirectional else cells
        return Encoder(config.make_stack(layers, config.dropout), self.tokenizer.vocab_size, config)

    def init(self, key: jax.Array) -> Any:
        return self.model.init(key, jnp.zeros((1, 1, audio.MEL_BANDS)), jnp.ones(1, int))["params"]

    def predict(self, params: Any, batch: Any, key: jax.Array | None = None) -> tuple[jax.Array, jax.Array]:
        """The logits `[B, steps, V]`, and each row's real steps."""
        return self.advance(params, batch, None, key)[1]

    def advance(self, params: Any, batch: Any, carry: Any, key: jax.Array | None = None) -> Any:
        """A stream's next carry, and what `predict` gives."""
        config, frames, lengths = self.config, batch["frames"].astype(jnp.float32), batch["frames_lengths"]
        peaks = jnp.where(jnp.arange(frames.shape[1])[None] < lengths[:, None], frames.max(2), -jnp.inf)
        # A stream knows only the loudest sound so far.
        levels = jax.lax.cummax(peaks, 1) if self.model.stack.is_causal else peaks.max(1)[:, None]
        levels = jnp.maximum(levels, carry["level"][:, None]) if carry else levels
        frames = normalised(frames, levels)
        if key is not None:
            warp_key, filter_key, mask_key, key = jax.random.split(key, 4)
            amounts = {"tempo": config.tempo_perturbation, "pitch": config.frequency_warping}
            frames, lengths = audio.warp(
                warp_key, frames, lengths, batch["fewest_steps"] * config.subsampling, **amounts
            )
            frames = audio.low_pass(filter_key, frames, config.low_pass_share, SILENCE)
            frames = audio.spec_augment(mask_key, frames, lengths) if config.spec_augment else frames
        steps = lengths // config.subsampling
        layers, logits = self.bound(params, key)(frames, steps, carry and carry["layers"], key is None)
        return {"level": levels[:, -1], "layers": layers}, (logits, steps)

    def row_weights(self, batch: Any) -> Any:
        return batch["text_lengths"]

    def loss(self, params: Any, batch: Any, key: jax.Array | None) -> Any:
        """Nats a token."""
        return self.ctc(batch, *self.predict(params, batch, key)) / jnp.maximum(batch["text_lengths"], 1)

    def ctc(self, batch: Any, logits: jax.Array, steps: jax.Array) -> jax.Array:
        def padding(x: Any, lengths: Any) -> jax.Array:
            return (jnp.arange(x.shape[1])[None] >= lengths[:, None]).astype(logits.dtype)

        text, blank = batch["text"], self.tokenizer.end_id
        with jax.default_matmul_precision("highest"):
            return optax.ctc_loss(
                logits, padding(logits, steps), text, padding(text, batch["text_lengths"]), blank_id=blank
            )

    def best_paths(self, params: Any, batch: Any) -> dict[str, jax.Array]:
        logits, steps = self.predict(params, batch)
        nats = {"nats": self.ctc(batch, logits, steps)} if "text" in batch else {}
        return {"path": logits.argmax(-1), "steps": steps} | nats

    def transcript(self, found: Any) -> str:
        blank = self.tokenizer.end_id
        return self.tokenizer.decode_line(collapsed(found["path"][: found["steps"]].tolist(), blank, blank))

    def answer(self, params: Any, split: table.Split) -> list[dict[str, Any]]:
        return [{"text": self.transcript(row)} for row in self.map_rows(self.best_paths, params, split)]

    def evaluate(self, params: Any, state: Any, split: table.Split) -> dict[str, Any]:
        import jiwer

        found = self.map_rows(self.best_paths, params, split)
        texts = split.rows.lines("text"), list(map(self.transcript, found))
        loss = sum(float(row["nats"]) for row in found) / max(1, split.arrays["text"].lengths.sum())
        return {"loss": float(loss), "wer": jiwer.wer(*texts), "cer": jiwer.cer(*texts)}


train, load = Task.train, Task.load
