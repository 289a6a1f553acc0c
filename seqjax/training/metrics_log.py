"""metrics.jsonl, and TensorBoard events that mirror it."""

import contextlib
import json
from typing import Any

from seqjax.strict_json import to_json
from seqjax.training.run_directory import RunDirectory

_NAME = "metrics.jsonl"


class MetricsLog:
    """Opens the log at `step`. Rows that a killed run wrote after its last checkpoint are dropped."""

    def __init__(self, run: RunDirectory, step: int) -> None:
        from tensorboardX import SummaryWriter

        self._path = run.path / _NAME
        self.rows: list[dict[str, Any]] = []
        for line in self._path.read_bytes().splitlines() if self._path.exists() else []:
            with contextlib.suppress(ValueError):  # A kill can tear the last line.
                if (row := json.loads(line))["step"] <= step:
                    self.rows.append(row)
        run.write(_NAME, "".join(map(to_json, self.rows)))
        for events in run.path.glob("events.out.tfevents.*.seqjax"):
            events.unlink()
        self._events = SummaryWriter(str(run.path.resolve()), flush_secs=5, filename_suffix=".seqjax")
        for row in self.rows:
            self._add_events(row)

    def append(self, row: dict[str, Any]) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(to_json(row))
        self.rows.append(row)
        self._add_events(row)

    def close(self) -> None:
        self._events.close()

    def _add_events(self, row: dict[str, Any]) -> None:
        for name, value in row.items():
            if name != "step" and value is not None:
                tag = name.replace("_", "/", 1) if name.startswith("valid_") else f"train/{name}"
                self._events.add_scalar(tag, value, row["step"])
