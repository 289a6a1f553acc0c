"""metrics.jsonl, and TensorBoard events that mirror it."""

import contextlib
import json
import time
from collections.abc import Iterator
from typing import Any, TypeAlias

from seqjax.strict_json import to_json
from seqjax.training.run_directory import RunDirectory

Row: TypeAlias = dict[str, Any]

_NAME = "metrics.jsonl"
_SECONDS_BETWEEN_FLUSHES = 5


def logged_rows(run: RunDirectory) -> Iterator[Row]:
    """The rows so far, but for any that a kill or a full disk tore."""
    with contextlib.suppress(FileNotFoundError), (run.path / _NAME).open("rb") as file:
        for line in file:
            with contextlib.suppress(ValueError):
                if isinstance(row := json.loads(line), dict) and "step" in row:
                    yield row


class MetricsLog:
    """Opens the log at a checkpoint's `step`, and drops later rows. `last_row` is the checkpoint's copy."""

    def __init__(self, run: RunDirectory, step: int, last_row: str | None = None) -> None:
        # Not SummaryWriter, whose thread would keep a failed write from us.
        from tensorboardX.event_file_writer import EventsWriter

        # The row of step 0 is written anew with step 1.
        rows = {row["step"]: row for row in logged_rows(run) if step and row["step"] <= step}
        if step and last_row:
            rows.setdefault(json.loads(last_row)["step"], json.loads(last_row))
        run.write(_NAME, "".join(map(to_json, rows.values())))
        for events in run.path.glob("events.out.tfevents.*.seqjax"):
            events.unlink()
        self._path, self._flushed = run.path / _NAME, time.monotonic()
        self._events = EventsWriter(str(run.path.resolve() / "events"), filename_suffix=".seqjax")
        for row in rows.values():
            self._add_event(row)

    def append(self, row: Row) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(to_json(row))
        self._add_event(row)
        if time.monotonic() > self._flushed + _SECONDS_BETWEEN_FLUSHES:
            self._events.flush()
            self._flushed = time.monotonic()

    def close(self) -> None:
        self._events.close()

    def _add_event(self, row: Row) -> None:
        from tensorboardX.proto.event_pb2 import Event

        event = Event(step=row["step"], wall_time=time.time())
        for name, value in row.items():
            if name != "step" and value is not None:
                tag = name.replace("_", "/", 1) if name.startswith("valid_") else f"train/{name}"
                event.summary.value.add(tag=tag, simple_value=value)
        self._events.write_event(event)
