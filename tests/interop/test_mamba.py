"""Mamba's weights from `transformers`. tests/oracles compares the values and gradients that they give."""

import collections
import types

import numpy as np
import pytest
import safetensors.numpy

import seqjax
from seqjax.interop import from_torch, load_safetensors, save_safetensors
from tests.arrays import assert_close, assert_equal
from tests.oracles import stored

MIXER, MODEL = stored("mamba", "params/"), stored("mamba-model", "params/")
LAYER = seqjax.Mamba(8, state_size=5, expansion=2, conv_width=4, delta_rank=3)


def test_sizes_come_from_shapes_and_epsilon_from_the_config():
    assert from_torch(MIXER)[0] == LAYER
    assert from_torch(MODEL, prefix="layers.1")[0] == seqjax.Block(LAYER, expansion=0, epsilon=1e-5)
    stack, _ = from_torch(MODEL, config={"model_type": "mamba", "layer_norm_epsilon": 0.1})
    assert stack == seqjax.Stack([seqjax.Block(LAYER, 0, is_last, 0.1) for is_last in (False, True)])


def test_a_prefix_picks_from_a_checkpoint(tmp_path):
    state = {f"backbone.{name}": array for name, array in MODEL.items()} | {"lm_head.weight": np.ones((3, 8))}
    safetensors.numpy.save_file(state, tmp_path / "model.safetensors")
    state = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    _, params = from_torch(MODEL)
    assert_equal(from_torch(state, prefix="backbone.")[1], params)
    assert_equal(from_torch(state, prefix="backbone.layers.0.")[1], params[0])
    assert_equal(from_torch(state, prefix="backbone.layers.1.mixer")[1], params[1].layer)
    with pytest.raises(ValueError, match=r"expected one of 'backbone\.', 'backbone\.layers\.1\.'"):
        from_torch(state)


def test_what_was_loaded_can_be_saved(tmp_path):
    stack, params = from_torch(MODEL)
    save_safetensors(tmp_path / "mamba.safetensors", stack, params)
    again, weights = load_safetensors(tmp_path / "mamba.safetensors")
    assert again == stack
    assert_equal(weights, params)


def without(state, name):
    return {key: array for key, array in state.items() if key != name}


def test_a_convolution_without_a_bias_gets_zeros():
    assert_equal(from_torch(without(MIXER, "conv1d.bias"))[1].conv.bias, np.zeros(16))


def with_submodule(name):
    state = collections.OrderedDict(MIXER)
    state._metadata = {"": {}, name: {}}
    return state


def module(**config):
    config = types.SimpleNamespace(**config, to_dict=lambda config=config: config)
    return types.SimpleNamespace(config=config, state_dict=lambda: MIXER)


@pytest.mark.parametrize(
    ("state", "options", "message"),
    [
        (MIXER | {"in_proj.bias": np.ones(32)}, {}, "use_bias=True"),
        (MIXER | {"dt_bias": np.ones(2)}, {}, "Mamba-2"),
        (MIXER | {"b_layernorm.weight": np.ones(5)}, {}, r"b_layernorm\.weight is not part of a plain Mamba"),
        (MIXER | {"D": np.ones(1)}, {}, r"D has shape \(1,\); expected \(16,\)"),
        (MIXER | {"A_log": np.ones(16)}, {}, r"A_log has shape \(16,\); expected \(any, any\)"),
        (MIXER | {"out_proj.weight": np.ones((7, 16))}, {}, "expected a multiple of hidden_size, 7"),
        (without(MIXER, "x_proj.weight"), {}, r"lacks x_proj\.weight"),
        (without(MODEL, "norm_f.weight"), {}, r"lacks norm_f\.weight"),
        (without(MODEL, "layers.1.mixer.A_log"), {}, r"layers\.1\..* would be lost"),
        (MIXER, {"config": {"hidden_act": "gelu"}}, "activation is 'gelu'"),
        (MIXER, {"config": {"model_type": "falcon_mamba"}}, "model_type is 'falcon_mamba'"),
        (MIXER, {"activation": "relu"}, "activation is 'relu'"),
        (with_submodule("dt_layernorm"), {}, "FalconMamba"),
        (module(model_type="mamba", hidden_act="relu"), {}, "activation is 'relu'"),
        (module(model_type="mamba"), {"config": {}}, "a module knows its own"),
    ],
)
def test_what_cannot_be_represented_is_refused(state, options, message):
    with pytest.raises(ValueError, match=message):
        from_torch(state, **options)


@pytest.fixture
def transformers(torch):
    return pytest.importorskip("transformers")


SIZES = {"vocab_size": 9, "hidden_size": 6, "state_size": 3, "num_hidden_layers": 2}


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"expand": 3, "conv_kernel": 2, "use_conv_bias": False, "layer_norm_epsilon": 0.1}]
)
def test_a_live_model(torch, transformers, options):
    torch.manual_seed(0)
    model = transformers.MambaForCausalLM(transformers.MambaConfig(**SIZES, **options)).eval()
    model.requires_grad_(False)
    for parameter in model.parameters():
        parameter.normal_(0, 0.5)
    tokens, block = torch.randint(9, (2, 11)), model.backbone.layers[1]
    table = model.backbone.embeddings.weight
    xs = table[tokens]

    def run(*arguments, **options):
        return seqjax.unroll(*from_torch(*arguments, **options), xs.numpy())[1]

    assert_close(run(block.mixer), block.mixer(xs).numpy(), 1e-4)
    assert_close(run(block.mixer.state_dict()), block.mixer(xs).numpy(), 1e-4)
    assert_close(run(block), block(xs).numpy(), 1e-4)
    assert_close(run(model.backbone), model.backbone(tokens).last_hidden_state.numpy(), 1e-4)
    assert_close(run(model, prefix="backbone.") @ table.numpy().T, model(tokens).logits.numpy(), 1e-4)
    assert from_torch(block.mixer.bfloat16())[1].w_input.dtype == np.float32


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options", "message", "shows_in_the_state_dict"),
    [
        ("Mamba", {"use_bias": True}, "use_bias", True),
        ("Mamba", {"hidden_act": "gelu"}, "gelu", False),
        ("FalconMamba", {}, "FalconMamba", True),
        ("Mamba2", {"num_heads": 2, "head_dim": 6, "n_groups": 1}, "(?i)mamba-?2", True),
    ],
)
def test_live_variants_are_refused(transformers, family, options, message, shows_in_the_state_dict):
    config = getattr(transformers, f"{family}Config")(**SIZES, **options)
    model = getattr(transformers, f"{family}Model")(config)
    for each in (model, model.layers[0], model.layers[0].mixer):
        for form in (each, each.state_dict())[: 1 + shows_in_the_state_dict]:
            with pytest.raises((TypeError, ValueError), match=message):
                from_torch(form)
