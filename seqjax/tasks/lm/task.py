"""Training a language model."""

import dataclasses
import functools
import logging
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from seqjax.cells.base import Carry, Params
from seqjax.data.batching import LazyRows
from seqjax.data.text.documents import Documents
from seqjax.data.text.tokenizer import TokenizedText
from seqjax.data.text.windows import TrainingBatch, TrainingWindows
from seqjax.errors import UsageError
from seqjax.models.language_model import LanguageModel, corrupt
from seqjax.models.ngram import KneserNey
from seqjax.tasks.base import BuiltInTask
from seqjax.tasks.lm import data, scoring
from seqjax.tasks.lm.config import COMMAND, Config
from seqjax.tasks.lm.inference import Inputs, TrainedModel
from seqjax.tasks.lm.preview import preview
from seqjax.tasks.lm.speed import generated_tokens_per_second
from seqjax.training.metrics import Metrics
from seqjax.training.migration.text import charges_for_unknown
from seqjax.training.objective import Override
from seqjax.training.run_directory import RunDirectory

_log = logging.getLogger(__name__)

_MAX_VALIDATION_TOKENS = 2**20
_MAX_VALIDATION_STREAMS = 32
_MIN_VALIDATION_STREAM_LENGTH = 2048
_MAX_TOKENS_COUNTED = 2**22


@dataclasses.dataclass(frozen=True, eq=False)
class Task(BuiltInTask):
    """Predicting tokens. The preprocessor is the tokeniser.

    A batch has the token ids `inputs` and `targets`, of shape `[B, T]`. `continues` says whether its rows go
    on from those of the last batch, and `resets` is `None` or true where a document starts. `read_window`
    heeds both. Scores are always of cross-entropy.

    A subclass's loss gets masking, output dropout and the penalties through `read_window`, unless it applies
    them itself. With masking, `targets` and the states are then those of the masked positions alone.

    `make_model` may give a `LanguageModel` with another `reader`, or any Flax module with its public methods
    and `vocab_size`.
    """

    config: Config = Config()

    command, trained_class = COMMAND, TrainedModel
    reported_metrics = ("loss", "perplexity", "bits_per_character")
    metric_if_varied = dict.fromkeys(("tokenizer", "vocab_size"), "bits_per_character")
    read_data = staticmethod(data.read_data)

    @classmethod
    def comparison_basis(cls, run: Any, metric: str) -> dict[str, Any]:
        """A masked model's figures are no code lengths, so spelling does not put them on one scale."""
        objective, repeats = run.settings["objective"], run.record["pinned"].get("repeats_text", False)
        masked = cls.likelihood_basis(run, "loss") if objective == "masked" else {}
        return {"objective": objective, "repeated text": repeats} | cls.likelihood_basis(run, metric) | masked

    def restore(self, run: RunDirectory) -> Self:
        return dataclasses.replace(self, preprocessor=data.stored_tokenizer(run, self.config))

    def files(self) -> dict[str, str]:
        return {data.TOKENIZER_FILE: self.preprocessor.to_json()}

    def default_config(self) -> Config:
        tokens, validated = len(self.splits["train"].tokens), len(self.splits["valid"].tokens)
        parameters = sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(self.init, jax.random.key(0))))
        config = self.config.with_training_defaults(
            parameters, tokens, min(_MAX_VALIDATION_TOKENS, validated)
        )
        assert config.steps
        epochs = config.steps * config.accumulation_steps / max(1, tokens // self.count_tokens(0))
        _log.info(
            f"A vocabulary of {self.preprocessor.vocab_size:,}; {config.steps:,} steps ({epochs:,.2f} "
            f"epochs) {config.describe_rate()} with dropout {config.dropout:g}."
        )
        return config

    @functools.cached_property
    def windows(self) -> TrainingWindows:
        config, text = self.config, self.splits["train"]
        settings = config.batch_size, config.sequence_length, config.seed, config.shift_windows
        return TrainingWindows(text.tokens, *settings, text.start_id, text.starts)

    def batch(self, index: int) -> LazyRows:
        return LazyRows(self.config.batch_size, functools.partial(self.windows.batch, index))

    def count_tokens(self, index: int) -> int:
        return self.config.batch_size * self.config.sequence_length

    def make_model(self) -> LanguageModel:
        return self.config.make_model(self.preprocessor.vocab_size)

    def init(self, key: jax.Array) -> Params:
        return self.config.init_params(self.model, key)

    def initial_carry(self, params: Params, batch_size: int) -> Carry:
        """A masked model reads each window by itself."""
        return None if self.config.objective == "masked" else self.model.initial_carry(params, batch_size)

    def warm_start(self, params: Params, state: Any) -> tuple[Params, Any]:
        """A new model starts as a unigram model, which small steps would take long to reach."""
        if self.config.init_from or self.config.init == "uniform" or "output_bias" not in params:
            return super().warm_start(params, state)
        counts = np.bincount(self.windows.tokens[:_MAX_TOKENS_COUNTED], minlength=self.model.vocab_size)
        logs = np.log(counts + 1.0)
        return params | {"output_bias": (logs - logs.mean()).astype(np.float32)}, state

    @property
    def takes_steps(self) -> bool:
        return self.config.model != "ngram"

    def fit(self) -> tuple[dict[str, Any], None]:
        model = KneserNey.fit(self.splits["train"].tokens, self.preprocessor.vocab_size, self.config.order)
        return model.arrays(), None

    def predict(self, params: Params, inputs: Any, carry: Carry | None = None) -> tuple[Carry, jax.Array]:
        """The last carry and logits `[..., T, V]`, from `Inputs` or tokens `[..., T]`."""
        inputs = inputs if isinstance(inputs, Inputs) else self._as_inputs(jnp.asarray(inputs))
        model, tokens, resets = self.bound(params), inputs.tokens, inputs.resets
        tokens = tokens if resets is None else jnp.where(resets, self.preprocessor.start_id, tokens)
        carry, states = model.hidden_states(tokens, carry, lengths=inputs.lengths, resets=resets)
        return carry, model.logits(states)

    def read_window(self, model: Any, batch: TrainingBatch, carry: Carry) -> tuple[Carry, jax.Array]:
        """The next carry, and the states `[B, T, features]`, by a model from `bound`."""
        if carry is not None:
            initial = self.initial_carry(model.variables["params"], len(batch.inputs))
            carry = jax.tree.map(lambda old, new: jnp.where(batch.continues, old, new), carry, initial)
        deterministic = not model.has_rng("dropout")
        last, states = model.hidden_states(
            batch.inputs, carry, deterministic=deterministic, resets=batch.resets
        )
        return None if carry is None else last, self._finish(model, states)

    def loss(self, params: Params, batch: Any, key: jax.Array | None, carry: Carry) -> Any:
        """Each row's nats a token, for a subclass to build on. It holds all the logits."""
        model = self.bound(params, key)
        carry, states = self.read_window(model, batch, carry)
        nats = optax.softmax_cross_entropy_with_integer_labels(model.logits(states), batch.targets)
        return nats.mean(-1), {}, carry

    def batch_loss(
        self, params: Params, batch: Any, key: jax.Array | None, weights: Any, carry: Carry
    ) -> Any:
        """The "loss" that is logged leaves the penalties out, so that it compares with validation's."""
        positions = None
        if self.config.objective == "masked":
            batch, key, positions = self._masked(batch, key)
        model = self.bound(params, key)
        carry, states = self.read_window(model, batch, carry)
        loss, penalty = model.training_loss(
            states, batch.targets, weights, positions, deterministic=key is None, resets=batch.resets
        )
        is_penalised = self.config.activation_penalty or self.config.temporal_penalty
        return loss + penalty, {"loss": loss, "penalty": penalty} if is_penalised else {}, carry

    def evaluate(self, params: Params, state: Any, split: TokenizedText, streams: int = 1) -> Metrics:
        if not self.takes_steps:
            is_training = self.prepared and split is self.splits["train"]
            text = split.head(_MAX_VALIDATION_TOKENS) if is_training else split
            return scoring.score_ngram(KneserNey.from_arrays(params), text)
        if self.config.objective == "masked":
            return scoring.score_masked(self.model, params, split, self.config.sequence_length)
        return scoring.score_causal(self.model, params, split, streams)

    def validate(self, params: Params, state: Any, step: int) -> tuple[Any, Metrics]:
        text = self.splits["valid"].head(_MAX_VALIDATION_TOKENS)
        streams = min(_MAX_VALIDATION_STREAMS, len(text.tokens) // _MIN_VALIDATION_STREAM_LENGTH)
        return state, self.evaluate(params, state, text, max(1, streams))

    def text_summaries(self, params: Params, state: Any) -> dict[str, str]:
        if self.config.objective == "masked":
            return {}
        return {"sample": preview(self.model, params, self.preprocessor, self._document_ends)}

    def speeds(self, params: Params, state: Any) -> dict[str, float]:
        if not self.config.time_generation:
            return {}
        return {
            "generated_tokens_per_second": generated_tokens_per_second(self.model, params, self.preprocessor)
        }

    @functools.cached_property
    def _document_ends(self) -> tuple[np.ndarray, np.ndarray] | None:
        if not (config := self.config).has_documents:
            return None
        end = self.describe()["documents"]["end"]
        return Documents(config.documents, config.document_separator, end).automaton(self.preprocessor)

    def amend(self, result: dict[str, Any]) -> dict[str, Any]:
        if charges_for_unknown(result["valid"]):
            return result
        return result | {
            name: scoring.from_loss(result[name]["loss"], self.splits[name])
            for name in result.keys() & self.splits
        }

    def _masked(self, batch: TrainingBatch, key: jax.Array | None) -> tuple[TrainingBatch, Any, jax.Array]:
        """The batch with its inputs corrupted, the key for dropout, and the positions to predict."""
        mask_key, key = (jax.random.key(0), None) if key is None else jax.random.split(key)
        tokens: Any = batch.inputs
        inputs, positions = corrupt(mask_key, tokens, self.config.mask_rate, self.model.vocab_size)
        return batch._replace(inputs=inputs, targets=tokens), key, positions  # type: ignore[arg-type]

    def _finish(self, model: Any, states: jax.Array) -> jax.Array:
        """`_around_loss` replaces it."""
        return states

    def _around_loss(
        self, own: Override, params: Params, batch: Any, key: jax.Array | None, weights: Any
    ) -> tuple[Any, ...]:
        config, positions, penalties = self.config, None, []
        rates = config.regularizers()
        for name in ("output_dropout", "activation_penalty", "temporal_penalty"):
            if (rate := getattr(rates, name)) and not own.ignores(name, rate / 2):
                rates = dataclasses.replace(rates, **dict[str, Any]({name: 0.0}))
        if config.objective == "masked" and own.ignores("mask_rate", 1.0 if config.mask_rate < 0.5 else 0.01):
            batch, key, positions = self._masked(batch, key)
            batch = batch._replace(targets=jnp.take_along_axis(batch.targets, positions, -1))

        def finish(model: Any, states: jax.Array) -> jax.Array:
            dropped = states
            if rates.output_dropout and model.has_rng("dropout"):
                dropped = rates.drop_features(model.make_rng("dropout"), states, rates.output_dropout)
            penalties.append(rates.penalty(states, dropped, weights, batch.resets))
            return dropped if positions is None else jnp.take_along_axis(dropped, positions[..., None], -2)

        try:
            loss, metrics, *rest = own.call(batch, key, weights, _finish=finish)
        finally:  # Its other faults have shown in `ignores`.
            if positions is not None and not penalties:
                raise UsageError(
                    f"--objective=masked: the loss of {type(self).__name__} would see its targets. Have it "
                    "get its states from self.read_window"
                )
        if not (penalties and (rates.activation_penalty or rates.temporal_penalty)):
            return loss, metrics, *rest
        penalty = sum(penalties) / len(penalties)
        return loss + penalty, {"loss": loss, "penalty": penalty} | metrics, *rest

    def _as_inputs(self, tokens: jax.Array) -> Inputs:
        if self.config.objective != "masked":
            return Inputs(tokens, None)
        # It reads backwards too, so it must start at the line break that ends each text.
        steps = jax.lax.broadcasted_iota(np.int32, tokens.shape, tokens.ndim - 1)
        last = steps.max(-1, where=tokens != self.preprocessor.start_id, initial=0)
        return Inputs(tokens, (last + 2).clip(max=tokens.shape[-1]))
