"""Older results whose metric has since been corrected, which a sweep cannot rank beside today's."""

import contextlib

from seqjax.errors import UsageError
from seqjax.training.migration.text import charges_for_unknown
from seqjax.training.run_directory import RunDirectory

_EARLIER = "result.earlier.json"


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


def is_to_be_scored_again(run: RunDirectory) -> bool:
    return (run.path / _EARLIER).exists() and run.sha256(_EARLIER) == run.sha256("result.json")
