"""The checks of `check_cell`, in the order in which they run."""

import contextlib
import dataclasses
import functools
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.cells.base import Carry, Cell, Params, draw_noise, take_step
from seqjax.cells.inputs import Inputs, leading_shape
from seqjax.cells.layer import Layer
from seqjax.cells.shapes import is_key
from seqjax.kernels.tuning import default_platform
from seqjax.scan import unroll
from seqjax.testing.trial import ROWS, STEPS, Trial, abstract_inputs, at, jit, moved, normal_like

# The method that each parallel implementation needs.
_FORMS = {"associative": "linear_form", "chunkwise": "matrix_form"}


class Fault(Exception):
    pass


def _declaration(trial: Trial) -> None:
    cell: Any = trial.given
    _require(isinstance(cell, Layer), f"it is {cell!r}; expected an instance of a subclass of Cell or Layer")
    _require(cell.is_causal, "it reads later steps, so it has no single step to compare a sequence with")
    advice = "declare it with @dataclasses.dataclass(frozen=True)"
    _require(dataclasses.is_dataclass(cell) and getattr(cell, "__dataclass_params__").frozen, advice)  # noqa: B009
    names = [field.name for field in dataclasses.fields(cell)]
    if isinstance(cell, Cell):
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


def _initialisation(trial: Trial) -> None:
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


def _shapes(trial: Trial) -> None:
    # A residual or depthwise layer takes only one width.
    cell, more = trial.given, 2 * isinstance(trial.given, Cell)
    wider = jax.tree.map(lambda size: size + more, trial.input_size)
    for batch, size in (((ROWS,), trial.input_size), ((), trial.input_size), ((2, 7), wider)):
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
            after, y = jax.eval_shape(
                functools.partial(cell, key=key), params, carry, abstract_inputs(batch, size)
            )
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
                    jax.tree.map(np.shape, tree) for tree in (y, abstract_inputs(batch, cell.output_size))
                )
                _require(
                    shape == wanted, f"step's output has shape {shape}; expected {wanted}, by output_size"
                )


def _purity(trial: Trial) -> None:
    def first_step(params: Params, x: Inputs, key: jax.Array | None) -> Any:
        noise = draw_noise(trial.cell, key, (ROWS,))
        return trial.step(params, trial.cell.initial_carry(params, (ROWS,)), x, noise)

    for key in trial.keys:
        # Two functions, so that it is traced twice.
        arguments = trial.params, at(trial.xs, np.s_[:, 0]), key
        once, again = (jit(functools.partial(first_step))(*arguments) for _ in range(2))
        _compare(once, again, "the same arguments give another result")


def _rows(trial: Trial) -> None:
    def two_steps(params: Params, inputs: Any) -> Any:
        carry = trial.cell.initial_carry(params, leading_shape(inputs[0])[1:])
        carry, _ = trial.step(params, carry, *at(inputs, 0))
        return trial.step(params, carry, *at(inputs, 1))

    alone = jax.vmap(jax.vmap(two_steps, (None, 1)), (None, 1))
    for key in trial.keys:
        inputs = trial.xs, trial.draws(key, (ROWS, STEPS))
        inputs = jax.tree.map(lambda x: x.reshape(2, 3, ROWS, *x.shape[2:]), inputs)
        together, apart = (jit(function)(trial.params, inputs) for function in (two_steps, alone))
        _compare(together, apart, "a row's result depends on the other rows, or on the number of batch axes")


def _finiteness(trial: Trial) -> None:
    def total(params: Params, xs: Inputs, key: jax.Array | None) -> tuple[jax.Array, Any]:
        initial = trial.cell.initial_carry(params, (ROWS,))
        carry, ys = trial.loop(params, xs, initial, key=key)
        # An array that starts infinite, as a running maximum does, may stay so.
        carry = jax.tree.map(
            lambda x, start: jnp.where(jnp.isinf(start).any(), _finite(x), x), carry, initial
        )
        return _energy((carry, ys)), (carry, ys)

    function = jit(jax.value_and_grad(total, (0, 1), has_aux=True))
    zeros = jax.tree.map(np.zeros_like, trial.xs)
    for xs, which in ((trial.xs, "random inputs"), (zeros, "zeros, which stand in for padding")):
        results = [function(trial.fresh, xs, key) for key in trial.keys]
        finite = all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(results))
        _require(finite, f"its result or gradient is NaN or infinite on {which}")


def _gradients(trial: Trial) -> None:
    draws = [trial.draws(key, (ROWS, 3)) for key in trial.keys]

    def total(inputs: dict[str, Any]) -> jax.Array:
        results = []
        for noise in draws:
            carry = trial.cell.initial_carry(inputs["params"], (ROWS,))
            for time in range(3):
                carry, y = trial.step(inputs["params"], carry, *at((inputs["x"], noise), np.s_[:, time]))
                results.append(y)
            results.append(carry)
        return _energy(results)

    point = {"params": trial.params, "x": at(trial.xs, np.s_[:, :3])}
    with jax.enable_x64(), _on_the_cpu():
        point = jax.tree.map(lambda x: np.asarray(x, jnp.promote_types(x.dtype, np.float64)), point)
        value, grads, noise = jit(total), jit(jax.grad(total))(point), normal_like(point, 3)
        for index, (path, grad) in enumerate(jax.tree.leaves_with_path(grads)):
            # One array at a time, so that errors cannot cancel.
            leaves = [leaf * (k == index) for k, leaf in enumerate(jax.tree.leaves(noise))]
            direction = jax.tree.unflatten(jax.tree.structure(noise), leaves)
            slope = np.sum(np.asarray(grad) * leaves[index]).real
            # The short step suits kinks, and the long one a cell that rounds to float32 inside.
            estimates = [
                float(value(moved(point, direction, step)) - value(moved(point, direction, -step)))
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


def _linear_form(trial: Trial) -> None:
    def both(params: Params, carry: Carry, x: Any) -> tuple[Carry, Carry]:
        decay, drive = trial.cell.linear_form(params, projected := trial.cell.project(params, x))
        with jax.numpy_rank_promotion("allow"):  # A decay may lack the batch axes.
            declared = jax.tree.map(lambda h, a, b: a * h + b, carry, decay, drive)
        return declared, take_step(trial.cell, params, carry, projected, None)[0]

    if hasattr(trial.cell, "linear_form"):
        declared, stepped = jit(both)(trial.params, trial.carry, at(trial.xs, np.s_[:, 0]))
        _compare(declared, stepped, "decay * carry + drive is not the carry that step returns")


def _sequences(trial: Trial) -> None:
    rng = np.random.default_rng(4)
    mask, resets = (rng.random((ROWS, STEPS)) < share for share in (0.8, 0.2))
    mask[0], resets[0], resets[1, 0] = False, False, True
    padded, carry = jax.tree.map(lambda x: np.where(mask[..., None], x, np.nan), trial.xs), trial.carry

    def with_gradients(run: Callable[..., Any], xs: Inputs) -> Any:
        def total(params: Params, xs: Inputs) -> tuple[jax.Array, Any]:
            return _energy(result := run(params, xs, carry)), result

        return jit(jax.grad(total, (0, 1), has_aux=True))(trial.params, xs)

    # "auto" may run a layer as its single steps, and never call its `apply_sequence`.
    plain = ["reference"] * (trial.cell.fuses_whole or not isinstance(trial.cell, Cell))
    for reverse, chunk_size, key in ((False, None, None), (True, 4, trial.keys[-1])):
        expected = with_gradients(
            functools.partial(trial.loop, flags=(mask, resets), reverse=reverse, key=key), trial.xs
        )
        parallel = [name for name, form in _FORMS.items() if hasattr(trial.cell, form) and key is None]
        for implementation in ["auto", *plain, *parallel]:
            options: Any = {"reverse": reverse, "chunk_size": chunk_size, "implementation": implementation}
            found = with_gradients(
                functools.partial(unroll, trial.cell, mask=mask, resets=resets, key=key, **options), padded
            )
            given = "masks, resets" if key is None else "masks, resets, noise"
            _compare(found, expected, f"unroll with {given} and {options} differs from single steps")


def _transformations(trial: Trial) -> None:
    direction, xs, carry = normal_like(trial.params, 5), at(trial.xs, np.s_[:, :3]), trial.carry
    members = jax.tree.map(lambda *xs: np.stack(xs), trial.params, moved(trial.params, direction, 0.1))

    def curvatures(run: Callable[..., Any]) -> Any:
        def energy(params: Params) -> jax.Array:
            return _energy(run(params, xs, carry, key=trial.keys[-1]))

        def slope(params: Params) -> jax.Array:
            return jax.jvp(energy, (params,), (direction,))[1]

        return jit(jax.vmap(jax.value_and_grad(slope)))(members)

    found, expected = curvatures(functools.partial(unroll, trial.cell)), curvatures(trial.loop)
    _compare(found, expected, "under vmap, unroll's forward or second derivatives differ from single steps'")


CHECKS: dict[str, Callable[[Trial], None]] = {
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
        raise Fault(message)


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


def _finite(x: jax.Array) -> jax.Array:
    """With zeros in place of infinities. NaN stays."""
    return jnp.where(jnp.isinf(x), jnp.zeros_like(x), x)


def _energy(tree: Any) -> jax.Array:
    """A number that depends on every element that is not infinite, and on no two alike."""
    leaves = [_finite(leaf) for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.inexact)]
    return jnp.sum(
        jnp.stack([jnp.sum(x * (x + w)).real for x, w in zip(leaves, normal_like(leaves, 6), strict=True)])
    )
