"""A task on a table: what a subclass gives, its batches, and applying its model to rows."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import jax
import numpy as np

from seqjax.cells.base import Params
from seqjax.cells.precision import mixed_precision
from seqjax.data.media import FileKind
from seqjax.errors import require
from seqjax.settings import Settings
from seqjax.tasks.base import BuiltInTask, Prepared
from seqjax.tasks.table.config import Config, Format
from seqjax.tasks.table.data import Assets, read_data
from seqjax.tasks.table.inference import TrainedModel
from seqjax.tasks.table.reading import layout_of, read_rows
from seqjax.tasks.table.rows import Rows
from seqjax.tasks.table.split import Buckets, Split
from seqjax.training import objective
from seqjax.training.evaluation import map_batches
from seqjax.training.metrics import Metrics
from seqjax.training.outlines import drawn
from seqjax.training.run_directory import RunDirectory
from seqjax.training.splits import take
from seqjax.training.task_settings import default_config

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class Task(BuiltInTask):
    """A subclass names its columns, and gives `encode`, `init`, `loss` and `answer`.

    docs/table-tasks.md explains the rest.

    Attributes:
      inputs: the names of the columns that the model reads. A tuple among them is a choice of one.
      output: that of the column that it learns.
      file_kinds: by name, the columns that hold paths.
      model_settings: those that --init_from brings, besides the layers'.
      default_epochs: the length of a run, within the least and the most `default_batches`.
      default_learning_rate: for the default cell and width. A wider or less stable model gets less.
    """

    config: Config = Config()

    inputs: ClassVar[Sequence[str | tuple[str, ...]]] = ()
    output: ClassVar[str] = ""
    file_kinds: ClassVar[Mapping[str, FileKind]] = {}
    model_settings: ClassVar[tuple[str, ...]] = ()
    default_epochs: ClassVar[float] = 10
    default_batches: ClassVar[tuple[int, int]] = (1000, 10_000)
    default_learning_rate: ClassVar[float] = 0.003
    trained_class, _may_lack_cell = TrainedModel, True

    def configure(self, rows: Rows) -> Any:
        """`config`, with the defaults that depend on the training rows."""
        return self.config

    def make_assets(self, rows: Rows) -> Mapping[str, str | bytes]:
        """What is fitted to the training rows, such as a tokeniser, by the name of its file in the run."""
        return {}

    def make_facts(self, rows: Rows) -> Mapping[str, Any]:
        """What the run keeps of its own training rows, even with --init_from. It suits JSON."""
        return {}

    def encode(self, rows: Rows) -> Mapping[str, Any]:
        """By name, arrays with the rows first, `Ragged` sequences, or what `rows.read_files` gives."""
        raise self._lacks("encode(self, rows)")

    def answer(self, params: Params, split: Split) -> list[dict[str, Any]]:
        """For each row, what `predict` writes: a text under the name of `output`, and any details.

        With a further parameter `state`, it gets that too.
        """
        raise self._lacks("answer(self, params, split)")

    @property
    def assets(self) -> Mapping[str, bytes]:
        """What `make_assets` gave, when this run or the one that it started from began."""
        return self.preprocessor

    @property
    def columns(self) -> dict[str, str]:
        """The training table's name for each column that the model reads or learns."""
        return self.preprocessor.table["columns"]

    @property
    def facts(self) -> dict[str, Any]:
        """What `make_facts` gave."""
        return self.preprocessor.table["facts"]

    def check_libraries(self) -> None:
        require(self._libraries({}), "Scoring this task")

    def example(self) -> dict[str, np.ndarray]:
        """A batch of made-up rows in the shapes of the training ones, for `init`. It needs no data."""
        return drawn(self.preprocessor.table["batch"], "example")

    def map_rows(
        self, function: Callable[[Params, Any], Any], params: Params, split: Split, rows: Any = None
    ) -> list[Any]:
        """Each row's part of `function(params, batch)`, which is compiled and uses all of a run's devices.

        `function` is a method of the task. `rows` are the numbers of those to take; by default, all.
        """
        rows = np.arange(len(split)) if rows is None else np.asarray(rows)
        if function not in self._compiled:
            self._compiled[function] = jax.jit(lambda _, params, batch: function(params, batch))
        found: dict[int, Any] = {}
        with mixed_precision(self.config.dtype):
            for (places, real, _), outputs in map_batches(
                self._compiled[function],
                None,
                params,
                split.scoring_batches(rows),
                lambda batch: (split.batch(rows[batch[0]], batch[2]),),
            ):
                found |= {places[row]: take(outputs, row) for row in range(real)}
        return [found[place] for place in range(len(rows))]

    def evaluate(self, params: Params, state: Any, split: Any) -> Metrics:
        """By default, the means of the objective. A loss across rows sees no row twice."""
        found = map_batches(
            self._programs.metrics,
            None,
            self._packing.pack(params, state),
            split.scoring_batches(np.arange(len(split)), self.config.batch_size),
            lambda batch: (split.batch(batch[0][: batch[1]], batch[2]),),
        )
        with mixed_precision(self.config.dtype):
            return objective.mean_of_batches(self, (outputs for _, outputs in found))

    def read_rows(self, data: Any, settings: Sequence[Settings] = (), labelled: bool = True) -> Rows:
        """Of tables or data in memory, with the run's columns, unless `settings` name others."""
        require(filter(None, (kind.library for kind in self.file_kinds.values())), "Reading these files")
        given = {name: value for each in settings for name, value in each.as_dict().items()}
        return read_rows(data, layout_of(self, given, self.columns, labelled), Format.from_stored(given))

    def split_of(self, rows: Rows) -> Split:
        return Split(rows, self.encode(rows))

    def read_data(self, config: Any, run: RunDirectory, data: Mapping[str, Any]) -> tuple[Prepared, Any]:
        return read_data(config, run, data, self)

    def restore(self, run: RunDirectory) -> Self:
        return dataclasses.replace(self, preprocessor=Assets.of(run))

    def default_config(self) -> Any:
        config, epoch, (least, most) = self.config, self.order.steps_per_epoch, self.default_batches
        config.check_batch(self.order.peak_width)
        batches = max(epoch, int(np.clip(self.default_epochs * epoch, least, most)))
        usual: Any = default_config(type(self))
        rate = self.default_learning_rate * min(1, usual.hidden_size / config.hidden_size)
        rate = rate / 3 if config.cell == "elman" else min(rate, 0.003) if config.has_modern_layers else rate
        rate = 0.1 if config.optimizer == "sgd" else float(f"{rate:.2g}")
        config = config.with_defaults(config.planned_steps(epoch, batches), rate, batches_per_epoch=epoch)
        _log.info(config.describe_length(epoch))
        return config

    @functools.cached_property
    def order(self) -> Buckets:
        return Buckets(self.splits["train"], self.config.batch_size, self.config.seed)

    def rows(self, rows: np.ndarray, width: int) -> Any:
        return self.splits["train"].batch(rows, self.order.widths_of[width])

    @classmethod
    def _libraries(cls, settings: Mapping[str, Any]) -> list[str]:
        readers = filter(None, (kind.library for kind in cls.file_kinds.values()))
        return [*cls.metric_needs.values(), *readers, *super()._libraries(settings)]

    @functools.cached_property
    def _compiled(self) -> dict[Any, Any]:
        return {}
