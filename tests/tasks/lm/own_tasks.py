"""Subclasses with one method changed, as a user would write them."""

import flax.linen as nn
import jax.numpy as jnp
import optax

from seqjax.tasks import lm


class Smoothed(lm.Task):
    def loss(self, params, batch, key, carry):
        model = self.bound(params, key)
        carry, states = self.read_window(model, batch, carry)
        logits = model.logits(states)
        labels = optax.smooth_labels(jnp.eye(logits.shape[-1])[batch.targets], 0.5)
        accuracy = (logits.argmax(-1) == batch.targets).mean(-1)
        return optax.softmax_cross_entropy(logits, labels).mean(-1), {"accuracy": accuracy}, carry


class LastToken(nn.Module):
    output_size: int

    @nn.compact
    def __call__(self, xs, carry, regularizers, lengths, resets):
        return (), jnp.sin(nn.Dense(self.output_size)(xs))

    @nn.nowrap
    def initial_carry(self, params, batch_size, features):
        return ()


class Bigram(lm.Task):
    def make_model(self):
        return super().make_model().clone(reader=LastToken(self.config.hidden_size))
