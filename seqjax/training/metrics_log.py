"""metrics.jsonl and texts.jsonl, and the TensorBoard events that mirror them."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from seqjax.strict_json import to_json
from seqjax.training.run_directory import RunDirectory
from seqjax.training.tensorboard import Events

Row: TypeAlias = dict[str, Any]

_METRICS, TEXTS_FILE = "metrics.jsonl", "texts.jsonl"


def logged_rows(run: RunDirectory, name: str = _METRICS) -> Iterator[Row]:
    """The rows so far, but for any that a kill or a full disk tore."""
    with contextlib.suppress(FileNotFoundError), (run.path / name).open("rb") as file:
        for line in file:
            with contextlib.suppress(ValueError):
                if isinstance(row := json.loads(line), dict) and "step" in row:
                    yield row


class MetricsLog:
    """Opens the log at a checkpoint's `step`, and drops later rows. `last_row` is the checkpoint's copy."""

    def __init__(self, run: RunDirectory, step: int, last_row: str | None = None) -> None:
        # The row of step 0 is written anew with step 1.
        rows = {row["step"]: row for row in logged_rows(run) if step and row["step"] <= step}
        if step and last_row:
            rows.setdefault(json.loads(last_row)["step"], json.loads(last_row))
        run.write(_METRICS, "".join(map(to_json, rows.values())))
        texts = [row for row in logged_rows(run, TEXTS_FILE) if (step or last_row) and row["step"] <= step]
        if os.path.lexists(run.path / TEXTS_FILE):
            run.write(TEXTS_FILE, "".join(json.dumps(row) + "\n" for row in texts))
            run.written.remove(TEXTS_FILE)  # No result rests on it.
        self._run, self._events = run, Events(run.path, run.existing_record()["settings"])
        for row in rows.values():
            self._events.add_row(row)
        for row in texts:
            self._events.add_texts(row["step"], row.get("texts", {}))

    def append(self, row: Row) -> None:
        self._append(_METRICS, to_json(row))
        self._events.add_row(row)

    def append_texts(self, step: int, texts: Mapping[str, str]) -> None:
        self._run.check_claim()
        self._append(TEXTS_FILE, json.dumps({"step": step, "texts": dict(texts)}) + "\n")
        self._events.add_texts(step, texts)

    def close(self) -> None:
        self._events.close()

    def _append(self, name: str, line: str) -> None:
        with (self._run.path / name).open("a", encoding="utf-8") as file:
            file.write(line)
