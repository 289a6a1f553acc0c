"""A trained task on a table, loaded from its run directory."""

import csv
import dataclasses
import json
import sys
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np

from seqjax.data.holding_out import rows_to_score
from seqjax.errors import UsageError
from seqjax.interop import Signature
from seqjax.models.probe import ProbeInputs
from seqjax.models.recurrent_inputs import recurrent_inputs
from seqjax.pictures import save_picture
from seqjax.settings import Settings
from seqjax.spreadsheets import as_text
from seqjax.tasks.base import BuiltInModel, Plot
from seqjax.tasks.splitting import stored_split_keys
from seqjax.tasks.table.config import Format
from seqjax.tasks.table.split import Split
from seqjax.training import objective
from seqjax.training.signature import default_signature


class TrainedModel(BuiltInModel):
    """`data` is tables, DataFrames, a list of dicts or a dict of lists, or the files of the only input.

    `settings` are groups of flags: a `Format`, and any others that take the place of the run's own.

    Attributes:
      evaluate_settings, predict_settings: the groups that those commands take.
    """

    formats = ("text", "jsonl", "csv")
    evaluate_settings: ClassVar[tuple[type[Settings], ...]] = (Format,)
    predict_settings: ClassVar[tuple[type[Settings], ...]] = (Format,)

    def evaluate(self, data: Any, /, *settings: Settings) -> dict[str, Any]:
        self.task.check_libraries()
        rows = self.task.read_rows(data, settings)
        rows = rows.take(rows_to_score(stored_split_keys(self.run), rows.keys(), rows.name))
        task = self.using(*settings).task
        return task.evaluate(self.params, self.state, task.split_of(rows)) | {"examples": len(rows)}

    def predict(self, data: Any, /, *settings: Settings) -> list[str]:
        """Each row's text, in order."""
        return [row[self.task.output] for row in self.predict_rows(data, *settings)]

    def predict_rows(self, data: Any, /, *settings: Settings) -> list[dict[str, Any]]:
        """Each row's inputs, its text and any details."""
        return self.using(*settings)._answers(self._inputs(data, settings))

    def encode(self, data: Any) -> dict[str, np.ndarray]:
        """One padded batch, for the function of `seqjax.load`. It takes rows with their outputs."""
        split = self.task.split_of(self.task.read_rows(data))
        return split.batch(np.arange(len(split)))

    def signature(self) -> Signature:
        return default_signature(self, self.task.example())

    def draw(self, split: Split) -> Any:
        """The Matplotlib figure of `predict --plot`, for the first row."""
        raise UsageError(f"--plot: {self.noun} has nothing to draw")

    def using(self, *settings: Settings) -> Self:
        """A copy with those of the settings that are given, and are no `Format`."""
        given = (item for each in settings if not isinstance(each, Format) for item in each.as_dict().items())
        values = {name: value for name, value in given if value is not None and hasattr(self.config, name)}
        if not values:
            return self
        task = dataclasses.replace(self.task, config=dataclasses.replace(self.config, **values))
        return dataclasses.replace(self, task=task)

    def evaluate_command(self, paths: Sequence[str], *_: Any, **settings: Any) -> dict[str, Any]:
        return self.evaluate(paths, *settings.values())

    def predict_command(self, path: str, output_format: str, *_: Any, **settings: Any) -> None:
        """A `Plot` among the settings gets the picture of `draw`."""
        model, split = self.using(*settings.values()), self._inputs(path, [*settings.values()])
        for plot in (each.plot for each in settings.values() if isinstance(each, Plot) and each.plot):
            save_picture(plot, model.draw(split), "seqjax predict --plot")
        table = csv.writer(sys.stdout, lineterminator="\n")
        for index, row in enumerate(model._answers(split)):
            if output_format != "csv":
                print(
                    json.dumps(row, ensure_ascii=False) if output_format == "jsonl" else row[self.task.output]
                )
                continue
            cells = {name: cell for name, cell in row.items() if not isinstance(cell, list | dict)}
            table.writerows([cells.keys()] * (not index))
            table.writerow(as_text(cell) if isinstance(cell, str) else cell for cell in cells.values())

    def probe_inputs(self, text: str | None, path: str | None = None) -> ProbeInputs:
        """The first recurrent layers that the loss calls, on a table's first row."""
        if path is None:
            raise UsageError(f"{self.noun} reads a table. Name one like those of training with --input")
        rows = self.task.read_rows(path)
        batch = self.task.split_of(rows.take(np.arange(len(rows)) == 0)).batch(np.arange(1))
        packed = self.task._packing.pack(self.params, self.state)
        return ProbeInputs(*recurrent_inputs(lambda: objective.evaluated(self.task, packed, batch)), [])

    def _inputs(self, data: Any, settings: Sequence[Settings]) -> Split:
        return self.task.split_of(self.task.read_rows(data, settings, labelled=False))

    def _answers(self, split: Split) -> list[dict[str, Any]]:
        cells = {column: split.rows.cells(column) for column in split.rows.inputs}
        found = enumerate(objective.with_state(self.task.answer, self.state)(self.params, split))
        return [{column: each[row] for column, each in cells.items()} | answer for row, answer in found]
