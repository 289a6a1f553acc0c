"""A user's Optax optimiser: as the value of a setting, and as a transformation whose state can be stored."""

import hashlib
import re
from collections.abc import Iterator
from typing import Any, Self

import jax
import numpy as np
import optax
from jax.extend import core

from seqjax.cells.base import Params
from seqjax.cells.shapes import is_key
from seqjax.errors import UsageError

_STORED = re.compile(r"optax(:[0-9a-f]+)?")
_UNHASHED = ("name", "shape")  # So that a wider model has the same fingerprint.


class OptaxOptimizer(str):
    """What a run stores, "optax:" and a fingerprint, with the optimiser itself attached."""

    transformation: optax.GradientTransformationExtraArgs

    def __new__(cls, optimizer: Any, name: str = "optax") -> Self:
        self = super().__new__(cls, name)
        if isinstance(optimizer, optax.MultiSteps):
            optimizer = optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
        self.transformation = optax.with_extra_args_support(optimizer)
        return self

    def __reduce__(self) -> Any:
        """Closures cannot be pickled."""
        return str, (str(self),)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def fingerprinted(self, params: Params) -> "OptaxOptimizer":
        """By its arithmetic on parameters of these shapes, which holds every rate, schedule and mask."""

        def first_update(params: Params, grads: Params, loss: jax.Array) -> Any:
            state = self.transformation.init(params)
            return self.transformation.update(grads, state, params, value=loss, grad=grads)

        try:
            closed = jax.make_jaxpr(first_update)(params, params, np.float32(0))
        except Exception as error:
            raise UsageError(
                "the Optax optimiser cannot update these parameters. It is given the gradients, its state, "
                "the parameters, `value` and `grad`, but no `value_fn` for a line search. It raises "
                f"{type(error).__name__}: {error}"
            ) from error
        digest = hashlib.sha256(b" ".join(_content(closed))).hexdigest()
        return OptaxOptimizer(self.transformation, f"optax:{digest[:12]}")

    def storable(self) -> optax.GradientTransformationExtraArgs:
        """Its state holds the bits of any PRNG keys, since a checkpoint takes only plain arrays."""
        inner = self.transformation

        def as_bits(state: Any) -> Any:
            return jax.tree.map(lambda x: jax.random.key_data(x) if is_key(x) else x, state)

        def as_key(bits: Any, like: Any) -> Any:
            return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(like)) if is_key(like) else bits

        def update(grads: Any, state: Any, params: Any = None, **extra: Any) -> Any:
            state = jax.tree.map(as_key, state, inner.init(params))
            updates, state = inner.update(grads, state, params, **extra)
            return updates, as_bits(state)

        return optax.GradientTransformationExtraArgs(lambda params: as_bits(inner.init(params)), update)


def as_setting(optimizer: Any) -> str | None:
    """What a config holds for an Optax optimiser, or for a run's record of one. Otherwise `None`."""
    if isinstance(optimizer, str):
        return optimizer if _STORED.fullmatch(optimizer) else None
    if isinstance(optimizer, optax.GradientTransformation | optax.MultiSteps):
        return OptaxOptimizer(optimizer)
    if callable(optimizer):
        raise UsageError("optimizer is a function; expected what it returns, as in optax.adam(1e-3)")
    return None


def describe_difference(stored: str, given: str) -> str:
    """Why a run cannot resume, where either is an Optax optimiser."""
    if not _STORED.fullmatch(stored):
        return f"it has --optimizer={stored}, not an Optax optimiser"
    if not _STORED.fullmatch(given):
        return f"it was trained with an Optax optimiser, which only Python can give, not --optimizer={given}"
    return (
        "it was trained with another Optax optimiser. The kind, a rate or a schedule differs, or else the "
        "model or the release of Optax or JAX"
    )


def _content(value: Any) -> Iterator[bytes]:
    """The operations of a jaxpr, their wiring and their constants, without names or addresses."""
    if isinstance(value, core.ClosedJaxpr | core.Jaxpr):
        jaxpr = getattr(value, "jaxpr", value)
        numbers = {x: index for index, x in enumerate([*jaxpr.constvars, *jaxpr.invars])}

        def operands(variables: Any) -> list[Any]:
            return [x.val if isinstance(x, core.Literal) else f"%{numbers[x]}" for x in variables]

        yield from _content(list(getattr(value, "consts", ())))
        for equation in jaxpr.eqns:
            options = [option for name, option in sorted(equation.params.items()) if name not in _UNHASHED]
            yield from _content([equation.primitive.name, operands(equation.invars), options])
            for x in equation.outvars:
                numbers[x] = len(numbers)
        yield from _content(operands(jaxpr.outvars))
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _content(item)
    elif isinstance(value, str | np.dtype):
        yield str(value).encode()
    elif isinstance(value, int | float | complex) or hasattr(value, "__array__"):
        yield np.asarray(jax.random.key_data(value) if is_key(value) else value).tobytes()
