"""Values and gradients beside the publishers' own modules."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqjax
from seqjax.cells.lru import LRUParams
from seqjax.cells.rglru import RGLRUParams
from seqjax.cells.slstm import SLSTMParams
from seqjax.interop import from_torch
from seqjax.layers.attention import AttentionParams
from seqjax.layers.block import BlockParams, MLPParams
from seqjax.layers.causal_conv import ConvParams
from seqjax.layers.gated_deltanet import DeltaParams, GatedDeltaNetParams
from seqjax.layers.mlstm import MemoryParams, MLSTMParams
from tests.arrays import assert_close
from tests.oracles import FOLDER, stored

# Each of these functions moves the publisher's parameters to where the layer has them.


def lru(w, diagonal=True):
    b, c, d = w["B"].T, w["C"].T, w["D"].diagonal() if diagonal else w["D"].T
    return LRUParams(w["nu_log"], w["theta_log"], w["gamma_log"], b.real, b.imag, c.real, c.imag, d)


def rglru(w):
    blocks = np.concatenate([w["a_gate.w"], w["input_gate.w"]], -1)
    return RGLRUParams(tuple(blocks), np.append(w["a_gate.b"], w["input_gate.b"]), w["a_param"])


def slstm(w):
    return SLSTMParams(w["input.weight"].T, tuple(w["cell._recurrent_kernel_"].mT), w["cell._bias_"])


def mlstm(w):
    return MLSTMParams(
        *np.hsplit(w["proj_up.weight"].T, 2),
        ConvParams(w["conv1d.conv.weight"][:, 0].T, w["conv1d.conv.bias"]),
        np.stack([w[f"{name}_proj.weight"].mT for name in "qkv"]),
        *(np.hstack([w[f"mlstm_cell.{name}gate.{part}"].T for name in "if"]) for part in ("weight", "bias")),
        MemoryParams(1 + w["mlstm_cell.outnorm.weight"], w["learnable_skip"], w["proj_down.weight"].T),
    )


def mamba(w):
    return from_torch(w)[1]


def gated_deltanet(w):
    def parts(name, count):  # Each of the two heads has its parts side by side.
        return w[name].T.reshape(8, 2, count, -1).transpose(2, 0, 1, 3).reshape(count, 8, -1)

    (*qkv, z), (beta, delta) = parts("in_proj_qkvz.weight", 4), parts("in_proj_ba.weight", 2)
    cell = DeltaParams(
        np.hstack([delta, beta]), w["dt_bias"], w["A_log"], z, w["norm.weight"], w["out_proj.weight"].T
    )
    return GatedDeltaNetParams(np.hstack(qkv), ConvParams(w["conv1d.weight"][:, 0].T), cell)


def attention(w, prefix=""):
    return AttentionParams(*(w[f"{prefix}{name}_proj.weight"].T for name in "qkvo"))


def transformer(w):
    matrices = (w[f"layers.0.mlp.{name}_proj.weight"].T for name in ("gate", "up", "down"))
    mlp = MLPParams(w["layers.0.post_attention_layernorm.weight"], *matrices)
    layer = attention(w, "layers.0.self_attn.")
    return BlockParams(w["layers.0.input_layernorm.weight"], layer, mlp, w["norm.weight"])


@dataclasses.dataclass(frozen=True)
class GLA(seqjax.MatrixCell):
    """Gated linear attention with two heads, as a user would write it. Each key has a decay of its own."""

    hidden_size: int

    def init(self, key, input_size):
        return {
            "weight": jnp.zeros((4 * self.hidden_size, input_size)),
            "bias": jnp.zeros(4 * self.hidden_size),
        }

    def initial_carry(self, params, batch_shape=()):
        return jnp.zeros((*batch_shape, 2, self.hidden_size // 2, self.hidden_size // 2))

    def project(self, params, x):
        return x @ params["weight"].T + jax.lax.broadcast_to_rank(params["bias"], x.ndim)

    def matrix_form(self, params, projected):
        q, k, gate, v = jnp.split(projected.reshape(*projected.shape[:-1], 2, -1), 4, -1)
        return seqjax.MatrixForm(q * q.shape[-1] ** -0.5, k, v, jax.nn.log_sigmoid(gate) / 16)


LOOPS = "auto", "scan", "reference"
MATRIX = *LOOPS, "chunkwise"
DIAGONAL = *MATRIX, "associative"
MAMBA, ATTENTION = seqjax.Mamba(8, state_size=5, delta_rank=3), seqjax.Attention(8, heads=2, window=20)
BLOCK = seqjax.Block(MAMBA, expansion=0, epsilon=1e-5)
ORACLES = {
    "lru": (seqjax.LRU(8, state_size=5), lru, DIAGONAL),
    "lru-dense": (seqjax.LRU(6, state_size=5), lambda w: lru(w, diagonal=False), ["auto", "associative"]),
    "rglru": (seqjax.RGLRU(8, heads=2), rglru, DIAGONAL),
    "rglru-closed": (seqjax.RGLRU(8, heads=2), rglru, DIAGONAL),
    "slstm": (seqjax.SLSTM(8, heads=2), slstm, LOOPS),
    "mlstm": (seqjax.MLSTM(8, heads=2), mlstm, MATRIX),
    "mamba": (MAMBA, mamba, DIAGONAL),
    "mamba-model": (seqjax.Stack([BLOCK, dataclasses.replace(BLOCK, final_norm=True)]), mamba, ["auto"]),
    "gated-deltanet": (seqjax.GatedDeltaNet(8, heads=2), gated_deltanet, MATRIX),
    "gated-deltanet-negative": (
        seqjax.GatedDeltaNet(8, 2, negative_eigenvalues=True),
        gated_deltanet,
        MATRIX,
    ),
    "gla": (GLA(8), dict, MATRIX),
    "attention": (ATTENTION, attention, ["auto"]),
    "transformer": (seqjax.Block(ATTENTION, expansion=2, final_norm=True), transformer, ["auto"]),
}
QUICK = {("mamba", "scan"), ("gated-deltanet", "scan"), ("attention", "auto")}


@jax.jit(static_argnums=(0, 1))
def outputs_and_gradients(layer, implementation, params, xs, cotangent):
    ys, pull = jax.vjp(
        lambda *each: seqjax.unroll(layer, *each, implementation=implementation)[1], params, xs
    )
    return ys, pull(cotangent)


@pytest.mark.parametrize(
    ("name", "implementation"),
    [
        pytest.param(name, how, marks=() if (name, how) in QUICK else pytest.mark.slow)
        for name, (_, _, implementations) in ORACLES.items()
        for how in implementations
    ],
)
def test_values_and_gradients_match_the_publishers(name, implementation, record_property):
    (layer, convert, _), file, grads = ORACLES[name], stored(name), stored(name, "grads/")
    params = convert(stored(name, "params/"))
    # A constant that the conversion adds is no part of a gradient.
    grads = jax.tree.map(np.subtract, convert(grads), convert(jax.tree.map(np.zeros_like, grads)))
    found = outputs_and_gradients(layer, implementation, params, file["xs"], file["cotangent"])
    # As a share of each array's largest element, so that small gradients are checked as closely as large.
    errors = jax.tree.map(
        lambda x, expected: np.abs(x - expected).max() / np.abs(expected).max(),
        found,
        (file["ys"], (grads, file["d_xs"])),
    )
    record_property("errors", (float(errors[0]), float(max(jax.tree.leaves(errors[1])))))
    assert_close(errors, jax.tree.map(np.zeros_like, errors), 1e-4)


def test_every_file_is_compared():
    assert {path.stem for path in FOLDER.glob("*.npz")} == ORACLES.keys()
