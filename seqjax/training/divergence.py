"""When a run has diverged although its losses are finite. docs/optimisation.md gives the rule."""

import math

from seqjax.training.metrics_log import Row

# One loss alone can be high in a sound run: the validation's from overfitting, a batch's from an outlier.
_GROWTH_OF_BOTH, _GROWTH_OF_EITHER = 10, 1000
# For the built-in tasks, whose losses are in nats or in variances of the data.
MAX_NORMALISED_LOSS = 1e6


def describe_divergence(last: Row, starting_loss: float | None, max_loss: float) -> str | None:
    """What shows that a run with this last row has diverged, if anything does.

    `starting_loss` is the validation loss of step 0. Guessing usually scores about 1, and a start that is
    better than that sets no stricter limit. A loss that has no start is judged only if it has a `max_loss`.
    """
    if starting_loss is None and math.isinf(max_loss):
        return None
    scale = max(1.0, abs(starting_loss or 0.0))
    training = last["loss"] / scale
    validation = 0.0 if starting_loss is None else last["valid_loss"] / scale
    if (
        min(training, validation) > _GROWTH_OF_BOTH
        or max(training, validation) > _GROWTH_OF_EITHER
        or last["loss"] > max_loss
    ):
        start = "" if starting_loss is None else f", from {starting_loss:.3g} at step 0"
        return (
            f"a training loss of {last['loss']:.3g} and a validation loss of {last['valid_loss']:.3g}{start}"
        )
    return None
