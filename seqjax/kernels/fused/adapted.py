"""A cell as the kernel runs it, and its compiled step."""

import dataclasses
import functools
import math
from typing import Any

import jax

from seqjax.cells.base import Carry, Cell, Params, take_step
from seqjax.cells.inputs import leading_shape
from seqjax.cells.precision import default_precision
from seqjax.kernels.fused.compiler.complex_numbers import join, split
from seqjax.kernels.fused.compiler.graph import Unsupported
from seqjax.kernels.fused.compiler.program import CompiledStep
from seqjax.kernels.fused.compiler.rows import unique_size
from seqjax.kernels.interface import Request, Types


@dataclasses.dataclass(frozen=True)
class Adapted(Cell):
    """Its outputs are those of `cell` and, if `return_carries`, its carry.

    Where the kernel cannot run `cell.project`, XLA does. The inputs are then its results, flattened.
    Complex arrays are pairs of real ones.
    It keeps the precision that it was made under, since it is traced again when a call is lowered.
    """

    cell: Cell
    return_carries: bool = False
    projected: Types | None = None
    precision: str | None = dataclasses.field(default_factory=default_precision)

    def init(self, key: jax.Array, input_size: Any) -> Params:
        return self.cell.init(key, input_size)

    def initial_carry(self, params: Params, batch_shape: tuple[int, ...] = ()) -> Carry:
        with jax.default_matmul_precision(self.precision):
            return split(self.cell.initial_carry(params, batch_shape))

    def inputs(self, params: Params, xs: Any) -> Any:
        axes = len(leading_shape(xs))
        leaves = enumerate(jax.tree.leaves(self.cell.project(params, xs)))
        return {index: x.reshape(*x.shape[:axes], math.prod(x.shape[axes:])) for index, x in leaves}

    def project(self, params: Params, x: Any) -> Any:
        x = join(x)
        if self.projected is None:
            with jax.default_matmul_precision(self.precision):
                return self.cell.project(params, x)
        pairs = zip(jax.tree.leaves(x), self.projected.leaves, strict=True)
        return self.projected.structure.unflatten(x.reshape(x.shape[:-1] + shape) for x, (shape, _) in pairs)

    def noise(self, key: jax.Array, batch_shape: tuple[int, ...]) -> Any:
        return self.cell.noise(key, batch_shape)  # type: ignore[attr-defined]

    def step(self, params: Params, carry: Carry, projected: Any, noise: Any = None) -> tuple[Carry, Any]:
        with jax.default_matmul_precision(self.precision):
            carry, y = take_step(self.cell, params, join(carry), projected, noise)
        carry = split(carry)
        return carry, (split(y), carry if self.return_carries else None)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Compiled:
    cell: Adapted
    x: Types  # of one row's input to it
    step: CompiledStep | None
    reason: str | None = None  # why there is no step


def compile_cell(request: Request) -> Compiled:
    axes = len(leading_shape(request.xs))
    types = Types.of(request.params), Types.of(request.xs, axes), Types.of(request.noise, axes)
    with jax.sharding.use_abstract_mesh(NO_MESH):
        return _compile_cell.eval_shape(Adapted(request.cell, request.return_carries), *types)


NO_MESH = jax.sharding.AbstractMesh((), ())


# This is for JAX's cache of traces, which knows the settings that change one, and when to forget it.
@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _compile_cell(cell: Adapted, params: Types, x: Types, noise: Types) -> Compiled:
    try:
        try:
            return Compiled(cell, x, _compile_step(cell, params, x, noise))
        except Unsupported:
            rows = unique_size((params.tree(), x.tree()))
            projected = jax.eval_shape(cell.project, params.tree(), x.tree(rows))
            if {leaf.shape[:1] for leaf in jax.tree.leaves(projected)} != {(rows,)}:
                raise
            cell = dataclasses.replace(cell, projected=Types.of(projected, 1))
            x = Types.of(jax.eval_shape(cell.inputs, params.tree(), x.tree(rows)), 1)
            return Compiled(cell, x, _compile_step(cell, params, x, noise))
    except Unsupported as error:
        return Compiled(cell, x, None, str(error))
    except Exception as error:  # If the fault is the cell's, the scan will raise it.
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        return Compiled(cell, x, None, f"its step or gradient could not be traced ({cause})")


def _compile_step(cell: Adapted, params: Types, x: Types, noise: Types) -> CompiledStep:
    def step(params: Params, carry: Carry, inputs: Any) -> tuple[Carry, Any]:
        return cell.step(params, carry, cell.project(params, inputs[0]), inputs[1])

    def types(rows: int) -> tuple[Carry, Any]:
        carry = jax.eval_shape(lambda params: cell.initial_carry(params, (rows,)), params.tree())
        return carry, (jax.eval_shape(split, x.tree(rows)), noise.tree(rows))

    return CompiledStep(step, params.tree(), types)
