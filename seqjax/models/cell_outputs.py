"""What a user's cell computes for fixed inputs, by which a run notices that its code has changed."""

import contextlib
import itertools
import math
import zlib
from collections.abc import Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.cells.base import Params
from seqjax.errors import is_out_of_memory
from seqjax.scan import unroll

# For each case and row, the norm of the outputs and then their projections. `None` is what is not finite.
Outputs: TypeAlias = dict[str, list[list[float | None]]]

_FEATURES, _PROJECTIONS = 4, 3
# By kind of parameters. Weak ones let rounding errors fade, so they can run until a long delay shows.
_STEPS = {"signed": 8, "positive": 8, "weak": 300}
_WEAKNESS = 0.2
_ROW_SCALES = (0.1, 1.0, 10.0)  # Large inputs reach a clip, and small ones saturate nothing.
_MAX_RANDOM_VALUES = 1_000_003  # A large matrix repeats them, and a prime number keeps its rows apart.
_TOLERANCE = 1e-4  # of the norm


def cell_outputs(cell: Any, associative: bool) -> Outputs:
    """Only the shapes come from `cell.init`, whose draws differ between JAX versions and may be zeros.

    Positive parameters suit a cell that takes their roots or logarithms. A cell may refuse an input size.
    It gets no noise, as in evaluation.
    """
    outputs = {}
    implementation = "associative" if associative else "reference"  # Only one calls `linear_form`.
    with alike_everywhere():
        for features, kind in itertools.product({_FEATURES, cell.hidden_size}, _STEPS):
            try:
                shapes = jax.eval_shape(lambda key, size=features: cell.init(key, size), jax.random.key(0))
                drawn = draw("inputs", (len(_ROW_SCALES), _STEPS[kind], features))
                xs = jnp.asarray(drawn * np.reshape(_ROW_SCALES, (-1, 1, 1)), jnp.float32)
                _, ys = unroll(cell, random_parameters(shapes, kind), xs, implementation=implementation)
            except Exception as error:  # It is the user's code.
                if is_out_of_memory(error):
                    raise
                continue
            outputs[f"{features} features, {kind} parameters"] = [summary(row) for row in np.asarray(ys)]
    return dict(sorted(outputs.items()))


def agree(stored: Mapping[str, Any], found: Outputs) -> bool:
    """Whether they differ by no more than rounding."""
    for case, rows in stored.items():
        if len(found.get(case, ())) != len(rows):
            return False
        old, new = np.array(rows, float), np.array(found[case], float)
        limit = _TOLERANCE * np.nan_to_num(old[:, :1])
        if not ((np.abs(old - new) <= limit) | (np.isnan(old) & np.isnan(new))).all():
            return False
    return True


def alike_everywhere() -> contextlib.ExitStack:
    settings = contextlib.ExitStack()
    with contextlib.suppress(RuntimeError):  # JAX_PLATFORMS may leave the CPU out.
        settings.enter_context(jax.default_device(jax.local_devices(backend="cpu")[0]))
    settings.enter_context(jax.default_matmul_precision("highest"))
    settings.enter_context(jax.enable_x64(False))
    settings.enter_context(jax.numpy_rank_promotion("allow"))
    settings.enter_context(jax.debug_nans(False))
    return settings


def draw(name: str, shape: tuple[int, ...]) -> np.ndarray:
    """Uniform, with variance 1. NumPy promises never to change what `RandomState` gives."""
    rng, count = np.random.RandomState(zlib.crc32(name.encode())), min(math.prod(shape), _MAX_RANDOM_VALUES)
    return np.resize(rng.uniform(-(3**0.5), 3**0.5, count).astype(np.float32), shape)


def random_parameters(shapes: Params, kind: str) -> Params:
    def fill(path: Any, leaf: Any) -> jax.Array:
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        values, fan_in = draw(name, leaf.shape), max(leaf.shape[-2], 1) if leaf.ndim > 1 else 2
        values = np.abs(values) / fan_in if kind == "positive" else values / fan_in**0.5
        values *= _WEAKNESS if kind == "weak" else 1
        if jnp.issubdtype(leaf.dtype, jnp.complexfloating):
            values = values * np.exp(1j * draw(f"{name} phase", leaf.shape))
        return jnp.asarray(np.asarray(values).astype(leaf.dtype))

    return jax.tree.map_with_path(fill, shapes)


def summary(outputs: np.ndarray) -> list[float | None]:
    """A few numbers that a change in any output moves."""
    values = outputs.astype(np.complex128).ravel().view(np.float64)
    if not np.isfinite(values).all():
        return [None] * (1 + _PROJECTIONS)
    figures = [np.linalg.norm(values), *draw("projections", (_PROJECTIONS, len(values))) @ values]
    return [float(f"{figure:.7g}") for figure in figures]
