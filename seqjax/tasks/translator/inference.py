"""A trained translator, loaded from its run directory."""

import dataclasses
import itertools
import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from seqjax.data.batching import Ragged
from seqjax.data.holding_out import rows_to_score
from seqjax.data.io.pairs import cleaned, read_sources
from seqjax.data.io.row_settings import FileFormat
from seqjax.data.io.tables import name_of
from seqjax.data.text.tokenizer import Tokenizer
from seqjax.errors import UsageError
from seqjax.models.probe import ProbeInputs
from seqjax.models.translator import Inputs
from seqjax.pictures import save_png
from seqjax.tasks.base import BuiltInModel, File, Files, Plot, as_sources
from seqjax.tasks.splitting import stored_split_keys
from seqjax.tasks.translator import scoring
from seqjax.tasks.translator.alignment import Alignment
from seqjax.tasks.translator.bleu import NO_SACREBLEU
from seqjax.tasks.translator.config import Config, SearchConfig
from seqjax.tasks.translator.pairs import read_pairs
from seqjax.tasks.translator.preprocessor import Examples

_log = logging.getLogger(__name__)

_PREDICT_BATCH_SIZE = 1024


class TrainedModel(BuiltInModel):
    noun, formats = "a translator", ("text", "jsonl")

    def evaluate(
        self,
        files: Files,
        file_format: FileFormat | None = None,
        *,
        search: SearchConfig | None = None,
    ) -> dict[str, Any]:
        """Scores two parallel files, or tables."""
        pairs, _ = read_pairs(as_sources(files), file_format or FileFormat(), self.schema)
        pairs = pairs.take(rows_to_score(stored_split_keys(self.run), pairs.keys(), pairs.name))
        examples = self.preprocessor.encode(pairs.name, pairs.sources, pairs.targets)
        if not scoring.has_sacrebleu():
            _log.warning("%s.", NO_SACREBLEU)
        config = self._searching(search)
        metrics = scoring.score(self.model, self.params, self.preprocessor, examples, pairs, config)
        return metrics | {"examples": len(pairs)}

    def predict(self, sources: Iterable[Any], *, search: SearchConfig | None = None) -> list[str]:
        """Translates texts, vectors `[D]` or frames `[S, D]`. An empty source gives an empty text."""
        return self._translate("the input", _checked_sources(sources), search)

    def predict_file(
        self,
        path: File,
        file_format: FileFormat | None = None,
        *,
        search: SearchConfig | None = None,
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
        examples, end = self.preprocessor.encode("the input", _checked_sources([source])), self.model.end_id
        (written,) = scoring.search(
            self.model, self.params, self.preprocessor, examples, self._searching(search)
        )
        steps, target = examples.sources[0], np.append(written, [end])
        inputs = Examples(examples.sources, Ragged.of([target])).inputs(
            np.zeros(1, int), len(steps), len(target)
        )
        _, weights = jax.jit(lambda params: self.model.bind({"params": params}).teacher_forcing(inputs))(
            self.params
        )
        return Alignment(
            self._source_labels(steps),
            _token_labels(self.preprocessor.target, target),
            np.asarray(weights)[0],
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
                save_png(plot, self.alignment(source, search=search).draw())
                plot = None
            row = ({"source": source} if isinstance(source, str) else {}) | {"translation": text}
            print(json.dumps(row, ensure_ascii=False) if output_format == "jsonl" else text, flush=True)
        if plot:
            _log.warning("The input has no source, so there is no picture.")

    def encode(self, pairs: Iterable[tuple[Any, str]]) -> Inputs:
        """Pairs of a source and its target, as one padded batch."""
        if not (rows := list(pairs)) or any(isinstance(row, str) or len(row) != 2 for row in rows):
            raise ValueError("expected one or more pairs of a source and a target")
        sources, targets = zip(*rows, strict=True)
        examples = self.preprocessor.encode(
            "the input", _checked_sources(sources), list(map(cleaned, targets))
        )
        assert examples.targets
        widths = max(1, examples.sources.lengths.max()), examples.targets.lengths.max()
        return examples.inputs(np.arange(len(rows)), *widths)

    def token_vectors(self) -> tuple[list[str], np.ndarray]:
        """Of the target language."""
        return self.preprocessor.target.tokens(), np.asarray(self.params["target_embedding"])

    def probe_inputs(self, text: str | None) -> ProbeInputs:
        """The encoder, on `text`."""
        if text is None:
            raise UsageError("give the text to analyse, with --text or --input")
        tokens = self.preprocessor.encode("the text", [cleaned(text)]).sources[0]
        xs = np.asarray(self.model.bind({"params": self.params}).embed(tokens[None]))
        weights = self.params["recurrent_encoder"]["weights"]
        return ProbeInputs(self.model.encoder_stack, weights, xs, self._source_labels(tokens))

    def _searching(self, search: SearchConfig | None) -> Config:
        given = (search or SearchConfig()).as_dict()
        return dataclasses.replace(self.config, **{k: v for k, v in given.items() if v is not None})

    def _translate(self, name: str, sources: list[Any], search: SearchConfig | None) -> list[str]:
        if not sources:
            return []
        examples, config = self.preprocessor.encode(name, sources), self._searching(search)
        found = scoring.search(self.model, self.params, self.preprocessor, examples, config)
        limits = self.preprocessor.limits(examples.sources.lengths, config.max_length)
        if unended := sum(len(ids) + 1 == limit for ids, limit in zip(found, limits, strict=True)):
            _log.warning(
                f"{unended:,} translations were stopped at the most tokens that their sources allow."
            )
        return [
            self.preprocessor.decode(ids) if len(s) else "" for s, ids in zip(sources, found, strict=True)
        ]

    def _source_labels(self, steps: np.ndarray) -> list[str]:
        if isinstance(self.preprocessor.source, Tokenizer):
            return _token_labels(self.preprocessor.source, steps)
        return [str(index) for index in range(len(steps))]


def _token_labels(tokenizer: Tokenizer, ids: np.ndarray) -> list[str]:
    return [
        "<eos>" if index == tokenizer.start_id else tokenizer.decode_token(index) for index in ids.tolist()
    ]


def _checked_sources(sources: Iterable[Any]) -> list[Any]:
    if isinstance(sources, str):
        raise TypeError("sources is one text; expected a list of them")
    rows = [
        cleaned(row) if isinstance(row, str) else np.atleast_2d(np.asarray(row, float)) for row in sources
    ]
    for index, row in enumerate(rows):
        if not isinstance(row, str) and not (row.ndim == 2 and np.isfinite(row).all()):
            raise ValueError(f"sources[{index}] is neither a text nor finite numbers of shape [D] or [S, D]")
    return rows
