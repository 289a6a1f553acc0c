"""Schedules as the words that csrc/program.h reads."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from seqjax.kernels.fused import library
from seqjax.kernels.fused.compiler.graph import Node
from seqjax.kernels.fused.compiler.scheduling import Place, Schedule

Buffer = tuple[str, Any]

# In the order of `Kind` in csrc/program.h, under the names that the compiler's buffers have.
_KINDS = (
    *("vectors", "matrix", "input d_output", "state", "initial", "mask", "resets"),
    *("d_vectors", "d_matrix", "output d_input", "next", "d_initial", "record", "block", "step", "tile"),
)
_CODES = {name: code for code, names in enumerate(_KINDS) for name in names.split()}
VECTORS, SUMS, RECORD = ("vectors", 0), ("d_vectors", 0), ("record", 0)


class Program(NamedTuple):
    words: tuple[int, ...]
    # With their widths, in the order of the custom call.
    operands: dict[Buffer, int]
    results: dict[Buffer, int]


def encode(
    schedules: list[Schedule | None],
    used: list[Buffer],
    widths: dict[Buffer, int],
    vector_offsets: Sequence[int],
) -> Program:
    """From the forward and the backward schedule. It declares those `used`, even if no node has them."""
    # The first turn finds the buffers, which the second numbers in the order of their kinds.
    for _ in range(2):
        encoder = _Encoder(vector_offsets, sorted(used, key=lambda buffer: _CODES[buffer[0]]))
        code = [section for each in schedules for section in encoder.code(each)]
        used = list(encoder.buffers)
    widths = widths | encoder.scratch
    buffers = [(_CODES[buffer[0]], widths[buffer]) for buffer in encoder.buffers]
    tables: list[Any] = [buffers, encoder.views, encoder.slices, *code]
    words = tuple(int(word) for table in tables for word in (len(table), *itertools.chain(*table)))

    arrays = [each for each in encoder.buffers if each not in encoder.scratch]
    operands = [
        each for each in arrays if _CODES[each[0]] <= _CODES["resets"] or (each == RECORD and schedules[1])
    ]
    results = [each for each in arrays if each not in operands]
    return Program(words, *({buffer: widths[buffer] for buffer in each} for each in (operands, results)))


class _Encoder:
    """Turns nodes into instructions, and collects the tables that those refer to."""

    def __init__(self, vector_offsets: Sequence[int], buffers: Sequence[Buffer]) -> None:
        self._vector_offsets, self._codes = vector_offsets, library.operation_codes()
        self.buffers = {buffer: index for index, buffer in enumerate(buffers)}
        self.views: dict[tuple[int, ...], int] = {}
        self.slices: list[tuple[int, int, int]] = []
        self.scratch: dict[Buffer, int] = {}

    def buffer(self, buffer: Buffer) -> int:
        return self.buffers.setdefault(buffer, len(self.buffers))

    def code(self, schedule: Schedule | None) -> list[list[list[int]]]:
        if schedule is None:
            return [[], [], []]
        # Each schedule numbers its scratch buffers from zero.
        renamed = {
            buffer: (buffer[0], len(self.scratch) + index) for index, buffer in enumerate(schedule.widths)
        }
        self.scratch |= {renamed[buffer]: width for buffer, width in schedule.widths.items()}
        places = {
            node: Place(renamed.get(buffer, buffer), at) for node, (buffer, at) in schedule.places.items()
        }
        return [
            [each for node in nodes for each in self._instructions(node, places)]
            for nodes in schedule.sections
        ]

    def _instructions(self, node: Node, places: dict[Node, Place]) -> list[list[int]]:
        operands = [
            self._operand(places[arg.node], arg.offset, arg.run, arg.size if arg.scalar else arg.repeats)
            for arg in node.args
        ]
        result, index, count = places.get(node), 0, 0
        match node.op:
            case "concatenate":
                offsets = itertools.accumulate((arg.size for arg in node.args), initial=0)
                targets = (self._operand(places[node], offset) for offset in offsets)
                return [
                    self._instruction("copy", arg.size, 0, 0, target, [operand])
                    for arg, operand, target in zip(node.args, operands, targets, strict=False)
                    if operand != target
                ]
            case "load":
                operands = [self._operand(node.data)]
            case "prefetch":
                result, operands = None, [self._operand(node.data)]
            case "store":
                result = node.data
            case "accumulate":
                result = Place(SUMS, self._vector_offsets[node.data[1]])
            case "gather":
                index, count = len(self.slices), len(node.data)
                self.slices += node.data
            case "reduce_sum" | "reduce_max" | "reduce_min":
                index, count = node.data
            case "matmul" | "lookup" | "outer" | "scatter":
                array = self.buffer(("matrix" if result else "d_matrix", node.data.array))
                index = self.views.setdefault((array, *node.data[1:]), len(self.views))
        return [self._instruction(node.op, node.width, index, count, self._operand(result), operands)]

    def _operand(self, place: Place | None, offset: int = 0, run: int = 1, repeats: int = 1) -> list[int]:
        return (
            [-1, 0, 1, 1]
            if place is None
            else [self.buffer(place.buffer), place.offset + offset, run, repeats]
        )

    def _instruction(
        self, op: str, size: int, index: int, count: int, result: list[int], operands: list[list[int]]
    ) -> list[int]:
        absent = [self._operand(None)] * (3 - len(operands))
        return [self._codes[op], size, index, count, *itertools.chain(result, *operands, *absent)]
