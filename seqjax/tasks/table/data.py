"""A run's tables, read and split, and what is fitted to them."""

import dataclasses
import json
import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from seqjax.data.holding_out import read_splits
from seqjax.errors import UsageError
from seqjax.models.config import LAYER_SETTINGS
from seqjax.tasks.base import Prepared, inheriting, source_run
from seqjax.tasks.splitting import KEYS_FILE, split_rows
from seqjax.tasks.table.reading import layout_of, read_rows
from seqjax.tasks.table.rows import Rows
from seqjax.training.outlines import outline
from seqjax.training.reading_once import for_any_width
from seqjax.training.run_directory import RunDirectory
from seqjax.training.splits import Source
from seqjax.training.stored import has_started

if TYPE_CHECKING:
    from seqjax.tasks.table.task import Task

_log = logging.getLogger(__name__)

_TABLE_FILE = "table.json"


class Assets(dict[str, bytes]):
    """The files that a run stores, by name."""

    @classmethod
    def of(cls, run: RunDirectory) -> Self:
        names = sorted(run.existing_record()["assets"].keys() - {KEYS_FILE})
        return cls({name: (run.path / name).read_bytes() for name in names})

    @property
    def table(self) -> dict[str, Any]:
        """The training table's "columns", the task's "facts" about it, and the outline of a "batch"."""
        return json.loads(self.get(_TABLE_FILE, b"{}"))

    def note(self, **entries: Any) -> None:
        self[_TABLE_FILE] = json.dumps(self.table | entries).encode()

    def files(self) -> dict[str, bytes]:
        return self


@for_any_width
def read_data(config: Any, run: RunDirectory, data: Mapping[str, Any], task: "Task") -> tuple[Prepared, Any]:
    if source := source_run(config, run):
        config = inheriting(config, source, task.command, (*LAYER_SETTINGS, *task.model_settings))
    # Another version of a library may fit others, so a resume keeps the run's own.
    owner = source or (run if has_started(run) else None)
    assets = Assets.of(owner) if owner else Assets()
    given = _read_tables(config, data, task, assets.table["columns"] if source else {})
    train: Any = given["train"]
    options = {"are_unique": train.are_unique, "groups": Rows.groups, "noun": f"{train.inputs[0]} inputs"}
    chosen = split_rows(given, run, source, lambda settings: train, **options)
    rows = chosen.rows
    _warn_of_shared_files(rows)

    # Each of the task's methods may use what those before it gave.
    assets.pop(_TABLE_FILE, None)
    assets.note(columns=train.columns)
    task = dataclasses.replace(task, config=config, preprocessor=assets)
    task = dataclasses.replace(task, config=task.configure(rows["train"]))
    for name, content in ({} if owner else task.make_assets(rows["train"])).items():
        assets[name] = content.encode() if isinstance(content, str) else content
    assets.note(facts=dict(task.make_facts(rows["train"])))
    splits = {name: task.split_of(each) for name, each in rows.items()}
    assets.note(batch=outline(splits["train"].batch(np.arange(1))))

    for name, each in rows.items():
        _log.info(f"{name}: {len(each):,} rows, from {each.name}")
    sources = {name: Source(each.name, each.sha256(), each.files) for name, each in given.items()}
    return Prepared(assets, splits, sources, chosen.describe(), chosen.files), task.config


def _read_tables(
    config: Any, data: Mapping[str, Any], task: "Task", inherited: Mapping[str, str]
) -> dict[str, Rows]:
    def read(source: Any, config: Any, columns: Mapping[str, str] | None, name: str) -> Rows:
        return read_rows(source, layout_of(task, config.as_dict(), columns or inherited), config, name)

    if not (config.train or "train" in data):
        raise UsageError("give --train=FILE")
    return read_splits(config.files_by_split({}, data), read, config)


def _warn_of_shared_files(rows: Mapping[str, Rows]) -> None:
    train = rows["train"]
    for name, each in rows.items():
        if train.has_one_file and name != "train" and (share := np.isin(each.keys(), train.keys()).mean()):
            _log.warning(f"Training has the files of {share:.0%} of the {name} rows too.")
