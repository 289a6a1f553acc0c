"""Each line's log-probability, with a charge for its unknown tokens."""

import csv
import dataclasses
import itertools
import logging
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from seqjax.data.text.tokenizer import Tokenizer
from seqjax.errors import UsageError, shortened
from seqjax.models.ngram import KneserNey
from seqjax.settings import Settings, setting
from seqjax.spreadsheets import as_text
from seqjax.tasks.lm import likelihood
from seqjax.tasks.lm.lines import json_line

if TYPE_CHECKING:
    from seqjax.tasks.lm.inference import TrainedModel

# The line is read once for each of its tokens.
_MAX_MASKED_TOKENS = 4000

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScoreConfig(Settings):
    end_of_line: bool | None = setting(
        None,
        "Count the line break that ends each line, as whole sentences need. With --noend_of_line a line is "
        "scored as a prefix. Default: count it if the training text had line breaks.",
    )
    per_token: bool = setting(False, "Also give each token's text, offsets and log-probability.")


def score_lines(
    trained: "TrainedModel", lines: Sequence[str], end_of_line: bool, per_token: bool
) -> list[dict[str, Any]]:
    tokenizer, name, spelling = trained.tokenizer, _name(trained), trained.tokenizer.spelling("")
    texts = [line + "\n" * end_of_line for line in lines]
    encoded, scores = tokenizer.encode_each(texts), []
    found = _log_probabilities(trained, texts, encoded)
    for line, text, ids, logs in zip(lines, texts, encoded, found, strict=True):
        unknown = np.flatnonzero(ids == tokenizer.unknown_id).tolist()
        tokens = _tokens(tokenizer, text) if per_token or unknown else []
        costs = np.zeros(len(ids))
        for index in unknown:
            costs[index] = spelling.nats_of(tokens[index][1])
        logs = logs - costs
        score = {
            "text": line,
            name: float(logs.sum()),
            "tokens": len(ids),
            "unknown_tokens": int(np.count_nonzero(costs)),
            "spelling": float(costs.sum()),
        }
        if per_token:
            score["per_token"] = [
                {"token": token, "start": start, "end": start + len(token), name: log, "spelling": cost}
                for (start, token), log, cost in zip(tokens, logs.tolist(), costs.tolist(), strict=True)
            ]
        scores.append(score)
    return scores


def write_scores(
    trained: "TrainedModel", blocks: Iterable[list[str]], config: ScoreConfig, output_format: str
) -> None:
    name, unknown, numbers = _name(trained), 0, itertools.count(1)
    if config.per_token:
        columns = ["token", "start", "end", name, "spelling"]
    else:
        columns = ["text", name, "tokens", "unknown_tokens", "spelling"]
    table = csv.writer(sys.stdout, lineterminator="\n")
    for block in blocks:
        for score, number in zip(trained.score(block, **config.as_dict()), numbers, strict=False):
            unknown += score["unknown_tokens"]
            rows = score.get("per_token", [score])
            if output_format == "jsonl":
                print(json_line(score))
            elif output_format == "text":
                print(*(row[name] for row in rows))
            else:
                table.writerows([["line", *columns]] * (number == 1))
                for text, *figures in ([*map(row.get, columns)] for row in rows):
                    # One character is no formula, and a token must match its offsets.
                    table.writerow([number, as_text(text) if text[1:] else text, *figures])
        sys.stdout.flush()
    if unknown:
        _log.warning(
            f"{unknown:,} of the input's tokens are not in the vocabulary, and pay for their spelling."
        )


def _name(trained: "TrainedModel") -> str:
    return "pseudo_log_likelihood" if trained.is_masked else "log_probability"


def _log_probabilities(
    trained: "TrainedModel", texts: Sequence[str], encoded: Sequence[np.ndarray]
) -> Iterable[np.ndarray]:
    """Of each text's tokens."""
    model, start_id = trained.model, trained.tokenizer.start_id
    if isinstance(model, KneserNey):
        return likelihood.ngram(model, encoded, start_id)
    if trained.is_masked:
        for text, ids in zip(texts, encoded, strict=True):
            if len(ids) > _MAX_MASKED_TOKENS:
                raise UsageError(
                    f"the line {shortened(text)} has {len(ids):,} tokens. A masked model reads a line once "
                    f"for each, and its limit is {_MAX_MASKED_TOKENS:,}"
                )
        return likelihood.masked(model, trained.params, encoded, start_id)
    # Most lines are one document, and looking for ends takes longer than scoring them.
    end = trained.documents and (trained.documents.separator or "\n")
    parts = [
        trained.document_ids(text) if end and end in text[:-1] else [ids]
        for text, ids in zip(texts, encoded, strict=True)
    ]
    found = iter(likelihood.causal(model, trained.params, [*itertools.chain(*parts)], start_id))
    return (np.concatenate([next(found) for _ in documents]) for documents in parts)


def _tokens(tokenizer: Tokenizer, text: str) -> list[tuple[int, str]]:
    """Where each starts, and its text. A character that several subwords share goes with the last."""
    starts = [start for part in tokenizer.offsets([text]) for start in part.tolist()]
    pieces = (text[start:end] for start, end in itertools.pairwise([*starts, len(text)]))
    if tokenizer.kind == "word":
        pieces = (piece.rstrip() or "\n" for piece in pieces)
    return list(zip(starts, pieces, strict=True))
