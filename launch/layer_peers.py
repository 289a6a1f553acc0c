"""Other implementations of seqjax's layers, for measure_layers.py. Each is given seqjax's weights.

Those that are not `is_published` are written here, for speed, in plain JAX or PyTorch.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.benchmark.cases import Shape

# From a layer, its parameters and a shape: the peer's weights, and its `apply(weights, xs) -> ys`.
Build = Callable[[Any, Any, Shape], tuple[Any, Callable[[Any, Any], Any]]]

# None of these is a dependency, so each is imported where it is used.
load: Callable[[str], Any] = importlib.import_module


class Peer(NamedTuple):
    name: str
    build: Build
    in_jax: bool = False
    is_published: bool = True
    compiles_slowly: bool = False
    # Whether its time grows as T². That of a PyTorch loop does if it indexes one array of all steps.
    is_quadratic: bool = False
    # An upper estimate of its peak memory, where that is large.
    bytes: Callable[[Any, Shape], int] = lambda layer, shape: 0


def loaded(module: Any, weights: dict[str, Any]) -> Any:
    """Strictly, so that a parameter of another size, or one too many, is an error."""
    module.load_state_dict({name: load("torch").tensor(np.array(x)) for name, x in weights.items()})
    return module


def call(module: Any, xs: Any) -> Any:
    return module(xs)


def as_conv1d(kernel: np.ndarray) -> np.ndarray:
    return kernel.T[:, None]


def over_time(step: Any, carry: Any, xs: Any) -> jax.Array:
    return jax.lax.scan(step, carry, jax.tree.map(lambda x: x.swapaxes(0, 1), xs))[1].swapaxes(0, 1)


def memax_lru(layer: Any, p: Any, shape: Shape) -> Any:
    kind, size = load("memax.linen.semigroups.lru").LRU, layer.hidden_size
    model = kind(
        algebra=kind.default_algebra(recurrent_size=size),
        scan=kind.default_scan(),
        hidden_size=size,
        recurrent_size=size,
    )
    weights = {"B_re": p.b_real.T, "B_im": p.b_imag.T, "C_re": p.c_real.T, "C_im": p.c_imag.T, "D": p.d}
    weights |= {"nu_log": p.nu, "theta_log": p.theta, "gamma_log": p.log_gamma}

    def one_row(weights: Any, xs: jax.Array) -> jax.Array:
        start = model.apply({"params": weights}, method="initialize_carry")
        return model.apply({"params": weights}, start, (xs, jnp.zeros(len(xs), bool)))[1]

    return weights, jax.vmap(one_row, (None, 0))


def plain_lru(layer: Any, params: Any, shape: Shape, is_parallel: bool) -> Any:
    """As minimal-LRU, but with real products, which take half the arithmetic."""

    def apply(p: Any, xs: jax.Array) -> jax.Array:
        decay, gamma = jnp.exp(-jnp.exp(p.nu) + 1j * jnp.exp(p.theta)), jnp.exp(p.log_gamma)
        drive = jax.lax.complex(xs @ (p.b_real * gamma), xs @ (p.b_imag * gamma))
        if is_parallel:
            terms = jnp.broadcast_to(decay, (1, *drive.shape[1:])), drive
            hs = jax.lax.associative_scan(lambda a, b: (a[0] * b[0], b[0] * a[1] + b[1]), terms, axis=1)[1]
        else:
            hs = over_time(lambda h, u: (decay * h + u,) * 2, jnp.zeros_like(drive[:, 0]), drive)
        return hs.real @ p.c_real - hs.imag @ p.c_imag + p.d * xs

    return params, apply


def rglru_weights(layer: Any, p: Any) -> dict[str, Any]:
    gates = np.split(np.stack(p.w_gates), 2, -1), p.bias.reshape(2, layer.heads, -1)
    named = zip(("a_gate", "input_gate"), *gates, strict=True)
    return {"a_param": p.log_decay} | {name: {"w": w, "b": b} for name, w, b in named}


def positions(shape: Shape) -> np.ndarray:
    """From 1, since recurrentgemma does not scale the input at position 0."""
    return np.tile(np.arange(1, shape.steps + 1, dtype=np.int32), (shape.batch, 1))


def gemma_in_jax(layer: Any, p: Any, shape: Shape, scan: str, unroll: int = 128) -> Any:
    scan_type = load("recurrentgemma.common").ScanType[scan]
    model = load("recurrentgemma.jax.layers").RGLRU(layer.hidden_size, layer.heads, scan_type)
    steps = jnp.asarray(positions(shape))
    library = load("recurrentgemma.jax.scan")
    linear_scan = library.linear_scan

    def apply(weights: Any, xs: jax.Array) -> jax.Array:
        with mock.patch.object(
            library, "linear_scan", lambda **given: linear_scan(**given | {"unroll": unroll})
        ):
            return model.apply({"params": weights}, xs, steps)[0]

    return rglru_weights(layer, p), apply


def gemma_in_torch(layer: Any, p: Any, shape: Shape) -> Any:
    module = load("recurrentgemma.torch.layers").RGLRU(layer.hidden_size, layer.heads)
    weights = load("flax.traverse_util").flatten_dict(rglru_weights(layer, p), sep=".")
    steps = load("torch").tensor(positions(shape))
    return loaded(module, weights), lambda module, xs: module(xs, steps)[0]


def plain_rglru(layer: Any, params: Any, shape: Shape) -> Any:
    def apply(p: Any, xs: jax.Array) -> jax.Array:
        def gate(of: Any) -> jax.Array:
            products = jnp.einsum("bthi,hij->bthj", xs.reshape(*xs.shape[:2], layer.heads, -1), of["w"])
            return jax.nn.sigmoid(products + of["b"]).reshape(xs.shape)

        a = jnp.exp(-8 * gate(p["a_gate"]) * jax.nn.softplus(p["a_param"]))
        drive = jnp.sqrt(jnp.maximum(1 - a * a, 1e-12)) * gate(p["input_gate"]) * xs
        return over_time(lambda h, x: (x[0] * h + x[1],) * 2, jnp.zeros_like(xs[:, 0]), (a, drive))

    return rglru_weights(layer, params), apply


def mamba_weights(p: Any) -> dict[str, Any]:
    return {
        "in_proj.weight": np.hstack([p.w_input, p.w_gate]).T,
        "conv1d.weight": as_conv1d(p.conv.kernel),
        "conv1d.bias": p.conv.bias,
        "x_proj.weight": p.ssm.w_select.T,
        "dt_proj.weight": p.ssm.w_delta.T,
        "dt_proj.bias": p.ssm.delta_bias,
        "A_log": p.ssm.log_a.T,
        "D": p.ssm.d,
        "out_proj.weight": p.ssm.w_output.T,
    }


def mambapy(layer: Any, p: Any, shape: Shape) -> Any:
    library = load("mambapy.mamba")
    return loaded(library.MambaBlock(library.MambaConfig(layer.hidden_size, 1)), mamba_weights(p)), call


def mamba_mixer(layer: Any, p: Any, shape: Shape, use_mambapy: bool) -> Any:
    library = load("transformers.models.mamba.modeling_mamba")
    config = library.MambaConfig(hidden_size=layer.hidden_size, num_hidden_layers=1, use_mambapy=use_mambapy)
    return loaded(library.MambaMixer(config, 0), mamba_weights(p)), call


def plain_mamba(layer: Any, params: Any, shape: Shape) -> Any:
    """The step is computed again in the backward pass, so that only the states are stored."""

    def apply(p: Any, xs: jax.Array) -> jax.Array:
        us, rank = jnp.pad(xs @ p.w_input, [(0, 0), (layer.conv_width - 1, 0), (0, 0)]), len(p.ssm.w_delta)
        us = jax.nn.silu(
            p.conv.bias + sum(w * us[:, i : i + shape.steps] for i, w in enumerate(p.conv.kernel))
        )
        low, bs, cs = jnp.split(us @ p.ssm.w_select, [rank, rank + layer.state_size], -1)
        deltas, a = jax.nn.softplus(low @ p.ssm.w_delta + p.ssm.delta_bias), -jnp.exp(p.ssm.log_a)

        @functools.partial(jax.checkpoint, prevent_cse=False)
        def step(state: jax.Array, inputs: Any) -> Any:
            delta, u, b, c = inputs
            state = jnp.exp(delta[:, None] * a) * state + b[..., None] * (delta * u)[:, None]
            return state, jnp.einsum("bn,bne->be", c, state)

        ys = over_time(step, jnp.zeros((len(xs), *a.shape)), (deltas, us, bs, cs))
        return ((ys + p.ssm.d * us) * jax.nn.silu(xs @ p.w_gate)) @ p.ssm.w_output

    return params, apply


def all_states(copies: int) -> Callable[[Any, Shape], int]:
    return lambda layer, s: copies * 4 * s.batch * s.steps * layer.conv.hidden_size * layer.state_size


def xlstm_slstm(layer: Any, p: Any, shape: Shape) -> Any:
    library, nn, size = load("xlstm.blocks.slstm.cell"), load("torch").nn, layer.hidden_size
    config = library.sLSTMCellConfig(
        size, layer.heads, backend="vanilla", dtype="float32", output_shape="BSH"
    )
    module = nn.Sequential(nn.Linear(size, 4 * size, bias=False), library.sLSTMCell(config))
    weights = {"0.weight": p.w_input.T, "1._recurrent_kernel_": np.stack(p.w_hidden).mT, "1._bias_": p.bias}
    return loaded(module, weights), lambda module, xs: module(xs)[0]


def plain_slstm(layer: Any, params: Any, shape: Shape) -> Any:
    def apply(p: Any, xs: jax.Array) -> jax.Array:
        def step(carry: Any, x: jax.Array) -> Any:
            h, c, n, m = carry
            i, f, z, o = x + jnp.einsum("bhi,higj->gbhj", h, recurrent)
            new_m = jnp.maximum(log_f := jax.nn.log_sigmoid(f) + m, i)
            i, f = jnp.exp(i - new_m), jnp.exp(log_f - new_m)
            c, n = f * c + i * jnp.tanh(z), f * n + i
            return ((h := jax.nn.sigmoid(o) * c / n), c, n, new_m), h

        zeros = jnp.zeros((len(xs), layer.heads, layer.hidden_size // layer.heads))
        recurrent = jnp.stack(p.w_hidden).reshape(*zeros.shape[1:], 4, -1)
        projected = (xs @ p.w_input + p.bias).reshape(*xs.shape[:2], 4, *zeros.shape[1:])
        hs = jax.lax.scan(step, (zeros, zeros, zeros, zeros - 1e30), projected.transpose(1, 2, 0, 3, 4))[1]
        return hs.swapaxes(0, 1).reshape(xs.shape)

    return params, apply


def xlstm_mlstm(layer: Any, p: Any, shape: Shape, kernel: str | None = None) -> Any:
    library, channels = load("xlstm.blocks.mlstm.layer"), len(p.cell.gain)
    config = library.mLSTMLayerConfig(
        embedding_dim=layer.hidden_size,
        num_heads=layer.cell.heads,
        context_length=shape.steps,
        round_proj_up_to_multiple_of=channels,
    )
    weights = {
        "proj_up.weight": np.hstack([p.w_input, p.w_gate]).T,
        **{f"{name}_proj.weight": w.mT for name, w in zip("qkv", p.w_qkv, strict=True)},
        "conv1d.conv.weight": as_conv1d(p.conv.kernel),
        "conv1d.conv.bias": p.conv.bias,
        "mlstm_cell.outnorm.weight": p.cell.gain - 1,
        "learnable_skip": p.cell.skip,
        "proj_down.weight": p.cell.w_output.T,
    }
    for name, w, b in zip("if", np.split(p.w_gates.T, 2), np.split(p.bias, 2), strict=True):
        weights |= {f"mlstm_cell.{name}gate.weight": w, f"mlstm_cell.{name}gate.bias": b}
    module = loaded(library.mLSTMLayer(config), weights)
    if kernel:
        chunkwise = load("mlstm_kernels.torch.chunkwise").registry[kernel]

        def backend(
            queries: Any, keys: Any, values: Any, igate_preact: Any, fgate_preact: Any, **_: Any
        ) -> Any:
            arrays = queries, keys, values, igate_preact[..., 0], fgate_preact[..., 0]
            return chunkwise(*(x.contiguous() for x in arrays), chunk_size=min(64, shape.steps))

        module.mlstm_cell.backend_fn = backend
    return module, call


def qwen_deltanet(layer: Any, p: Any, shape: Shape) -> Any:
    library = load("transformers.models.qwen3_next.modeling_qwen3_next")
    heads, size, width = layer.cell.heads, layer.cell.key_size, layer.hidden_size
    config = library.Qwen3NextConfig(
        hidden_size=width,
        linear_num_key_heads=heads,
        linear_num_value_heads=heads,
        linear_key_head_dim=size,
        linear_value_head_dim=size,
    )

    def by_head(*parts: np.ndarray) -> np.ndarray:
        return np.concatenate([w.reshape(width, heads, -1) for w in parts], -1).reshape(width, -1).T

    weights = {
        "in_proj_qkvz.weight": by_head(*np.split(p.w_input, 3, -1), p.cell.w_gate),
        "in_proj_ba.weight": by_head(*np.split(p.cell.w_gates, 2, -1)[::-1]),
        "conv1d.weight": as_conv1d(p.conv.kernel),
        "dt_bias": p.cell.delta_bias,
        "A_log": p.cell.log_a,
        "norm.weight": p.cell.gain,
        "out_proj.weight": p.cell.w_output.T,
    }
    return loaded(library.Qwen3NextGatedDeltaNet(config, 0), weights), call


def llama_attention(layer: Any, p: Any, shape: Shape, in_blocks: bool = False) -> Any:
    """A window is a mask, as in Mistral. Without one, SDPA skips the scores of later steps."""
    library, torch, window = load("transformers.models.llama.modeling_llama"), load("torch"), layer.window
    heads, size = layer.head_shape
    config = library.LlamaConfig(
        hidden_size=layer.hidden_size, num_attention_heads=heads, head_dim=size, attn_implementation="sdpa"
    )
    weights = {f"{name}_proj.weight": w.T for name, w in zip("qkvo", p, strict=True)}
    module, steps = loaded(library.LlamaAttention(config, 0), weights), torch.arange(shape.steps)
    rotation = library.LlamaRotaryEmbedding(config)(torch.zeros(()), steps[None])
    mask = (
        None
        if window >= shape.steps
        else torch.ones(len(steps), len(steps), dtype=bool).tril().triu(1 - window)
    )
    if mask is None or not in_blocks:
        return module, lambda module, xs: module(xs, rotation, mask if mask is None else mask[None, None])[0]

    def apply(module: Any, xs: Any) -> Any:
        """Each block of `window` queries sees its own keys and those of the block before."""
        products = module.q_proj(xs), module.k_proj(xs), module.v_proj(xs)
        q, k, v = (x.unflatten(-1, (heads, size)).transpose(1, 2) for x in products)
        qs, ks, vs = (x.split(window, 2) for x in (*library.apply_rotary_pos_emb(q, k, *rotation), v))
        attend = torch.nn.functional.scaled_dot_product_attention
        ys = [attend(qs[0], ks[0], vs[0], is_causal=True)]
        for i in range(1, len(qs)):
            k, v = (torch.cat(x[i - 1 : i + 1], 2) for x in (ks, vs))
            ys.append(attend(qs[i], k, v, mask[window : k.shape[2], : k.shape[2]]))
        return module.o_proj(torch.cat(ys, 2).transpose(1, 2).flatten(2))

    return module, apply


def plain(name: str, build: Build, **others: Any) -> Peer:
    return Peer(f"plain JAX, {name}", build, in_jax=True, is_published=False, **others)


_with = functools.partial
_GEMMA_SCAN = _with(gemma_in_jax, scan="LINEAR_NATIVE")
_LLAMA = Peer("transformers, SDPA", llama_attention, is_quadratic=True)
PEERS = {
    "lru": [
        Peer("memax", memax_lru, in_jax=True),
        plain("scan", _with(plain_lru, is_parallel=False)),
        plain("associative_scan", _with(plain_lru, is_parallel=True)),
    ],
    "rglru": [
        Peer("recurrentgemma, JAX scan", _GEMMA_SCAN, in_jax=True, compiles_slowly=True),
        Peer("recurrentgemma, JAX scan unrolled 4 times", _with(_GEMMA_SCAN, unroll=4), in_jax=True),
        Peer("recurrentgemma, JAX associative", _with(gemma_in_jax, scan="ASSOCIATIVE_NATIVE"), in_jax=True),
        Peer("recurrentgemma, PyTorch", gemma_in_torch, is_quadratic=True),
        plain("scan", plain_rglru),
    ],
    "mamba": [
        Peer("mambapy", mambapy, bytes=all_states(12)),
        Peer("transformers, parallel scan", _with(mamba_mixer, use_mambapy=True), bytes=all_states(12)),
        Peer(
            "transformers, loop",
            _with(mamba_mixer, use_mambapy=False),
            is_quadratic=True,
            bytes=all_states(12),
        ),
        plain("scan", plain_mamba, bytes=all_states(4)),
    ],
    "slstm": [Peer("xlstm", xlstm_slstm, is_quadratic=True), plain("scan", plain_slstm)],
    "mlstm": [
        Peer(
            "xlstm, parallel",
            xlstm_mlstm,
            is_quadratic=True,
            bytes=lambda layer, shape: 12 * 4 * shape.batch * layer.cell.heads * shape.steps**2,
        ),
        Peer("xlstm, chunkwise", _with(xlstm_mlstm, kernel="native_autograd")),
        Peer("xlstm, chunkwise with its own backward", _with(xlstm_mlstm, kernel="native_custbw")),
    ],
    "gated_deltanet": [Peer("transformers, chunkwise", qwen_deltanet)],
    "attention": [
        _LLAMA,
        Peer("plain PyTorch, SDPA in blocks", _with(llama_attention, in_blocks=True), is_published=False),
    ],
    "full_attention": [_LLAMA],
}
