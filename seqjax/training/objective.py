"""Calling a task's loss: weighing its rows, handing it its state, and checking what it returns."""

import collections
import copy
import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from seqjax import plan
from seqjax.cells.base import Carry, Params
from seqjax.commands import is_built_in
from seqjax.errors import UsageError, described, listed
from seqjax.training import splits
from seqjax.training.evaluation import map_batches
from seqjax.training.metrics import Metrics
from seqjax.training.packing import Buffers

if TYPE_CHECKING:
    from seqjax.training.task import Task

_EXTRAS = ("state", "carry")
_LOGGED_ANYWAY = ("step", "grad_norm", "learning_rate", "seconds", "tokens_per_second", "examples_per_second")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Padded:
    """A batch whose rows past the first `rows` only fill it up for the devices."""

    batch: Any
    rows: int = dataclasses.field(metadata={"static": True})


class Outcome(NamedTuple):
    metrics: dict[str, jax.Array]  # means over the batch, among them the "loss" to report
    buffers: Buffers
    carry: Carry
    weight: Any  # of the whole batch, beside others


class Override(NamedTuple):
    """A user's loss, as a built-in task gets it.

    Attributes:
      call: from a batch, a key and the rows' weights to what `batch_loss` returns. Any keywords replace
        members of the task for that call.
      ignores: whether the loss stays the same if this flag has that other value.
    """

    call: Callable[..., tuple[Any, ...]]
    ignores: Callable[[str, Any], bool]


def loss_of(
    task: "Task",
    weights: Params,
    buffers: Buffers,
    carry: Carry,
    padded: Padded,
    key: jax.Array | None,
    bare: bool = False,
) -> tuple[jax.Array, Outcome]:
    """The scalar to minimise, from a task's packed arrays. `bare` adds nothing to a user's method."""
    name, is_users = loss_method(task)
    method, names = f"{type(task).__name__}.{name}", {**_parameters(getattr(task, name))}
    if is_users and any(each.kind is each.VAR_KEYWORD for each in names.values()):  # It hands them on.
        overridden = (vars(base).get(each) for base in type(task).__mro__ for each in ("loss", "batch_loss"))
        names |= {
            label: each
            for function in filter(None, overridden)
            for label, each in _parameters(function).items()
        }
    params, state = task._packing.unpack(weights, buffers, training=key is not None)
    batch, size = padded.batch, splits.count_rows(padded.batch)
    extras = {each: value for each, value in zip(_EXTRAS, (state, carry), strict=True) if each in names}
    if size > padded.rows and is_users:
        # Batch statistics, or a loss across rows, would count the padding.
        (batch, extras), size = _trimmed(batch, extras, padded.rows), padded.rows
    shares, total = _row_weights(task, batch, size, padded.rows)

    def call(batch: Any, key: Any, shares: Any, **members: Any) -> tuple[Any, ...]:
        own = copy.copy(task) if members else task
        vars(own).update(members)
        if name == "loss":
            found = weighted_rows(own, params, batch, key, shares, extras)
        else:
            found = _call(own.batch_loss, method, params, batch, key, weights=shares, **extras)
        if jnp.shape((parts := _parts(found, method, extras))[0]):
            raise UsageError(f"{method} returned {described(parts[0])}; expected one scalar")
        return parts

    def ignores(flag: str, other: Any) -> bool:
        if flag not in (known := task._ignored):
            changed = task._with(dataclasses.replace(task.config, **{flag: other}))
            known[flag] = program(task, batch, bare=True) == program(changed, batch, bare=True)
        return known[flag]

    value, metrics, *rest = (
        task._around_loss(Override(call, ignores), params, batch, key, shares)
        if is_users and not bare
        else call(batch, key, shares)
    )
    means = {each: _mean(x, shares, method, each) for each, x in ({"loss": value} | metrics).items()}
    following = dict(zip(extras, rest, strict=True))
    if "state" in following or buffers.get("others"):  # An NNX module updates its statistics in place.
        buffers = jax.lax.stop_gradient(task._packing.pack(params, following.get("state", state), name)[1])
    if "carry" in following:
        carry = _next_carry(following["carry"], extras["carry"], carry, method)
    return value, Outcome(means, buffers, carry, total)


def program(task: "Task", batch: Any, bare: bool = False) -> str:
    """The text of the training loss, on batches of this shape."""
    rows = splits.count_rows(batch)

    def loss(packed: Any, batch: Any, key: jax.Array) -> Any:
        carry = task.initial_carry(task._packing.unpack(*packed)[0], rows)
        return loss_of(task, packed[0], packed[1], carry, Padded(batch, rows), key, bare)

    shapes = jax.eval_shape(lambda: (batch, jax.random.key(0)))
    if (kind := (bare, *jax.tree.leaves(shapes))) not in task._texts:
        with plan.recording():  # These plans are not the run's.
            task._texts[kind] = jax.jit(loss).lower(task._packing.abstract, *shapes).as_text()
    return task._texts[kind]


def evaluated(task: "Task", packed: Any, batch: Any) -> Outcome:
    """Of a batch by itself, with no key."""
    rows = splits.count_rows(batch)
    carry = task.initial_carry(task._packing.unpack(*packed)[0], rows)
    return loss_of(task, packed[0], packed[1], carry, Padded(batch, rows), None)[1]


def weighted_rows(
    task: "Task", params: Params, batch: Any, key: Any, weights: Any, extras: Mapping[str, Any]
) -> tuple[Any, ...]:
    """What `batch_loss` returns, from `loss`."""
    method = f"{type(task).__name__}.loss"
    values, *rest = _parts(_call(task.loss, method, params, batch, key, **extras), method, extras)
    if values.shape != weights.shape:
        advice = "For a loss that is no mean of rows, write batch_loss" if not values.ndim else ""
        raise UsageError(
            f"{method} returned {described(values)}; expected one value a row, of shape {weights.shape}. "
            + (advice or "Reduce its other axes, and check that no broadcast has added one")
        )
    return _weighted(values, weights), *rest


def with_state(function: Callable[..., Any], state: Any) -> Callable[..., Any]:
    return functools.partial(function, state=state) if "state" in _parameters(function) else function


def inputs_of(task: "Task", batch: Any) -> dict[str, Any]:
    """The required arguments of `predict`: a batch's arrays by name, or its only one, or else the batch."""
    _, *parameters = (p for p in _parameters(task.predict).values() if p.kind is p.POSITIONAL_OR_KEYWORD)
    names = [each.name for each in parameters if each.default is each.empty and each.name != "state"]
    named = _by_name(batch)
    if all(name in named for name in names):
        return {name: named[name] for name in names}
    if len(names) == 1 and (names == ["batch"] or not isinstance(batch, Mapping)):
        return {names[0]: batch[0] if type(batch) in (tuple, list) and names != ["batch"] else batch}
    if len(names) == len(named) == 1:
        return dict(zip(names, named.values(), strict=True))
    raise UsageError(
        f"{type(task).__name__}.predict takes {listed(names)}, and the data holds {described(batch)}. Give "
        "its parameters the arrays' names, or call one `batch` to get them all"
    )


def options_of(task: "Task", batch: Any) -> dict[str, Any]:
    """The batch's arrays for the parameters of `predict` that `inputs_of` leaves out."""
    optional = (
        p.name
        for p in _parameters(task.predict).values()
        if p.default is not p.empty or p.kind is p.KEYWORD_ONLY
    )
    return {name: _by_name(batch)[name] for name in optional if name in _by_name(batch) and name != "state"}


def _by_name(batch: Any) -> Mapping[str, Any]:
    return batch._asdict() if hasattr(batch, "_asdict") else batch if isinstance(batch, Mapping) else {}


class Programs(NamedTuple):
    """A task's compiled evaluation, as `map_batches` takes it."""

    metrics: Callable[..., Any]
    predict: Callable[..., Any]

    @classmethod
    def of(cls, task: "Task") -> "Programs":
        def metrics(_: None, packed: Any, batch: Any) -> Any:
            outcome = evaluated(task, packed, batch)
            return outcome.metrics, jnp.asarray(outcome.weight)

        def predict(_: None, packed: Any, batch: Any) -> Any:
            params, state = task._packing.unpack(*packed)
            rows = splits.count_rows(batch)
            inputs, options = inputs_of(task, batch), options_of(task, batch)
            found = with_state(task.predict, state)(params, *inputs.values(), **options)
            if not all(np.shape(leaf)[:1] == (rows,) for leaf in jax.tree.leaves(found) or [None]):
                raise UsageError(
                    f"{type(task).__name__}.predict returned {described(found)}; expected the {rows} rows "
                    "first"
                )
            return found

        return cls(jax.jit(metrics), jax.jit(predict))


def mean_metrics(task: "Task", params: Params, state: Any, split: Any) -> Metrics:
    return mean_of_batches(task, _over_batches(task._programs.metrics, task, params, state, split))


def mean_of_batches(task: "Task", found: Iterable[Any]) -> Metrics:
    """From what `Programs.metrics` gave for each."""
    sums, weights = collections.defaultdict(list), []
    for metrics, weight in found:
        weights.append(float(weight))
        for name, value in metrics.items():
            sums[name].append(float(value) * float(weight))
    if not (total := math.fsum(weights)):
        raise UsageError(f"{type(task).__name__}.row_weights returned 0 for every row of a split")
    return {name: float(np.sum(sums[name])) / total for name in dict.fromkeys(["loss", *sums])}


def predictions(task: "Task", params: Params, state: Any, split: Any) -> Iterator[Any]:
    """Of each batch, in order."""
    return _over_batches(task._programs.predict, task, params, state, split)


def _over_batches(program: Callable[..., Any], task: "Task", params: Params, state: Any, split: Any) -> Any:
    packed, batches = task._packing.pack(params, state), splits.in_batches(split, task.config.batch_size)
    found = map_batches(program, None, packed, batches, lambda rows: (splits.take(split, rows),))
    return (outputs for _, outputs in found)


def loss_method(task: "Task") -> tuple[str, bool]:
    """Which to call, and whether it is a user's. Their `loss` goes before a built-in `batch_loss`."""
    owners = {
        name: next(base for base in type(task).__mro__ if name in vars(base))
        for name in ("batch_loss", "loss")
    }
    for name, owner in owners.items():
        if not (is_built_in(owner) or owner.__module__.startswith("seqjax.tasks.")):
            return name, True
    return "batch_loss" if owners["batch_loss"].__module__.startswith("seqjax.tasks.") else "loss", False


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


def _call(
    function: Callable[..., Any], method: str, params: Params, batch: Any, key: Any, **named: Any
) -> Any:
    names, arguments, named = _parameters(function), [params, batch], {"key": key} | named
    if not (usual := named.keys() & {"key", "weights"}) <= names.keys():  # They have other names.
        arguments += [named.pop(name) for name in sorted(usual)]
    try:
        inspect.signature(function).bind(*arguments, **named)
    except TypeError as error:
        expected = "params, batch, key" + ", weights" * method.endswith("batch_loss")
        raise UsageError(
            f"{method} takes ({', '.join(_parameters(function))}); expected ({expected})"
        ) from error
    return function(*arguments, **named)


def _parts(found: Any, method: str, extras: Mapping[str, Any]) -> tuple[Any, ...]:
    """The loss, the metrics and the next of each of the `extras`."""
    parts = found if isinstance(found, tuple) else (found, {})
    is_whole = len(parts) == 2 + len(extras) and isinstance(parts[1], Mapping)
    if not (is_whole and hasattr(parts[0], "dtype") and jnp.issubdtype(parts[0].dtype, jnp.floating)):
        expected = ", ".join(
            ["an array of floats", "a dict of metrics", *(f"the next {each}" for each in extras)]
        )
        raise UsageError(f"{method} returned {described(found)}; expected ({expected})")
    return parts[0], dict(parts[1]), *parts[2:]


def _row_weights(task: "Task", batch: Any, size: int, rows: int) -> tuple[Any, Any]:
    """Each row's share of the batch, and their total before that."""
    is_real = np.arange(size) < rows
    if (given := task.row_weights(batch)) is None:
        return (is_real / rows).astype(np.float32), rows
    if np.shape(given) != (size,):
        method = f"{type(task).__name__}.row_weights"
        raise UsageError(
            f"{method} returned {described(given)}; expected one value a row, of shape ({size},)"
        )
    given = jnp.where(is_real, given, 0).astype(jnp.float32)
    return given / jnp.where(given.any(), given.sum(), 1), given.sum()


def _mean(values: Any, weights: Any, method: str, name: str) -> jax.Array:
    if not isinstance(name, str) or name in _LOGGED_ANYWAY or name.startswith("valid_"):
        raise UsageError(f"{method} returned a metric named {name!r}, which the log cannot take. Rename it")
    is_real = isinstance(values, jax.Array | np.ndarray | np.generic | int | float) and not jnp.iscomplexobj(
        values
    )
    if not is_real or np.shape(values) not in ((), weights.shape):
        raise UsageError(
            f"{method} returned {described(values)} as {name!r}; expected one value a row, of shape "
            f"{weights.shape}, or one for the batch"
        )
    values = jnp.asarray(values, jnp.float32)
    return _weighted(values, weights) if values.ndim else values


def _weighted(values: jax.Array, weights: Any) -> jax.Array:
    """A row that does not count may be 0 / 0."""
    counts_all = isinstance(weights, np.ndarray) and weights.all()
    return jnp.sum((values if counts_all else jnp.where(weights > 0, values, 0)) * weights)


def _trimmed(batch: Any, extras: dict[str, Any], rows: int) -> tuple[Any, dict[str, Any]]:
    carry = {name: splits.take(extras[name], slice(rows)) for name in extras.keys() & {"carry"}}
    return splits.take(batch, slice(rows)), extras | carry


def _next_carry(found: Carry, given: Carry, padded: Carry, method: str) -> Carry:
    def shapes(tree: Any) -> Any:
        return jax.tree.structure(tree), [*map(np.shape, jax.tree.leaves(tree))]

    if shapes(found) != shapes(given):
        raise UsageError(
            f"{method} returned {described(found)} as its carry; expected {described(given)}, as "
            "initial_carry does"
        )
    return jax.tree.map(
        lambda new, old: (new if len(new) == len(old) else jnp.concatenate([new, old[len(new) :]])).astype(
            old.dtype
        ),
        *(found, padded),
    )
