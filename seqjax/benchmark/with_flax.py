"""Flax Linen's `RNN` as a runner, with `OptimizedLSTMCell`, `GRUCell` or `SimpleCell`.

Any other cell runs its own step under that `RNN`. A layer that is no cell is left out.
"""

import dataclasses
import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from seqjax.benchmark.cases import Case
from seqjax.benchmark.runner import Program, Runner, Unavailable, jax_layers, jax_steps
from seqjax.cells import GRU, Cell, Elman
from seqjax.interop import to_linen
from seqjax.interop.linen import RNNCell
from seqjax.training.optimizers import make_optimizer


def build(case: Case) -> Runner:
    note = f"Flax has no {type(case.cell).__name__}, so its RNN runs that cell's own step"
    return dataclasses.replace(program(case).runner(), note=None if case.is_standard else note)


def program(case: Case) -> Program:
    if not isinstance(case.cell, Cell):
        raise Unavailable(f"Flax has no layer that computes {type(case.cell).__name__}")
    if case.draws_noise:
        raise Unavailable("Flax would draw other noise, so its results cannot be checked")
    if case.kind == "step":
        return _whole_step(case)

    def apply(params: Any, xs: jax.Array, lengths: Any, resets: Any) -> jax.Array:
        for layer in params:
            outputs = [
                _run(case, p, xs, lengths, resets, reverse=index == 1)[1] for index, p in enumerate(layer)
            ]
            xs = jnp.concatenate(outputs, axis=-1)
        return xs

    layers = [layer if case.bidirectional else [layer] for layer in case.params()]
    return jax_layers(case, apply, [[_convert(case, params) for params in layer] for layer in layers])


def _whole_step(case: Case) -> Program:
    ours, optimizer = case.params(), make_optimizer(case.update())
    layers = [_convert(case, params) for params in case.layer_weights(ours)]
    output = {"kernel": ours["output_table"].T, "bias": ours["output_bias"]}
    params = jax.tree.map(jnp.array, {"embedding": ours["embedding"], "recurrent": layers, "output": output})

    def loss(params: Any, carries: list[Any], batch: Any) -> tuple[jax.Array, list[Any]]:
        xs, finals = jnp.take(params["embedding"], batch[0], axis=0), []
        for layer, carry in zip(params["recurrent"], carries, strict=True):
            final, xs = _run(case, layer, xs, carry=carry)
            finals.append(final)
        logits: Any = nn.Dense(case.vocab_size).apply({"params": params["output"]}, xs)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean(), finals

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state: Any, batch: Any) -> Any:
        params, optimizer_state, carries, total = state
        (value, carries), grads = jax.value_and_grad(loss, has_aux=True)(params, carries, batch)
        updates, optimizer_state = optimizer.update(grads, optimizer_state, params)
        return optax.apply_updates(params, updates), optimizer_state, carries, total + value

    carries = [_cell(case).initialize_carry(jax.random.key(0), (case.shape.batch, 1)) for _ in layers]
    state = params, optimizer.init(params), carries, jnp.zeros((), jnp.float32)
    return jax_steps(step, state, (case.tokens(),), lambda state: state[-1])


class _Resetting(nn.RNNCellBase):
    """Flax has no resets. This is the customary wrapper, with the flag as the input's last feature."""

    cell: nn.RNNCellBase

    def __call__(self, carry: Any, x: jax.Array) -> Any:
        return self.cell(jax.tree.map(lambda part: jnp.where(x[..., -1:], 0, part), carry), x[..., :-1])

    @nn.nowrap
    def initialize_carry(self, rng: jax.Array, input_shape: tuple[int, ...]) -> Any:
        return self.cell.initialize_carry(rng, input_shape)

    @property
    def num_feature_axes(self) -> int:
        return 1


def _run(
    case: Case,
    params: Any,
    xs: jax.Array,
    lengths: Any = None,
    resets: Any = None,
    reverse: bool = False,
    carry: Any = None,
) -> Any:
    cell = _cell(case)
    if resets is not None:
        # In reverse, the boundary before a step is crossed on entering the step that precedes it.
        flags = jnp.roll(resets, -1, axis=0 if case.time_major else 1) if reverse else resets
        cell, params = _Resetting(cell), {"cell": params}
        xs = jnp.concatenate([xs, flags[..., None].astype(xs.dtype)], axis=-1)
    rnn = nn.RNN(cell, time_major=case.time_major, return_carry=True, reverse=reverse, keep_order=True)
    # Going forward, lengths only pick out the final carry, which costs time and is not wanted here.
    return rnn.apply(
        {"params": {"cell": params}}, xs, initial_carry=carry, seq_lengths=lengths if reverse else None
    )


def _cell(case: Case) -> nn.RNNCellBase:
    size, dtype = case.shape.hidden, jnp.dtype(case.dtype)
    if not case.is_standard:
        return RNNCell(case.cell)
    if isinstance(case.cell, Elman):
        activation: Any = nn.relu if case.cell.activation == "relu" else nn.tanh
        # Its output is its carry, which starts in the parameters' type.
        return nn.SimpleCell(size, lambda x: activation(x).astype(jnp.float32), dtype=dtype)
    return (nn.GRUCell if isinstance(case.cell, GRU) else nn.OptimizedLSTMCell)(size, dtype=dtype)


def _convert(case: Case, params: Any) -> dict[str, Any]:
    cell: Any = case.unrounded().cell if case.is_standard else None
    return to_linen(cell, params)[1]["params"] if case.is_standard else {"weights": params}
