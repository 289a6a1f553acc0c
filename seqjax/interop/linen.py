"""seqjax layers as Flax Linen modules."""

from typing import Any

import flax.linen as nn
import jax
from jax.typing import ArrayLike

from seqjax.cells.base import Carry, Params
from seqjax.cells.inputs import Inputs, as_inputs, feature_sizes
from seqjax.cells.layer import check_steppable
from seqjax.errors import UsageError
from seqjax.layers import Layer, dropout
from seqjax.scan import unroll

__all__ = ["RNNCell", "Recurrent"]


class Recurrent(nn.Module):
    """Runs `layer` over whole sequences, and holds its parameters under the name "weights"."""

    layer: Layer

    @nn.compact
    def __call__(
        self,
        xs: Inputs,
        carry: Carry | None = None,
        *,
        deterministic: bool = True,
        weight_dropout: float = 0.0,
        **options: Any,
    ) -> tuple[Carry, Any]:
        """Takes `unroll`'s options. Unless `deterministic`, dropout and noise draw on the "dropout" stream.

        `weight_dropout` is DropConnect on the recurrent weights, with one mask for all steps and rows.
        """
        xs = as_inputs("xs", xs, has_time=True)
        params = self.param("weights", self.layer.init, feature_sizes(xs))
        if not 0 <= weight_dropout < 1:
            raise ValueError(f"weight_dropout is {weight_dropout}; expected at least 0 and below 1")
        if (
            not deterministic
            and "key" not in options
            and (self.layer.is_stochastic or self.has_rng("dropout"))
        ):
            options["key"] = self.make_rng("dropout")
        if weight_dropout and not deterministic:
            params = _drop_connections(self.make_rng("dropout"), params, weight_dropout)
        return unroll(self.layer, params, xs, carry, **options)


class RNNCell(nn.RNNCellBase):
    """A cell, or any causal layer, for `nn.RNN` or for single steps. Its parameters are named "weights".

    Unless `deterministic`, dropout and noise draw on the "dropout" stream, which `nn.RNN` must split.
    """

    cell: Layer
    deterministic: bool = True

    def __post_init__(self) -> None:
        check_steppable("cell", self.cell)
        super().__post_init__()

    @nn.compact
    def __call__(self, carry: Carry, inputs: Inputs, *, reset: ArrayLike | None = None) -> tuple[Carry, Any]:
        inputs = as_inputs("inputs", inputs, has_time=False)
        params = self.param("weights", self.cell.init, feature_sizes(inputs))
        key = self.make_rng("dropout") if self.cell.is_stochastic and not self.deterministic else None
        return self.cell(params, carry, inputs, reset=reset, key=key)

    @nn.nowrap
    def initialize_carry(self, rng: jax.Array, input_shape: tuple[int, ...]) -> Carry:
        """A learned carry comes from the parameters that the module is bound to, or else from fresh ones."""
        params = None if self.scope is None else self.get_variable("params", "weights")
        params = self.cell.init(rng, input_shape[-1]) if params is None else params
        return self.cell.initial_carry(params, tuple(input_shape[:-1]))

    @property
    def num_feature_axes(self) -> int:
        return 1


def recurrent_weights(params: Params) -> list[bool]:
    """Whether DropConnect applies to each leaf: to those in a `w_hidden`, which may be a tuple of blocks."""
    return [
        any(jax.tree_util.keystr((key,), simple=True) == "w_hidden" for key in path)
        for path, _ in jax.tree.leaves_with_path(params)
    ]


def has_recurrent_weights(layer: Layer, input_size: int) -> bool:
    return any(recurrent_weights(jax.eval_shape(lambda: layer.init(jax.random.key(0), input_size))))


def _drop_connections(key: jax.Array, params: Params, rate: float) -> Params:
    leaves, structure = jax.tree.flatten(params)
    if not any(recurrent := recurrent_weights(params)):
        raise UsageError("weight_dropout needs recurrent weights, and the layer has none named w_hidden")
    return jax.tree.unflatten(
        structure,
        [
            dropout(jax.random.fold_in(key, index), leaf, rate) if recurrent[index] else leaf
            for index, leaf in enumerate(leaves)
        ],
    )
