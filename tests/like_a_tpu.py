"""`pytest -p tests.like_a_tpu`: the CPU rounds float32 as coarsely as a TPU may, under a TPU's tolerances.

JAX's accuracy tests allow a TPU's fast `tanh` an error of 2⁻¹², and its `log` one of 2⁻¹⁰. Its matrix
products take bfloat16 operands by default. The kernel is not affected, so leave it out with `-k`.
"""

import pytest

# The bits that each keeps. The exponential is more exact, and is treated as `tanh` is.
_MANTISSAS = {"tanh_p": 11, "logistic_p": 11, "exp_p": 11, "log_p": 9, "log1p_p": 10, "dot_general_p": 7}


@pytest.fixture(scope="session", autouse=True)
def like_a_tpu():
    import jax
    from jax._src.interpreters import mlir
    from jax._src.lib.mlir.dialects import hlo

    def coarse(primitive, bits):
        def rounded(values, types):
            return [
                hlo.reduce_precision(x, mlir.i32_attr(8), mlir.i32_attr(bits))
                if each.dtype == "float32"
                else x
                for x, each in zip(values, types, strict=True)
            ]

        def lower(context, *operands, **params):
            if primitive is not jax.lax.dot_general_p:
                return rounded(exact(context, *operands, **params), context.avals_out)
            if params["precision"] is None or jax.lax.Precision.DEFAULT in params["precision"]:
                operands = rounded(operands, context.avals_in)
            return exact(context, *operands, **params)

        exact = (mlir._platform_specific_lowerings["cpu"].get(primitive) or mlir._lowerings[primitive]).rule
        mlir.register_lowering(primitive, lower, platform="cpu")

    for name, bits in _MANTISSAS.items():
        coarse(getattr(jax.lax, name), bits)
    with pytest.MonkeyPatch.context() as patch:
        for module in ("tests.arrays", "seqjax.testing.checks"):
            patch.setattr(f"{module}.default_platform", lambda: "tpu")
        yield
