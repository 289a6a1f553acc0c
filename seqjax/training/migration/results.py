"""Older results that cannot be ranked beside today's: of a metric since corrected, or of a diverged run."""

import contextlib
from collections.abc import Iterable
from typing import Any

from seqjax.errors import UsageError
from seqjax.training.divergence import MAX_NORMALISED_LOSS, describe_divergence
from seqjax.training.metrics_log import Row
from seqjax.training.migration.text import charges_for_unknown
from seqjax.training.run_directory import RunDirectory

_EARLIER = "result.earlier.json"


def times_count_compiling(pinned: dict[str, Any]) -> bool:
    """As those of every run that started in format 1 do."""
    return "former_readers" in pinned


def ask_for_new_scores(run: RunDirectory, metric: str) -> bool:
    """If its `metric` is of an older definition, repeating the run's command will now score it again.

    The request is a copy of the result, so nothing is lost if that fails.
    """
    with contextlib.suppress(UsageError):  # Training says what is wrong with it.
        if (result := run.result()) and metric in (scores := result["valid"]):
            is_unsigned = metric in ("bleu", "chrf") and f"{metric}_signature" not in scores
            if is_unsigned or (metric == "bits_per_character" and not charges_for_unknown(scores)):
                run.write(_EARLIER, (run.path / "result.json").read_bytes())
                return True
    return False


def ended_diverged(pinned: dict[str, Any], rows: Iterable[Row]) -> bool:
    """Format 1 gave such a run a result."""
    if pinned.get("validates_step_0", True):
        return False
    validated = [row for row in rows if None not in (row.get("loss"), row.get("valid_loss"))]
    return bool(validated and describe_divergence(validated[-1], None, MAX_NORMALISED_LOSS))


def is_to_be_scored_again(run: RunDirectory) -> bool:
    return (run.path / _EARLIER).exists() and run.sha256(_EARLIER) == run.sha256("result.json")
