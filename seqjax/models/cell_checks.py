"""What a command can tell of a cell before the data gives its input size."""

import collections
from typing import Any

import jax
import jax.numpy as jnp

from seqjax.cells.base import Params
from seqjax.errors import UsageError
from seqjax.layers import BY_NAME
from seqjax.scan import unroll


def abstract_arguments(cell: Any) -> tuple[Params, Any] | None:
    """The shapes of parameters and sequences, for inputs as wide as the cell. `None` if it refuses those."""
    params = _abstract_params(cell, cell.hidden_size)
    return None if params is None else (params, jax.ShapeDtypeStruct((2, 3, cell.hidden_size), jnp.float32))


def check_takes_and_gives_arrays(cell: Any) -> None:
    """The commands' models have one array to give a cell, and read one."""
    if type(cell) in BY_NAME.values():
        return
    name, advice = type(cell).__name__, "Run it with seqjax.unroll, in a model of your own"
    if (trial := abstract_arguments(cell)) is None:
        if _abstract_params(cell, collections.defaultdict(lambda: cell.hidden_size)) is not None:
            raise UsageError(f"--cell: {name} takes a dict of inputs, and a command has one array. {advice}")
        return
    params, xs = trial
    _, y = jax.eval_shape(lambda p, xs: unroll(cell, p, xs, implementation="reference"), params, xs)
    if not hasattr(y, "shape"):
        raise UsageError(
            f"--cell: the output of {name} is a {type(y).__name__}, and a command needs one array. {advice}"
        )


def _abstract_params(cell: Any, input_size: Any) -> Params | None:
    try:
        return jax.eval_shape(lambda: cell.init(jax.random.key(0), input_size))
    except Exception:  # It is the user's code.
        return None
