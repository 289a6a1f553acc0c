"""Where the rows and texts of a run in training go: its log, the terminal, `on_log` and its curves."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import jax

from seqjax.cells.precision import mixed_precision
from seqjax.errors import UsageError, described
from seqjax.training.checkpoints import Checkpoints, Progress
from seqjax.training.collectives import on_first_process
from seqjax.training.curves import draw_curves
from seqjax.training.metrics_log import MetricsLog, Row, logged_rows
from seqjax.training.parallel import DataParallel
from seqjax.training.progress_bar import show_progress
from seqjax.training.run_directory import RunDirectory
from seqjax.training.step import TrainState
from seqjax.training.task import Task

OnLog: TypeAlias = Callable[[Row], None] | None

_log = logging.getLogger(__name__)


class Reporter:
    """All processes call its methods together, and the first does the work."""

    def __init__(self, task: Task, run: RunDirectory, on_log: OnLog) -> None:
        self._task, self._run, self._on_log = task, run, on_log
        self._has_texts = type(task).text_summaries is not Task.text_summaries

    @contextlib.contextmanager
    def opened(self, progress: Progress) -> Iterator[None]:
        """The curves are drawn however training ends."""
        with contextlib.ExitStack() as stack:
            on_first_process(self._open, stack, progress)
            yield
            on_first_process(stack.close)

    def row(self, row: Row) -> None:
        on_first_process(self._report, row)

    def texts(self, step: int, parallel: DataParallel, state: TrainState) -> None:
        if self._has_texts:
            packed = parallel.whole_params(state), state.buffers
            self._has_texts = on_first_process(self._summarise, step, packed)

    def _open(self, stack: contextlib.ExitStack, progress: Progress) -> None:
        task = self._task
        assert task.config.steps
        stack.callback(self._draw)
        self._log = MetricsLog(self._run, progress.step, progress.last_row)
        stack.callback(self._log.close)
        shown = ["loss", task.select_by, *task.reported_metrics[:2]]
        self._show = stack.enter_context(
            show_progress(progress.step, task.config.steps, shown, task._token_noun)
        )

    def _report(self, row: Row) -> None:
        self._run.check_claim()
        for output in filter(None, [self._log.append, self._show, self._on_log]):
            output(row)

    def _summarise(self, step: int, packed: Any) -> bool:
        """Says whether to go on asking. No result rests on the texts, so they are not worth a run."""
        task, method = self._task, f"{type(self._task).__name__}.text_summaries"
        try:
            with mixed_precision(task.config.dtype):
                on_one_device = jax.tree.map(lambda x: x.addressable_data(0), packed)
                texts = task.text_summaries(*task._packing.unpack(*on_one_device))
        except Exception as error:
            _log.warning(
                "%s raised %s, so training goes on without it: %s", method, type(error).__name__, error
            )
            return False
        if not (isinstance(texts, Mapping) and all(isinstance(x, str) for x in [*texts, *texts.values()])):
            raise UsageError(f"{method} returned {described(texts)}; expected a dict of texts by name")
        if texts:
            self._log.append_texts(step, texts)
        return True

    def _draw(self) -> None:
        if rows := list(logged_rows(self._run)):
            self._run.write("curves.png", draw_curves(rows, Checkpoints(self._run.path).latest().best_step))
