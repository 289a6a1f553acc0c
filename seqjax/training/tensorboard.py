"""A run's event file: its figures, its settings and its task's texts."""

import json
import struct
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_PATTERN = "events.out.tfevents.*.seqjax"
_SECONDS_BETWEEN_FLUSHES = 5


class Events:
    """Replaces any earlier file, and starts with the settings."""

    def __init__(self, folder: Path, settings: Mapping[str, Any]) -> None:
        # Not SummaryWriter, whose thread would keep a failed write from us.
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.summary import hparams

        for events in folder.glob(_PATTERN):
            events.unlink()
        self._writer = EventsWriter(str(folder.resolve() / "events"), filename_suffix=".seqjax")
        self._flushed = time.monotonic()
        shown = {name: _shown(value) for name, value in sorted(settings.items()) if value not in (None, [])}
        width = max(map(len, shown), default=0)
        self.add_texts(0, {"settings": "\n".join(f"{name:{width}}  {each}" for name, each in shown.items())})
        # Only the session's start. Without an experiment's list of columns, TensorBoard takes all runs'.
        self._write(_event(0, summary=hparams(shown, {})[1]))

    def add_row(self, row: Mapping[str, Any]) -> None:
        figures = {
            name.replace("_", "/", 1) if name.startswith("valid_") else f"train/{name}": value
            for name, value in row.items()
            if name != "step"
        }
        self._write(_scalars(row["step"], figures))

    def add_texts(self, step: int, texts: Mapping[str, str]) -> None:
        from tensorboardX.summary import text

        for name, content in texts.items():
            # An indented code block, since TensorBoard renders Markdown.
            block = "\n".join(f"    {line}" for line in content.splitlines())
            self._write(_event(step, summary=text(_encodable(name), _encodable(block))))

    def close(self) -> None:
        self._writer.close()

    def _write(self, event: Any) -> None:
        self._writer.write_event(event)
        if time.monotonic() > self._flushed + _SECONDS_BETWEEN_FLUSHES:
            self._writer.flush()
            self._flushed = time.monotonic()


def add_result(folder: Path, result: Mapping[str, Any]) -> None:
    """Adds the final validation scores to a closed file, for the HParams dashboard's columns."""
    from tensorboardX.record_writer import masked_crc32c

    scores = {f"result/valid_{name}": value for name, value in result["valid"].items()}
    data = _scalars(result["step"], scores).SerializeToString()
    for path in folder.glob(_PATTERN):
        with path.open("ab") as file:  # A TFRecord, since tensorboardX cannot append.
            for part in (struct.pack("<Q", len(data)), data):
                file.write(part + struct.pack("<I", masked_crc32c(part)))


def _event(step: int, **content: Any) -> Any:
    from tensorboardX.proto.event_pb2 import Event

    return Event(step=step, wall_time=time.time(), **content)


def _scalars(step: int, figures: Mapping[str, Any]) -> Any:
    event = _event(step)
    for tag, value in figures.items():
        if isinstance(value, int | float):
            event.summary.value.add(tag=tag, simple_value=value)
    return event


def _shown(value: Any) -> bool | float | str:
    """What the dashboard takes, on one line."""
    if isinstance(value, float) or (isinstance(value, int) and abs(value) <= 2**53):
        return value
    if isinstance(value, str) and value and value == value.strip() and value.isprintable():
        return value
    return _encodable(json.dumps(value, ensure_ascii=False))


def _encodable(text: str) -> str:
    """A path or a text may hold bytes that are no Unicode."""
    return text.encode(errors="backslashreplace").decode()
