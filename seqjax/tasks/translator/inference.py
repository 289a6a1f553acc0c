"""A trained translator, loaded from its run directory."""

import itertools
import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.data.holding_out import rows_to_score
from seqjax.data.io.pairs import cleaned, read_sources
from seqjax.data.io.row_settings import FileFormat
from seqjax.data.io.tables import name_of
from seqjax.data.text import bleu
from seqjax.data.text.pairs import Pairs, sources_in_memory
from seqjax.data.text.tokenizer import Tokenizer
from seqjax.decoding import SearchConfig, SearchResult, decode
from seqjax.errors import UsageError
from seqjax.interop import Signature
from seqjax.layers import Stack
from seqjax.models.probe import ProbeInputs
from seqjax.models.recurrent_inputs import recurrent_inputs
from seqjax.models.translator import Inputs, Translator
from seqjax.pictures import save_picture
from seqjax.tasks.base import BuiltInModel, File, Plot, as_sources
from seqjax.tasks.splitting import stored_split_keys
from seqjax.tasks.translator.alignment import Alignment
from seqjax.tasks.translator.config import MAX_LENGTH
from seqjax.tasks.translator.data import Encoded

_log = logging.getLogger(__name__)

_PREDICT_BATCH_SIZE = 1024


class TrainedModel(BuiltInModel):
    noun, formats = "a translator", ("text", "jsonl")

    def evaluate(
        self, files: Any, file_format: FileFormat | None = None, *, search: SearchConfig | None = None
    ) -> dict[str, Any]:
        """Scores two parallel files, tables, or data in memory."""
        pairs = Pairs.read(files, file_format or FileFormat(), self.schema)
        pairs = pairs.take(rows_to_score(stored_split_keys(self.run), pairs.keys(), pairs.name))
        split = Encoded(self.preprocessor.encode(pairs.name, pairs.sources, pairs.targets), pairs)
        if not bleu.has_sacrebleu():
            _log.warning("%s.", bleu.NO_SACREBLEU)
        return self.task.evaluate(self.params, self.state, split, search) | {"examples": len(pairs)}

    def predict(self, sources: Any, *, search: SearchConfig | None = None) -> list[str]:
        """Translates texts, vectors `[D]`, frames `[S, D]` or data in memory. An empty source stays so."""
        return self._translate("the input", sources_in_memory(sources, lambda: self.schema), search)

    def predict_file(
        self, path: File, file_format: FileFormat | None = None, *, search: SearchConfig | None = None
    ) -> Iterator[tuple[Any, str]]:
        """Each line's or row's source and its translation, in order. The path "-" is standard input."""
        (file,) = as_sources(path)
        sources = read_sources(file, file_format or FileFormat(), self.schema)
        while group := list(itertools.islice(sources, _PREDICT_BATCH_SIZE)):
            yield from zip(group, self._translate(name_of(file), group, search), strict=True)

    def alignment(self, source: Any, *, search: SearchConfig | None = None) -> Alignment:
        """Where the top layer attends while it writes each token of its translation."""
        if not self.model.attention:
            raise UsageError("the run has no attention: it was trained with --noattention")
        inputs = self._translated(sources_in_memory([source])[0], search)
        _, weights = jax.jit(lambda params: self.task.bound(params).teacher_forcing(inputs))(self.params)
        source_labels = _labels(self.preprocessor.source, inputs.source[0])
        return Alignment(
            source_labels, _labels(self.preprocessor.target, inputs.target[0]), np.asarray(weights)[0]
        )

    def evaluate_command(
        self, paths: Sequence[str], files: FileFormat, search: SearchConfig
    ) -> dict[str, Any]:
        return self.evaluate(paths, files, search=search)

    def predict_command(
        self, path: str, output_format: str, files: FileFormat, search: SearchConfig, picture: Plot
    ) -> None:
        """A line for each source. The picture is of the attention on the first that is not empty."""
        plot = picture.plot
        for source, text in self.predict_file(path, files, search=search):
            if plot and len(source):
                save_picture(plot, self.alignment(source, search=search).draw(), "seqjax predict --plot")
                plot = None
            row = ({"source": source} if isinstance(source, str) else {}) | {"translation": text}
            print(json.dumps(row, ensure_ascii=False) if output_format == "jsonl" else text, flush=True)
        if plot:
            _log.warning("The input has no source, so there is no picture.")

    def encode(self, pairs: Iterable[tuple[Any, str]]) -> Inputs:
        """Pairs of a source and its target, as one padded batch."""
        if not (rows := list(pairs)) or any(isinstance(row, str) or len(row) != 2 for row in rows):
            raise ValueError("expected one or more pairs of a source and a target")
        sources = sources_in_memory([source for source, _ in rows])
        examples = self.preprocessor.encode("the input", sources, [cleaned(target) for _, target in rows])
        assert examples.targets
        widths = max(1, examples.sources.lengths.max()), examples.targets.lengths.max()
        return examples.inputs(np.arange(len(rows)), *widths)

    def token_vectors(self) -> tuple[list[str], np.ndarray]:
        """Of the target language."""
        if not isinstance(self.model, Translator):
            return super().token_vectors()
        return self.preprocessor.target.tokens(), np.asarray(self.params["target_embedding"])

    def reads_text(self, path: str) -> bool:
        return isinstance(self.preprocessor.source, Tokenizer)

    def signature(self) -> Signature:
        """The whole beam search, with the run's settings."""
        config, source, target = self.config, self.preprocessor.source, self.preprocessor.target
        limits = self.preprocessor.limits(np.arange(MAX_LENGTH + 1), config.max_length)
        options = {"beams": config.beam_size, "length_penalty": config.length_penalty}
        is_text = isinstance(source, Tokenizer)

        def function(given: dict[str, jax.Array]) -> SearchResult:
            xs, lengths = given["source"], given["source_lengths"]
            inputs = Inputs(xs if is_text else source(xs), lengths)
            memory = self.task.bound(self.params).encode(inputs)
            width, own = self.preprocessor.room(xs.shape[1]), jnp.take(limits, lengths, mode="clip")
            return decode(self.model, self.params, memory, own, width=width, **options)

        steps = np.zeros((1, 1), np.int32) if is_text else source.mean[None, None]
        example = {"source": steps, "source_lengths": np.ones(1, np.int32)}
        return Signature(function, example, facts={"end_id": target.end_id})

    def probe_inputs(self, text: str | None, path: str | None = None) -> ProbeInputs:
        """The encoder on `text`, or on a file's first vectors. For a lone vector, the first decoder layer."""
        if text is not None:
            name, source = "the text", cleaned(text)
        elif isinstance(self.preprocessor.source, Tokenizer):
            raise UsageError("give the text to analyse, with --text or --input")
        elif path is None:
            raise UsageError("the run reads vectors. Name a .npz file of them with --input")
        else:
            name, source = path, next(filter(len, read_sources(path, FileFormat(), self.schema)), "")
        steps, bound = self.preprocessor.encode(name, [source]).sources[0], self.task.bound(self.params)
        if not isinstance(self.model, Translator):
            inputs = self.encode([(source, "")])
            return ProbeInputs(*recurrent_inputs(lambda: self.task.predict(self.params, inputs)), [])
        if text is not None or len(steps) > 1:
            xs, weights = np.asarray(bound.embed(steps[None])), self.params["recurrent_encoder"]["weights"]
            return ProbeInputs(
                self.model.encoder_stack, weights, xs, _labels(self.preprocessor.source, steps)
            )
        inputs, weights = self._translated(source, None), (self.params["recurrent_decoder_0"]["weights"],)
        xs = np.asarray(bound.shifted_targets(bound.encode(inputs), inputs.target))
        labels = _labels(self.preprocessor.target, inputs.target[0])
        return ProbeInputs(Stack(self.model.cells[:1]), weights, xs, labels)

    def _translated(self, source: Any, search: SearchConfig | None) -> Inputs:
        """A batch of one source and its translation."""
        examples = self.preprocessor.encode("the input", [source])
        target = np.append(self.task.search(self.params, examples, search)[0], [self.model.end_id])
        return Inputs(
            examples.sources[0][None], examples.sources.lengths, target[None], np.array([len(target)])
        )

    def _translate(self, name: str, sources: list[Any], search: SearchConfig | None) -> list[str]:
        if not sources:
            return []
        examples = self.preprocessor.encode(name, sources)
        found = self.task.search(self.params, examples, search)
        limits = self.preprocessor.limits(examples.sources.lengths, self.config.max_length)
        if unended := sum(len(ids) + 1 == limit for ids, limit in zip(found, limits, strict=True)):
            _log.warning(
                f"{unended:,} translations were stopped at the most tokens that their sources allow."
                if unended > 1
                else "1 translation was stopped at the most tokens that its source allows."
            )
        return [
            self.preprocessor.decode(ids) if len(s) else "" for s, ids in zip(sources, found, strict=True)
        ]


def _labels(side: Any, steps: np.ndarray) -> list[str]:
    """Tokens, or the numbers of frames."""
    if not isinstance(side, Tokenizer):
        return list(map(str, range(len(steps))))
    return ["<eos>" if index == side.start_id else side.decode_token(index) for index in steps.tolist()]
