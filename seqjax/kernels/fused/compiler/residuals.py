"""Which values the forward pass saves. The backward pass recomputes the others that it needs.

The cheapest choice is a minimum cut between the forward pass and the backward pass. Cutting through a node
costs saving it, and each node on the backward side costs recomputing it.
"""

import collections
import math
from collections.abc import Callable, Container, Hashable, Sequence

from seqjax.kernels.fused.compiler.graph import Node, ancestors, descendants

# Roughly, in tenths of a cycle an element.
_SAVING = 20
_RECOMPUTING: dict[str, float] = {
    "state": math.inf,
    **dict.fromkeys(("vector", "constant"), 0),
    **dict.fromkeys(("input", "lookup", "gather", "div", "sqrt", "rsqrt"), 5),
    **dict.fromkeys(("exp", "expm1", "log", "log1p", "logistic", "tanh", "add_logistic", "add_tanh"), 9),
    **dict.fromkeys(("erf", "erfc", "sin", "cos", "asinh"), 25),
    **dict.fromkeys(("asin", "acos", "pow", "atan2", "round", "rem", "integer_div", "integer_rem"), 200),
}
_FORWARD, _BACKWARD = "forward", "backward"


def choose(backward_roots: Sequence[Node]) -> list[Node]:
    order = ancestors(backward_roots)
    backward = descendants(order, (node for node in order if node.op in ("d_state", "d_output")))
    return cheapest_cut(order, backward.union(backward_roots), _cost)


def cheapest_cut(
    order: Sequence[Node], backward: Container[Node], cost: Callable[[Node], float]
) -> list[Node]:
    """The nodes to save for those that are `backward`, where `cost` is that of recomputing one."""
    capacity: dict[Hashable, dict[Hashable, float]] = collections.defaultdict(dict)
    for node in order:
        if node not in backward:
            capacity[_FORWARD][node] = cost(node)
            capacity[node][node, "saved"] = _SAVING * max(node.width, 16)
        for arg in node.args:
            if arg.node not in backward:
                capacity[arg.node, "saved"][_BACKWARD if node in backward else node] = math.inf
    forward = _source_side(capacity)
    return [node for node in order if node in forward and (node, "saved") not in forward]


def _cost(node: Node) -> float:
    if node.op == "matmul":
        return 0.7 * (node.data.rows + 4) * node.width // 1
    return _RECOMPUTING.get(node.op, 2) * max([node.width, 16, *(arg.size for arg in node.args)])


def _source_side(capacity: dict[Hashable, dict[Hashable, float]]) -> set[Hashable]:
    """By the method of Edmonds and Karp. SciPy has it, but takes longer to import than a step to compile."""
    while True:
        parents: dict[Hashable, Hashable] = {_FORWARD: None}
        queue: collections.deque[Hashable] = collections.deque([_FORWARD])
        while queue and _BACKWARD not in parents:
            for after, room in capacity[before := queue.popleft()].items():
                if room and after not in parents:
                    parents[after] = before
                    queue.append(after)
        if _BACKWARD not in parents:
            return set(parents)
        path = [(parents[_BACKWARD], _BACKWARD)]
        while path[-1][0] != _FORWARD:
            path.append((parents[path[-1][0]], path[-1][0]))  # type: ignore[arg-type]
        flow = min(capacity[before][after] for before, after in path)
        for before, after in path:
            capacity[before][after] -= flow
            capacity[after][before] = capacity[after].get(before, 0) + flow
