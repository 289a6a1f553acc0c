"""The two heads of a classifier: the loss of the n-gram head, and the blend of their outputs."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize, special

# The n-gram head's logit at a margin of 1. It puts both heads' logits on about one scale.
_LOGITS_PER_MARGIN = 4.0
# How many rows' worth of evidence it takes to move the blend from equal shares.
_BLEND_PRIOR = 2.0


def squared_hinge(logits: jax.Array, labels: Any) -> jax.Array:
    """Each class against the rest, as in a linear SVM. It serves rare classes better than a softmax does."""
    one_hot = jax.nn.one_hot(labels, logits.shape[-1])
    # The offset starts each class's margin where it would be best with no features.
    margins = logits / _LOGITS_PER_MARGIN - (1 - 2 / one_hot.shape[-1])
    return jnp.sum(jax.nn.relu(1 - (2 * one_hot - 1) * margins) ** 2, axis=-1) / 2


def blended(outputs: Any, blend: Any) -> Any:
    """From `[rows, heads, classes]` to `[rows, classes]`."""
    return (outputs * blend[None, :, None]).sum(axis=1)


def log_probabilities(logits: np.ndarray, blend: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # The training loop reports a model that has diverged.
        return special.log_softmax(blended(logits, blend), axis=-1)


def fit_blend(outputs: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A weight for each head that minimises the loss. For one head, this is temperature scaling.

    With one output, `labels` are standardised numbers and the loss is half the squared error.
    """
    equal, rows = np.full(outputs.shape[1], 1 / outputs.shape[1]), np.arange(len(labels))

    def objective(blend: np.ndarray) -> tuple[float, np.ndarray]:
        if outputs.shape[2] == 1:
            errors = outputs[..., 0] @ blend - labels
            losses, gradients = errors**2 / 2, errors[:, None] * outputs[..., 0]
        else:
            log_p = log_probabilities(outputs, blend)
            losses = -log_p[rows, labels]
            gradients = np.einsum("nhc,nc->nh", outputs, np.exp(log_p)) - outputs[rows, :, labels]
        shift = blend - equal
        return weights @ losses + _BLEND_PRIOR * shift @ shift / 2, weights @ gradients + _BLEND_PRIOR * shift

    # No head is turned off altogether, so that a lone one always keeps its ranking.
    bounds = [(0.01, None)] * len(equal)
    fitted = optimize.minimize(objective, equal, jac=True, method="L-BFGS-B", bounds=bounds)
    return fitted.x.astype(np.float32)
