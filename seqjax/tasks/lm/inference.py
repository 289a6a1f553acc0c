"""A trained language model, loaded from its run directory."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np

from seqjax import memory
from seqjax.cells.base import Carry, Params
from seqjax.data.io.row_settings import FileFormat
from seqjax.data.text.corpus import with_lf_line_ends
from seqjax.data.text.documents import Documents, tokenize_documents
from seqjax.data.text.endings import Ending
from seqjax.data.text.splits import new_text
from seqjax.data.text.strings import read_files_or_strings, strings_of
from seqjax.data.text.tokenizer import Tokenizer
from seqjax.errors import UsageError
from seqjax.interop import Signature
from seqjax.models.backbones import RecurrentBackbone
from seqjax.models.language_model import LanguageModel
from seqjax.models.ngram import KneserNey
from seqjax.models.probe import ProbeInputs
from seqjax.models.recurrent_inputs import recurrent_inputs
from seqjax.models.sampling import SamplingConfig
from seqjax.tasks.base import BuiltInModel
from seqjax.tasks.lm import dynamic as dynamic_evaluation
from seqjax.tasks.lm import fill_mask, generation, line_scores, output
from seqjax.tasks.lm.dynamic import DynamicConfig, Switch
from seqjax.training.metrics import Metrics

_Encoding = Annotated[FileFormat, "encoding"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Inputs:
    """A padded batch."""

    tokens: Any  # [..., T]
    lengths: Any  # [...]: how many of each row's tokens are read
    resets: Any = None  # [..., T]: the last token of each document, in whose place the next one starts


jax.export.register_pytree_node_serialization(
    Inputs,
    serialized_name=f"{__name__}.Inputs",
    serialize_auxdata=lambda _: b"",
    deserialize_auxdata=lambda _: (),
)


class TrainedModel(BuiltInModel):
    noun, formats = "a language model", ("text", "jsonl")

    @property
    def tokenizer(self) -> Tokenizer:
        return self.task.preprocessor

    @functools.cached_property
    def model(self) -> Any:
        return self.task.model if self.task.takes_steps else KneserNey.from_arrays(self.params)

    @functools.cached_property
    def documents(self) -> Documents | None:
        """Those between which the run resets its state."""
        if not (config := self.config).has_documents:
            return None
        end = self.run.existing_record()["documents"]["end"]
        return Documents(config.documents, config.document_separator, end)

    def evaluate(
        self, files: Any, encoding: str = "utf-8", *, dynamic: DynamicConfig | None = None
    ) -> Metrics:
        """Scores files, or text in memory. `dynamic` adds the scores of dynamic evaluation."""
        if dynamic and (self.is_masked or isinstance(self.model, KneserNey)):
            raise UsageError("--dynamic needs a neural model that predicts each next token")
        record, given = self.run.existing_record(), read_files_or_strings("the text", files, encoding)
        fingerprint = [Ending(*each) for each in record["training_fingerprint"]]
        given = self.documents.marked(given) if self.documents else given
        tokenize = tokenize_documents if self.documents else Tokenizer.tokenize
        text = tokenize(self.tokenizer, new_text(given, fingerprint, record["data_sha256"]["train"]))
        counts = {"tokens": len(text.tokens), "unknown_tokens": text.unknown_tokens}
        adapted = dynamic_evaluation.score(self.model, self.params, text, dynamic) if dynamic else {}
        static = self.task.evaluate(self.params, self.state, text)
        adapted.pop("unknown_share", None)
        return static | counts | {f"dynamic_{name}": value for name, value in adapted.items()}

    def score(self, text: Any, *, end_of_line: bool | None = None, per_token: bool = False) -> Any:
        """A line's log-probability, in the dict that `seqjax score` writes, or a list of them for many lines.

        The keywords are the flags of that command.
        """
        lines = [line.replace("\r\n", "\n").removesuffix("\n") for line in strings_of("the text", text)]
        end_of_line = self._saw_line_breaks if end_of_line is None else end_of_line
        scores = line_scores.score_lines(self, lines, end_of_line, per_token)
        return scores[0] if isinstance(text, str) else scores

    def generate(self, prompt: Any = "", sampling: SamplingConfig | None = None) -> Any:
        """A list of samples, each of which starts with `prompt`. For many prompts, a list of such lists."""
        sampling = sampling or SamplingConfig()
        texts = [each["prompt"] + each["continuation"] for each in self.continuations(prompt, sampling)]
        count = sampling.num_samples
        return (
            texts if isinstance(prompt, str) else [texts[n : n + count] for n in range(0, len(texts), count)]
        )

    def continuations(self, prompts: Any, sampling: SamplingConfig | None = None) -> Iterator[dict[str, Any]]:
        """Each sample as it is drawn, in the dict that `seqjax generate --output_format=jsonl` writes."""
        if self.is_masked:
            raise UsageError("a masked language model does not continue a text; predict fills in its masks")
        return generation.continuations(self, strings_of("the prompt", prompts), sampling or SamplingConfig())

    def predict(self, line: Any, mask_token: str = fill_mask.MASK_TOKEN, candidates: int = 5) -> Any:
        """Fills in each `mask_token` of a line or, unless the model is masked, adds the next token.

        It gives a `Prediction`, or a list of them for a list or a column of lines.
        """
        if not isinstance(line, str):
            return [self.predict(each, mask_token, candidates) for each in strings_of("the text", line)]
        if self.is_masked:
            return fill_mask.fill(line, mask_token, self.tokenizer, self._probabilities, candidates)
        if mask_token in line:
            raise UsageError(
                f"{mask_token} is in the input, and only an --objective=masked run fills in masks"
            )
        return fill_mask.extend(
            line, self.document_ids(line)[-1], self.tokenizer, self._probabilities, candidates
        )

    def states(self, line: str, mask_token: str = fill_mask.MASK_TOKEN) -> tuple[list[str], np.ndarray]:
        """The tokens of a line, and the last layer's output `[tokens, features]` on reading each."""
        tokenizer = self.tokenizer
        parts = [fill_mask.encode(line, mask_token, tokenizer)] if self.is_masked else self.document_ids(line)
        tokens = [
            mask_token if index == tokenizer.vocab_size else tokenizer.decode_token(index)
            for index in np.concatenate(parts).tolist()
        ]
        return tokens, np.concatenate([self._read(ids)[1 : len(ids) + 1] for ids in parts])

    def evaluate_command(
        self, paths: Sequence[str], files: _Encoding, switch: Switch, dynamic: DynamicConfig
    ) -> Metrics:
        if not switch.dynamic and dynamic != DynamicConfig():
            raise UsageError("the --dynamic_ settings need --dynamic")
        return self.evaluate([*map(Path, paths)], files.encoding, dynamic=dynamic if switch.dynamic else None)

    def predict_command(
        self, path: str, output_format: str, files: _Encoding, options: output.PredictionConfig
    ) -> None:
        if options.states:
            output.write_states(self, path, files.encoding, options.states, options.blank)
        else:
            output.write_predictions(self, path, files.encoding, options, output_format == "jsonl")

    def as_function(self) -> Callable[..., tuple[Carry, jax.Array]]:
        self._neural()
        return super().as_function()

    def encode(self, texts: Sequence[str]) -> Inputs:
        """Each row is a line break and a text. For a masked model, a second line break follows."""
        if isinstance(texts, str):
            raise TypeError("texts is one text; expected a list of them")
        parts = [self.document_ids(with_lf_line_ends(text)) for text in strings_of("texts", texts)]
        rows = list(map(np.concatenate, parts))
        lengths = np.array([1 + len(ids) + self.is_masked for ids in rows], np.int32)
        tokens = np.full((len(rows), lengths.max(initial=1)), self.tokenizer.start_id, np.int32)
        resets = np.zeros(tokens.shape, bool)
        for row, ids in enumerate(rows):
            tokens[row, 1 : 1 + len(ids)] = ids
            resets[row, np.cumsum([*map(len, parts[row])])[:-1]] = True
        return Inputs(tokens, lengths, resets if self.documents else None)

    def signature(self) -> Signature:
        def function(given: dict[str, jax.Array], carry: Carry = None) -> Any:
            carry, logits = self.as_function()(self.params, Inputs(**given), carry)
            return {"logits": logits} if self.is_masked else (carry, {"logits": logits})

        example = {"tokens": np.zeros((1, 1), np.int32), "lengths": np.ones(1, np.int32)}
        facts = {"start_id": self.tokenizer.start_id, "unknown_id": self.tokenizer.unknown_id}
        facts |= {"mask_id": self.tokenizer.vocab_size} if self.is_masked else {}
        return Signature(function, example, self.task.initial_carry(self.params, 1), facts)

    def files(self) -> dict[str, str]:
        return self.task.files()

    def token_vectors(self) -> tuple[list[str], np.ndarray]:
        """Each token, and its embedding."""
        self._neural()
        if "embedding" not in self.params:
            raise UsageError('the run\'s model has no parameter named "embedding"')
        return self.tokenizer.tokens(), np.asarray(self.params["embedding"])

    def reads_text(self, path: str) -> bool:
        return True

    def probe_inputs(self, text: str | None, path: str | None = None) -> ProbeInputs:
        """The recurrent layers, on the embeddings of `text`."""
        backbone = getattr(self._neural(), "reader", None)
        if self.config.model != "rnn":
            raise UsageError(
                f"the run has --model={self.config.model}, and so no recurrent layers to look into"
            )
        if text is None:
            raise UsageError("give the text to analyse, with --text or --input")
        parts = self.document_ids(with_lf_line_ends(text))
        ids, resets = np.concatenate(parts)[None], None
        labels = [*map(self.tokenizer.decode_token, ids[0].tolist())]
        if self.documents:  # As in `Inputs`. The end of the last starts nothing to look at.
            ends = np.cumsum([*map(len, filter(len, parts))])[:-1]
            resets = np.isin(np.arange(1, ids.size + 1), ends)[None]
            ids = np.where(resets, self.tokenizer.start_id, ids)
        if not isinstance(backbone, RecurrentBackbone):
            return ProbeInputs(*recurrent_inputs(lambda: self.task.predict(self.params, ids)), labels, resets)
        xs = self.token_vectors()[1][ids]
        return ProbeInputs(backbone.stack, backbone.weights(self.params["reader"]), xs, labels, resets)

    @property
    def is_masked(self) -> bool:
        return self.config.objective == "masked"

    @functools.cached_property
    def _saw_line_breaks(self) -> bool:
        is_known = self.tokenizer.encode("\n")[0] != self.tokenizer.unknown_id
        return bool(is_known) and self.run.existing_record().get("has_line_breaks", True)

    def _neural(self) -> LanguageModel:
        if isinstance(self.model, KneserNey):
            raise UsageError("the run holds an n-gram model, which has no network, embeddings or states")
        return self.model

    def document_ids(self, text: str) -> list[np.ndarray]:
        """The token ids of each document in a text."""
        return (
            self.documents.encode(self.tokenizer, text) if self.documents else [self.tokenizer.encode(text)]
        )

    def _read(self, ids: np.ndarray) -> np.ndarray:
        """The states of a line between two line breaks."""
        length, line_break = len(ids) + 2, self.tokenizer.start_id
        # Padded to a power of two, so that few shapes are compiled.
        room = max(32, 1 << (length - 1).bit_length())
        tokens = np.pad(ids, (1, room - len(ids) - 1), constant_values=line_break)
        return np.asarray(_states(self._neural(), self.params, tokens, length if self.is_masked else None))

    def _probabilities(self, ids: np.ndarray, places: Sequence[int]) -> np.ndarray:
        """Of every token at each of these places in a line."""
        if isinstance(self.model, KneserNey):
            ids = np.insert(ids, 0, self.tokenizer.start_id)
            return np.stack([self.model.distribution(ids[: place + 1]) for place in places])
        if len(places) > 1:
            size = 8 * len(places) * self.tokenizer.vocab_size  # The rows, and then their stack.
            memory.check_fits(size, f"a line with {len(places):,} masks", "their number")
        states = self._read(ids)[np.add(places, self.is_masked)]
        return np.stack([_softmax(self.model, self.params, state) for state in states])


@functools.partial(memory.guarded, what="reading a line", remedy="its length")
@functools.partial(jax.jit, static_argnames="model")
def _states(model: LanguageModel, params: Params, tokens: jax.Array, length: jax.Array | None) -> jax.Array:
    return model.bind({"params": params}).hidden_states(tokens, lengths=length)[1]


@functools.partial(jax.jit, static_argnames="model")
def _softmax(model: LanguageModel, params: Params, state: jax.Array) -> jax.Array:
    return jax.nn.softmax(model.bind({"params": params}).logits(state))
