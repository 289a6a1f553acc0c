"""A task on a table: its splits, what it stores, its batches, and applying its model to rows."""

import dataclasses
import functools
import importlib.util
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import jax
import numpy as np

from seqjax.cells.base import Params
from seqjax.cells.precision import mixed_precision
from seqjax.data.media import FileKind
from seqjax.errors import UsageError
from seqjax.models.config import LAYER_SETTINGS
from seqjax.settings import Settings
from seqjax.tasks.base import BuiltInTask, Prepared, inheriting, source_run
from seqjax.tasks.splitting import KEYS_FILE, split_rows
from seqjax.tasks.table.config import Config, Format
from seqjax.tasks.table.inference import TrainedModel
from seqjax.tasks.table.rows import Layout, Rows
from seqjax.tasks.table.split import Buckets, Split
from seqjax.training.evaluation import map_batches
from seqjax.training.metrics import Metrics
from seqjax.training.outlines import drawn, outline
from seqjax.training.reading_once import for_any_width
from seqjax.training.run_directory import RunDirectory
from seqjax.training.splits import Source, take
from seqjax.training.stored import has_started
from seqjax.training.task_settings import default_config

_log = logging.getLogger(__name__)

_TABLE_FILE = "table.json"


class _Assets(dict[str, bytes]):
    @classmethod
    def of(cls, run: RunDirectory) -> Self:
        names = sorted(run.existing_record()["assets"].keys() - {KEYS_FILE})
        return cls({name: (run.path / name).read_bytes() for name in names})

    def files(self) -> dict[str, bytes]:
        return self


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
    trained_class = TrainedModel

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
        """For each row, what `predict` writes: a text under the name of `output`, and any details."""
        raise self._lacks("answer(self, params, split)")

    @property
    def assets(self) -> Mapping[str, bytes]:
        """What `make_assets` gave, when this run or the one that it started from began."""
        return self.preprocessor

    @property
    def columns(self) -> dict[str, str]:
        """The training table's name for each column that the model reads or learns."""
        return json.loads(self.assets[_TABLE_FILE])["columns"]

    @property
    def facts(self) -> dict[str, Any]:
        """What `make_facts` gave."""
        return json.loads(self.assets[_TABLE_FILE])["facts"]

    def check_libraries(self) -> None:
        for metric, library in self.metric_needs.items():
            if not importlib.util.find_spec(library):
                raise UsageError(f"the metric {metric} needs a further library: pip install {library}")

    def example(self) -> dict[str, np.ndarray]:
        """A batch of made-up rows in the shapes of the training ones, for `init`. It needs no data."""
        return drawn(json.loads(self.assets[_TABLE_FILE])["batch"], "example")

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
        """By default, the means of what `loss` gives."""
        found = self.map_rows(self._weighed_loss, params, split)
        weights = [weight for weight, _ in found]
        return {
            name: np.average([float(each[name]) for _, each in found], weights=weights)
            for name in found[0][1]
        }

    def read_rows(self, data: Any, settings: Sequence[Settings] = (), labelled: bool = True) -> Rows:
        """Of tables or data in memory, with the run's columns, unless `settings` name others."""
        given = {name: value for each in settings for name, value in each.as_dict().items()}
        return Rows.read(data, self._layout(given, self.columns, labelled), Format.from_stored(given))

    def split_of(self, rows: Rows) -> Split:
        return Split(rows, self.encode(rows))

    def read_data(self, config: Any, run: RunDirectory, data: Mapping[str, Any]) -> tuple[Prepared, Any]:
        return _read_data(config, run, data, self)

    def restore(self, run: RunDirectory) -> Self:
        return dataclasses.replace(self, preprocessor=_Assets.of(run))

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

    @functools.cached_property
    def _compiled(self) -> dict[Any, Any]:
        return {}

    def _weighed_loss(self, params: Params, batch: Any) -> Any:
        found = self.loss(params, batch, None)
        losses, metrics = found if isinstance(found, tuple) else (found, {})
        weights = self.row_weights(batch)
        return np.ones(len(losses)) if weights is None else weights, {"loss": losses} | metrics

    def _layout(self, flags: Mapping[str, Any], learned: Mapping[str, str], labelled: bool = True) -> Layout:
        """`learned` are the columns of a run, which has made each choice."""
        inputs = [[each] if isinstance(each, str) else each for each in self.inputs]
        given = {
            role: name
            for each in (*inputs, [self.output])
            for role in each
            if (name := flags.get(f"{role}_column"))
        }
        if learned and (others := given.keys() - learned.keys()):
            raise UsageError(f"--{min(others)}_column: the run's model reads no {min(others)}")
        inputs = [[role for role in each if role in learned or not learned] for each in inputs]
        roles = [role for each in inputs for role in each] + [self.output] * labelled
        names = {role: [given[role]] if role in given else [learned.get(role, role), role] for role in roles}
        kinds = {role: kind for role, kind in self.file_kinds.items() if role in roles}
        return Layout(inputs, self.output if labelled else None, kinds, names, frozenset(given))


@for_any_width
def _read_data(config: Any, run: RunDirectory, data: Mapping[str, Any], task: Task) -> tuple[Prepared, Any]:
    task.check_libraries()
    if source := source_run(config, run, task.command):
        config = inheriting(config, source, task.command, (*LAYER_SETTINGS, *task.model_settings))
    # Another version of a library may fit others, so a resume keeps the run's own.
    owner = source or (run if has_started(run, task.command) else None)
    assets = _Assets.of(owner) if owner else _Assets()
    learned = json.loads(assets[_TABLE_FILE])["columns"] if source else {}

    if not (config.train or "train" in data):
        raise UsageError("give --train=FILE")
    given = dict[str, Rows]()
    for name, each in (files := config.files_by_split({}, data)).items():
        layout, is_read = task._layout(config.as_dict(), learned), given and each is files["train"]
        given[name] = given["train"] if is_read else Rows.read(each, layout, config, f'data["{name}"]')
        learned = given["train"].columns
    train: Any = given["train"]
    options = {"are_unique": train.are_unique, "groups": Rows.groups, "noun": f"{train.inputs[0]} inputs"}
    chosen = split_rows(given, run, source, lambda settings: train, **options)
    rows = chosen.rows
    if len(train.inputs) == 1 and train.inputs[0] in task.file_kinds:
        for name in [name for name in rows if name != "train"]:
            if share := np.isin(rows[name].keys(), rows["train"].keys()).mean():
                _log.warning(f"Training has the files of {share:.0%} of the {name} rows too.")

    task = dataclasses.replace(task, config=config, preprocessor=assets)
    assets[_TABLE_FILE] = json.dumps({"columns": learned}).encode()
    task = dataclasses.replace(task, config=task.configure(rows["train"]))
    for name, content in ({} if owner else task.make_assets(rows["train"])).items():
        assets[name] = content.encode() if isinstance(content, str) else content
    stored = {"columns": learned, "facts": dict(task.make_facts(rows["train"]))}
    assets[_TABLE_FILE] = json.dumps(stored).encode()
    splits = {name: task.split_of(each) for name, each in rows.items()}
    example = outline(splits["train"].batch(np.arange(1)))
    assets[_TABLE_FILE] = json.dumps(stored | {"batch": example}).encode()
    for name, each in rows.items():
        _log.info(f"{name}: {len(each):,} rows, from {each.name}")
    sources = {name: Source(each.name, each.sha256(), each.files) for name, each in given.items()}
    return Prepared(assets, splits, sources, chosen.describe(), chosen.files), task.config
