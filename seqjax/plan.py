"""The plan of a call of `unroll`: an implementation for each cell of the layer.

The layer is traced on shapes alone, which shows the cells that it runs and what each is given.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from seqjax.cells import marks, shapes
from seqjax.cells.base import Carry, Cell, Params, draw_noise, take_step
from seqjax.cells.inputs import Inputs, as_inputs, feature_sizes, leading_shape
from seqjax.cells.layer import Context, Layer, apply_layer, check_layer
from seqjax.cells.precision import default_precision
from seqjax.cells.stepwise import Stepwise
from seqjax.kernels import dispatch, tuning
from seqjax.kernels.fused import gpu
from seqjax.kernels.interface import Request, Run, Types

_OTHER_OPTIONS = {"lengths", "mask", "resets", "reverse", "key", "chunk_size"}


class Choice(NamedTuple):
    use: Hashable  # the cell, and what it is given
    implementation: str
    note: str | None  # what kept it off the fused kernel
    is_for_a_cpu: bool  # if so, a program that is compiled for an accelerator has the lean scan instead
    checkpoints: bool  # whether it is run in chunks, even if the call gives no `chunk_size`


class Plan(NamedTuple):
    choices: tuple[Choice, ...]
    whole: tuple[Choice, ...]  # for the layers that a CPU's kernel runs whole, each as a `Stepwise` cell
    is_reference: bool

    def choice(self, cell: Cell, params: Params, xs: Inputs, context: Context) -> Choice | None:
        use = _use(cell, params, xs, context)
        return next((choice for choice in (*self.choices, *self.whole) if choice.use == use), None)


# What "auto" stands for, so that a task that names no implementation can be timed on each.
default_implementation = jax.make_user_context("auto")
# While a model is exported, this makes the function that runs each cell. It is given the reference, and the
# call's mask if that comes from `lengths` alone.
exporter = jax.make_user_context(None)
Exporter: TypeAlias = Callable[[Run, jax.Array | None], Run]
_recorded: contextvars.ContextVar[list[Plan] | None] = contextvars.ContextVar("plans", default=None)


def which_implementation(
    layer: Layer,
    params: Params,
    xs: Inputs,
    carry: Carry | None = None,
    *,
    implementation: str = "auto",
    time_major: bool = False,
    return_carries: bool = False,
    **options: Any,
) -> str:
    """What `unroll` uses on the same arguments: "reference", "scan", "fused", "associative" or
    "chunkwise".

    "auto" chooses for each cell, and a layer whose cells differ gives a name such as "fused+scan". A layer
    without cells gives "none".
    """
    if unknown := options.keys() - _OTHER_OPTIONS:
        raise TypeError(f"unroll takes no argument {min(unknown)!r}")
    xs = as_inputs("xs", xs, has_time=True)
    plan = make_plan(layer, params, xs, implementation, time_major, return_carries, options)
    return describe([plan]) or "none"


def make_plan(
    layer: Layer,
    params: Params,
    xs: Inputs,
    implementation: str,
    time_major: bool,
    return_carries: bool,
    options: dict[str, Any],
) -> Plan:
    """Of `unroll`'s other `options`, it matters only which are given."""
    check_layer("layer", layer)
    shapes.check_hashable(layer)
    if implementation not in dispatch.IMPLEMENTATIONS:
        raise ValueError(
            f"implementation is {implementation!r}; expected one of {', '.join(dispatch.IMPLEMENTATIONS)}"
        )
    implementation = default_implementation.value if implementation == "auto" else implementation
    given = {name for name, value in options.items() if value is not None}
    call = _Call(
        "reference" if marks.inspecting.value or exporter.value else implementation,
        bool(time_major),
        bool(return_carries),
        reverse=bool(options.get("reverse")),
        has_mask=not given.isdisjoint(("lengths", "mask")),
        has_resets="resets" in given,
        has_key="key" in given,
        settings=(
            tuning.default_platform(),
            jax.dtypes.canonicalize_dtype(float),
            default_precision(),
            gpu.interpreter(),
        ),
    )
    return _plan(layer, Types.of((params, xs)), call)


def describe(plans: Iterable[Plan], on_an_accelerator: bool = False) -> str:
    """The implementations in these plans."""
    choices = (choice for plan in plans for choice in plan.choices)
    names = {"scan" if on_an_accelerator and each.is_for_a_cpu else each.implementation for each in choices}
    return "+".join(sorted(names))


def notes(plans: Iterable[Plan]) -> list[str]:
    """What kept any of their cells off the fused kernel."""
    return list(dict.fromkeys(choice.note for plan in plans for choice in plan.choices if choice.note))


@contextlib.contextmanager
def recording() -> Iterator[list[Plan]]:
    """Lists the plan of each call of `unroll` that is made or traced inside."""
    plans: list[Plan] = []
    token = _recorded.set(plans)
    try:
        yield plans
    finally:
        _recorded.reset(token)


def record(plan: Plan) -> None:
    if (plans := _recorded.get()) is not None:
        plans.append(plan)


class _Call(NamedTuple):
    implementation: str
    time_major: bool
    return_carries: bool
    reverse: bool
    has_mask: bool
    has_resets: bool
    has_key: bool
    settings: Hashable  # those of JAX's that can change a plan


@functools.lru_cache(maxsize=1024)
def _plan(layer: Layer, types: Types, call: _Call) -> Plan:
    params, xs = types.tree()
    shapes.check_params(layer, params, "xs", feature_sizes(xs))
    choices: list[Choice] = []
    chosen: dict[Hashable, Choice] = {}  # A deep stack repeats its cells.
    whole: list[Choice] = []
    is_reference = call.implementation == "reference"

    def run_layer(layer: Layer, params: Params, carry: Carry, xs: Inputs, context: Context) -> Any:
        first = len(choices)
        result = apply_layer(layer, params, carry, xs, context, run_layer, run_cell)
        is_fused = all(each.implementation == "fused" for each in choices[first:])
        is_random = layer.is_stochastic and context.keys is not None
        if layer.fuses_whole and layer.is_causal and is_fused and not is_random and not is_reference:
            params, xs = Types.of((params, xs)).tree()
            request = Request(Stepwise(layer), params, xs, None, context.return_carries)
            if dispatch.fuses_whole(request, has_state=bool(jax.tree.leaves(carry))):
                asked = call.implementation if choices[first:] else "auto"  # A name is for cells.
                whole.append(_choice(request, context, asked, "fused"))
        return result

    def run_cell(cell: Cell, params: Params, carry: Carry, xs: Inputs, context: Context) -> Any:
        steps, *batch = leading_shape(xs)
        x = jax.tree.map(lambda x: jnp.zeros(x.shape[1:], x.dtype), xs)
        noise = draw_noise(cell, None if context.keys is None else jax.random.key(0), tuple(batch))
        _, y = take_step(cell, params, carry, cell.project(params, x), noise)
        shapes.check_leading(f"the output of {type(cell).__name__}", y, tuple(batch), "the batch shape")
        noise, carries, ys = jax.tree.map(lambda x: jax.lax.broadcast(x, (steps,)), (noise, carry, y))
        params, xs, noise = Types.of((params, xs, noise)).tree()
        request = Request(cell, params, xs, noise, context.return_carries)
        if (use := _use(cell, params, xs, context)) not in chosen:
            asked = call.implementation
            chosen[use] = _choice(request, context, asked, *dispatch.choose(request, asked))
        choices.append(chosen[use])
        return (carries if context.return_carries else carry), ys

    def trace(params: Params, xs: Inputs) -> None:
        xs = xs if call.time_major else jax.tree.map(lambda x: jnp.moveaxis(x, -2, 0), xs)
        flags = jnp.ones(shape := leading_shape(xs), bool)
        context = Context(
            flags if call.has_mask else None,
            flags if call.has_resets else None,
            jnp.broadcast_to(jax.random.key(0), shape[:1]) if call.has_key else None,
            call.reverse,
            call.return_carries,
        )
        run_layer(
            layer, params, jax.tree.map(jnp.asarray, layer.initial_carry(params, shape[1:])), xs, context
        )

    with dispatch.plain_jax(is_reference):
        jax.eval_shape(trace, params, xs)
    return Plan(tuple(chosen.values()), tuple(dict.fromkeys(whole)), is_reference)


def _choice(request: Request, context: Context, asked: str, name: str, note: str | None = None) -> Choice:
    cell, params, xs = request[:3]
    took_the_cpus_kernel = (asked, name) == ("auto", "fused") and dispatch.uses_the_cpus_kernel()
    may_checkpoint = asked == "auto" and name != "chunkwise" and not request.return_carries
    checkpoints = may_checkpoint and tuning.has_a_matrix_state(cell, params)
    return Choice(
        _use(cell, params, xs, context), name, note, name == "scan" or took_the_cpus_kernel, checkpoints
    )


def _use(cell: Cell, params: Params, xs: Inputs, context: Context) -> Hashable:
    """Without the number of steps, so that a chunk finds the choice that was made for its sequence."""
    features = tuple((x.shape[-1], x.dtype) for x in jax.tree.leaves(xs))
    return cell, Types.of(params).leaves, features, context.keys is None
