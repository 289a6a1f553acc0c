"""`train` makes a run, and `load` and `export` open one. They import the rest late, since it brings Orbax."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from seqjax.cells.base import Params

if TYPE_CHECKING:
    from seqjax.training.task import Task


@dataclasses.dataclass(frozen=True, eq=False)
class RunFunction:
    """A task's `predict` as a pure function, `function(params, inputs)`, for `jit`, `grad` and the rest.

    Attributes:
      encode: makes `inputs` of a list of texts.
      trained: the run's `TrainedModel`, with its `task`, `config` and `state`, and any tokeniser and labels.
    """

    apply: Callable[..., Any] = dataclasses.field(repr=False)
    encode: Callable[[Sequence[Any]], Any] = dataclasses.field(repr=False)
    trained: Any

    def __call__(self, params: Params, *inputs: Any, **options: Any) -> Any:
        return self.apply(params, *inputs, **options)


def train(
    task: "Task",
    workdir: str | os.PathLike[str] | None = None,
    *,
    on_log: Callable[[dict[str, Any]], None] | None = None,
    dry_run: bool = False,
    **flags: Any,
) -> dict[str, Any]:
    """Trains `task` on all devices, or resumes its run, and returns the scores of the best checkpoint.

    Args:
      task: an instance of a subclass of `Task`.
      workdir: the run directory. By default it is `runs/<command>-<timestamp>`.
      on_log: called with each row that is logged.
      dry_run: trains and writes nothing, and returns the run's "parameters", "layers", "memory" and "steps".
      flags: any flag of `seqjax train`, or of the task. `optimizer` may be one of Optax's.
    """
    from seqjax.training import run

    return run.train(task, workdir, on_log=on_log, dry_run=dry_run, **flags)


def load(
    workdir: str | os.PathLike[str], *, task: "Task | type[Task] | None" = None, trust_code: bool = False
) -> tuple[RunFunction, Params]:
    """The best checkpoint so far of a run of any task.

    Args:
      workdir: the run directory.
      task: the run's task or its class, where that cannot be imported. The run's settings replace its own.
      trust_code: imports the modules of the run's task and cell even if you have not trained with them.
    """
    from seqjax.models.trust import trusting
    from seqjax.tasks import load_run

    with trusting(trust_code):
        trained = load_run(workdir, task)
    return RunFunction(trained.as_function(), trained.encode, trained), trained.params


def export(
    workdir: str | os.PathLike[str],
    format: str = "onnx",
    output: str | os.PathLike[str] | None = None,
    *,
    task: "Task | type[Task] | None" = None,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Writes a run for use without seqjax. It returns the contents of export.json, and its "folder".

    Args:
      workdir: the run directory.
      format: "onnx", "stablehlo" or "safetensors".
      output: the folder to write, or the model's file in it. By default it is `exports/<run>-<format>`.
      task, trust_code: as for `load`.
    """
    from seqjax.models.trust import trusting
    from seqjax.tasks import exporting, load_run

    with trusting(trust_code):
        return exporting.export(load_run(workdir, task), format, output)
