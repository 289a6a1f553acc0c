"""Sharded batches. `test_scan.py` runs this file with four CPU devices."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import seqjax
from tests.arrays import assert_close, problem
from tests.kernels.test_lean_scan import as_on_an_accelerator

LAYER = seqjax.Stack([seqjax.LSTM(4), seqjax.Bidirectional(seqjax.GRU(3))])
PROBLEM = problem(LAYER, batch=8)
ROWS = PROBLEM.xs, PROBLEM.mask, PROBLEM.resets


def gradient(**options):
    def loss(params, xs, mask, resets):
        _, ys = seqjax.unroll(LAYER, params, xs, mask=mask, resets=resets, **options)
        return jnp.sum(ys**2), ys

    return jax.grad(loss, has_aux=True)


@pytest.fixture(scope="module")
def expected():
    return jax.jit(gradient(implementation="scan"))(PROBLEM.params, *ROWS)


@pytest.fixture
def lean(monkeypatch):
    with as_on_an_accelerator():
        monkeypatch.setattr("seqjax.kernels.hoisted_scan.hoisted_scan", None)  # It may not fall back on that.
        yield


@pytest.mark.parametrize(
    "options", [{"implementation": "reference"}, {"implementation": "scan"}, {}, {"chunk_size": 3}], ids=str
)
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_sharded_batch_stays_sharded(axis_type, options, expected):
    mesh = jax.make_mesh((4,), ("data",), (axis_type,))
    rows = jax.device_put(ROWS, NamedSharding(mesh, P("data")))
    with jax.set_mesh(mesh):
        compiled = jax.jit(gradient(**options)).lower(PROBLEM.params, *rows).compile()
        grads, ys = compiled(PROBLEM.params, *rows)
    assert_close((grads, ys), expected, 1e-4)
    assert ys.addressable_shards[0].data.shape == (2, 7, 6)
    assert "all-gather" not in compiled.as_text()


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_noise_and_convolutions_follow_a_sharded_batch(axis_type):
    layer = seqjax.Stack([seqjax.CausalConv(3), seqjax.ZoneoutLSTM(4)])
    params, mesh = problem(layer).params, jax.make_mesh((4,), ("data",), (axis_type,))

    def run(xs, mask, resets):
        return seqjax.unroll(layer, params, xs, mask=mask, resets=resets, key=jax.random.key(0))

    expected, rows = run(*ROWS), jax.device_put(ROWS, NamedSharding(mesh, P("data")))
    with jax.set_mesh(mesh):
        compiled = jax.jit(run).lower(*rows).compile()
        assert_close(compiled(*rows), expected)
    assert "all-gather" not in compiled.as_text()


@pytest.mark.parametrize(
    ("axis_type", "is_padded"),
    [(AxisType.Auto, True), (AxisType.Explicit, False), (AxisType.Explicit, True)],
    ids=str,
)
def test_the_modern_layers_follow_a_sharded_batch(axis_type, is_padded):
    layer = seqjax.Stack([seqjax.Block(seqjax.Attention(4, window=3)), seqjax.MLSTM(4), seqjax.LRU(3)])
    params, mesh = problem(layer).params, jax.make_mesh((4,), ("data",), (axis_type,))

    @jax.grad
    def run(params, xs, mask, resets):
        flags = {"mask": mask, "resets": resets} if is_padded else {}
        return jnp.sum(seqjax.unroll(layer, params, xs, **flags)[1] ** 2)

    expected, rows = jax.jit(run)(params, *ROWS), jax.device_put(ROWS, NamedSharding(mesh, P("data")))
    with jax.set_mesh(mesh):
        compiled = jax.jit(run).lower(params, *rows).compile()
        assert_close(compiled(params, *rows), expected, 1e-3)
    assert "all-gather" not in compiled.as_text()


@pytest.mark.parametrize("implementation", ["reference", "scan", "auto"])
def test_inside_shard_map(implementation, expected):
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
    specs = {"in_specs": (P(), *[P("data")] * 3), "out_specs": (P(), P("data"))}
    mapped = jax.shard_map(gradient(implementation=implementation), mesh=mesh, **specs)
    assert_close(jax.jit(mapped)(PROBLEM.params, *ROWS), expected, 1e-4)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_vmap_over_a_sharded_batch(axis_type, expected):
    mesh = jax.make_mesh((4,), ("data",), (axis_type,))
    rows = jax.device_put(ROWS, NamedSharding(mesh, P("data")))
    with jax.set_mesh(mesh):
        grads, ys = jax.jit(jax.vmap(gradient(), (None, 0, 0, 0)))(PROBLEM.params, *rows)
        assert_close((jax.tree.map(lambda g: g.sum(0), grads), ys), expected, 1e-4)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_an_accelerators_loop_keeps_the_batch_sharded(axis_type, expected, lean):
    test_a_sharded_batch_stays_sharded(axis_type, {}, expected)


def test_an_accelerators_loop_under_shard_map_and_vmap(expected, lean):
    test_inside_shard_map("auto", expected)
    test_vmap_over_a_sharded_batch(AxisType.Explicit, expected)
