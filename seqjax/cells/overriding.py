"""What a subclass overrides, since what its parent says of a method need not hold for the new one."""

from typing import Any

import jax

from seqjax.cells.inputs import Inputs


def overriders(kind: type, method: str) -> tuple[type, ...]:
    """`kind` and its bases, up to the one whose `method` it overrides. Empty if it overrides none."""
    bases = kind.__mro__
    written = [index for index, base in enumerate(bases) if _writes(base, method)]
    return bases[: written[1]] if len(written) > 1 else ()


def keeps_its_linear_form(cell: Any, params: Any, xs: Inputs) -> bool:
    """Whether `step` finds the next carry as the one did that `linear_form` was written for.

    An override that changes only the output does, so the two are compared as programs.
    """
    bases = type(cell).__mro__
    first = next((index for index, base in enumerate(bases) if "linear_form" in vars(base)), 0)
    parent: Any = next((base for base in bases[first:] if _writes(base, "step")), type(cell))

    def program(kind: Any) -> str:
        def next_carry(params: Any, carry: Any, x: Inputs) -> Any:
            no_noise = [None] * callable(getattr(kind, "noise", None))
            return kind.step(cell, params, carry, cell.project(params, x), *no_noise)[0]

        x = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[-1:], x.dtype), xs)
        carry = jax.eval_shape(lambda params: cell.initial_carry(params, ()), params)
        return jax.jit(next_carry).lower(params, carry, x).as_text()

    return parent.step is type(cell).step or program(parent) == program(type(cell))


def _writes(base: type, method: str) -> bool:
    return method in vars(base) and not getattr(vars(base)[method], "__isabstractmethod__", False)
