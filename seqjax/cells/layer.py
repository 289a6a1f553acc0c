"""What every layer is. A cell is one, so this lies below `Cell`; the other layers are in `seqjax.layers`."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from seqjax.cells import marks, shapes
from seqjax.cells.inputs import Inputs, Sizes, as_inputs, feature_sizes, leading_shape
from seqjax.cells.overriding import overriders

Params: TypeAlias = Any
Carry: TypeAlias = Any

# The optional members that vouch for what `apply_sequence` does.
_VOUCHERS = {"apply_step", "is_stochastic", "fuses_whole", "handles_padding_and_reverse"}


class Context(NamedTuple):
    """What goes with the inputs of `Layer.apply_sequence`. An array that the call lacks is `None`."""

    mask: jax.Array | None = None  # [T, ...]
    resets: jax.Array | None = None  # [T, ...]
    keys: jax.Array | None = None  # [T], for the layer's own draws
    reverse: bool = False
    return_carries: bool = False


class Layer(abc.ABC):
    """Anything that `unroll` runs. Subclass it as a frozen dataclass, which holds no arrays.

    Its parameters and carry are pytrees, and each array of the carry starts with the batch axes.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        """What a parent says of its own method need not hold for one that overrides it."""
        super().__init_subclass__(**options)
        if newer := overriders(cls, "apply_sequence"):
            # A field's value comes from the caller, and not from the parent.
            for name in _VOUCHERS.difference(getattr(cls, "__dataclass_fields__", {}), *map(vars, newer)):
                setattr(cls, name, vars(Layer)[name])

    @property
    @abc.abstractmethod
    def output_size(self) -> Sizes:
        """The number of features in each step's output; a dict of them for a dict of outputs."""

    @property
    def is_causal(self) -> bool:
        """Whether no output depends on a later step. Only then can it take single steps, or run in chunks."""
        return all(layer.is_causal for layer in sublayers(self))

    @property
    def is_stochastic(self) -> bool:
        """Whether it may draw random numbers, and so needs a key in training."""
        return True

    @property
    def handles_padding_and_reverse(self) -> bool:
        """Whether `apply_sequence` wants its arrays as they are, as one that only passes them on does.

        Otherwise its inputs and outputs are zeroed at padding, and time is flipped for a causal layer that
        runs in reverse.
        """
        return False

    @property
    def fuses_whole(self) -> bool:
        """Whether a CPU's kernel may run its whole single step, where it would run its cells.

        A sequence must then give just what single steps do.
        """
        return False

    @property
    def _resets_between_steps(self) -> bool:
        """A parent's `apply_sequence` goes back to the parent's `initial_carry`, and not to an override."""
        return bool(overriders(type(self), "initial_carry"))

    @abc.abstractmethod
    def init(self, key: jax.Array, input_size: Sizes) -> Params:
        """Draws parameters for inputs of `input_size` features, which is a dict for a dict of inputs."""

    @abc.abstractmethod
    def initial_carry(self, params: Params, batch_shape: tuple[int, ...] = ()) -> Carry:
        """The state before a sequence's first step."""

    @abc.abstractmethod
    def apply_sequence(
        self, params: Params, carry: Carry, xs: Inputs, context: Context, run: "Runner"
    ) -> tuple[Carry, Any]:
        """The final carry and the outputs for `xs` of shape `[T, ..., D]`. `run` runs any sub-layers.

        If `context.return_carries`, the first result is the carry after every step, as it is from `run`.
        """

    def apply_step(self, params: Params, carry: Carry, x: Inputs, key: jax.Array | None) -> tuple[Carry, Any]:
        """One step on checked arguments. By default it is a sequence of one step."""
        xs, keys = _add_time((x, key))
        carry, ys = apply_layer(self, params, carry, xs, Context(keys=keys), _layer_step, _cell_step)
        return carry, _drop_time(ys)

    def __call__(
        self,
        params: Params,
        carry: Carry,
        x: Inputs,
        *,
        reset: ArrayLike | None = None,
        key: jax.Array | None = None,
    ) -> tuple[Carry, Any]:
        """One step on `x` of shape `[..., D]`, in the order that `lax.scan` expects.

        Rows in which `reset` is true start from `initial_carry`. `key` turns dropout and noise on.
        """
        check_steppable("layer", self)
        x = jax.tree.map(jnp.asarray, as_inputs("x", x, has_time=False))
        shapes.check_params(self, params, "x", feature_sizes(x))
        initial = self.initial_carry(params, batch_shape := leading_shape(x))
        shapes.check_carry(carry, initial)
        if reset is not None:
            carry = jax.tree.unflatten(jax.tree.structure(initial), jax.tree.leaves(carry))
            carry = shapes.where_rows(shapes.checked_reset(reset, batch_shape), initial, carry)
        return self.apply_step(marks.marked(self, params, x), carry, x, key)


Apply: TypeAlias = Callable[[Any, Params, Carry, Inputs, Context], tuple[Carry, Any]]


@dataclasses.dataclass
class Runner:
    """Runs a layer's sub-layers, under that layer's mask and resets."""

    _owner: Layer
    _shape: tuple[int, ...]
    _context: Context
    _run_layer: Apply
    _run_cell: Apply
    _calls: int = 0

    def __call__(
        self,
        layer: Layer,
        params: Params,
        carry: Carry,
        xs: Inputs,
        *,
        keys: jax.Array | None = None,
        reverse: bool = False,
    ) -> tuple[Carry, Any]:
        """As `layer.apply_sequence`. Each call gets keys of its own, unless `keys` are given.

        `reverse` runs `layer` against the direction of the layer that calls it.
        """
        context, owner = self._context, type(self._owner).__name__
        check_layer(f"a sub-layer of {owner}", layer)
        if (reverse or not layer.is_causal) and self._owner.is_causal:
            raise TypeError(f"{owner} runs a layer that reads later steps; give it is_causal = False")
        xs = as_inputs(name := f"the input of {type(layer).__name__} in {owner}", xs, has_time=True)
        if leading_shape(xs) != self._shape:
            raise ValueError(
                f"{name} starts with the axes {leading_shape(xs)}; expected {self._shape}, of time and batch"
            )
        self._calls += 1
        if keys is None and context.keys is not None:
            # Counted down, away from the keys that the layer itself gets from `split` and `fold_in`.
            keys = jax.vmap(jax.random.fold_in, (0, None))(context.keys, jnp.uint32(2**32 - self._calls))
        inner = context._replace(keys=keys, reverse=context.reverse != reverse)
        return self._run_layer(layer, params, carry, xs, inner)

    def recurrence(self, params: Params, carry: Carry, xs: Inputs) -> tuple[Carry, Any]:
        """For `Cell`: its loop over time, by the implementation that was planned."""
        return self._run_cell(self._owner, params, carry, xs, self._context)


def apply_layer(
    layer: Layer,
    params: Params,
    carry: Carry,
    xs: Inputs,
    context: Context,
    run_layer: Apply,
    run_cell: Apply,
) -> tuple[Carry, Any]:
    """Calls `layer.apply_sequence`. Planning, running and single steps differ in the two functions."""
    shape = leading_shape(xs)

    def apply(carry: Carry, xs: Inputs, context: Context) -> tuple[Carry, Any]:
        run = Runner(layer, leading_shape(xs), context, run_layer, run_cell)
        return layer.apply_sequence(params, carry, xs, context, run)

    function = apply
    if context.resets is not None and layer._resets_between_steps:
        if not layer.is_causal:
            raise TypeError(
                f"{type(layer).__name__} overrides initial_carry and reads later steps, so it takes no "
                "resets. Override initial_carry in its sub-layers instead"
            )
        function = functools.partial(_step_by_step, apply, layer.initial_carry(params, shape[1:]))
    elif layer.handles_padding_and_reverse:
        return apply(carry, xs, context)
    xs, is_flipped = shapes.zero_padding(context.mask, xs), context.reverse and layer.is_causal
    after, ys = function(carry, _flip(xs), _flipped(context)) if is_flipped else function(carry, xs, context)
    shapes.check_leading(f"the output of {type(layer).__name__}", ys, shape, "of time and batch")
    shapes.check_returned_carry(layer, after, carry, shape[:1] if context.return_carries else ())
    if is_flipped:
        ys = _flip(ys)
        if context.return_carries:
            after = _flip(after)
        elif context.resets is not None:  # One at the first step is crossed on the way out.
            after = shapes.where_rows(
                context.resets[:1].any(0), layer.initial_carry(params, shape[1:]), after
            )
    return after, shapes.zero_padding(context.mask, ys)


def sublayers(layer: Layer) -> list[Layer]:
    """The layers in its fields."""
    fields: tuple[Any, ...] = dataclasses.fields(layer) if dataclasses.is_dataclass(layer) else ()
    values = jax.tree.leaves([getattr(layer, field.name) for field in fields])
    return [value for value in values if isinstance(value, Layer)]


def check_layer(name: str, layer: object) -> None:
    if not isinstance(layer, Layer):
        raise TypeError(f"{name} is {layer!r}; expected an instance of Cell or Layer")


def check_steppable(name: str, layer: Layer) -> None:
    check_layer(name, layer)
    if not layer.is_causal:
        raise TypeError(
            f"{name} needs the whole sequence, as any Bidirectional layer does; run it with unroll"
        )


def _step_by_step(
    apply: Callable[..., tuple[Carry, Any]], initial: Carry, carry: Carry, xs: Inputs, context: Context
) -> tuple[Carry, Any]:
    """`apply` on sequences of one step, with the resets done between them."""

    def step(carry: Carry, inputs: Any) -> tuple[Carry, Any]:
        reset, (x, mask, keys) = inputs[0], _add_time(inputs[1:])
        single = context._replace(mask=mask, resets=None, keys=keys)
        after, y = apply(shapes.where_rows(reset, initial, carry), x, single)
        after = _drop_time(after) if context.return_carries else after
        after = jax.tree.unflatten(jax.tree.structure(carry), jax.tree.leaves(after))
        return after, (after if context.return_carries else None, _drop_time(y))

    final, (carries, ys) = jax.lax.scan(step, carry, (context.resets, xs, context.mask, context.keys))
    return (carries if context.return_carries else final), ys


def _flipped(context: Context) -> Context:
    mask, resets, keys = _flip((context.mask, context.resets, context.keys))
    if resets is not None:  # In reverse, a reset is crossed on leaving its step.
        resets = jnp.concatenate([jnp.zeros_like(resets[:1]), resets[:-1]])
    return Context(mask, resets, keys, False, context.return_carries)


def _one_step(
    method: str, layer: Layer, params: Params, carry: Carry, xs: Inputs, context: Context
) -> tuple[Carry, Any]:
    carry, y = getattr(layer, method)(params, carry, *_drop_time((xs, context.keys)))
    return carry, _add_time(y)


_layer_step, _cell_step = (functools.partial(_one_step, name) for name in ("apply_step", "recurrence_step"))


def _flip(tree: Any) -> Any:
    return jax.tree.map(lambda x: x[::-1], tree)


def _add_time(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.lax.expand_dims(x, (0,)), tree)


def _drop_time(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.lax.squeeze(x, (0,)), tree)
