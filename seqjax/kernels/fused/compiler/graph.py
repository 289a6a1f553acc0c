"""One step of one row, as a graph of operations on flat vectors.

An array of the step is a NumPy array of addresses, each of which names an element of a node. So NumPy does
all slicing, reshaping and broadcasting here, and only an operand that is not contiguous costs a copy.
"""

import dataclasses
import math
from collections.abc import Container, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Addresses: TypeAlias = np.ndarray

MAX_NODES = 4096
MAX_WIDTH = 2**18
# An operand of more pieces than this is gathered by one instruction.
_MAX_COPIES = 16
_NODE = 2**32


class Unsupported(Exception):
    """The kernel cannot run a step. The message says why."""


class View(NamedTuple):
    """A matrix within an array of weights, as in csrc/program.h."""

    array: int
    offset: int
    rows: int
    columns: int
    row_stride: int
    column_stride: int
    rounded: bool = False
    packed: bool = False

    def transposed(self) -> "View":
        return View(
            self.array, self.offset, self.columns, self.rows, self.column_stride, self.row_stride, *self[6:]
        )


class Ref(NamedTuple):
    """`size` elements of a node: consecutive ones or, if `scalar`, copies of one."""

    node: "Node"
    offset: int
    size: int
    scalar: bool = False
    # A broadcast, as in csrc/program.h. Only the CPU's schedules have these.
    run: int = 1
    repeats: int = 1

    @property
    def is_whole(self) -> bool:
        return not self.scalar and self.repeats == 1 and self.size == self.node.width


@dataclasses.dataclass(eq=False)
class Node:
    """`op` is one of csrc/operations.h, "concatenate", or for a node with no `args` what it holds."""

    op: str
    width: int
    args: tuple[Ref, ...] = ()
    data: Any = None

    @property
    def whole(self) -> Ref:
        return Ref(self, 0, self.width)


class Graph:
    def __init__(self) -> None:
        self._nodes: list[Node] = []
        self._index: dict[Hashable, int] = {}
        self.zero = self.constant(np.float32(0))

    def add(
        self, op: str, shape: Sequence[int], args: Iterable[Ref] = (), data: Hashable = None
    ) -> Addresses:
        """The addresses of a node, which is new unless it repeats an earlier one."""
        key = (op, width := math.prod(shape), tuple(args), data)
        check_width(width)
        if key not in self._index:
            if len(self._nodes) == MAX_NODES:
                raise Unsupported(f"its step and gradient have over {MAX_NODES} operations")
            self._index[key] = len(self._nodes)
            self._nodes.append(Node(*key))
        return (self._index[key] * _NODE + np.arange(width)).reshape(shape)

    def constant(self, value: Any) -> Addresses:
        array = np.asarray(value)
        words = array.astype(np.int32 if np.issubdtype(array.dtype, np.integer) else np.float32)
        return self.add("constant", array.shape, data=words.tobytes())

    def elementwise(self, op: str, *operands: Addresses) -> Addresses:
        arrays = np.broadcast_arrays(*operands)
        shape = arrays[0].shape
        for axis in range(len(shape)):  # What would be repeated along an axis is computed once.
            firsts = [array.take([0], axis) for array in arrays]
            if all((array == first).all() for array, first in zip(arrays, firsts, strict=True)):
                arrays = tuple(firsts)
        result = self.add(op, arrays[0].shape, [self.ref(array, scalar=True) for array in arrays])
        return np.broadcast_to(result, shape)

    def plus(self, a: Addresses, b: Addresses) -> Addresses:
        """Skips zeros. The gradient of an array that was sliced is a sum of pieces padded with them."""
        a, b = np.broadcast_arrays(a, b)
        both = (a != self.zero) & (b != self.zero)
        if both.all():
            return self.elementwise("add", a, b)
        result = np.where(a == self.zero, b, a)
        if both.any():
            result[both] = self.elementwise("add", a[both], b[both])
        return result

    def reduce(self, op: str, array: Addresses, axes: Sequence[int]) -> Addresses:
        shape = [size for axis, size in enumerate(array.shape) if axis not in axes]
        if not (axes := sorted(axis for axis in axes if array.shape[axis] > 1)):
            return array.reshape(shape)
        count, inner = math.prod(array.shape[axis] for axis in axes), math.prod(array.shape[axes[-1] + 1 :])
        side_by_side = np.moveaxis(array, axes, range(axes[-1] + 1 - len(axes), axes[-1] + 1))
        return self.add(op, shape, [self.ref(side_by_side)], (inner, count))

    def ref(self, array: Addresses, scalar: bool = False) -> Ref:
        """The array as one operand."""
        parts = self.parts(array)
        if len(parts) == 1 and (scalar or not parts[0].scalar):
            return parts[0]
        return self._node(self.add("concatenate", [array.size], parts)).whole

    def parts(self, array: Addresses) -> list[Ref]:
        """A few operands that make up the array."""
        flat = array.ravel()
        runs = _runs(flat)
        if len(runs) <= _MAX_COPIES and all(stride in (0, 1) for _, stride, _ in runs):
            return [
                Ref(self._nodes[at // _NODE], at % _NODE, length, not stride) for at, stride, length in runs
            ]
        indices, which = np.unique(flat // _NODE, return_inverse=True)
        sources = [self._nodes[index].whole for index in indices]
        starts = np.cumsum([0, *(source.size for source in sources)])
        if len(sources) > 1:
            sources = [self._node(self.add("concatenate", [int(starts[-1])], sources)).whole]
        slices = tuple(_runs(starts[which] + flat % _NODE))
        return [self._node(self.add("gather", [flat.size], sources, slices)).whole]

    def _node(self, addresses: Addresses) -> Node:
        return self._nodes[addresses.flat[0] // _NODE]


def check_width(width: int) -> None:
    if not 0 < width <= MAX_WIDTH:
        raise Unsupported(
            f"its step has an array of {width:,} values a row, and the limits are 1 and {MAX_WIDTH:,}"
        )


def _runs(flat: Addresses) -> list[tuple[int, int, int]]:
    """Cuts addresses into arithmetic progressions within one node: a start, a stride and a length."""
    strides = np.diff(flat)
    changes = np.append(np.flatnonzero(np.diff(strides)) + 1, len(strides))
    runs, first = [], 0
    while first < len(flat):
        last, stride = first, 1
        if first < len(strides) and abs(strides[first]) < MAX_WIDTH:
            last, stride = int(changes[np.searchsorted(changes, first, "right")]), int(strides[first])
        runs.append((int(flat[first]), stride, last - first + 1))
        first = last + 1
    return runs


def ancestors(roots: Iterable[Node], given: Container[Node] = ()) -> list[Node]:
    """The roots and all that they need, each after its operands and as soon after them as it can be.

    A node that is `given` needs nothing.
    """
    order: dict[Node, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, is_ready = stack.pop()
        if is_ready or node in given:
            order[node] = None
        elif node not in order:
            stack += [(node, True), *((arg.node, False) for arg in reversed(node.args))]
    return list(order)


def descendants(order: Iterable[Node], sources: Iterable[Node]) -> set[Node]:
    """The sources, and the nodes of `order` that depend on them."""
    found = set(sources)
    for node in order:
        if any(arg.node in found for arg in node.args):
            found.add(node)
    return found
