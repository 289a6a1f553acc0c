"""`load`: a trained run as a function and its parameters."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any

from seqjax.cells.base import Params


@dataclasses.dataclass(frozen=True, eq=False)
class RunFunction:
    """A run's network as a pure function, `function(params, inputs)`, for `jit`, `grad` and the rest.

    Attributes:
      encode: makes `inputs` of a list of texts.
      trained: the task's own view of the run, with its settings, tokeniser and labels.
    """

    apply: Callable[..., Any] = dataclasses.field(repr=False)
    encode: Callable[[Sequence[Any]], Any] = dataclasses.field(repr=False)
    trained: Any

    def __call__(self, params: Params, inputs: Any, *arguments: Any, **options: Any) -> Any:
        return self.apply(params, inputs, *arguments, **options)


def load(workdir: str | os.PathLike[str], *, trust_code: bool = False) -> tuple[RunFunction, Params]:
    """The best checkpoint so far of a run of any task.

    `trust_code` imports the module of the run's cell even if you have not trained with it.
    """
    # Imported late, since the tasks bring Flax, Orbax and more.
    from seqjax.models.trust import trusting
    from seqjax.tasks import load_run

    with trusting(trust_code):
        trained = load_run(workdir)
    return RunFunction(trained.as_function(), trained.encode, trained), trained.params
