"""`check_cell`: whether a cell keeps the protocol that `unroll` and the commands rely on."""

from collections.abc import Collection

import jax

from seqjax import plan
from seqjax.cells.inputs import Sizes
from seqjax.cells.layer import Layer
from seqjax.testing.checks import CHECKS, Fault
from seqjax.testing.trial import ROWS, STEPS, Trial, abstract_inputs

__all__ = ["CellError", "check_cell"]


class CellError(AssertionError):
    """A cell breaks the protocol. `check` names the check that it failed."""

    def __init__(self, check: str, message: str) -> None:
        super().__init__(check, message)
        self.check = check

    def __str__(self) -> str:
        return self.args[1]


def check_cell(cell: Layer, *, input_size: Sizes = 3, skip: Collection[str] = ()) -> None:
    """Runs `cell` on random parameters and inputs, and raises a `CellError` at the first check that it fails.

    If it fails none, one line is printed. It names the implementation that "auto" gives the cell.

    Args:
      cell: an instance, best a small one. It may be any layer that has single steps.
      input_size: the number of input features, or a dict of them for a cell that takes a dict.
      skip: checks that the cell fails on purpose, such as "gradients" for one that stops a gradient.
    """
    if unknown := set(skip) - CHECKS.keys():
        raise ValueError(f"skip holds {min(unknown)!r}; expected some of {', '.join(CHECKS)}")
    trial = Trial(cell, input_size)
    for name, check in CHECKS.items():
        try:
            if name not in skip:
                with jax.default_matmul_precision("highest"):
                    check(trial)
        except Exception as error:
            cause = error if isinstance(error, Fault) else f"{type(error).__name__}: {error}"
            label = getattr(cell, "__name__", type(cell).__name__)
            raise CellError(name, f'{label} fails the check "{name}": {cause}') from error
    print(_verdict(trial))


def _verdict(trial: Trial) -> str:
    cell, xs, name = trial.given, abstract_inputs((ROWS, STEPS), trial.input_size), type(trial.given).__name__
    try:
        params = jax.eval_shape(lambda: cell.init(jax.random.key(0), trial.input_size))
        plans = [plan.make_plan(cell, params, xs, "auto", False, False, {"key": trial.keys[-1]})]
    except Exception as error:  # The check that would have said so was skipped.
        return f"unroll cannot run {name}: {error}"
    chosen = plan.describe(plans)
    where = f'on the "{chosen}" implementation' if chosen else "alike on every implementation"
    return "; ".join([f"{name} runs {where}", *plan.notes(plans)]) + "."
