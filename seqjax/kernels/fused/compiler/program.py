"""A cell's step, compiled: its forward and backward programs."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.kernels.fused.compiler import broadcasts, fusion, residuals, rules
from seqjax.kernels.fused.compiler.encoding import RECORD, SUMS, VECTORS, Buffer, Program, encode
from seqjax.kernels.fused.compiler.graph import Node, Ref, Unsupported, View, ancestors
from seqjax.kernels.fused.compiler.rows import unique_size
from seqjax.kernels.fused.compiler.scheduling import LANES, Place, Schedule, schedule
from seqjax.kernels.fused.compiler.tracing import TracedCell
from seqjax.kernels.fused.compiler.translation import translate
from seqjax.kernels.fused.compiler.weights import read

_Flags = Sequence[bool]
_MAX_PANEL_WIDTH = 64
_ZERO = np.float32(0).tobytes()


class CompiledStep:
    """`step(params, carry, inputs)`, where `types(rows)` gives the types of the carry and the inputs.

    It raises `Unsupported` for a step that the kernel cannot run. With a carry of `None` it is a function of
    each row's inputs, and has no backward program.
    """

    def __init__(
        self, step: Callable[..., Any], params: Any, types: Callable[[int], tuple[Any, Any]]
    ) -> None:
        one_row = params, types(1)
        rows, more_rows = unique_size(one_row), unique_size(one_row, 30_011)
        carry, inputs = types(rows)
        self._traced = TracedCell(step, params, carry, inputs, rows, rules.NAMES)
        self.outputs = jax.tree.map(
            lambda y: jax.ShapeDtypeStruct(y.shape[1:], y.dtype), self._traced.outputs
        )
        self._roots = roots = translate(self._traced)
        again = TracedCell(step, params, *types(more_rows), more_rows, rules.NAMES)
        if again.numbers() != self._traced.numbers():
            raise Unsupported("its step or gradient depends on the number of rows in the batch")
        fusion.fuse(roots.nodes)
        saved = residuals.choose(roots.backward)
        self._saved = dict(zip(saved, offsets := _aligned(node.width for node in saved), strict=False))
        self.record_width = max(offsets[-1], LANES)

        self._vector_offsets = _aligned(var.aval.size for var in self._traced.vectors)
        order = ancestors(roots.nodes)
        constants = dict.fromkeys([_ZERO, *(node.data for node in order if node.op == "constant")])
        starts = itertools.accumulate(
            (len(data) // 4 for data in constants), initial=self._vector_offsets[-1]
        )
        self._constants = dict(zip(constants, starts, strict=False))

        self._widths: dict[Buffer, int] = {RECORD: self.record_width, ("mask", 0): 1, ("resets", 0): 1}
        self._widths[SUMS] = self._widths[VECTORS] = (
            self._vector_offsets[-1] + sum(map(len, constants)) // 4 + LANES
        )
        for names, sizes in {
            "matrix d_matrix": [source.var.aval.size for source in self._traced.sources],
            "state next initial d_initial": [leaf.size // rows for leaf in jax.tree.leaves(carry)],
            "input d_input": [leaf.size // rows for leaf in jax.tree.leaves(inputs)],
            "output d_output": [leaf.size for leaf in jax.tree.leaves(self.outputs)],
        }.items():
            self._widths |= {
                (name, index): size for name in names.split() for index, size in enumerate(sizes)
            }
        self._states = len(roots.carry)
        self.state_width = sum(self._widths[buffer] for buffer in self._state("state"))
        if carry is not None and not any(roots.d_carry):
            raise Unsupported("its carry has no floating-point array")
        if max(self._widths.values()) >= 2**31:
            raise Unsupported("it has a matrix of 2^31 weights or more")

    def invariants(self, params: Any) -> dict[Buffer, jax.Array]:
        """The operands that depend on the parameters alone, flat."""
        matrices, vectors = self._traced.invariants(params)
        padded = [jnp.pad(as_words(vector).ravel(), (0, -vector.size % LANES)) for vector in vectors]
        constants = np.frombuffer(b"".join([*self._constants, _ZERO * LANES]), np.float32)
        operands: dict[Buffer, jax.Array] = {VECTORS: jnp.concatenate([*padded, constants])}
        return operands | {
            ("matrix", index): as_words(matrix).ravel() for index, matrix in enumerate(matrices)
        }

    def forward(self, flags: Sequence[str], outputs: _Flags, saves: bool, chunks: bool) -> Program:
        """`flags` names those of "mask" and "resets" that the call has, and `outputs` says which are used."""
        roots = _flat(itertools.compress(self._roots.outputs, outputs))
        if saves and not chunks:
            roots += self._record_stores()
        extra = [*self._state("initial")] * ("resets" in flags) + [RECORD] * saves
        return self._encode([self._forward_schedule(roots), None], flags, extra)

    def backward(
        self,
        flags: Sequence[str],
        d_carry: _Flags,
        d_outputs: _Flags,
        params: bool,
        inputs: _Flags,
        chunks: bool,
    ) -> Program:
        """From the cotangents that are not zero, to the gradients that are wanted."""
        roots, zeros = self._roots, self._roots.zeros(d_carry, d_outputs)
        wanted = [
            *itertools.compress(roots.d_inputs, inputs),
            *[*roots.d_vectors, *roots.d_matrices] * params,
        ]
        kept = [node for node in _flat(wanted) if node.op == "store" or node not in zeros]
        backward = self._schedule([*_flat(roots.d_carry), *kept], self._saved, zeros)
        forward = self._forward_schedule(self._record_stores()) if chunks else None
        extra = [*self._state("d_initial"), *[*self._state("initial")] * chunks] * ("resets" in flags)
        return self._encode([forward, backward], flags, [*extra, RECORD])

    def streaming(self, panel_width: int) -> tuple[Program, Callable[[Any], jax.Array]]:
        """A forward program, and the function from the parameters to its one array of vectors and matrices.

        Its matrices are packed already, which `forward`'s program does at every call.
        """
        forward = self._forward_schedule(_flat(self._roots.outputs))
        nodes = [node for node in _flat(forward.sections) if node.op in ("matmul", "lookup")]
        views = list(dict.fromkeys((node.data, node.op == "matmul") for node in nodes))
        sizes = [
            view.rows * math.ceil(view.columns / _MAX_PANEL_WIDTH) * _MAX_PANEL_WIDTH for view, _ in views
        ]
        offsets = _aligned([self._widths[VECTORS], *sizes])
        for node in nodes:
            view, index = node.data, views.index((node.data, node.op == "matmul"))
            node.data = View(
                0, offsets[index + 1], view.rows, view.columns, view.columns, 1, packed=views[index][1]
            )

        def prepare(params: Any) -> jax.Array:
            arrays = self.invariants(params)
            matrices = [
                read(arrays["matrix", view.array], view, panel_width * packs) for view, packs in views
            ]
            pieces = zip([arrays[VECTORS], *matrices], np.diff(offsets).tolist(), strict=True)
            return jnp.concatenate([jnp.pad(piece, (0, size - len(piece))) for piece, size in pieces])

        if offsets[-1] >= 2**31:
            raise Unsupported("it has 2^31 weights or more")
        return self._encode(
            [forward, None], (), [], dict.fromkeys([VECTORS, ("matrix", 0)], offsets[-1])
        ), prepare

    def _state(self, name: str) -> list[Buffer]:
        return [(name, index) for index in range(self._states)]

    def _record_stores(self) -> list[Node]:
        return [
            Node("store", node.width, (node.whole,), Place(RECORD, at)) for node, at in self._saved.items()
        ]

    def _forward_schedule(self, roots: Sequence[Node]) -> Schedule:
        return self._schedule([*_flat(self._roots.carry), *roots], {}, set())

    def _schedule(self, roots: Sequence[Node], saved: dict[Node, int], zeros: set[Node]) -> Schedule:
        """Copies the graph, with loads in place of its leaves and of what was saved."""
        zero = Node("resident", 1, data=Place(VECTORS, self._constants[_ZERO]))
        copies: dict[Node, Node] = {}
        for node in ancestors(roots):
            op, data, args = (
                node.op,
                node.data,
                tuple(arg._replace(node=copies[arg.node]) for arg in node.args),
            )
            if node in saved:
                op, data, args = "load", Place(RECORD, saved[node]), ()
            elif node in zeros and node not in roots:
                op, data, args = "concatenate", None, (Ref(zero, 0, node.width, scalar=True),)
            elif op in ("mul_add", "mul_sub") and any(arg.node in zeros for arg in node.args[:2]):
                op, args = "copy" if op == "mul_add" else "neg", args[2:]
            elif op in ("input", "d_output"):
                op, data = "load", Place((op, data))
            elif op == "store" and not isinstance(data, Place):
                data = Place(data)
            elif op in ("state", "d_state"):
                op, data = "resident", Place(("state", data))
            elif op in ("vector", "constant"):
                offset = self._vector_offsets[data] if op == "vector" else self._constants[data]
                op, data = "resident", Place(VECTORS, offset)
            copies[node] = Node(op, node.width, args, data)
            broadcasts.absorb(copies[node])
        return schedule([copies[root] for root in roots])

    def _encode(
        self, schedules: list[Schedule | None], flags: Sequence[str], extra: list[Buffer], widths: Any = ()
    ) -> Program:
        used = [*self._state("state"), *self._state("next"), *((name, 0) for name in flags), *extra]
        return encode(schedules, used, self._widths | dict(widths), self._vector_offsets)


def as_words(array: jax.Array) -> jax.Array:
    """The kernel's arrays are all float32, and an integer keeps its bits."""
    if rules.kind(array.dtype) == "i":
        return jax.lax.bitcast_convert_type(array.astype(np.int32), np.float32)
    return array.astype(np.float32)


def from_words(words: jax.Array, dtype: Any) -> jax.Array:
    return (jax.lax.bitcast_convert_type(words, np.int32) if rules.kind(dtype) == "i" else words).astype(
        dtype
    )


def _flat(groups: Iterable[Sequence[Node]]) -> list[Node]:
    return list(itertools.chain(*groups))


def _aligned(widths: Iterable[int]) -> list[int]:
    """The offsets of vectors that each start on a cache line, and then their end."""
    return list(itertools.accumulate((math.ceil(width / LANES) * LANES for width in widths), initial=0))
