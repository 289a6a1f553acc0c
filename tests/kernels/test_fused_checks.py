"""The kernel checks its program and its buffers before it runs. test_sanitized.py runs this file again."""

import contextlib

import jax
import numpy as np
import pytest

import seqjax
from seqjax.kernels.fused import library
from seqjax.kernels.fused.adapted import compile_cell
from seqjax.kernels.interface import Request
from tests.arrays import problem
from tests.kernels.random_steps import Drawn
from tests.kernels.test_fused import build  # noqa: F401

SIZES = library.Sizes(outer=2, steps=3, inner=1, reverse=0, chunk=0, residuals=4096)
# Between them these have every operation that is not element-wise but the lookup.
LINES = ("matrix state", 0, 1), ("block-diagonal", 0, 1), ("centre", 0, 0), ("bias", 0, 0), ("flip", 0, 0)


def programs(cell):
    p = problem(cell)
    step = compile_cell(Request(cell, p.params, p.xs, None, False)).step
    states, outputs = ([True] * len(jax.tree.leaves(tree)) for tree in (p.carry, step.outputs))
    flags = ["mask", "resets"]
    return step.forward(flags, outputs, True, False), step.backward(
        flags, states, outputs, True, [True], False
    )


def layout(name, width):
    if name in ("mask", "resets"):
        return (1, 2, 3, 1), bool
    if name in ("input", "output", "d_input", "d_output"):
        return (1, 2, 3, 1, width), np.float32
    if name == "record":
        return (1, 2, SIZES.residuals), np.uint32
    return (1, width) if name.endswith(("vectors", "matrix")) else (1, 2, width), np.float32


def call(instructions, compiled, change=lambda operands, results: None, **attributes):
    operands, results = ([layout(name, width) for (name, _), width in each.items()] for each in compiled[1:])
    words = attributes.pop("program", compiled.words)
    try:
        workspace = library.workspace(instructions, SIZES, words)
    except ValueError:
        workspace = 1
    results.append(((1, workspace), np.uint32))
    change(operands, results)
    attributes = {
        "instructions": instructions,
        "sizes": np.array(SIZES),
        "program": np.array(words),
    } | attributes
    function = jax.ffi.ffi_call(library.TARGET, [jax.ShapeDtypeStruct(*each) for each in results])
    return jax.block_until_ready(function(*(np.ones(*each) for each in operands), **attributes))


def test_every_buffer_is_checked(build):  # noqa: F811
    for program in programs(seqjax.Elman(5)):
        call(build, program)
        for side, count in enumerate((len(program.operands), len(program.results) + 1)):
            for index in range(count):

                def shrink(*sides, side=side, index=index):
                    sides[side][index] = (1, 1, 1), sides[side][index][1]

                with pytest.raises(RuntimeError, match=r"has shape \[1, 1, 1\]; expected"):
                    call(build, program, shrink)

    def retype(operands, results):
        operands[0] = operands[0][0], np.int32

    for options, message in [
        ({"change": retype}, "has the wrong element type"),
        (
            {"change": lambda operands, results: results.insert(0, operands.pop())},
            "too many operands, or too few",
        ),
        ({"sizes": np.array(SIZES._replace(steps=0))}, "sizes are out of range"),
        ({"sizes": np.array(SIZES._replace(residuals=1))}, "residuals do not fit"),
        ({"sizes": np.array(SIZES._replace(chunk=2))}, "needs forward code"),
        ({"program": program.words[:-1]}, "ends too soon"),
        ({"program": (*program.words, 0)}, "goes on past its end"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call(build, program, **options)
    with pytest.raises(RuntimeError, match="cannot run the altivec build"):
        call("altivec", program)


def test_an_instruction_that_is_out_of_range_is_refused(build):  # noqa: F811
    for program in programs(Drawn(6, (), LINES)):
        words = np.array(program.words)
        buffers = 1 + 2 * words[0]
        views = buffers + 1 + 8 * words[buffers]
        code = views + 1 + 3 * words[views]
        # Each size, buffer, offset and broadcast of each instruction.
        for _ in range(6):
            for first in range(code + 1, code + 1 + 20 * words[code], 20):
                used = [first + at + k for at in (4, 8, 12, 16) if words[first + at] >= 0 for k in range(4)]
                for index in (first, first + 1, *used):
                    for value in (-2, 10**6, 2**62):
                        with pytest.raises(ValueError, match="the program is invalid"):
                            library.workspace(
                                build, SIZES, [*program.words[:index], value, *program.words[index + 1 :]]
                            )
            code += 1 + 20 * words[code]
        assert code == len(words)


@pytest.mark.slow
def test_a_damaged_program_is_refused_or_stays_within_its_buffers(build):  # noqa: F811
    rng, ran = np.random.default_rng(0), 0
    for program in programs(Drawn(6, (), LINES)):
        for _ in range(150):
            words = np.array(program.words)
            words[rng.integers(len(words), size=2)] += rng.choice([-1, 1, 3, 17], 2)
            with contextlib.suppress(ValueError, RuntimeError):
                library.workspace(build, SIZES, words.tolist())
                call(build, program, program=words.tolist())
                ran += 1
    assert 10 < ran < 200
