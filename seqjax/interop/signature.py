"""What is exported: a function of named arrays, whose batch and time axes are free."""

import collections
import dataclasses
import itertools
import logging
import math
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.cells.base import Carry
from seqjax.errors import UsageError
from seqjax.plan import Exporter, exporter, recording

_log = logging.getLogger(__name__)

_Axis: TypeAlias = tuple[str, int]  # an input's name, and one of its axes
_Result = TypeVar("_Result")
_CARRY = "carry"


@dataclasses.dataclass(frozen=True, eq=False)
class Signature:
    """A model as it is exported.

    Attributes:
      function: from a dict like `inputs` to a dict or a named tuple of outputs. If there is a `carry`, it
        takes that too, and returns the next one before the outputs.
      inputs: an example batch, by name. Only its shapes and types matter.
      carry: the state that a stream starts from, for one row.
      facts: what else the caller must know, such as a special token. It suits JSON.
    """

    function: Callable[..., Any]
    inputs: Mapping[str, Any]
    carry: Carry = None
    facts: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def initial_carry(self) -> dict[str, np.ndarray]:
        """By the names of its inputs."""
        return {name: np.asarray(x) for name, x in named(self.carry, _CARRY).items()}


class Traced(NamedTuple):
    """A signature's jaxpr, with the shape and type of each of its inputs and outputs, in order."""

    jaxpr: Any
    inputs: dict[str, Any]
    outputs: dict[str, Any]
    min_sizes: dict[str, int]  # of each free axis but the batch


class _WrongReshape(Exception):
    pass


class _Free(NamedTuple):
    axes: list[_Axis]  # which have one size
    least: int


def named(tree: Any, prefix: str = "") -> dict[str, Any]:
    """Each array by its dotted path."""
    paths = (
        (jax.tree_util.keystr(p, simple=True, separator="."), x) for p, x in jax.tree.leaves_with_path(tree)
    )
    return {".".join(filter(None, (prefix, path))): x for path, x in paths}


def trace(
    signature: Signature, cells: Exporter, finish: Callable[[Traced], _Result]
) -> tuple[Traced, _Result]:
    """With a free batch axis, and every other axis free that neither the function nor `finish` fixes.

    A function that can be traced on a symbolic size is right for any size, so each axis is simply tried.
    """

    def attempt(free: list[_Free]) -> tuple[Traced, _Result]:
        return (traced := _trace(signature, cells, free)), finish(traced)

    try:
        with recording() as plans:
            found = attempt([])
    except UsageError:
        raise
    except Exception as error:  # It may be the user's code, and symbolic sizes fail in many ways.
        _trace(signature, cells, [], rows="1")  # Its own fault, if it has one, is the better message.
        raise UsageError(f"the model's code needs to know the size of the batch: {_cause(error)}") from error

    free, causes = list[_Free](), list[str]()
    for size, group in _candidates(signature, found[0]):
        axes, least = [axis for axis in group if not any(axis in each.axes for each in free)], 1
        while axes and least <= max(size, 2):
            try:
                found = attempt([*free, _Free(axes, least)])
                free.append(_Free(axes, least))
                break
            except jax.errors.InconclusiveDimensionOperation as error:  # As when it drops the first step.
                cause, least = _cause(error), least + max(1, least // 2)
            except Exception as error:
                cause, least = _cause(error), size + 2
            causes.append(f"Axis {axes[0][1]} of {axes[0][0]} is fixed at {size:,}: {cause}")
    if plans and causes and not free:  # A sequence model would be expected to take any length.
        _log.warning(causes[0])
    return found


def _candidates(signature: Signature, traced: Traced) -> Iterator[tuple[int, list[_Axis]]]:
    """Axes of one size may be independent, as a source's and its target's are, or else must stay equal."""
    alike = collections.defaultdict(list)
    for name, x in traced.inputs.items():
        has_features = x.ndim > 2 and jnp.issubdtype(x.dtype, jnp.inexact)
        for axis in range(1, x.ndim - has_features) if name in signature.inputs else ():
            alike[axis, x.shape[axis]].append((name, axis))
    for (_, size), axes in alike.items():
        yield from (
            (size, group) for group in [*([axis] for axis in axes), axes][: len(axes) + (len(axes) > 1)]
        )


def _trace(signature: Signature, cells: Exporter, free: list[_Free], rows: str = "B") -> Traced:
    from jax.extend.core import ClosedJaxpr
    from jax.interpreters.partial_eval import dce_jaxpr

    least = {f"T{index + 1}" if index else "T": each.least for index, each in enumerate(free)}
    symbols = {axis: symbol for symbol, each in zip(least, free, strict=True) for axis in each.axes}
    scope = jax.export.SymbolicScope([f"{symbol} >= {size}" for symbol, size in least.items()])
    carry, outputs = signature.initial_carry, dict[str, Any]()

    def spec(name: str, x: Any) -> jax.ShapeDtypeStruct:
        sizes = [
            symbols.get((name, axis), str(size)) if axis else rows for axis, size in enumerate(np.shape(x))
        ]
        dtype = jax.dtypes.canonicalize_dtype(x.dtype)
        return jax.ShapeDtypeStruct(jax.export.symbolic_shape(",".join(sizes), scope=scope), dtype)

    def flat(*arrays: jax.Array) -> list[jax.Array]:
        given = dict(zip(signature.inputs, arrays, strict=False))
        if carry:
            before = jax.tree.unflatten(jax.tree.structure(signature.carry), arrays[len(given) :])
            after, found = signature.function(given, before)
        else:
            after, found = None, signature.function(given)
        found = (found._asdict() if hasattr(found, "_asdict") else found) | named(after, f"next_{_CARRY}")
        outputs.update({name: jax.ShapeDtypeStruct(jnp.shape(x), x.dtype) for name, x in found.items()})
        return list(found.values())

    inputs = {name: spec(name, x) for name, x in {**signature.inputs, **carry}.items()}
    with exporter(cells):
        whole = jax.make_jaxpr(flat)(*inputs.values())
    _check_reshapes(whole.jaxpr)
    if twice := inputs.keys() & outputs.keys():
        raise UsageError(f"{min(twice)} is the name of both an input and an output. Rename one")
    # A batch may hold labels, which the model does not read.
    jaxpr, is_used = dce_jaxpr(whole.jaxpr, [True] * len(outputs), [name in carry for name in inputs])
    used = dict(itertools.compress(inputs.items(), is_used))
    return Traced(ClosedJaxpr(jaxpr, whole.consts), used, outputs, least)


def _check_reshapes(jaxpr: Any) -> None:
    """JAX lets any reshape of symbolic sizes pass."""
    for equation in jaxpr.eqns:
        for inner in (each for each in jax.tree.leaves(equation.params) if hasattr(each, "eqns")):
            _check_reshapes(inner)
        if equation.primitive.name == "reshape":
            before, after = equation.invars[0].aval.shape, equation.outvars[0].aval.shape
            if math.prod(before) != math.prod(after):
                raise _WrongReshape(f"it reshapes an array of shape {before} to {after}")


def _cause(error: Exception) -> str:
    """The error's first line, after the last line of code outside JAX that it passed through."""
    if isinstance(error, _WrongReshape):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((each for each in reversed(frames) if "site-packages" not in each.filename), frames[-1])
    advice = ". Write x.shape[0] for len(x)" * ("len(" in (frame.line or ""))
    return f"{Path(frame.filename).name}, line {frame.lineno}: {str(error).partition(chr(10))[0]}{advice}"
