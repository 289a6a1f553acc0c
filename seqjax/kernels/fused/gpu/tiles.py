"""The part of a graph that runs step by step, cut into tiles.

A tile is a run of a node's elements, with element `i` in lane `i`. Nodes are cut wherever anything slices
them, as an LSTM's gates do, so element-wise operations stay within a lane. Only products and reductions cross
lanes. A tile of one element has it in every lane, so broadcasting is free.
"""

import collections
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from seqjax.kernels.fused.compiler import residuals
from seqjax.kernels.fused.compiler.graph import Node, Ref, Unsupported, View, ancestors, descendants
from seqjax.kernels.fused.gpu.operations import IN_MOSAIC, IN_XLA, REDUCTIONS

_MAX_TILES = 2048
# Cheaper to compute in the loop than to read from memory.
_CHEAP = {"add", "sub", "mul", "neg", "select", "tanh_gradient", "round_to_bfloat16", "concatenate"}


class Block(NamedTuple):
    """The weights from one tile to another: a part of a matrix."""

    view: View
    rows: range
    columns: range


class Loop(NamedTuple):
    """Its tiles' `op` is that of their node, or says where they come from.

    The `data` of a "state", a "stream" (which changes with the step) or a "vector" (which does not) is its
    place in the graph. That of a "matmul" is a `Block` for each operand, and a reduction's `args` are the
    tiles whose lanes it combines.
    """

    updates: dict[Node, Node]  # for each tile of the state, its next value
    stores: dict[Node, list[Ref]]  # the tiles of each node that is written out at every step

    @property
    def order(self) -> list[Node]:
        stored = (ref.node for refs in self.stores.values() for ref in refs)
        return ancestors([*self.updates, *self.updates.values(), *stored])


class Recurrence:
    """`updates` maps each array of the state to its next value. `results` are computed after the loop."""

    def __init__(self, updates: Mapping[Node, Node], results: Sequence[Node]) -> None:
        self._updates, order = updates, ancestors([*updates, *updates.values()])
        recurrent = descendants(order, updates) | set(updates.values())
        leaves = (node for node in order if not node.args and node.op not in ("vector", "constant"))
        self._varying = descendants(order, leaves) | recurrent
        streamed = residuals.cheapest_cut(order, recurrent, self._cost)
        outside = {*streamed, *(node for node in order if node not in self._varying)}
        reached = ancestors([*updates, *updates.values()], outside)
        self._inside = [node for node in reached if node not in outside]
        if lacking := {node.op for node in self._inside} & (IN_XLA.keys() - IN_MOSAIC.keys() | {"lookup"}):
            raise Unsupported(f"its next state needs {min(lacking)} of this one, which the GPU kernel lacks")
        self._stored = [node for node in ancestors(results, recurrent) if node in recurrent]
        self._cuts = {node: {0, node.width} for node in self._inside}
        self._ties: dict[Node, list[tuple[Ref, Ref]]] = collections.defaultdict(list)
        for pair in [*((a.whole, b.whole) for a, b in updates.items()), *self._aligned()]:
            self._tie(*pair)
        self._cut(self._cuts, [(node, at) for node, cuts in self._cuts.items() for at in cuts])

    @property
    def state_width(self) -> int:
        """Of the state's widest tile, were there no limit."""
        return max(len(span) for node in self._updates for span in _spans(self._cuts[node]))

    def loop(self, lanes: int) -> Loop:
        cuts = {node: set(each) for node, each in self._cuts.items()}
        for node in self._inside:
            while wide := [span for span in _spans(cuts[node]) if len(span) > lanes]:
                self._cut(cuts, [(node, wide[0].start + lanes)])
        tiles = _Tiles(cuts)
        for node in self._inside:
            tiles.add(node)
        updates = {
            a.node: b.node
            for state, after in self._updates.items()
            for a, b in zip(tiles.of(state.whole), tiles.of(after.whole), strict=True)
        }
        return Loop(updates, {node: tiles.of(node.whole) for node in self._stored})

    def _cost(self, node: Node) -> float:
        """Of computing it in the loop."""
        return 0 if node not in self._varying else 2 * node.width if node.op in _CHEAP else math.inf

    def _aligned(self) -> Iterator[tuple[Ref, Ref]]:
        """Runs of elements that must be cut alike. One paired with itself just starts and ends a tile."""
        for node in self._inside:
            if node.op in ("concatenate", "gather"):
                yield from ((Ref(node, at, part.size), part) for at, part in _parts(node))
            elif node.op in REDUCTIONS:
                for result, terms in _terms(node):
                    yield result, result
                    yield from ((term if result.size == 1 else result, term) for term in terms)
            else:
                yield from ((arg if node.op == "matmul" else node.whole, arg) for arg in node.args)

    def _tie(self, *refs: Ref) -> None:
        inside = [ref for ref in refs if ref.node in self._cuts]
        for ref in inside:
            self._cuts[ref.node] |= {ref.offset, ref.offset + (1 if ref.scalar else ref.size)}
        for a, b in itertools.permutations((ref for ref in inside if not ref.scalar), 2):
            self._ties[a.node].append((a, b))

    def _cut(self, cuts: dict[Node, set[int]], waiting: list[tuple[Node, int]]) -> None:
        """Makes these cuts, and all that they lead to."""
        count = sum(len(each) - 1 for each in cuts.values())
        for node, at in waiting:
            cuts[node].add(at)
        while waiting and count <= _MAX_TILES:
            node, at = waiting.pop()
            for here, there in self._ties[node]:
                shifted = at - here.offset + there.offset
                if 0 < at - here.offset < here.size and shifted not in cuts[there.node]:
                    cuts[there.node].add(shifted)
                    waiting.append((there.node, shifted))
                    count += 1
        if count > _MAX_TILES:
            raise Unsupported(
                "its step moves the features of its state about, or has a matrix state, so it does not "
                f"divide into {_MAX_TILES} tiles or fewer"
            )


class _Tiles:
    def __init__(self, cuts: Mapping[Node, set[int]]) -> None:
        self._cuts = cuts
        self._tiles: dict[Ref, Node] = {}

    def add(self, node: Node) -> None:
        for span in _spans(self._cuts[node]):
            self._tiles[Ref(node, span.start, len(span))] = self._make(node, span)

    def of(self, ref: Ref) -> list[Ref]:
        """The tiles of a run that is inside the loop."""
        return [Ref(self._at(ref, span), 0, len(span)) for span in self._spans_of(ref)]

    def _spans_of(self, ref: Ref) -> list[range]:
        return _spans({at - ref.offset for at in self._cuts[ref.node] if 0 <= at - ref.offset <= ref.size})

    def _at(self, ref: Ref, span: range) -> Node:
        place = (
            Ref(ref.node, ref.offset, 1) if ref.scalar else Ref(ref.node, ref.offset + span.start, len(span))
        )
        if place not in self._tiles:
            self._tiles[place] = _leaf(place)
        return self._tiles[place]

    def _make(self, node: Node, span: range) -> Node:
        width = len(span)
        if not node.args:
            return Node("state", width, data=Ref(node, span.start, width))
        if node.op in ("concatenate", "gather"):
            at, part = next((at, part) for at, part in _parts(node) if span.start < at + part.size)
            return self._at(part, range(span.start - at, span.stop - at))
        if node.op == "matmul":
            blocks = tuple(Block(node.data, rows, span) for rows in self._spans_of(node.args[0]))
            return Node("matmul", width, tuple(self.of(node.args[0])), blocks)
        if node.op not in REDUCTIONS:
            return Node(node.op, width, tuple(self._at(arg, span).whole for arg in node.args))
        result, terms = next(each for each in _terms(node) if span.start < each[0].offset + each[0].size)
        if result.size == 1:
            return Node(node.op, 1, tuple(self.of(terms[0])))
        within = range(span.start - result.offset, span.stop - result.offset)
        return functools.reduce(
            lambda a, b: Node(REDUCTIONS[node.op][0], width, (a.whole, b.whole)),
            [self._at(term, within) for term in terms],
        )


def _leaf(place: Ref) -> Node:
    node = place.node
    if node.op == "constant":
        data = node.data[4 * place.offset :][: 4 * place.size]
        if data == data[:4] * place.size:
            return Node("constant", 1, data=data[:4])
    is_vector = all(each.args or each.op in ("vector", "constant") for each in ancestors([node]))
    return Node("vector" if is_vector else "stream", place.size, data=place)


def _spans(cuts: set[int]) -> list[range]:
    return list(itertools.starmap(range, itertools.pairwise(sorted(cuts))))


def _parts(node: Node) -> Iterator[tuple[int, Ref]]:
    """The runs that a "concatenate" or a "gather" puts side by side, each with where it goes."""
    parts = list(node.args)
    if node.op == "gather":
        source, offset = parts.pop()[:2]
        for at, stride, length in node.data:
            starts, size = (
                ([at], length) if stride in (0, 1) else (range(at, at + stride * length, stride), 1)
            )
            parts += [Ref(source, offset + start, size, not stride) for start in starts]
    return zip(itertools.accumulate((part.size for part in parts), initial=0), parts, strict=False)


def _terms(node: Node) -> Iterator[tuple[Ref, list[Ref]]]:
    """The runs of a reduction's result, each with the runs that it combines. One element has a single run."""
    (inner, count), (source, offset, *_) = node.data, node.args[0]
    for at in range(0, node.width, inner):
        start = offset + at * count
        runs = [(0, count)] if inner == 1 else [(index * inner, inner) for index in range(count)]
        yield Ref(node, at, inner), [Ref(source, start + first, size) for first, size in runs]
