"""Lets an instruction read a broadcast array where it lies, in place of a copy of it at full size."""

import math

import numpy as np

from seqjax.kernels.fused.compiler.graph import Node, Ref
from seqjax.kernels.fused.compiler.scheduling import LANES

# As in csrc/operations.h.
_BROADCASTING = ("add", "sub", "mul", "div", "mul_add", "mul_sub")


def absorb(node: Node) -> None:
    """Changes the node's operands, as far as csrc/program.h allows."""
    if node.op in _BROADCASTING:
        segment, args = node.width, []
        for arg in node.args:
            source = _source(arg)
            period = source and (source.run if source.run > 1 else source.repeats)
            if source and period and math.gcd(segment, period) >= LANES:
                arg, segment = source, math.gcd(segment, period)
            args.append(arg)
        node.args = tuple(args)
    elif node.op == "reduce_sum" and len(node.args) == 2:
        inner, count = node.data
        for matrix, vector in (node.args, node.args[::-1]):
            source = _source(vector)
            if source and (source.run == count if inner == 1 else (source.run, source.repeats) == (1, inner)):
                node.args = matrix, source
                return


def _source(ref: Ref) -> Ref | None:
    """`ref` as runs of another node, each repeated, if it is that and the pieces fill a vector."""
    node = ref.node
    if not ref.is_whole or node.op not in ("gather", "concatenate") or len({x.node for x in node.args}) != 1:
        return None
    first = node.args[0]
    slices = node.data or [(x.offset - first.offset, not x.scalar, x.size) for x in node.args]
    places = np.concatenate([start + stride * np.arange(length) for start, stride, length in slices])
    run = int(np.argmax(places[1:] == places[0])) + 1 if len(places) > 1 else 1
    repeats, left_over = divmod(len(places), len(distinct := np.unique(places)))
    if repeats == 1 or left_over or len(distinct) % run or (run if run > 1 else repeats) < LANES:
        return None
    expected = np.repeat(np.arange(len(distinct)).reshape(-1, run), repeats, 0).ravel() + places[0]
    if not np.array_equal(places, expected):
        return None
    return Ref(first.node, first.offset + int(places[0]), ref.size, run=run, repeats=repeats)
