"""Mixed precision: matrix products with bfloat16 operands and float32 sums.

A product is marked by JAX's dot algorithm of that name. Its derivatives inherit the mark, and JAX's caches
know it. XLA is not left to act on it: a CPU rounds only some marked products, convolutions ignore it, and a
complex product would lose its imaginary part. So marked products are lowered here, with explicit rounding.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from seqjax.errors import UsageError

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_MARK = jax.lax.DotAlgorithmPreset.BF16_BF16_F32


@contextlib.contextmanager
def mixed_precision(dtype: DTypeLike = "bfloat16") -> Iterator[None]:
    """Within it, float32 matrix products and their derivatives round their operands to bfloat16.

    Sums and results stay float32. A product that names its own `precision` is left alone, as are complex,
    integer and float64 ones. It is also a decorator. With a `dtype` of float32 it does nothing.
    """
    if jnp.dtype(dtype) not in (jnp.float32, jnp.bfloat16):
        raise ValueError(f"dtype is {dtype!r}; expected bfloat16 or float32")
    is_mixed = jnp.dtype(dtype) == jnp.bfloat16
    with jax.default_matmul_precision(mixed().name if is_mixed else default_precision()):
        yield


@functools.cache
def mixed() -> jax.lax.DotAlgorithmPreset:
    """The `precision` that marks a product. The first call adds its lowering to JAX's own rules."""
    try:
        from jax.extend.core.primitives import conv_general_dilated_p, dot_general_p
        from jax.interpreters import mlir

        for platform, rules in [(None, mlir._lowerings), *mlir._platform_specific_lowerings.items()]:
            for primitive in rules.keys() & {dot_general_p, conv_general_dilated_p}:
                rule = functools.partial(
                    _lower, mlir.lower_fun, primitive, rules[primitive].rule, platform == "cpu"
                )
                mlir.register_lowering(primitive, rule, platform)
    except (ImportError, AttributeError) as error:
        raise UsageError(
            f"mixed precision does not work with JAX {jax.__version__} ({error}); upgrade seqjax, or use an "
            "earlier JAX"
        ) from error
    return _MARK


def default_precision() -> str | None:
    """What a product gets now, if it names no precision."""
    return jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]


def is_mixed() -> bool:
    return default_precision() == _MARK.name


def is_rounded(precision: Any, result_dtype: DTypeLike | None) -> bool:
    """Whether a product rounds its operands."""
    return precision is _MARK and result_dtype == jnp.float32


def as_operand(product: Any, weights: jax.Array) -> jax.Array:
    """`weights` as this equation of a jaxpr takes them. In a loop, XLA would convert them at every step."""
    rounds = is_rounded(product.params["precision"], product.params["preferred_element_type"])
    return weights.astype(jnp.bfloat16) if rounds else weights


def at_this_precision(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """For a function that is traced later, as a derivative's rule is, when the default may be another."""
    precision = default_precision()

    def call(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        with jax.default_matmul_precision(precision):
            return function(*arguments, **options)

    return call


def _lower(
    lower_fun: Any, primitive: Any, usual: Any, on_a_cpu: bool, context: Any, *operands: Any, **params: Any
) -> Any:
    if params["precision"] is not _MARK:
        return usual(context, *operands, **params)
    if not is_rounded(_MARK, dtype := context.avals_out[0].dtype):
        return usual(context, *operands, **params | {"precision": (jax.lax.Precision.HIGHEST,) * 2})
    params |= {"precision": None, "preferred_element_type": dtype}
    multiply = _dot_on_a_cpu if on_a_cpu and primitive.name == "dot_general" else primitive.bind

    def rounded(a: jax.Array, b: jax.Array) -> jax.Array:
        return multiply(a.astype(jnp.bfloat16), b.astype(jnp.bfloat16), **params)

    return lower_fun(rounded, multiple_results=False)(context, *operands)


def _dot_on_a_cpu(a: jax.Array, b: jax.Array, *, dimension_numbers: Any, **params: Any) -> jax.Array:
    """JAX 0.10 cannot run a bfloat16 GEMM whose left operand is transposed.

    So its axes are put in order, and barriers keep XLA from folding a transpose into the GEMM.
    """
    (contracted, b_contracted), (batch, b_batch) = dimension_numbers
    free = [axis for axis in range(a.ndim) if axis not in (*batch, *contracted)]
    dimensions = (range(a.ndim - len(contracted), a.ndim), b_contracted), (range(len(batch)), b_batch)
    a, b = jax.lax.optimization_barrier((a.transpose(*batch, *free, *contracted), b))
    with jax.default_matmul_precision(None):
        return jax.lax.optimization_barrier(jax.lax.dot_general(a, b, dimensions, **params))
