"""A task's figures, and which way each is better."""

import logging
import math
import numbers
import re
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

import numpy as np

from seqjax.errors import UsageError, described

Metrics: TypeAlias = dict[str, float]

_log = logging.getLogger(__name__)

# Words of a metric's name. A number may follow each, as in rouge2.
_LOWER_IS_BETTER = (
    "loss|error|err|penalty|cost|regret|distance|mse|rmse|mae|mape|smape|mase|wer|cer|perplexity|ppl|nll|bits"
)
_OF_A_CLASS = "accuracy|acc|f1|precision|recall"
_HIGHER_IS_BETTER = (
    f"{_OF_A_CLASS}|fbeta|fscore|sensitivity|specificity|auc|auroc|auprc|ap|map|mcc|kappa|iou|miou|jaccard|"
    "dice|mrr|ndcg|hit|hits|top|bleu|chrf|rouge|rougel|rougelsum|meteor|cider|bertscore|exact_match|r2|"
    "explained_variance|pearson|spearman|kendall|correlation|corr|similarity|psnr|ssim|snr|sdr|reward|return|"
    "success|win|likelihood|elbo"
)


def is_maximized(name: str, declared: Collection[str] = ()) -> bool:
    return direction(name, declared) > 0


def direction(name: str, declared: Collection[str] = ()) -> int:
    """1 if higher is better, as declared or by the words of its name, -1 if lower is, and 0 if unknown."""
    words = re.sub(r"[\W_]+", "_", name.lower())

    def has(known: str) -> bool:
        return bool(re.search(rf"(^|_)({known})\d*(_|$)", words))

    sign = -1 if has(_LOWER_IS_BETTER) else int(has(_HIGHER_IS_BETTER) or words == "score")
    # As in negative_log_likelihood, but not negative_recall, which is that of the negative class.
    is_negated = words.startswith(("neg_", "negative_")) and not has(f"{_OF_A_CLASS}|loss|error|penalty")
    return 1 if name in declared else -sign if is_negated else sign


def warn_if_undefined(metrics: Metrics, where: object) -> None:
    if math.isnan(metrics["loss"]):
        _log.warning("The loss on %s is NaN. Look there for NaN, or for an index out of range.", where)


def checked_metrics(found: Any, method: str) -> Metrics:
    """As Python's numbers. A text, such as a metric's signature, stays."""
    if not (isinstance(found, Mapping) and "loss" in found):
        raise UsageError(f'{method} returned {described(found)}; expected a dict of numbers with a "loss"')
    metrics: dict[str, Any] = {}
    for name, value in found.items():
        metrics[name] = np.asarray(value).item() if getattr(value, "shape", None) == () else value
        if not isinstance(metrics[name], numbers.Real | str):
            raise UsageError(f"{method} returned {described(value)} as {name!r}; expected one number")
    return metrics
