"""Every public cell and every task's training step, traced on a CPU and compiled for an H100."""

import functools

import jax
import numpy as np
import pytest

import seqjax
from seqjax.benchmark import launches, offline, with_seqjax
from seqjax.benchmark.cases import Case, Shape
from seqjax.layers import BY_NAME
from tests.marks import needs_gpu_compiler
from tests.training.test_precision import NAMES, training_step

pytestmark = [needs_gpu_compiler, pytest.mark.slow]

# For a whole training pass. A step with two products, as the GRU's first form has, needs twice the launches.
MOST_LAUNCHES = {"elman": 6, "lstm": 6, "gru": 10, "min_gru": 2, "zoneout_lstm": 6}
MOST_LAUNCHES |= {"layer_norm_lstm": 20, "mogrifier": 36}
# These are compared with the reference instead.
MODERN_CELLS, MATRIX_STATES = ("lru", "rglru", "slstm"), ("mamba", "mlstm", "gated_deltanet")


@pytest.fixture(autouse=True)
def default_products():
    with jax.default_matmul_precision(None):
        yield


def training_pass(cell, shape, implementation="auto", **options):
    case = Case("", cell, Shape(*shape, shape[-1]), "training", **options)
    program = with_seqjax.program(case, implementation)
    return program.function, *program.arguments


def launches_a_step(cell, shape, **options):
    return (
        launches.count(offline.compile_for(*training_pass(cell, shape, **options)).as_text()).total / shape[0]
    )


@pytest.mark.parametrize(
    "name", [n for n in BY_NAME if n not in (*MODERN_CELLS, *MATRIX_STATES, "attention")]
)
def test_every_cells_launches(name):
    assert launches_a_step(BY_NAME[name](128), (127, 32, 128)) <= MOST_LAUNCHES[name]


@pytest.mark.parametrize(
    ("name", "implementation"),
    [*((name, "auto") for name in MODERN_CELLS), *((name, "chunkwise") for name in MATRIX_STATES)],
)
def test_a_modern_layer_launches_less_than_the_reference(name, implementation):
    ours, reference = (
        launches_a_step(BY_NAME[name](64), (256, 8, 64), implementation=each)
        for each in (implementation, "reference")
    )
    assert ours < reference


def test_attention_has_no_loop_over_single_steps():
    """Such a loop has a launch for its counter and one for its body, forward and backward."""
    assert launches_a_step(seqjax.Attention(64), (1024, 8, 64)) < 4


def test_an_lstm_in_bfloat16_with_masks_resets_and_odd_sizes():
    cell = seqjax.LSTM(37, dtype="bfloat16")
    assert launches_a_step(cell, (67, 3, 37), padding=0.3, resets=0.1) <= 6


def test_the_program_does_not_grow_with_the_length():
    def products(steps):
        return offline.lower(*training_pass(seqjax.LSTM(8), (steps, 2, 8))).as_text().count("dot_general")

    assert max(map(products, (127, 100_003))) <= products(16)


def test_a_sharded_batch_is_never_gathered(short_turns):
    cell, mesh = seqjax.LSTM(24), jax.sharding.Mesh(offline.devices(count=4), ("data",))

    def on_the_mesh(x, *axes):
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(mesh, jax.P(*axes)))

    params = jax.tree.map(
        on_the_mesh, jax.eval_shape(functools.partial(cell.init, input_size=8), jax.random.key(0))
    )
    gradient = jax.grad(lambda params, xs: (seqjax.unroll(cell, params, xs)[1] ** 2).sum())
    text = offline.compile_for(
        gradient, params, on_the_mesh(np.ones((16, 9, 8), np.float32), "data")
    ).as_text()
    assert "all-reduce" in text and "all-gather" not in text


@pytest.mark.parametrize("name", [*NAMES, "transcriber"])
def test_every_tasks_training_step(name, tmp_path, short_turns):
    step, arguments, _ = training_step(name, tmp_path, dtype="float32")
    compiled = offline.compile_for(step.__wrapped__, *arguments)
    assert "seqjax_" not in compiled.as_text() and launches.count(compiled.as_text()).total > 0
