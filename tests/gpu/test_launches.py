"""The count of launches, on programs whose count is known, and the command that reports it."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from seqjax.benchmark import launches, offline
from tests.marks import needs_gpu_compiler

pytestmark = [needs_gpu_compiler, pytest.mark.slow]
X = jax.ShapeDtypeStruct((64, 64), np.float32)


def count(function, *arguments):
    return launches.count(offline.compile_for(function, *arguments).as_text())


def kernels(number, x):
    """XLA fuses nothing across a barrier."""
    for _ in range(number):
        x = jax.lax.optimization_barrier(jnp.sin(x))
    return x


def test_a_fusion_or_a_product_is_one_launch():
    assert count(lambda x: jnp.sin(x) * x + 1, X) == (1, 0, True)
    assert count(lambda x: x @ x, X) == (1, 0, True)
    assert count(lambda x: kernels(5, x), X) == (5, 0, True)


def test_a_loop_counts_once_for_each_turn():
    def repeated(turns, function):
        return lambda x: jax.lax.fori_loop(0, turns, lambda _, x: function(x), x)

    # Each turn has one more kernel, for its counter.
    short, long = (count(repeated(turns, lambda x: kernels(3, x)), X) for turns in (7, 100))
    assert (short.in_loops, long.in_loops, long.total - short.total) == (7 * 4, 100 * 4, 93 * 4)
    few, many = (count(repeated(5, repeated(turns, lambda x: kernels(3, x))), X) for turns in (7, 17))
    assert many.total - few.total == 5 * 10 * 4 and many.is_exact


def test_a_conditional_counts_its_longest_branch():
    def either(number):
        branches = [lambda x, each=each: kernels(each, x) for each in (2, number, 3)]
        return count(lambda index, x: jax.lax.switch(index, branches, x), np.int32(0), X).total

    assert either(9) - either(4) == 5 and either(1) == either(2)


def test_a_loop_of_unknown_length_is_reported():
    assert not count(lambda x: jax.lax.while_loop(lambda x: x[0, 0] > 0.1, jnp.sin, x), X).is_exact


def test_the_command_reports_a_users_cell_beside_flax(cli, tmp_path):
    flags = "--cell=tests.own_cells:Leaky", "--shapes=40x8x32", "--passes=training", "--padding=0.2"
    flags += ("--implementation=auto,scan,associative", f"--output={tmp_path}/b.json")
    status, table, _ = cli("benchmark", "--compile_for=h100", *flags)
    results = json.loads((tmp_path / "b.json").read_text())
    auto, scan, associative, flax = results["rows"]
    assert status == 0 and "H100" in results["devices"][0]["kind"] and (tmp_path / "b.png").exists()
    assert auto["implementation"] == "scan" and "no method linear_form" in associative["note"]
    assert (auto["launches"], auto["memory_bytes"]) == (scan["launches"], scan["memory_bytes"])
    assert 4 <= scan["launches_per_step"] == scan["launches"] / 40 <= 6 < flax["launches_per_step"]
    assert f"{flax['launches']:,}" in table and flax["compile_seconds"] > 0
