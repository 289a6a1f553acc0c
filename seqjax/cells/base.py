"""What every cell is: hyperparameters, and four pure methods."""

import abc
from typing import Any

import jax

from seqjax.cells import shapes
from seqjax.cells.inputs import Inputs, Sizes, leading_shape
from seqjax.cells.layer import Carry, Context, Layer, Params, Runner


class Cell(Layer):
    """A recurrent cell. Subclass it as a frozen dataclass whose first field is `hidden_size`.

    A cell holds no arrays. Its parameters and carry are pytrees, and each array of the carry starts with the
    batch axes. All methods take any number of batch axes, or none. It supplies `init`, `initial_carry`,
    `project` and `step`, and may add these:

    - `noise(key, batch_shape)` draws one step's random arrays, each starting with the batch axes. `step` then
      takes them as a fourth argument, which is `None` where there is no key.
    - `linear_form(params, projected)` gives `(decay, drive)`, two trees like its carry, if the next carry is
      `decay * carry + drive`, element by element. `unroll` can then run it in logarithmic depth.
    - `gates(params, carry, projected)` gives a dict of that step's gates `[..., H]`, for `analyze`.
    """

    hidden_size: int

    _resets_between_steps = False  # Every implementation calls its `initial_carry`.

    @property
    def output_size(self) -> Sizes:
        return self.hidden_size

    @property
    def is_causal(self) -> bool:
        return True

    @property
    def is_stochastic(self) -> bool:
        return has_noise(self)

    @property
    def handles_padding_and_reverse(self) -> bool:
        return True

    @abc.abstractmethod
    def project(self, params: Params, x: Inputs) -> Any:
        """The part of a step that needs no carry. `unroll` may do it for many steps at once."""

    @abc.abstractmethod
    def step(self, params: Params, carry: Carry, projected: Any) -> tuple[Carry, Any]:
        """The rest of a step: returns the next carry and the output, which is any pytree."""

    def apply_sequence(
        self, params: Params, carry: Carry, xs: Inputs, context: Context, run: Runner
    ) -> tuple[Carry, Any]:
        return run.recurrence(params, carry, xs)

    def recurrence_step(
        self, params: Params, carry: Carry, x: Inputs, key: jax.Array | None
    ) -> tuple[Carry, Any]:
        noise = draw_noise(self, key, leading_shape(x))
        return take_step(self, params, carry, self.project(params, x), noise)

    apply_step = recurrence_step


def has_noise(cell: Cell) -> bool:
    # A field of that name may hold a rate.
    return callable(getattr(type(cell), "noise", None))


def draw_noise(cell: Any, key: jax.Array | None, batch_shape: tuple[int, ...]) -> Any:
    """One step's draws, or `None` without a key or a method `noise`."""
    if key is None or not has_noise(cell):
        return None
    noise, name = cell.noise(key, batch_shape), f"the noise of {type(cell).__name__}"
    if any(map(shapes.is_key, jax.tree.leaves(noise))):
        raise TypeError(f"{name} holds a PRNG key; expected the arrays that are drawn from it")
    shapes.check_leading(name, noise, batch_shape, "the batch shape")
    return noise


def take_step(cell: Any, params: Params, carry: Carry, projected: Any, noise: Any) -> tuple[Carry, Any]:
    """`cell.step`, which takes `noise` only if the cell has a method of that name."""
    if has_noise(cell):
        return cell.step(params, carry, projected, noise)
    return cell.step(params, carry, projected)
