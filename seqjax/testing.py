"""`check_cell`: whether a cell keeps the protocol that `unroll` and the commands rely on."""

import contextlib
import dataclasses
import functools
import numbers
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from seqjax import plan
from seqjax.cells.base import Carry, Cell, Params, draw_noise, has_noise, take_step
from seqjax.cells.inputs import Inputs, Sizes, leading_shape
from seqjax.cells.shapes import is_key
from seqjax.kernels.tuning import default_platform
from seqjax.scan import unroll

__all__ = ["CellError", "check_cell"]

# They differ from each other, so that one axis cannot pass for another.
_ROWS, _STEPS = 4, 6
# The method that each parallel implementation needs.
_FORMS = {"associative": "linear_form", "chunkwise": "matrix_form"}
# Everything runs once, on tiny arrays, so compiling is all of the time.
_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


class CellError(AssertionError):
    """A cell breaks the protocol. `check` names the check that it failed."""

    def __init__(self, check: str, message: str) -> None:
        super().__init__(check, message)
        self.check = check

    def __str__(self) -> str:
        return self.args[1]


def check_cell(cell: Cell, *, input_size: Sizes = 3, skip: Collection[str] = ()) -> None:
    """Runs `cell` on random parameters and inputs, and raises a `CellError` at the first check that it fails.

    If it fails none, one line is printed. It names the implementation that "auto" gives the cell.

    Args:
      cell: an instance, best a small one.
      input_size: the number of input features, or a dict of them for a cell that takes a dict.
      skip: checks that the cell fails on purpose, such as "gradients" for one that stops a gradient.
    """
    if unknown := set(skip) - _CHECKS.keys():
        raise ValueError(f"skip holds {min(unknown)!r}; expected some of {', '.join(_CHECKS)}")
    trial = _Trial(cell, input_size)
    for name, check in _CHECKS.items():
        try:
            if name not in skip:
                with jax.default_matmul_precision("highest"):
                    check(trial)
        except Exception as error:
            cause = error if isinstance(error, _Fault) else f"{type(error).__name__}: {error}"
            label = getattr(cell, "__name__", type(cell).__name__)
            raise CellError(name, f'{label} fails the check "{name}": {cause}') from error
    print(_verdict(trial))


class _Fault(Exception):
    pass


@dataclasses.dataclass
class _Trial:
    given: Any
    input_size: Sizes

    @functools.cached_property
    def cell(self) -> Any:
        """Without any rounding to a narrower type, which would hide faults."""
        fields = {field.name: field.default for field in dataclasses.fields(self.given)}
        return dataclasses.replace(self.given, dtype=None) if fields.get("dtype", 0) is None else self.given

    @functools.cached_property
    def fresh(self) -> Params:
        return _jit(lambda key: self.cell.init(key, self.input_size))(jax.random.key(0))

    @functools.cached_property
    def params(self) -> Params:
        """Moved at random, since zero biases and unit gains hide faults."""
        return _moved(self.fresh, _noise(self.fresh, 1), 0.2)

    @functools.cached_property
    def xs(self) -> Inputs:
        return _noise(_inputs((_ROWS, _STEPS), self.input_size), 2)

    @functools.cached_property
    def keys(self) -> list[jax.Array | None]:
        """A cell with noise is checked both ways."""
        return [None, jax.random.key(7)] if has_noise(self.cell) else [None]

    @functools.cached_property
    def carry(self) -> Carry:
        """One that the cell itself has reached."""
        start = self.cell.initial_carry(self.params, (_ROWS,))
        return _jit(self.loop)(self.params, _index(self.xs, np.s_[::-1]), start)[0]

    def step(self, params: Params, carry: Carry, x: Inputs, noise: Any = None) -> tuple[Carry, Any]:
        return take_step(self.cell, params, carry, self.cell.project(params, x), noise)

    def draws(self, key: jax.Array | None, shape: tuple[int, ...]) -> Any:
        """The noise that `unroll` draws for this many rows and steps, with the rows first."""

        def draw(time: jax.Array) -> Any:
            return None if key is None else draw_noise(self.cell, jax.random.fold_in(key, time), shape[:1])

        return jax.vmap(draw, out_axes=1)(jnp.arange(shape[1]))

    def loop(
        self,
        params: Params,
        xs: Inputs,
        carry: Carry,
        flags: Any = None,
        reverse: bool = False,
        key: jax.Array | None = None,
    ) -> tuple[Carry, Any]:
        """The oracle: each row by itself, a step at a time, with nothing of `unroll`."""

        def pick(flag: Any, chosen: Any, otherwise: Any) -> Any:
            return jax.tree.map(functools.partial(jnp.where, flag), chosen, otherwise)

        def advance(carry: Carry, inputs: Any) -> tuple[Carry, Any]:
            x, noise, flags = inputs
            if flags is None:
                return self.step(params, carry, x, noise)
            (real, reset), initial = flags, self.cell.initial_carry(params, ())
            carry = carry if reverse else pick(reset, initial, carry)
            after, y = self.step(params, carry, x, noise)
            carry, y = pick(real, (after, y), (carry, jax.tree.map(jnp.zeros_like, y)))
            return (pick(reset, initial, carry) if reverse else carry), y

        inputs = (xs, self.draws(key, leading_shape(xs)), flags)
        return jax.vmap(functools.partial(jax.lax.scan, advance, reverse=reverse))(carry, inputs)


def _verdict(trial: _Trial) -> str:
    cell, xs, name = trial.given, _inputs((_ROWS, _STEPS), trial.input_size), type(trial.given).__name__
    try:
        params = jax.eval_shape(lambda: cell.init(jax.random.key(0), trial.input_size))
        plans = [plan.make_plan(cell, params, xs, "auto", False, False, {"key": trial.keys[-1]})]
    except Exception as error:  # The check that would have said so was skipped.
        return f"unroll cannot run {name}: {error}"
    return (
        "; ".join([f'{name} runs on the "{plan.describe(plans)}" implementation', *plan.notes(plans)]) + "."
    )


def _declaration(trial: _Trial) -> None:
    cell: Any = trial.given
    _require(isinstance(cell, Cell), f"it is {cell!r}; expected an instance of a subclass of seqjax.Cell")
    advice = "declare it with @dataclasses.dataclass(frozen=True)"
    _require(dataclasses.is_dataclass(cell) and getattr(cell, "__dataclass_params__").frozen, advice)  # noqa: B009
    names = [field.name for field in dataclasses.fields(cell)]
    _require(names[:1] == ["hidden_size"], f"its fields are {names}; expected hidden_size first")
    for name in names:
        value = getattr(cell, name)
        _require(
            value.__hash__ is not None, f"its field {name} holds a {type(value).__name__}, which has no hash"
        )
    twin = dataclasses.replace(cell)
    _require(
        twin == cell and hash(twin) == hash(cell), "it does not equal a copy, so each would compile anew"
    )


def _initialisation(trial: _Trial) -> None:
    eager = trial.cell.init(jax.random.key(0), trial.input_size)
    for path, leaf in jax.tree.leaves_with_path(eager):
        name = f"params{jax.tree_util.keystr(path)}"
        _require(
            isinstance(leaf, jax.Array | np.ndarray), f"{name} is a {type(leaf).__name__}; expected an array"
        )
        _require(
            jnp.issubdtype(leaf.dtype, jnp.inexact), f"{name} has type {leaf.dtype}, which has no gradient"
        )
        _require(np.isfinite(leaf).all(), f"{name} is not finite")
    _compare(eager, trial.fresh, "init gives other parameters for the same key")


def _shapes(trial: _Trial) -> None:
    cell, wider = trial.given, jax.tree.map(lambda size: size + 2, trial.input_size)
    for batch, size in (((_ROWS,), trial.input_size), ((), trial.input_size), ((2, 7), wider)):
        params = jax.eval_shape(lambda size=size: cell.init(jax.random.key(0), size))
        carry = jax.eval_shape(lambda params, batch=batch: cell.initial_carry(params, batch), params)
        for path, leaf in jax.tree.leaves_with_path(carry):
            name = f"carry{jax.tree_util.keystr(path)}"
            is_raw_key = leaf.dtype == np.uint32 and leaf.shape in ((2,), (*batch, 2))
            _require(
                not is_key(leaf) and not is_raw_key,
                f"{name} is a PRNG key, so every sequence would draw the same numbers. Draw them in a method "
                "noise(key, batch_shape), whose result step takes as a fourth argument",
            )
            _require_batch(name, leaf, batch)
        for key in trial.keys:
            after, y = jax.eval_shape(functools.partial(cell, key=key), params, carry, _inputs(batch, size))
            found, expected = (
                jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", tree) for tree in (after, carry)
            )
            _require(
                str(found) == str(expected),
                f"step returns the carry {found}; expected {expected}, as initial_carry has",
            )
            for path, leaf in jax.tree.leaves_with_path(y):
                _require_batch(f"step's output{jax.tree_util.keystr(path)}", leaf, batch)
            # A pytree of outputs needs sizes only to be stacked, and may leave `output_size` as it is.
            if hasattr(y, "shape") or not isinstance(cell.output_size, numbers.Integral):
                shape, wanted = (
                    jax.tree.map(np.shape, tree) for tree in (y, _inputs(batch, cell.output_size))
                )
                _require(
                    shape == wanted, f"step's output has shape {shape}; expected {wanted}, by output_size"
                )


def _purity(trial: _Trial) -> None:
    def first_step(params: Params, x: Inputs, key: jax.Array | None) -> Any:
        noise = draw_noise(trial.cell, key, (_ROWS,))
        return trial.step(params, trial.cell.initial_carry(params, (_ROWS,)), x, noise)

    for key in trial.keys:
        # Two functions, so that it is traced twice.
        arguments = trial.params, _index(trial.xs, np.s_[:, 0]), key
        once, again = (_jit(functools.partial(first_step))(*arguments) for _ in range(2))
        _compare(once, again, "the same arguments give another result")


def _rows(trial: _Trial) -> None:
    def two_steps(params: Params, inputs: Any) -> Any:
        carry = trial.cell.initial_carry(params, leading_shape(inputs[0])[1:])
        carry, _ = trial.step(params, carry, *_index(inputs, 0))
        return trial.step(params, carry, *_index(inputs, 1))

    alone = jax.vmap(jax.vmap(two_steps, (None, 1)), (None, 1))
    for key in trial.keys:
        inputs = trial.xs, trial.draws(key, (_ROWS, _STEPS))
        inputs = jax.tree.map(lambda x: x.reshape(2, 3, _ROWS, *x.shape[2:]), inputs)
        together, apart = (_jit(function)(trial.params, inputs) for function in (two_steps, alone))
        _compare(together, apart, "a row's result depends on the other rows, or on the number of batch axes")


def _finiteness(trial: _Trial) -> None:
    def total(params: Params, xs: Inputs, key: jax.Array | None) -> tuple[jax.Array, Any]:
        initial = trial.cell.initial_carry(params, (_ROWS,))
        carry, ys = trial.loop(params, xs, initial, key=key)
        # An array that starts infinite, as a running maximum does, may stay so.
        carry = jax.tree.map(
            lambda x, start: jnp.where(jnp.isinf(start).any(), _finite(x), x), carry, initial
        )
        return _energy((carry, ys)), (carry, ys)

    function = _jit(jax.value_and_grad(total, (0, 1), has_aux=True))
    zeros = jax.tree.map(np.zeros_like, trial.xs)
    for xs, which in ((trial.xs, "random inputs"), (zeros, "zeros, which stand in for padding")):
        results = [function(trial.fresh, xs, key) for key in trial.keys]
        finite = all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(results))
        _require(finite, f"its result or gradient is NaN or infinite on {which}")


def _gradients(trial: _Trial) -> None:
    draws = [trial.draws(key, (_ROWS, 3)) for key in trial.keys]

    def total(inputs: dict[str, Any]) -> jax.Array:
        results = []
        for noise in draws:
            carry = trial.cell.initial_carry(inputs["params"], (_ROWS,))
            for time in range(3):
                carry, y = trial.step(inputs["params"], carry, *_index((inputs["x"], noise), np.s_[:, time]))
                results.append(y)
            results.append(carry)
        return _energy(results)

    point = {"params": trial.params, "x": _index(trial.xs, np.s_[:, :3])}
    with jax.enable_x64(), _on_the_cpu():
        point = jax.tree.map(lambda x: np.asarray(x, jnp.promote_types(x.dtype, np.float64)), point)
        value, grads, noise = _jit(total), _jit(jax.grad(total))(point), _noise(point, 3)
        for index, (path, grad) in enumerate(jax.tree.leaves_with_path(grads)):
            # One array at a time, so that errors cannot cancel.
            leaves = [leaf * (k == index) for k, leaf in enumerate(jax.tree.leaves(noise))]
            direction = jax.tree.unflatten(jax.tree.structure(noise), leaves)
            slope = np.sum(np.asarray(grad) * leaves[index]).real
            # The short step suits kinks, and the long one a cell that rounds to float32 inside.
            estimates = [
                float(value(_moved(point, direction, step)) - value(_moved(point, direction, -step)))
                / (2 * step)
                for step in (1e-6, 2e-3)
            ]
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            _require(
                np.isclose(slope, estimates, rtol=0.01, atol=[1e-6, 1e-3]).any(),
                f"its slope along {name} is {slope:.4g}; expected {estimates[0]:.4g}, by finite differences",
            )


def _on_the_cpu() -> contextlib.AbstractContextManager[Any]:
    """A TPU has no float64."""
    with contextlib.suppress(RuntimeError):  # JAX_PLATFORMS may leave the CPU out.
        return jax.default_device(jax.local_devices(backend="cpu")[0])
    return contextlib.nullcontext()


def _linear_form(trial: _Trial) -> None:
    def both(params: Params, carry: Carry, x: Any) -> tuple[Carry, Carry]:
        decay, drive = trial.cell.linear_form(params, trial.cell.project(params, x))
        with jax.numpy_rank_promotion("allow"):  # A decay may lack the batch axes.
            declared = jax.tree.map(lambda h, a, b: a * h + b, carry, decay, drive)
        return declared, trial.step(params, carry, x)[0]

    if hasattr(trial.cell, "linear_form"):
        declared, stepped = _jit(both)(trial.params, trial.carry, _index(trial.xs, np.s_[:, 0]))
        _compare(declared, stepped, "decay * carry + drive is not the carry that step returns")


def _sequences(trial: _Trial) -> None:
    rng = np.random.default_rng(4)
    mask, resets = (rng.random((_ROWS, _STEPS)) < share for share in (0.8, 0.2))
    mask[0], resets[0], resets[1, 0] = False, False, True
    padded, carry = jax.tree.map(lambda x: np.where(mask[..., None], x, np.nan), trial.xs), trial.carry

    def with_gradients(run: Callable[..., Any], xs: Inputs) -> Any:
        def total(params: Params, xs: Inputs) -> tuple[jax.Array, Any]:
            return _energy(result := run(params, xs, carry)), result

        return _jit(jax.grad(total, (0, 1), has_aux=True))(trial.params, xs)

    for reverse, chunk_size, key in ((False, None, None), (True, 4, trial.keys[-1])):
        expected = with_gradients(
            functools.partial(trial.loop, flags=(mask, resets), reverse=reverse, key=key), trial.xs
        )
        parallel = [name for name, form in _FORMS.items() if hasattr(trial.cell, form) and key is None]
        for implementation in ["auto", *parallel]:
            options: Any = {"reverse": reverse, "chunk_size": chunk_size, "implementation": implementation}
            found = with_gradients(
                functools.partial(unroll, trial.cell, mask=mask, resets=resets, key=key, **options), padded
            )
            given = "masks, resets" if key is None else "masks, resets, noise"
            _compare(found, expected, f"unroll with {given} and {options} differs from single steps")


def _transformations(trial: _Trial) -> None:
    direction, xs, carry = _noise(trial.params, 5), _index(trial.xs, np.s_[:, :3]), trial.carry
    members = jax.tree.map(lambda *xs: np.stack(xs), trial.params, _moved(trial.params, direction, 0.1))

    def curvatures(run: Callable[..., Any]) -> Any:
        def energy(params: Params) -> jax.Array:
            return _energy(run(params, xs, carry, key=trial.keys[-1]))

        def slope(params: Params) -> jax.Array:
            return jax.jvp(energy, (params,), (direction,))[1]

        return _jit(jax.vmap(jax.value_and_grad(slope)))(members)

    found, expected = curvatures(functools.partial(unroll, trial.cell)), curvatures(trial.loop)
    _compare(found, expected, "under vmap, unroll's forward or second derivatives differ from single steps'")


_CHECKS: dict[str, Callable[[_Trial], None]] = {
    "declaration": _declaration,
    "init": _initialisation,
    "shapes": _shapes,
    "purity": _purity,
    "rows": _rows,
    "finite": _finiteness,
    "gradients": _gradients,
    "linear_form": _linear_form,
    "sequences": _sequences,
    "transformations": _transformations,
}


def _require(condition: object, message: str) -> None:
    if not condition:
        raise _Fault(message)


def _require_batch(name: str, leaf: Any, batch: tuple[int, ...]) -> None:
    message = f"{name} has shape {leaf.shape}; expected it to start with {batch}"
    _require(leaf.shape[: len(batch)] == batch, message)


def _compare(found: Any, expected: Any, message: str) -> None:
    tolerance = 1e-2 if default_platform() == "tpu" else 1e-3  # Its tanh, exp and log keep about 12 bits.
    for pair in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        ours, theirs = (np.asarray(jax.random.key_data(x) if is_key(x) else x, np.complex128) for x in pair)
        scale = np.abs(theirs).max(initial=0.01, where=np.isfinite(theirs))
        far = ~np.isclose(ours, theirs, rtol=0, atol=tolerance * scale, equal_nan=True)
        _require(not far.any(), f"{message}, by {np.abs(ours[far] - theirs[far]).max(initial=0):.2g}")


def _inputs(shape: tuple[int, ...], sizes: Sizes) -> Inputs:
    return jax.tree.map(lambda size: jax.ShapeDtypeStruct((*shape, size), jnp.float32), sizes)


def _index(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda x: x[index], tree)


def _finite(x: jax.Array) -> jax.Array:
    """With zeros in place of infinities. NaN stays."""
    return jnp.where(jnp.isinf(x), jnp.zeros_like(x), x)


def _energy(tree: Any) -> jax.Array:
    """A number that depends on every element that is not infinite, and on no two alike."""
    leaves = [_finite(leaf) for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.inexact)]
    return jnp.sum(
        jnp.stack([jnp.sum(x * (x + w)).real for x, w in zip(leaves, _noise(leaves, 6), strict=True)])
    )


def _noise(tree: Any, seed: int) -> Any:
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: np.asarray(rng.standard_normal(x.shape), x.dtype), tree)


def _moved(tree: Any, direction: Any, distance: float) -> Any:
    return jax.tree.map(lambda x, d: np.asarray(np.asarray(x) + distance * d, x.dtype), tree, direction)
