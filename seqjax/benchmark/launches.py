"""Counting the kernels that a program launches on a GPU, from its optimised HLO."""

import functools
import re
from typing import NamedTuple

# These only name buffers or order others. An asynchronous operation counts at its start.
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all", "add-dependency"}
_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.\-]+) [^\n]*\{\n(.*?)^\}", re.M | re.S)
# A type has no word that a bracket follows, so the first such word is the operation.
_OPERATION = re.compile(r" = .*? ([a-z][\w\-]*)\(")


class Launches(NamedTuple):
    total: int
    in_loops: int
    # If not, a loop's length depends on the data, and it was counted as one turn.
    is_exact: bool = True


def count(hlo: str) -> Launches:
    """Each fusion, library call and copy is one launch. A conditional counts as its longest branch.

    XLA runs a loop of known length without evaluating its condition.
    """
    found = _COMPUTATION.findall(hlo)
    bodies = {name: body for _, name, body in found}

    @functools.cache
    def computation(name: str) -> Launches:
        return _sum([instruction(line) for line in bodies[name].splitlines()])

    def called(line: str, attribute: str) -> list[Launches]:
        lists = re.findall(rf", (?:{attribute})=(\{{[^}}]*|[^,\s]+)", line)
        return [computation(name) for names in lists for name in re.findall(r"[\w.\-]+", names)]

    def instruction(line: str) -> Launches:
        operation = match[1] if (match := _OPERATION.search(line)) else None
        if operation is None or operation in _FREE or operation.endswith(("-done", "-update")):
            return Launches(0, 0)
        if operation == "while":
            turns = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
            turn = _sum(called(line, "body" if turns else "body|condition"))
            total = turn.total * (int(turns[1]) if turns else 1)
            return Launches(total, total, turn.is_exact and turns is not None)
        if operation == "conditional":
            branches = called(line, "branch_computations|true_computation|false_computation")
            return max(branches)._replace(is_exact=all(branch.is_exact for branch in branches))
        if operation in ("call", "async-start"):
            return _sum(called(line, "to_apply|calls"))
        return Launches(int('custom_call_target="AllocateBuffer"' not in line), 0)

    entries = [name for is_entry, name, _ in found if is_entry]
    if len(entries) != 1:
        raise ValueError(f"the text has {len(entries)} entry computations; expected one module of HLO")
    return computation(entries[0])


def _sum(parts: list[Launches]) -> Launches:
    return Launches(
        sum(part.total for part in parts),
        sum(part.in_loops for part in parts),
        all(part.is_exact for part in parts),
    )
