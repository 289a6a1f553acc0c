"""`stream`: one step at a time, with as little as can be between the calls."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.cells import shapes
from seqjax.cells.inputs import Inputs, as_inputs, feature_sizes, leading_shape
from seqjax.cells.layer import Carry, Layer, Params, check_steppable
from seqjax.cells.precision import at_this_precision
from seqjax.kernels import dispatch
from seqjax.memory import tree_bytes

Step = Callable[..., tuple[Carry, Any]]

# Smaller weights are constants of the program. As an argument they would add a tenth to a call.
_MAX_CONSTANT_BYTES = 3 * 2**20


def stream(layer: Layer, params: Params) -> Step:
    """Gives `step(carry, x, reset=None) -> (carry, y)`, which is `layer(params, carry, x, reset=reset)`.

    It is compiled, and its weights are prepared once for each shape of `x`. A `carry` of `None` is the
    initial one. If `x` is a NumPy array, so is `y`. It is for inference, so it takes no key. Its
    products keep the precision that is in force here.
    """
    check_steppable("layer", layer)
    params = jax.tree.map(jnp.array, params)  # A copy, since the caller may change or donate its own.
    with jax.ensure_compile_time_eval():
        concrete = type(jax.device_put(0))

    @functools.lru_cache(maxsize=8)
    @at_this_precision
    def compiled(shape: Any, dtype: Any, has_reset: bool, structure: Any = None) -> _Compiled:
        """With the `structure` of the inputs, there is a shape and a type for each of their arrays."""
        pairs = zip(shape, dtype, strict=True) if structure else [(shape, dtype)]
        leaves = [jax.ShapeDtypeStruct(size, jax.dtypes.canonicalize_dtype(kind)) for size, kind in pairs]
        return _compile(layer, params, structure.unflatten(leaves) if structure else leaves[0], has_reset)

    def step(carry: Carry | None, x: Inputs, reset: Any = None) -> tuple[Carry, Any]:
        if as_numpy := type(x) is np.ndarray:
            call, initial, path = compiled(x.shape, x.dtype, reset is not None)
        else:
            leaves, structure = jax.tree.flatten(x := as_inputs("x", x, has_time=False))
            sizes, dtypes = zip(*((leaf.shape, leaf.dtype) for leaf in leaves), strict=True)
            as_numpy = all(isinstance(leaf, np.ndarray) for leaf in leaves)
            call, initial, path = compiled(sizes, dtypes, reset is not None, structure)
        y: Any = call(initial if carry is None else carry, x, reset)
        carry = y[0]
        for index in path:
            y = y[index]
        if as_numpy:
            y = np.asarray(y) if type(y) is concrete else jax.tree.map(_to_numpy, y)
        return carry, y

    return step


class _Compiled(NamedTuple):
    call: Step
    initial: Carry
    path: tuple[int, ...]  # to the output, in the results of `call`


def _compile(layer: Layer, params: Params, x: Inputs, has_reset: bool) -> _Compiled:
    batch_shape = leading_shape(as_inputs("x", x, has_time=False))
    shapes.check_params(layer, params, "x", feature_sizes(x))

    def one_step(params: Params, inputs: Any) -> tuple[Carry, Any]:
        return layer(params, *inputs[:2], reset=inputs[2])

    def start(params: Params) -> Carry:
        return jax.tree.map(jnp.asarray, layer.initial_carry(params, batch_shape))

    inputs = jax.eval_shape(start, params), x, jax.ShapeDtypeStruct(batch_shape, bool) if has_reset else None
    prepare, apply = dispatch.split_off_weights(one_step, params, inputs, batch_shape)
    with jax.ensure_compile_time_eval():  # The first call may come from a function that JAX is tracing.
        prepared, initial = jax.jit(lambda params: (prepare(params), start(params)))(params)
    paths = []

    @at_this_precision
    def run(weights: Any, carry: Carry, x: Inputs, reset: Any) -> tuple[Carry, Any]:
        shapes.check_carry(carry, initial)
        pairs = zip(jax.tree.leaves(carry), jax.tree.leaves(initial), strict=True)
        leaves = [jnp.asarray(given, like.dtype) for given, like in pairs]
        carry = jax.tree.unflatten(jax.tree.structure(initial), leaves)
        if has_reset:
            reset = jnp.broadcast_to(shapes.checked_reset(reset, batch_shape), batch_shape)
        carry, y = apply(weights, (carry, x, reset))
        # An output that is an array of the carry is given once, or XLA would copy it.
        paths.append(_find(y, (carry, y)))
        return carry, y if paths[-1] == (1,) else None

    jax.eval_shape(run, prepared, *inputs)
    if tree_bytes(prepared) <= _MAX_CONSTANT_BYTES:
        return _Compiled(jax.jit(functools.partial(run, prepared)), initial, paths[0])
    return _Compiled(functools.partial(jax.jit(run), prepared), initial, paths[0])


def _find(target: Any, tuples: Any) -> Any:
    """The indices that first lead to `target` through nested tuples, if any do."""
    if tuples is target:
        return ()
    paths = (_find(target, part) for part in tuples) if isinstance(tuples, tuple) else ()
    return next(((index, *path) for index, path in enumerate(paths) if path is not None), None)


def _to_numpy(y: jax.Array) -> Any:
    return y if isinstance(y, jax.core.Tracer) else np.asarray(y)
