"""A classifier's training loss, with label smoothing and adversarial training (FGM, Miyato et al., 2017)."""

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from seqjax.cells.base import Params
from seqjax.models.classifier import Classifier, Inputs
from seqjax.tasks.classifier.config import Config

# The n-gram head's logit at a margin of 1. It puts both heads' logits on about one scale.
_LOGITS_PER_MARGIN = 4.0


def row_losses(
    model: Classifier,
    config: Config,
    params: Params,
    inputs: Inputs,
    labels: ArrayLike,
    key: jax.Array | None,
) -> jax.Array:
    """The network's cross-entropy, plus the n-gram head's squared hinge loss if there is one."""
    one_hot = jax.nn.one_hot(labels, model.classes)
    targets = optax.smooth_labels(one_hot, config.label_smoothing)

    def head_logits(params: Params, perturbation: jax.Array | None) -> jax.Array:
        return model.bind({"params": params}, rngs=None if key is None else {"dropout": key})(
            inputs, perturbation, deterministic=key is None
        )

    def adversarial_loss(perturbation: jax.Array) -> jax.Array:
        logits = head_logits(jax.lax.stop_gradient(params), perturbation)
        return optax.softmax_cross_entropy(logits[:, 0], one_hot).sum()

    perturbation = None
    if config.adversarial:
        steps = inputs.vectors if inputs.tokens is None else inputs.tokens
        gradient = jax.grad(adversarial_loss)(jnp.zeros((*steps.shape[:2], model.embedding_size)))
        perturbation = config.adversarial * _l2_normalize_rows(gradient)
    logits = head_logits(params, perturbation)
    losses = optax.softmax_cross_entropy(logits[:, 0], targets)
    return losses + _squared_hinge(logits[:, 1], one_hot) if model.ngram_count else losses


def _l2_normalize_rows(xs: jax.Array) -> jax.Array:
    return xs * jax.lax.rsqrt(jnp.sum(xs**2, axis=(1, 2), keepdims=True) + 1e-20)


def _squared_hinge(logits: jax.Array, one_hot: jax.Array) -> jax.Array:
    """Each class against the rest, as in a linear SVM. It serves rare classes better than a softmax does."""
    # The offset starts each class's margin where it would be best with no features.
    margins = logits / _LOGITS_PER_MARGIN - (1 - 2 / one_hot.shape[-1])
    return jnp.sum(jax.nn.relu(1 - (2 * one_hot - 1) * margins) ** 2, axis=-1) / 2
