"""Layers as ONNX and StableHLO files, against `unroll`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest

import seqjax
from seqjax import interop
from seqjax.interop.signature import named
from tests import own_cells, standalone
from tests.arrays import assert_close, problem, random_like
from tests.marks import slow_but
from tests.test_conformance import LAYERS, STANDARD

WRITERS = {"onnx": interop.to_onnx, "stablehlo": interop.to_stablehlo}
ALL = LAYERS | {
    "stack": seqjax.Stack(
        [seqjax.Bidirectional(seqjax.LSTM(3), seqjax.GRU(2)), seqjax.Elman(5)], residual=True
    ),
    "conv": seqjax.CausalConv(3, width=3),
    "backward-conv": seqjax.Bidirectional(seqjax.Block(seqjax.CausalConv(3, width=2))),
    "backward-mamba": seqjax.Bidirectional(seqjax.Mamba(3, state_size=2)),
    "bfloat16": seqjax.LSTM(4, dtype=jnp.bfloat16),
    "own": own_cells.Leaky(4),
    "sorting": own_cells.Sorting(4),
}


@dataclasses.dataclass(frozen=True)
class Doubled(seqjax.LSTM):
    def step(self, params, carry, projected):
        return super().step(params, carry, 2 * projected)


def cases(layer, lengths):
    """Inputs and their outputs, in two shapes. The carry is one that a sequence has led to."""
    params = problem(layer).params
    for rows, steps in ((4, 7), (1, 1)):
        xs = np.array(random_like(np.zeros((rows, steps, 3), np.float32), steps))
        carry = seqjax.unroll(layer, params, xs[::-1], implementation="reference")[0]
        given = {"lengths": np.array([steps, 0, 3, 1][:rows], np.int32)} if lengths else {}
        if lengths:
            xs[np.arange(steps) >= given["lengths"][:, None]] = np.nan
        after, ys = seqjax.unroll(layer, params, xs, carry, implementation="reference", **given)
        yield jax.device_get(
            ({"xs": xs, **given, **named(carry, "carry")}, {"ys": ys, **named(after, "next_carry")})
        )


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


@pytest.mark.slow
@pytest.mark.parametrize("format", WRITERS)
@pytest.mark.parametrize("names", np.array_split(list(ALL), 4), ids=lambda names: names[0])
def test_every_layer_runs_without_seqjax(names, format, tmp_path):
    calls, expected = [], []
    for name in (name for name in names if (name, format) != ("lru", "onnx")):
        WRITERS[format](
            ALL[name], problem(ALL[name]).params, path := tmp_path / f"{name}.{format}", lengths=True
        )
        for inputs, outputs in cases(ALL[name], lengths=True):
            calls.append(("call", path, inputs))
            expected.append(outputs)
    for found, outputs in zip(standalone.in_another_process(calls), expected, strict=True):
        assert_close(found, outputs)


@pytest.mark.parametrize("lengths", [False, True])
@pytest.mark.parametrize("name", slow_but(STANDARD, "lstm"))
def test_a_classic_cell_is_one_of_onnxs_own_operators(name, lengths, tmp_path):
    layer, path = seqjax.Bidirectional(STANDARD[name]), tmp_path / "cell.onnx"
    interop.to_onnx(layer, problem(layer).params, path, lengths=lengths)
    kind = {"elman": "RNN", "gru": "GRU", "lstm": "LSTM"}[name.partition("-")[0]]
    assert operators(path).count(kind) == 2 and "Loop" not in operators(path)
    for inputs, outputs in cases(layer, lengths):
        assert_close(standalone.call(path, inputs), outputs)


def test_the_inputs_are_xs_and_the_carry_and_ys_comes_first(tmp_path):
    cell = seqjax.LSTM(5)
    interop.to_onnx(cell, problem(cell).params, path := tmp_path / "cell.onnx")
    graph = onnx.load(path).graph
    inputs, outputs = (
        [(x.name, [d.dim_param or d.dim_value for d in x.type.tensor_type.shape.dim]) for x in each]
        for each in (graph.input, graph.output)
    )
    assert inputs == [("xs", ["B", "T", 3]), ("carry.h", ["B", 5]), ("carry.c", ["B", 5])]
    assert outputs == [("ys", ["B", "T", 5]), ("next_carry.h", ["B", 5]), ("next_carry.c", ["B", 5])]


def test_a_subclass_keeps_its_own_step(tmp_path):
    interop.to_onnx(cell := Doubled(3), problem(cell).params, path := tmp_path / "cell.onnx")
    for inputs, outputs in cases(cell, lengths=False):
        assert_close(standalone.call(path, inputs), outputs)


@pytest.mark.slow
@pytest.mark.parametrize("format", WRITERS)
def test_a_dict_of_inputs(format, tmp_path):
    cell, sizes, path = own_cells.Timed(3), {"x": 2, "dt": 1}, tmp_path / f"cell.{format}"
    params = cell.init(jax.random.key(0), sizes)
    WRITERS[format](cell, params, path, input_size=sizes)
    xs = jax.device_get(
        random_like({name: np.zeros((2, 5, size), np.float32) for name, size in sizes.items()}, 0)
    )
    carry, ys = seqjax.unroll(cell, params, xs)
    inputs = jax.device_get(named(xs, "xs") | named(cell.initial_carry(params, (2,)), "carry"))
    assert_close(standalone.call(path, inputs), named(ys, "ys") | named(carry, "next_carry"))


@pytest.mark.parametrize("layer", [seqjax.LRU(3), seqjax.Stack([seqjax.GRU(3), seqjax.Block(seqjax.LRU(3))])])
def test_what_onnx_cannot_hold_is_refused_by_the_layers_name(layer, tmp_path):
    with pytest.raises(seqjax.UsageError, match=r"^LRU needs complex numbers"):
        interop.to_onnx(layer, problem(layer).params, tmp_path / "layer.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", slow_but(ALL, "lstm"))
def test_jax_export_serialises_parameters_and_carries(name):
    layer, p = ALL[name], problem(ALL[name])
    xs = jax.ShapeDtypeStruct(jax.export.symbolic_shape("B, T, 3"), np.float32)
    exported = jax.export.export(jax.jit(lambda params, xs: seqjax.unroll(layer, params, xs)))(p.params, xs)
    found = jax.export.deserialize(exported.serialize()).call(p.params, p.xs)
    assert_close(found, seqjax.unroll(layer, p.params, p.xs, implementation="reference"))
