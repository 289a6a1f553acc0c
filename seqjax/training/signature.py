"""A task's `predict` as it is exported: a function of named arrays."""

import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax

from seqjax.cells.base import Carry
from seqjax.errors import UsageError, described
from seqjax.interop.signature import Signature, named
from seqjax.training import objective

if TYPE_CHECKING:
    from seqjax.training.trained import TrainedModel


def default_signature(trained: "TrainedModel", batch: Any) -> Signature:
    """Its inputs are what `predict` takes of `batch`. It streams if `predict` takes a `carry`."""
    task = trained.task
    required, optional = objective.inputs_of(task, batch), objective.options_of(task, batch)
    arguments = required | optional
    # The arrays of a lone dict, such as the whole batch, keep their own names.
    first, *others = arguments.values() or [None]
    example = named(first if _has_names(first) and not others else arguments)

    def predict(inputs: dict[str, Any], **carry: Carry) -> Any:
        given = jax.tree.unflatten(jax.tree.structure(arguments), map(inputs.get, example))
        positional = list(map(given.pop, required))
        return trained.as_function()(trained.params, *positional, **given, **carry)

    def stream(inputs: dict[str, Any], carry: Carry) -> tuple[Carry, dict[str, Any]]:
        match found := predict(inputs, carry=carry):
            case (after, outputs) if named(after).keys() == named(carry).keys():
                return after, _named_outputs(outputs)
        raise UsageError(
            f"{type(task).__name__}.predict takes a carry, and returned {described(found)}; expected the "
            "next carry and the prediction"
        )

    takes_carry = "carry" in inspect.signature(task.predict).parameters
    if takes_carry and (carry := task.initial_carry(trained.params, 1)) is not None:
        return Signature(stream, example, carry)
    return Signature(lambda inputs: _named_outputs(predict(inputs)), example)


def _named_outputs(found: Any) -> dict[str, Any]:
    return named(found, "" if _has_names(found) else "prediction")


def _has_names(tree: Any) -> bool:
    return isinstance(tree, Mapping) or hasattr(tree, "_fields")
