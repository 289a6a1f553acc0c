"""JAX's operations in ONNX Runtime, against JAX, at sizes that they were not traced with."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from jax import lax

import seqjax
from seqjax.interop import Signature
from seqjax.interop.exporting import as_onnx
from tests.marks import slow_but

TABLE = np.random.default_rng(0).standard_normal((5, 4, 3), "f")
UNARY = (
    "abs arcsinh arctan ceil cos cosh exp exp2 floor isfinite isnan negative rint sign sin sinh square tanh"
)
ACTIVATIONS = (
    "celu elu gelu hard_swish leaky_relu log_softmax mish relu6 selu sigmoid silu softplus standardize"
)


def small(x):
    return x * 1e-9


# Each takes floats [B, T, 4], and integers [B, T] from -7 to 7.
FUNCTIONS = {
    "elementwise": lambda x, n: [
        *(getattr(jnp, name)(3 * x) for name in UNARY.split()),
        *(getattr(jax.nn, name)(3 * x) for name in ACTIVATIONS.split()),
        *(f(jnp.tanh(x) * 0.9) for f in (jnp.arccos, jnp.arcsin, jnp.arctanh, jnp.tan, lax.erf, lax.erfc)),
        *(f(2 + x**2) for f in (jnp.arccosh, jnp.log, jnp.sqrt, lax.rsqrt, lambda y: y**-3, lambda y: y**x)),
        *(
            lax.round(n / 2),
            lax.clamp(-0.5, x, 0.5),
            x % 0.3,
            x.astype(jnp.bfloat16).astype("f"),
            x.astype(int),
        ),
    ],
    "near zero": lambda x, n: [
        jnp.log1p(small(x)) * 1e9,
        jnp.expm1(small(x)) * 1e9,
        jnp.expm1(5 * x),
        jnp.log(jax.nn.sigmoid(x - 30)),
    ],
    "integers": lambda x, n: [
        n // 3,
        n % 3,
        lax.rem(n, 3),
        n // -2,
        n & 5,
        n | 1,
        n ^ 3,
        ~n,
        n * 2**30,
        n != 2,
    ],
    "booleans": lambda x, n: [
        *(jnp.where(n > 0, n < 3, n < -3), (n > 0) ^ (n > 2), jnp.maximum(n > 3, n < -3), (n > 0) == (n > 2)),
        *(
            (n > 5).any(1),
            (n > -5).all(1),
            jnp.pad(n > 0, 1)[1:],
            (n > 0).argmax(1),
            lax.select_n(n % 3, n, -n, n * n),
        ),
    ],
    "reductions": lambda x, n: [
        *(
            f(x, axis)
            for f in (jnp.sum, jnp.max, jnp.min, jnp.prod, jnp.mean, jnp.var)
            for axis in (1, (1, 2), ())
        ),
        *(n.sum(1), n.max(1), n.argmax(1), n.argmin(1), jax.nn.logsumexp(x, 1)),
        jnp.max(x, 1, where=n[..., None] > 5, initial=-jnp.inf),
    ],
    "cumulative": lambda x, n: [
        f(x, 1, reverse)
        for f in (lax.cumsum, lax.cumprod, lax.cummax, lax.cummin, lax.cumlogsumexp)
        for reverse in (False, True)
    ],
    "products": lambda x, n: [
        *(x @ TABLE[0], x @ TABLE[0, :, 0], x @ TABLE[:, :, 0].T, jnp.einsum("btd,bsd->bst", x, x)),
        *(
            jnp.einsum("btd,kdh->hbk", x, TABLE),
            jnp.einsum("btd,ed->bte", x, TABLE[:, :, 1]),
            jnp.einsum("bt,bs->bts", n, n),
        ),
    ],
    "shapes": lambda x, n: [
        *(
            x[:, ::-1, 1::2],
            x[:, -1],
            x[:, 1:],
            x[:, :2],
            x[:, ::2],
            jnp.roll(x, 1, 2),
            jnp.tile(x, (1, 2, 3)),
        ),
        *(
            jnp.repeat(x, 2, 2),
            jnp.stack(jnp.unstack(x, axis=2), 1),
            *jnp.split(x, [1, 1, 3], 2),
            x.reshape(x.shape[0], -1),
        ),
        lax.pad(x, 2.0, [(0, 0, 0), (2, -1, 0), (-1, 1, 0)]),
        jnp.tril(jnp.ones((*x.shape[:2], x.shape[1]))) * (x.shape[1] ** 2 // -3 + x.shape[1] % 2),
    ],
    "gathers": lambda x, n: [
        *(jnp.asarray(TABLE).at[n].get(mode=mode) for mode in ("clip", "fill")),
        *(
            jnp.take(TABLE, n, axis=1),
            jnp.asarray(TABLE)[n, :, -n],
            jnp.asarray(TABLE)[1:3, n, :2],
            x[..., [3, 0]],
        ),
        *(jnp.take_along_axis(x, n[..., None], axis) for axis in (1, 2)),
        jax.vmap(jax.vmap(lambda row, start: lax.dynamic_slice_in_dim(row, start, 2)))(x, n),
        lax.dynamic_slice_in_dim(x, n[0, 0], 3, 2),
    ],
    "scatters": lambda x, n: [
        *(
            jax.vmap(lambda x, n, kind=kind: getattr(jnp.ones((5, 4)).at[n], kind)(x))(x, n)
            for kind in ("add", "mul", "max", "min")
        ),
        *(
            x.at[:, 0].set(1),
            x.at[..., 1:3].add(x[..., :2]),
            lax.dynamic_update_slice_in_dim(x, -x[..., :2], n[0, 0], 2),
        ),
        jax.vmap(lambda n: jnp.zeros(5, bool).at[n].set(True, mode="clip"))(n),
    ],
    "sorting": lambda x, n: [jnp.sort(x, 1), jnp.argsort(n, 1), jnp.argsort(n > 0, 1), *lax.top_k(x, 2)],
    "loops": lambda x, n: [
        *lax.scan(lambda c, x: (c * x + 1, c), x[:, 0], x[:, 1:].swapaxes(0, 1), reverse=True),
        lax.while_loop(lambda y: jnp.abs(y).max() < n.max() * 9, lambda y: 2 * y, x),
        lax.fori_loop(0, 3, lambda i, y: y * i + 1, x),
        lax.switch(n[0, 0] // 4, [jnp.sin, jnp.cos, jnp.abs], x),
        jax.checkpoint(jnp.tanh)(x),
    ],
    "convolutions": lambda x, n: [
        lax.conv_general_dilated(x, TABLE, (2,), [(8, 1)], None, (2,), ("NWC", "WIO", "NWC")),
        lax.conv_general_dilated(x, TABLE[:, :2, :2], (2,), "SAME", None, None, ("NWC", "WIO", "NWC"), 2),
        *(pool(x[..., None], (1, 3), (1, 2), [(0, 0), (1, 1)]) for pool in (nn.max_pool, nn.avg_pool)),
    ],
}


def drawn(rows, steps):
    rng = np.random.default_rng(steps)
    return {
        "x": rng.standard_normal((rows, steps, 4), "f"),
        "n": rng.integers(-7, 8, (rows, steps), np.int32),
    }


def exported(function):
    def outputs(inputs):
        return {f"y{index}": y for index, y in enumerate(function(inputs["x"], inputs["n"]))}

    return as_onnx(Signature(outputs, drawn(1, 6)))


@pytest.mark.parametrize("name", slow_but(FUNCTIONS, "near zero"))
def test_onnx_runtime_gives_what_jax_does(name):
    content, traced = exported(FUNCTIONS[name])
    session = onnxruntime.InferenceSession(content)
    for inputs in (drawn(3, 7), drawn(2, max(traced.min_sizes.values()))):
        found = session.run(None, {name: inputs[name] for name in traced.inputs})
        for index, (y, expected) in enumerate(zip(found, jax.jit(FUNCTIONS[name])(**inputs), strict=True)):
            assert (y.shape, y.dtype) == (expected.shape, expected.dtype), index
            np.testing.assert_allclose(y, expected, rtol=2e-5, atol=2e-6, err_msg=f"output {index}")


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lax.lgamma, "the operation lgamma"),
        (lambda x: (x > 0) @ (TABLE[0] > 0), "arithmetic in bool"),
        (lambda x: jnp.where(x > 0, x.astype("int16"), 0), "arithmetic in int16"),
        (lambda x: -x.astype(jnp.bfloat16), "arithmetic in bfloat16"),
    ],
)
def test_other_operations_are_refused_by_name(function, cause):
    with pytest.raises(seqjax.UsageError, match=cause):
        exported(lambda x, n: [function(x)])
