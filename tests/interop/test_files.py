import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import seqjax
from seqjax.interop import load_safetensors, save_safetensors
from tests.arrays import assert_equal, problem
from tests.own_cells import Leaky


def test_a_file_holds_the_layer_and_its_arrays_by_name(tmp_path):
    both = seqjax.Bidirectional(seqjax.GRU(2, reset_after=True), seqjax.Elman(2, "relu", dtype=jnp.bfloat16))
    layer = seqjax.Stack([both, seqjax.MogrifierLSTM(4, rounds=2)], dropout=0.25, residual=True)
    params = jax.tree.map(np.asfortranarray, problem(layer).params)
    save_safetensors(tmp_path / "a", layer, params)
    loaded, weights = load_safetensors(tmp_path / "a")
    assert loaded == layer
    assert_equal(weights, params)
    assert_equal(
        safetensors.numpy.load_file(tmp_path / "a")["0.backward.w_input"], params[0].backward.w_input
    )


@pytest.mark.slow
@pytest.mark.parametrize("features", [3, 4])
@pytest.mark.parametrize("name", ["lru", "rglru", "slstm", "mamba", "mlstm", "gated_deltanet", "attention"])
def test_a_file_holds_modern_layers_and_blocks(name, features, tmp_path):
    inner = seqjax.layers.BY_NAME[name](4)
    blocks = seqjax.Stack(
        [seqjax.Block(inner, 0), seqjax.CausalConv(4, use_bias=False), seqjax.Block(inner, 1.5, True)]
    )
    rng = np.random.default_rng(0)
    for layer in (inner, blocks):
        shapes = jax.eval_shape(lambda layer=layer: layer.init(jax.random.key(0), features))
        params = jax.tree.map(lambda x: rng.standard_normal(x.shape, x.dtype), shapes)
        save_safetensors(tmp_path / "a", layer, params)
        loaded, weights = load_safetensors(tmp_path / "a")
        assert loaded == layer
        assert_equal(weights, params)


def test_a_cell_of_ones_own_is_never_imported(tmp_path):
    params = problem(Leaky(5)).params
    save_safetensors(tmp_path / "a", Leaky(5), params)
    with pytest.raises(ValueError, match=r"tests.own_cells:Leaky, with .*'leak': 0.5.*pass it as layer"):
        load_safetensors(tmp_path / "a")
    assert_equal(load_safetensors(tmp_path / "a", Leaky(5))[1], params)
    for wrong, message in (
        (Leaky(4), r"has shape \(5,\); expected \(4,\)"),
        (seqjax.GRU(5), "holds the arrays"),
        (Leaky(5, leak=0.25), "holds the weights of .*'leak': 0.5"),
    ):
        with pytest.raises(ValueError, match=message):
            load_safetensors(tmp_path / "a", wrong)


def test_other_files_are_named(tmp_path):
    saved = safetensors.numpy.save({"weight_ih_l0": np.zeros(4)})
    for content, message in ((saved, "not written by seqjax.*from_torch"), (saved[:-3], "not a whole")):
        (tmp_path / "a").write_bytes(content)
        with pytest.raises(ValueError, match=message):
            load_safetensors(tmp_path / "a")
