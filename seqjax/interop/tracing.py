"""Traces a signature with symbolic sizes, and finds which of its axes can be free."""

import collections
import functools
import itertools
import logging
import math
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.errors import UsageError
from seqjax.interop.signature import Signature
from seqjax.kernels.interface import Run
from seqjax.plan import Exporter, exporter, recording

_log = logging.getLogger(__name__)

_Axis: TypeAlias = tuple[str, int]  # an input's name, and one of its axes
_Result = TypeVar("_Result")


class Traced(NamedTuple):
    """A signature's jaxpr, with the shape and type of each of its inputs and outputs, in order."""

    jaxpr: Any
    inputs: dict[str, Any]
    outputs: dict[str, Any]
    min_sizes: dict[str, int]  # of each free axis but the batch


class _Free(NamedTuple):
    axes: list[_Axis]  # which have one size
    least: int


class _DependsOnSize(Exception):
    """For what JAX lets pass."""


def as_reference(reference: Run, padding: jax.Array | None) -> Run:
    return reference


def printable(shape: tuple[Any, ...]) -> list[int | str]:
    return [str(size) if jax.export.is_symbolic_dim(size) else size for size in shape]


def trace(
    signature: Signature, cells: Exporter, finish: Callable[[Traced], _Result], compares: bool
) -> tuple[Traced, _Result]:
    """With a free batch axis, and each other axis free for which tracing and `finish` succeed.

    Python's `==` and `if` on a symbolic size take a branch without a word. So if it `compares`, the symbolic
    function must also give what the plain one does.
    """

    def attempt(free: list[_Free]) -> tuple[Traced, _Result]:
        traced = _trace(signature, cells, free)
        if compares:
            _compare(signature, free)
        return traced, finish(traced)

    try:
        with recording() as plans:
            found = attempt([])
    except UsageError:
        raise
    except Exception as error:  # It may be the user's code, and symbolic sizes fail in many ways.
        jax.eval_shape(signature, signature.arrays(2))  # A fault of its own is the better message.
        raise UsageError(f"the model's code needs to know the size of the batch: {_cause(error)}") from error

    free, causes = list[_Free](), list[str]()
    for size, group in _candidates(signature, found[0]):
        axes, least = [axis for axis in group if not any(axis in each.axes for each in free)], 1
        while axes:
            try:
                found, free = attempt(wider := [*free, _Free(axes, least)]), wider
                break
            except Exception as error:
                # Code that drops the first step, say, must know that there are two.
                needs_more = isinstance(error, jax.errors.InconclusiveDimensionOperation)
                if not needs_more or (least := math.ceil(1.5 * least)) > max(size, 2):
                    causes.append(f"Axis {axes[0][1]} of {axes[0][0]} is fixed at {size:,}: {_cause(error)}")
                    break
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
        yield from ((size, [axis]) for axis in axes)
        if len(axes) > 1:
            yield size, axes


def _specs(signature: Signature, free: list[_Free]) -> tuple[dict[str, Any], dict[str, int]]:
    """Each input's symbolic shape and type, and each symbol's least size."""
    least = {f"T{index + 1}" if index else "T": each.least for index, each in enumerate(free)}
    symbols = {axis: symbol for symbol, each in zip(least, free, strict=True) for axis in each.axes}
    scope, specs = jax.export.SymbolicScope([f"{symbol} >= {size}" for symbol, size in least.items()]), {}
    for name, x in signature.arrays(1).items():
        sizes = ["B", *(symbols.get((name, axis), str(x.shape[axis])) for axis in range(1, x.ndim))]
        shape = jax.export.symbolic_shape(",".join(sizes[: x.ndim]), scope=scope)
        specs[name] = jax.ShapeDtypeStruct(shape, x.dtype)
    return specs, least


def _trace(signature: Signature, cells: Exporter, free: list[_Free]) -> Traced:
    from jax.extend.core import ClosedJaxpr
    from jax.interpreters.partial_eval import dce_jaxpr

    inputs, least = _specs(signature, free)
    with exporter(cells):
        whole, outputs = jax.make_jaxpr(signature, return_shape=True)(collections.OrderedDict(inputs))
    _check_reshapes(whole.jaxpr)
    if twice := inputs.keys() & outputs.keys():
        raise UsageError(f"{min(twice)} is the name of both an input and an output. Rename one")
    # A batch may hold labels, which the model does not read.
    is_carry = [name not in signature.inputs for name in inputs]
    jaxpr, is_used = dce_jaxpr(whole.jaxpr, [True] * len(outputs), is_carry)
    used = dict(itertools.compress(inputs.items(), is_used))
    return Traced(ClosedJaxpr(jaxpr, whole.consts), used, dict(outputs), least)


def _check_reshapes(jaxpr: Any) -> None:
    for equation in jaxpr.eqns:
        for inner in (each for each in jax.tree.leaves(equation.params) if hasattr(each, "eqns")):
            _check_reshapes(inner)
        if equation.primitive.name == "reshape":
            before, after = equation.invars[0].aval.shape, equation.outvars[0].aval.shape
            if math.prod(before) != math.prod(after):
                raise _DependsOnSize(f"it reshapes an array of shape {before} to {after}")


def _compare(signature: Signature, free: list[_Free]) -> None:
    """On the example's sizes, and on sizes that are one larger."""
    with exporter(as_reference):
        exported = jax.export.export(plain := jax.jit(signature))(_specs(signature, free)[0])
        for more in (0, 1):
            arrays = signature.arrays(1 + more)
            for each in free:
                for name, axis in each.axes:
                    size = max(arrays[name].shape[axis], each.least) + more
                    arrays[name] = arrays[name].take(np.arange(size), axis, mode="wrap")
            pairs = zip(exported.call(arrays).values(), plain(arrays).values(), strict=True)
            is_close = functools.partial(np.allclose, rtol=1e-3, atol=1e-4, equal_nan=True)
            if not all(a.shape == b.shape and is_close(a, b) for a, b in pairs):
                raise _DependsOnSize("it takes another branch for some sizes")


def _cause(error: Exception) -> str:
    """The error's first line, after the last line of code outside any library that it passed through."""
    if isinstance(error, _DependsOnSize):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((each for each in reversed(frames) if "site-packages" not in each.filename), frames[-1])
    message = str(error).partition("\n")[0]
    advice = ". Write x.shape[0] for len(x)" if "len(" in (frame.line or "") else ""
    return f"{Path(frame.filename).name}, line {frame.lineno}: {message}{advice}"
