"""A cell's step for the GPU: its forward and backward passes, each a loop and what comes before and after."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax

from seqjax.cells.base import Carry, Params
from seqjax.cells.inputs import leading_shape
from seqjax.cells.shapes import zero_padding
from seqjax.kernels.fused.adapted import NO_MESH, Adapted
from seqjax.kernels.fused.compiler import rules
from seqjax.kernels.fused.compiler.graph import Node, Ref, Unsupported, View, ancestors
from seqjax.kernels.fused.compiler.rows import unique_size
from seqjax.kernels.fused.compiler.tracing import TracedCell
from seqjax.kernels.fused.compiler.translation import Roots, translate
from seqjax.kernels.fused.gpu.placement import Placement, place
from seqjax.kernels.fused.gpu.tiles import Recurrence
from seqjax.kernels.hoisted_scan import step_with_flags
from seqjax.kernels.interface import Types

_PRECISION, _ALGORITHM = jax.lax.Precision, jax.lax.DotAlgorithmPreset
_AT_MOST_TF32 = (
    *(None, _PRECISION.DEFAULT, _PRECISION.HIGH),
    *(_ALGORITHM.DEFAULT, _ALGORITHM.TF32_TF32_F32, _ALGORITHM.BF16_BF16_F32),
)


class Pass(NamedTuple):
    placement: Placement
    state: list[Node]  # the loop's, whose `data` is the index of an array of the carry
    roots: Roots
    views: list[View]


class GpuStep:
    """Takes what `CompiledStep` takes, for a step that it has accepted."""

    def __init__(
        self, step: Callable[..., Any], params: Any, types: Callable[[int], tuple[Any, Any]]
    ) -> None:
        rows = unique_size((params, types(1)))
        self.traced = TracedCell(step, params, *types(rows), rows, rules.NAMES)
        self._widths = [leaf.size for leaf in jax.tree.leaves(types(1)[0])]
        for precision in jax.tree.leaves(self.traced.precisions()):
            if precision not in _AT_MOST_TF32:
                raise Unsupported(f"its products have the precision {precision.name}, which is above TF32's")
        # Passes that compute everything raise whatever a smaller one would.
        every = [True] * len(jax.tree.leaves(self.traced.outputs))
        self.forward(every, saves=True)
        self.backward([True] * len(self._widths), every, True, itertools.repeat(True))

    def forward(self, outputs: Sequence[bool], saves: bool) -> Pass:
        """It saves the state alone. The backward pass computes the gates again, for all steps at once."""
        roots = self._translate()
        state = self._state("state", roots)
        results = [*itertools.chain(*itertools.compress(roots.outputs, outputs)), *state * saves]
        return self._pass(roots, state, roots.carry, results)

    def backward(
        self, d_carry: Sequence[bool], d_outputs: Sequence[bool], params: bool, inputs: Iterable[bool]
    ) -> Pass:
        """From the cotangents that are not zero, to the gradients that are wanted."""
        roots = self._translate()
        state, zeros = self._state("d_state", roots), roots.zeros(d_carry, d_outputs)
        for node in ancestors(roots.nodes):
            node.args = tuple(_zeros(arg.size) if arg.node in zeros else arg for arg in node.args)
        roots = roots._replace(
            d_inputs=[nodes * wanted for nodes, wanted in zip(roots.d_inputs, inputs, strict=False)],
            d_vectors=[nodes * params for nodes in roots.d_vectors],
            d_matrices=[
                [node for node in nodes if params and node not in zeros] for nodes in roots.d_matrices
            ],
        )
        return self._pass(roots, state, roots.d_carry, roots._replace(d_carry=[]).backward)

    def _translate(self) -> Roots:
        roots = translate(self.traced)
        # A product in bfloat16 rounds its own operands, so they need not be stored both ways.
        for node in ancestors(roots.nodes):
            if node.op in ("matmul", "outer") and node.data.rounded:
                node.args = tuple(map(_unrounded, node.args))
        return roots

    def _state(self, op: str, roots: Roots) -> list[Node]:
        """A node for each array of the carry, even one that nothing reads."""
        found = {node.data: node for node in ancestors(roots.nodes) if node.op == op}
        return [found.get(index) or Node(op, width, data=index) for index, width in enumerate(self._widths)]

    def _pass(self, roots: Roots, state: list[Node], after: list[list[Node]], results: list[Node]) -> Pass:
        updates = {node: new for node, writers in zip(state, after, strict=True) for new in writers}
        views = (
            node.data for node in ancestors([*updates.values(), *results]) if isinstance(node.data, View)
        )
        return Pass(place(Recurrence(updates, results)), list(updates), roots, list(dict.fromkeys(views)))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Compiled:
    step: GpuStep | None
    reason: str | None = None  # why there is no step


def compile_step(cell: Adapted, params: Types, inputs: Types, reverse: bool) -> Compiled:
    """`inputs` are one row's input, noise, mask and reset. The last two are just inputs to the kernel."""
    with jax.sharding.use_abstract_mesh(NO_MESH):
        return _compile_step.eval_shape(cell, params, inputs, reverse)


# This is for JAX's cache of traces, as in `adapted.py`.
@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _compile_step(cell: Adapted, params: Types, inputs: Types, reverse: bool) -> Compiled:
    def step(params: Params, carry: Carry, inputs: Any) -> tuple[Carry, Any]:
        x, noise, real, reset = inputs
        step = step_with_flags(cell, params, leading_shape(x), reverse)
        return step(carry, cell.project(params, zero_padding(real, x)), (real, reset, noise))

    def types(rows: int) -> tuple[Carry, Any]:
        carry = jax.eval_shape(lambda params: cell.initial_carry(params, (rows,)), params.tree())
        return carry, inputs.tree(rows)

    try:
        return Compiled(GpuStep(step, params.tree(), types))
    except Unsupported as error:
        return Compiled(None, str(error))


def _zeros(size: int) -> Ref:
    return Node("constant", size, data=bytes(4 * size)).whole


def _unrounded(ref: Ref) -> Ref:
    while ref.node.op == "round_to_bfloat16" and not (source := ref.node.args[0]).scalar:
        ref = ref._replace(node=source.node, offset=source.offset + ref.offset)
    return ref
