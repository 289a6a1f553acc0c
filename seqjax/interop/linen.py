"""seqjax layers as Flax Linen modules."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from seqjax.cells.base import Carry, Cell, Params
from seqjax.errors import UsageError
from seqjax.layers import Layer, Stack, check_steppable, dropout, has_dropout
from seqjax.scan import unroll

__all__ = ["RNNCell", "Recurrent"]


class Recurrent(nn.Module):
    """Runs `layer` over whole sequences, and holds its parameters under the name "weights"."""

    layer: Layer

    @nn.compact
    def __call__(
        self,
        xs: ArrayLike,
        carry: Carry | None = None,
        *,
        deterministic: bool = True,
        weight_dropout: float = 0.0,
        **options: Any,
    ) -> tuple[Carry, jax.Array]:
        """Takes `unroll`'s options. Unless `deterministic`, dropout draws on the "dropout" stream.

        `weight_dropout` is DropConnect on the recurrent weights, with one mask for all steps and rows.
        """
        params = self.param("weights", self.layer.init, jnp.shape(xs)[-1])
        if not 0 <= weight_dropout < 1:
            raise ValueError(f"weight_dropout is {weight_dropout}; expected at least 0 and below 1")
        if (
            not deterministic
            and "key" not in options
            and (has_dropout(self.layer) or self.has_rng("dropout"))
        ):
            options["key"] = self.make_rng("dropout")
        if weight_dropout and not deterministic:
            params = _drop_connections(self.make_rng("dropout"), params, weight_dropout)
        return unroll(self.layer, params, xs, carry, **options)


class RNNCell(nn.RNNCellBase):
    """A cell, or a stack of cells, for `nn.RNN` or for single steps. Its parameters are named "weights".

    Unless `deterministic`, a stack's dropout draws on the "dropout" stream, which `nn.RNN` must split.
    """

    cell: Cell | Stack
    deterministic: bool = True

    def __post_init__(self) -> None:
        check_steppable("cell", self.cell)
        super().__post_init__()

    @nn.compact
    def __call__(self, carry: Carry, inputs: ArrayLike) -> tuple[Carry, jax.Array]:
        params = self.param("weights", self.cell.init, jnp.shape(inputs)[-1])
        dropping = has_dropout(self.cell) and not self.deterministic
        return self.cell(params, carry, inputs, **{"key": self.make_rng("dropout")} if dropping else {})

    @nn.nowrap
    def initialize_carry(self, rng: jax.Array, input_shape: tuple[int, ...]) -> Carry:
        """A learned carry comes from the parameters that the module is bound to, or else from fresh ones."""
        params = None if self.scope is None else self.get_variable("params", "weights")
        params = self.cell.init(rng, input_shape[-1]) if params is None else params
        return self.cell.initial_carry(params, tuple(input_shape[:-1]))

    @property
    def num_feature_axes(self) -> int:
        return 1


def recurrent_weights(params: Params, option: str = "weight_dropout") -> list[bool]:
    """Whether DropConnect applies to each leaf. It is an error if it applies to none."""
    names = [jax.tree_util.keystr(path[-1:], simple=True) for path, _ in jax.tree.leaves_with_path(params)]
    if "w_hidden" not in names:
        raise UsageError(f"{option} needs recurrent weights, and the layer has none named w_hidden")
    return [name == "w_hidden" for name in names]


def _drop_connections(key: jax.Array, params: Params, rate: float) -> Params:
    leaves, structure = jax.tree.flatten(params)
    recurrent = recurrent_weights(params)
    return jax.tree.unflatten(
        structure,
        [
            dropout(jax.random.fold_in(key, index), leaf, rate) if recurrent[index] else leaf
            for index, leaf in enumerate(leaves)
        ],
    )
