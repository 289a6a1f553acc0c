"""`jax.experimental.rnn`, which calls cuDNN, as a runner."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.benchmark.cases import Case
from seqjax.benchmark.runner import Runner, Unavailable, jax_layers
from seqjax.cells import LSTM


def build(case: Case, matmul_precision: str) -> Runner:
    from jax.experimental import rnn

    if type(case.cell) is not LSTM or case.dtype != "float32" or case.kind == "step":
        raise Unavailable("jax.experimental.rnn has only float32 LSTM layers")
    if case.resets or case.time_major:
        raise Unavailable("jax.experimental.rnn takes no resets, and only the batch first")
    steps, batch, hidden, features = case.shape
    sizes = features, hidden, case.num_layers
    # XLA's default is TF32, which this interface calls "high". It refuses "default".
    precision = "highest" if matmul_precision == "highest" else "high"

    def apply(weights: jax.Array, xs: jax.Array, lengths: Any, resets: None) -> jax.Array:
        zeros = jnp.zeros((case.num_layers * (1 + case.bidirectional), batch, hidden), jnp.float32)
        lengths = jnp.full(batch, steps, jnp.int32) if lengths is None else lengths
        return rnn.lstm(xs, zeros, zeros, weights, lengths, *sizes, 0.0, case.bidirectional, precision)[0]

    def matrices(weights: jax.Array) -> Any:
        return rnn.unpack_lstm_weights(weights, *sizes, case.bidirectional)

    return jax_layers(case, apply, flat_weights(case), matrices).runner()


def flat_weights(case: Case) -> np.ndarray:
    """cuDNN's layout: every layer's two matrices, then every layer's two biases."""
    cells = [params for layer in case.params() for params in (layer if case.bidirectional else [layer])]
    matrices = [matrix.T.ravel() for params in cells for matrix in (params.w_input, params.w_hidden)]
    biases = [bias for params in cells for bias in (params.bias, np.zeros_like(params.bias))]
    return np.concatenate(matrices + biases)
