"""A feed-forward network."""

import flax.linen as nn
import jax

ACTIVATIONS = {"relu": jax.nn.relu, "tanh": jax.nn.tanh, "sigmoid": jax.nn.sigmoid}


class FeedForward(nn.Module):
    """a = g(W a + b) for each hidden layer, then logits. With no hidden layer it is logistic regression."""

    hidden_sizes: tuple[int, ...]
    output_size: int
    activation: str = "relu"
    dropout: float = 0.0

    @nn.compact
    def __call__(self, x: jax.Array, *, deterministic: bool = True) -> jax.Array:
        for index, size in enumerate(self.hidden_sizes):
            x = ACTIVATIONS[self.activation](nn.Dense(size, name=f"hidden_{index}")(x))
            x = nn.Dropout(self.dropout, deterministic=deterministic)(x)
        return nn.Dense(self.output_size, name="output")(x)
