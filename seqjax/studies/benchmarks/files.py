"""Reading benchmark files, and telling which of them repeat one another."""

import dataclasses
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from seqjax.errors import UsageError
from seqjax.studies.benchmarks.metrics import METRICS, Row, held
from seqjax.training.migration.names import migrated_benchmark

# With its cell, pass and shape, these make a case. Rows that differ in one did other work.
CASE_SETTINGS = ("num_layers", "bidirectional", "time_major", "padding", "resets")
STEP_SETTINGS = ("vocab_size", "optimizer")


@dataclasses.dataclass(eq=False)
class Setup:
    """One machine, with one set of threads, versions and code."""

    name: str
    facts: dict[str, Any]
    paths: list[Path] = dataclasses.field(default_factory=list)
    rows: list[Row] = dataclasses.field(default_factory=list)

    def admits(self, facts: dict[str, Any]) -> bool:
        """A file that used no PyTorch, or no cell of the user's, says nothing of that."""
        return all(self.facts.get(name, value) == value for name, value in facts.items())


def read_setups(paths: Sequence[Path]) -> list[Setup]:
    paths = list({path.resolve(): path for path in paths}.values())
    stems_differ, setups = len({path.stem for path in paths}) == len(paths), list[Setup]()
    for path in paths:
        for facts, rows in _read(path):
            if (setup := next((each for each in setups if each.admits(facts)), None)) is None:
                name, earlier = path.stem if stems_differ else str(path), sum(path in s.paths for s in setups)
                setups.append(setup := Setup(f"{name} {earlier + 1}" if earlier else name, {}))
            setup.facts |= facts
            setup.paths += [path] * (path not in setup.paths)
            setup.rows += rows
    return setups


def _read(path: Path) -> list[tuple[dict[str, Any], list[Row]]]:
    """The accelerator check's file holds several benchmarks."""
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        content = None
    parts = [content, *content.values()] if isinstance(content, dict) else []
    parts = [part for part in parts if isinstance(part, dict) and {"rows", "settings", "devices"} <= {*part}]
    if not parts:
        raise UsageError(f"{path} is neither a run directory nor a JSON file that seqjax benchmark wrote")
    try:
        found = [(_facts(part), _rows(part)) for part in map(migrated_benchmark, parts)]
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise UsageError(f"{path} is not as seqjax benchmark wrote it: {error!r}") from error
    if not any(rows for _, rows in found):
        raise UsageError(f"{path} holds no timed case")
    return found


def _facts(results: dict[str, Any]) -> dict[str, Any]:
    settings = results["settings"]
    return {
        "device": str(results["devices"][0]["kind"]),
        **{f"host {name}": value for name, value in results["host"].items()},
        **results["versions"],
        **results["environment"],
        **{f"code of {name}": value for name, value in results["code"].items()},
        **{name: settings.get(name) or None for name in ("matmul_precision", "deterministic", "compile_for")},
    }


def _rows(results: dict[str, Any]) -> list[Row]:
    """Those that have figures, each with the settings that bear on it."""
    rows = []
    for row in (row for row in results["rows"] if held([row])):
        times = [row["seconds"], *(row["samples"] or [0])] if "seconds" in row else []
        numbers = [row[name] for name in METRICS if row.get(name) is not None]
        if not all(0 <= x < math.inf for x in numbers) or not all(0 < x < math.inf for x in times):
            raise ValueError("a figure is out of range")
        names = () if "run" in row else CASE_SETTINGS + STEP_SETTINGS * (row["pass"] == "step")
        texts = {name: str(results["settings"][name]) for name in names}
        rows.append(
            row | texts | {name: str(row[name]) for name in ("cell", "pass", "shape", "dtype", "method")}
        )
    return rows
