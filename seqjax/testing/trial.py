"""The parameters, inputs and step-by-step oracle on which a cell is checked."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.cells.base import Carry, Cell, Params, draw_noise, has_noise, take_step
from seqjax.cells.inputs import Inputs, Sizes, leading_shape

# They differ from each other, so that one axis cannot pass for another.
ROWS, STEPS = 4, 6
# Everything runs once, on tiny arrays, so compiling is all of the time.
jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


@dataclasses.dataclass
class Trial:
    given: Any
    input_size: Sizes

    @functools.cached_property
    def cell(self) -> Any:
        """Without any rounding to a narrower type, which would hide faults."""
        fields = {field.name: field.default for field in dataclasses.fields(self.given)}
        return dataclasses.replace(self.given, dtype=None) if fields.get("dtype", 0) is None else self.given

    @functools.cached_property
    def fresh(self) -> Params:
        return jit(lambda key: self.cell.init(key, self.input_size))(jax.random.key(0))

    @functools.cached_property
    def params(self) -> Params:
        """Moved at random, since zero biases and unit gains hide faults."""
        return moved(self.fresh, normal_like(self.fresh, 1), 0.2)

    @functools.cached_property
    def xs(self) -> Inputs:
        return normal_like(abstract_inputs((ROWS, STEPS), self.input_size), 2)

    @functools.cached_property
    def keys(self) -> list[jax.Array | None]:
        """A cell with noise is checked both ways, if its single step is just `project` and `step`."""
        takes_draws = has_noise(self.cell) and type(self.cell).apply_step is Cell.apply_step
        return [None, jax.random.key(7)] if takes_draws else [None]

    @functools.cached_property
    def carry(self) -> Carry:
        """One that the cell itself has reached."""
        start = self.cell.initial_carry(self.params, (ROWS,))
        return jit(self.loop)(self.params, at(self.xs, np.s_[::-1]), start)[0]

    def step(self, params: Params, carry: Carry, x: Inputs, noise: Any = None) -> tuple[Carry, Any]:
        if noise is None:
            return self.cell.apply_step(params, carry, x, None)
        return take_step(self.cell, params, carry, self.cell.project(params, x), noise)

    def draws(self, key: jax.Array | None, shape: tuple[int, ...]) -> Any:
        """The noise that `unroll` draws for this many rows and steps, with the rows first."""

        def draw(time: jax.Array) -> Any:
            return None if key is None else draw_noise(self.cell, jax.random.fold_in(key, time), shape[:1])

        return jax.vmap(draw, out_axes=1)(jnp.arange(shape[1]))

    def loop(
        self,
        params: Params,
        xs: Inputs,
        carry: Carry,
        flags: Any = None,
        reverse: bool = False,
        key: jax.Array | None = None,
    ) -> tuple[Carry, Any]:
        """The oracle: each row by itself, a step at a time, with nothing of `unroll`."""

        def pick(flag: Any, chosen: Any, otherwise: Any) -> Any:
            return jax.tree.map(functools.partial(jnp.where, flag), chosen, otherwise)

        def advance(carry: Carry, inputs: Any) -> tuple[Carry, Any]:
            x, noise, flags = inputs
            if flags is None:
                return self.step(params, carry, x, noise)
            (real, reset), initial = flags, self.cell.initial_carry(params, ())
            carry = carry if reverse else pick(reset, initial, carry)
            after, y = self.step(params, carry, x, noise)
            carry, y = pick(real, (after, y), (carry, jax.tree.map(jnp.zeros_like, y)))
            return (pick(reset, initial, carry) if reverse else carry), y

        inputs = (xs, self.draws(key, leading_shape(xs)), flags)
        return jax.vmap(functools.partial(jax.lax.scan, advance, reverse=reverse))(carry, inputs)


def abstract_inputs(shape: tuple[int, ...], sizes: Sizes) -> Inputs:
    return jax.tree.map(lambda size: jax.ShapeDtypeStruct((*shape, size), jnp.float32), sizes)


def at(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda x: x[index], tree)


def normal_like(tree: Any, seed: int) -> Any:
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: np.asarray(rng.standard_normal(x.shape), x.dtype), tree)


def moved(tree: Any, direction: Any, distance: float) -> Any:
    return jax.tree.map(lambda x, d: np.asarray(np.asarray(x) + distance * d, x.dtype), tree, direction)
