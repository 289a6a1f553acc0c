"""The fused kernel's softmax cross-entropy."""

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.cells.precision import is_mixed
from seqjax.kernels.fused import library


def cross_entropy(
    states: jax.Array, table: jax.Array, bias: jax.Array, targets: jax.Array, weights: jax.Array | None
) -> list[jax.Array]:
    """Each token's loss and, given `weights`, the weighted sum's gradients to the first three arguments."""
    instructions = library.instruction_set()
    sizes = library.SoftmaxSizes(len(states), *table.shape, weights is not None, is_mixed())  # type: ignore[call-arg]
    if sizes.rounded:
        states, table = (
            jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7) for x in (states, table)
        )
    arguments = [states, table, bias, targets.astype(jnp.int32)]
    shapes = [targets.shape]
    if weights is not None:
        arguments.append(weights.astype(jnp.float32))
        shapes += [states.shape, table.shape, bias.shape]
    results = [jax.ShapeDtypeStruct((1, *shape), jnp.float32) for shape in shapes]
    workspace = jax.ShapeDtypeStruct((1, library.softmax_workspace(instructions, sizes)), jnp.uint32)
    call = jax.ffi.ffi_call(library.SOFTMAX_TARGET, [*results, workspace], vmap_method="sequential")
    *outputs, _ = call(
        *(array[None] for array in arguments), instructions=instructions, sizes=np.array(sizes, np.int64)
    )
    return [output[0] for output in outputs]
