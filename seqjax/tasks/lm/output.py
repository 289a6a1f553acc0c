"""A language model's predictions for a file, a line at a time."""

import dataclasses
import logging
import sys
from typing import TYPE_CHECKING

import numpy as np

from seqjax import memory
from seqjax.outputs import check_output, save_npz
from seqjax.settings import Section, Settings, setting
from seqjax.strict_json import to_json
from seqjax.tasks.lm.fill_mask import MASK_TOKEN
from seqjax.tasks.lm.lines import json_line, lines_of

if TYPE_CHECKING:
    from seqjax.tasks.lm.inference import TrainedModel

_STATES_WRITER = "seqjax predict --states"

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PredictionConfig(Settings):
    blank: str = setting(
        MASK_TOKEN,
        "The mask token in the input, which a masked language model fills in.",
        required=True,
        section=Section.DECODING,
    )
    candidates: int = setting(
        5, "Top-k tokens that a language model lists for each prediction, in jsonl.", at_least=1
    )
    states: str | None = setting(
        None,
        "Write a language model's hidden state at each token to this .npz file, in place of predictions.",
        is_path=True,
    )


def write_predictions(
    model: "TrainedModel", path: str, encoding: str, config: PredictionConfig, as_json: bool
) -> None:
    guessed, unknown = False, 0
    for line in lines_of(path, encoding):
        prediction = model.predict(line, config.blank, config.candidates)
        guessed = guessed or bool(prediction.candidates)
        unknown += model.tokenizer.spelling(line.replace(config.blank, "")).unknown_tokens
        candidates = [[{"token": t, "probability": p} for t, p in each] for each in prediction.candidates]
        row = {"text": prediction.text, "candidates": candidates}
        print(json_line(row) if as_json else prediction.text, flush=True)
    if unknown:
        _log.warning("%s of the input's tokens are not in the vocabulary.", f"{unknown:,}")
    if not guessed and model.is_masked:
        _log.warning("No line holds %s. If the mask token is another, give --blank.", config.blank)


def write_states(model: "TrainedModel", path: str, encoding: str, destination: str, mask_token: str) -> None:
    """Saves all lines' `tokens` and `states` end to end, and each line's count in `lengths`."""
    check_output(destination, _STATES_WRITER, ".npz")
    tokens, lengths, states = [], [], [model.states("")[1]]
    for line in lines_of(path, encoding):
        line_tokens, line_states = model.states(line, mask_token)
        tokens += line_tokens
        lengths.append(len(line_tokens))
        states.append(line_states.copy())
        # They are held as lines, as one array and as a file.
        size = 3 * len(tokens) * line_states.shape[1] * line_states.itemsize
        memory.check_fits(size, f"the states of the first {len(tokens):,} tokens", "the size of --input")
    arrays = {"tokens": np.array(tokens, str), "states": np.concatenate(states)}
    save_npz(destination, arrays | {"lengths": np.array(lengths, int)}, _STATES_WRITER)
    counts = {"lines": len(lengths), "tokens": len(tokens), "features": states[0].shape[1]}
    sys.stdout.write(to_json({"states": destination} | counts))
