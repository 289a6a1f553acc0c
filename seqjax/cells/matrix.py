"""Cells whose carry is a matrix for each head, as in linear attention."""

import abc
import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from seqjax.cells.base import Cell, Params
from seqjax.cells.parts import merge_heads, split_heads


class MatrixForm(NamedTuple):
    """What one step writes and reads. None of it depends on the carry."""

    query: jax.Array  # [..., heads, K]
    key: jax.Array  # [..., heads, K]
    value: jax.Array  # [..., heads, V]
    log_decay: Any = None  # at most 0: [..., heads, 1], or [..., heads, K] for a decay of each key's own
    beta: jax.Array | None = None  # [..., heads, 1], for the delta rule


class MatrixCell(Cell):
    """A cell whose carry is S, of shape `[..., heads, K, V]`. It can run "chunkwise".

        S = diag(a) S₋₁ + k ⊗ u,  where a = exp(log_decay)
        u = v, or by the delta rule u = β (v − (diag(a) S₋₁)ᵀ k)
        y = output(Sᵀ q)

    A subclass supplies `init`, `initial_carry`, `project` and `matrix_form`, and no `step`.
    """

    @abc.abstractmethod
    def matrix_form(self, params: Params, projected: Any) -> MatrixForm:
        """The step's query, key, value and gates."""

    def output(self, params: Params, projected: Any, read: jax.Array) -> Any:
        """The step's output, from Sᵀq of shape `[..., heads, V]`. By default the heads lie side by side."""
        return merge_heads(read)

    def checked_form(self, params: Params, carry: jax.Array, projected: Any) -> MatrixForm:
        """With every array broadcast over the steps, rows and heads, and of the carry's type."""
        form, cell = self.matrix_form(params, projected), type(self).__name__
        if getattr(carry, "ndim", 0) < 3:
            raise ValueError(f"the carry of {cell} must be one array [..., heads, K, V]")
        *_, heads, keys, values = carry.shape
        if form.log_decay is None:
            form = form._replace(log_decay=jnp.zeros_like(form.key[..., :1]))
        for name, x, sizes in zip(
            form._fields, form, ([keys], [keys], [values], [1, keys], [1]), strict=True
        ):
            if x is not None and (
                x.ndim != form.query.ndim
                or x.shape[-2:-1] not in [(heads,), (1,)]
                or x.shape[-1] not in sizes
            ):
                raise ValueError(
                    f"the {name} of {cell} has shape {x.shape}; expected [..., {heads}, "
                    f"{' or '.join(map(str, sizes))}], with all its batch axes, for a carry of shape "
                    f"{carry.shape}"
                )
        leading = jnp.broadcast_shapes((heads,), *(x.shape[:-1] for x in jax.tree.leaves(form)))
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (*leading, x.shape[-1])).astype(carry.dtype), form)

    def step(self, params: Params, carry: jax.Array, projected: Any, *noise: Any) -> tuple[jax.Array, Any]:
        if noise:
            raise TypeError(
                f"{type(self).__name__} has a method noise, which matrix_form does not take. Draw it in a "
                "Layer around the cell, or write a step"
            )
        q, k, v, log_decay, beta = self.checked_form(params, carry, projected)
        # These are no matmuls, for which mixed precision would round the state.
        state = jnp.exp(log_decay)[..., None] * carry
        u = v if beta is None else beta * (v - jnp.sum(k[..., None] * state, -2))
        state += k[..., None] * u[..., None, :]
        return state, self.output(params, projected, jnp.sum(q[..., None] * state, -2))


@dataclasses.dataclass(frozen=True)
class LinearAttention(MatrixCell):
    """For use within a layer. Its input is a dict of `MatrixForm`'s arrays, each with its heads merged.

    It has no parameters. An array stands in for them, to give its carry that type.
    """

    heads: int
    key_size: int
    value_size: int

    @property
    def hidden_size(self) -> int:  # type: ignore[override]
        return self.heads * self.value_size

    def init(self, key: jax.Array, input_size: Any) -> jax.Array:
        return jnp.zeros(1, jnp.float32)

    def initial_carry(self, params: jax.Array, batch_shape: tuple[int, ...] = ()) -> jax.Array:
        return jnp.zeros((*batch_shape, self.heads, self.key_size, self.value_size), params.dtype)

    def project(self, params: jax.Array, x: dict[str, jax.Array]) -> dict[str, jax.Array]:
        return x

    def matrix_form(self, params: jax.Array, projected: dict[str, jax.Array]) -> MatrixForm:
        return MatrixForm(**{name: split_heads(x, self.heads) for name, x in projected.items()})
