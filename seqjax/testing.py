"""`check_cell`: whether a cell keeps the protocol that `unroll` and the commands rely on."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.cells.base import Carry, Cell, Params
from seqjax.scan import unroll

__all__ = ["CellError", "check_cell"]

# They differ from each other, so that one axis cannot pass for another.
_ROWS, _STEPS = 4, 6
# Everything runs once, on tiny arrays, so compiling is all of the time.
_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


class CellError(AssertionError):
    """A cell breaks the protocol. `check` names the check that it failed."""

    def __init__(self, check: str, message: str) -> None:
        super().__init__(check, message)
        self.check = check

    def __str__(self) -> str:
        return self.args[1]


def check_cell(cell: Cell, *, input_size: int = 3, skip: Collection[str] = ()) -> None:
    """Runs `cell` on random parameters and inputs, and raises a `CellError` at the first check that it fails.

    Args:
      cell: an instance, best a small one.
      input_size: the number of input features.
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


class _Fault(Exception):
    pass


@dataclasses.dataclass
class _Trial:
    given: Any
    input_size: int

    @functools.cached_property
    def cell(self) -> Any:
        """Without any rounding to a narrower type, which would hide faults."""
        fields = {field.name: field.default for field in dataclasses.fields(self.given)}
        return dataclasses.replace(self.given, dtype=None) if fields.get("dtype", 0) is None else self.given

    @functools.cached_property
    def fresh(self) -> Params:
        return _jit(self.cell.init, static_argnums=1)(jax.random.key(0), self.input_size)

    @functools.cached_property
    def params(self) -> Params:
        """Moved at random, since zero biases and unit gains hide faults."""
        return _moved(self.fresh, _noise(self.fresh, 1), 0.2)

    @functools.cached_property
    def xs(self) -> np.ndarray:
        return _noise(np.zeros((_ROWS, _STEPS, self.input_size), np.float32), 2)

    @functools.cached_property
    def carry(self) -> Carry:
        """One that the cell itself has reached."""
        start = self.cell.initial_carry(self.params, (_ROWS,))
        return _jit(self.loop)(self.params, self.xs[::-1], start)[0]

    def step(self, params: Params, carry: Carry, x: Any) -> tuple[Carry, jax.Array]:
        return self.cell.step(params, carry, self.cell.project(params, x))

    def loop(
        self, params: Params, xs: Any, carry: Carry, flags: Any = None, reverse: bool = False
    ) -> tuple[Carry, jax.Array]:
        """The oracle: each row by itself, a step at a time, with nothing of `unroll`."""

        def pick(flag: Any, chosen: Any, otherwise: Any) -> Any:
            return jax.tree.map(functools.partial(jnp.where, flag), chosen, otherwise)

        def advance(carry: Carry, inputs: Any) -> tuple[Carry, jax.Array]:
            if inputs[1] is None:
                return self.step(params, carry, inputs[0])
            (x, (real, reset)), initial = inputs, self.cell.initial_carry(params, ())
            carry = carry if reverse else pick(reset, initial, carry)
            after, y = self.step(params, carry, x)
            carry, y = pick(real, (after, y), (carry, jnp.zeros_like(y)))
            return (pick(reset, initial, carry) if reverse else carry), y

        return jax.vmap(functools.partial(jax.lax.scan, advance, reverse=reverse))(carry, (xs, flags))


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
    cell = trial.given
    for batch, size in (((_ROWS,), trial.input_size), ((), trial.input_size), ((2, 7), trial.input_size + 2)):
        params = jax.eval_shape(lambda size=size: cell.init(jax.random.key(0), size))
        carry = jax.eval_shape(lambda params, batch=batch: cell.initial_carry(params, batch), params)
        for path, leaf in jax.tree.leaves_with_path(carry):
            message = (
                f"carry{jax.tree_util.keystr(path)} has shape {leaf.shape}; expected it to start with {batch}"
            )
            _require(leaf.shape[: len(batch)] == batch, message)
        after, y = jax.eval_shape(cell, params, carry, jax.ShapeDtypeStruct((*batch, size), jnp.float32))
        found, expected = (
            jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", tree) for tree in (after, carry)
        )
        _require(
            str(found) == str(expected),
            f"step returns the carry {found}; expected {expected}, as initial_carry has",
        )
        shape, wanted = getattr(y, "shape", None), (*batch, cell.output_size)
        _require(shape == wanted, f"step's output has shape {shape}; expected {wanted}, by output_size")


def _purity(trial: _Trial) -> None:
    def first_step(params: Params, x: Any) -> Any:
        return trial.step(params, trial.cell.initial_carry(params, (_ROWS,)), x)

    # Two functions, so that it is traced twice.
    once, again = (_jit(functools.partial(first_step))(trial.params, trial.xs[:, 0]) for _ in range(2))
    _compare(once, again, "the same arguments give another result")


def _rows(trial: _Trial) -> None:
    def two_steps(params: Params, xs: Any) -> Any:
        carry, _ = trial.step(params, trial.cell.initial_carry(params, xs.shape[1:-1]), xs[0])
        return trial.step(params, carry, xs[1])

    xs = trial.xs.reshape(2, 3, -1, trial.input_size)
    alone = jax.vmap(jax.vmap(two_steps, (None, 1)), (None, 1))
    together, apart = (_jit(function)(trial.params, xs) for function in (two_steps, alone))
    _compare(together, apart, "a row's result depends on the other rows, or on the number of batch axes")


def _finiteness(trial: _Trial) -> None:
    def total(params: Params, xs: Any) -> jax.Array:
        return _energy(trial.loop(params, xs, trial.cell.initial_carry(params, (_ROWS,))))

    function = _jit(jax.value_and_grad(total, (0, 1)))
    for xs, which in (
        (trial.xs, "random inputs"),
        (np.zeros_like(trial.xs), "zeros, which stand in for padding"),
    ):
        finite = all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(function(trial.fresh, xs)))
        _require(finite, f"its result or gradient is NaN or infinite on {which}")


def _gradients(trial: _Trial) -> None:
    def total(inputs: dict[str, Any]) -> jax.Array:
        carry, result = trial.cell.initial_carry(inputs["params"], (_ROWS,)), []
        for x in inputs["x"]:
            carry, y = trial.step(inputs["params"], carry, x)
            result.append(y)
        return _energy((carry, result))

    point = {"params": trial.params, "x": trial.xs.swapaxes(0, 1)[:3]}
    with jax.enable_x64():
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


def _linear_form(trial: _Trial) -> None:
    def both(params: Params, carry: Carry, x: Any) -> tuple[Carry, Carry]:
        decay, drive = trial.cell.linear_form(params, trial.cell.project(params, x))
        return jax.tree.map(lambda h, a, b: a * h + b, carry, decay, drive), trial.step(params, carry, x)[0]

    if hasattr(trial.cell, "linear_form"):
        declared, stepped = _jit(both)(trial.params, trial.carry, trial.xs[:, 0])
        _compare(declared, stepped, "decay * carry + drive is not the carry that step returns")


def _sequences(trial: _Trial) -> None:
    rng = np.random.default_rng(4)
    mask, resets = (rng.random((_ROWS, _STEPS)) < share for share in (0.8, 0.2))
    mask[0], resets[0], resets[1, 0] = False, False, True
    padded, carry = np.where(mask[..., None], trial.xs, np.nan), trial.carry

    def with_gradients(run: Callable[..., Any], xs: Any) -> Any:
        def total(params: Params, xs: Any) -> tuple[jax.Array, Any]:
            return _energy(result := run(params, xs, carry)), result

        return _jit(jax.grad(total, (0, 1), has_aux=True))(trial.params, xs)

    linear = ["associative"] if hasattr(trial.cell, "linear_form") else []
    for reverse, chunk_size in ((False, None), (True, 4)):
        expected = with_gradients(
            functools.partial(trial.loop, flags=(mask, resets), reverse=reverse), trial.xs
        )
        for implementation in ["auto", *linear]:
            options: Any = {"reverse": reverse, "chunk_size": chunk_size, "implementation": implementation}
            found = with_gradients(
                functools.partial(unroll, trial.cell, mask=mask, resets=resets, **options), padded
            )
            _compare(found, expected, f"unroll with masks, resets and {options} differs from single steps")


def _transformations(trial: _Trial) -> None:
    direction, xs, carry = _noise(trial.params, 5), trial.xs[:, :3], trial.carry
    members = jax.tree.map(lambda *xs: np.stack(xs), trial.params, _moved(trial.params, direction, 0.1))

    def curvatures(run: Callable[..., Any]) -> Any:
        def slope(params: Params) -> jax.Array:
            return jax.jvp(lambda params: _energy(run(params, xs, carry)), (params,), (direction,))[1]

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


def _compare(found: Any, expected: Any, message: str) -> None:
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        ours, theirs = (np.asarray(x, np.complex128) for x in (ours, theirs))
        close = np.isclose(ours, theirs, rtol=0, atol=1e-3 * np.abs(theirs).max(initial=0.01), equal_nan=True)
        _require(close.all(), f"{message}, by {np.abs(ours - theirs).max(initial=0):.2g}")


def _energy(tree: Any) -> jax.Array:
    """A number that depends on every element, and on no two alike."""
    leaves = [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.inexact)]
    return jnp.sum(
        jnp.stack([jnp.sum(x * (x + w)).real for x, w in zip(leaves, _noise(leaves, 6), strict=True)])
    )


def _noise(tree: Any, seed: int) -> Any:
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: np.asarray(rng.standard_normal(x.shape), x.dtype), tree)


def _moved(tree: Any, direction: Any, distance: float) -> Any:
    return jax.tree.map(lambda x, d: np.asarray(np.asarray(x) + distance * d, x.dtype), tree, direction)
