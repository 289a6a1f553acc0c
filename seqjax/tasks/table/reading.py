"""Reading a task's tables: choosing their columns, and finding, checking and hashing their files."""

import contextlib
import dataclasses
import hashlib
import logging
import os
import unicodedata
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from seqjax.data.io.hashes import file_hashes
from seqjax.data.io.progress import progress
from seqjax.data.io.tables import Table, TableSource, open_table, place
from seqjax.data.media import FileKind
from seqjax.errors import UsageError, described, listed
from seqjax.tasks.table.config import Format
from seqjax.tasks.table.rows import Layout, Rows, naming

if TYPE_CHECKING:
    from seqjax.tasks.table.task import Task

_log = logging.getLogger(__name__)


def layout_of(
    task: "Task", flags: Mapping[str, Any], learned: Mapping[str, str], labelled: bool = True
) -> Layout:
    """`learned` are the columns of a run, which has made each choice."""
    inputs = [[each] if isinstance(each, str) else each for each in task.inputs]
    given = {
        role: name
        for each in (*inputs, [task.output])
        for role in each
        if (name := flags.get(f"{role}_column"))
    }
    if learned and (others := given.keys() - learned.keys()):
        raise UsageError(f"--{min(others)}_column: the run's model reads no {min(others)}")
    inputs = [[role for role in each if role in learned or not learned] for each in inputs]
    roles = [role for each in inputs for role in each] + [task.output] * labelled
    names = {role: [given[role]] if role in given else [learned.get(role, role), role] for role in roles}
    kinds = {role: kind for role, kind in task.file_kinds.items() if role in roles}
    return Layout(inputs, task.output if labelled else None, kinds, names, frozenset(given))


def read_rows(data: Any, layout: Layout, format: Format, name: str = "the input") -> Rows:
    """From tables, DataFrames, dicts, or the files of the only input. `name` is for what is no file."""
    frames, names, columns, sources = [], list[str](), dict[str, str](), _sources(data, layout, name)
    for origin, source in enumerate(sources):
        table = _open(source, layout, format)
        table.name = table.name if isinstance(source, str) else name
        own = _chosen_columns(table, layout)
        layout = dataclasses.replace(layout, inputs=[[each] for each in own if each != layout.output])
        if isinstance(source, str):
            roles = ", ".join(f"the {role} in {column!r}" for role, column in own.items())
            _log.info("%s is read as %s, with %s.", table.name, table.describe(), roles)
        frames.append(_frame(table, own, layout, source).assign(origin=origin))
        columns, names = columns or own, [*names, table.name]
    frame = pd.concat(frames, ignore_index=True)
    return Rows(", ".join(names), columns, layout, file_hashes(sources), frame)


def _sources(data: Any, layout: Layout, name: str) -> list[TableSource]:
    is_one = isinstance(data, str | os.PathLike | pd.DataFrame | Mapping) or not isinstance(data, Iterable)
    items = [data] if is_one else list(data)
    if items and all(isinstance(each, Mapping) for each in items):
        with contextlib.suppress(ValueError, TypeError):
            return [pd.DataFrame(data if is_one else items, dtype=object)]
    elif items and all(isinstance(each, str | os.PathLike | pd.DataFrame) for each in items):
        sources = [each if isinstance(each, pd.DataFrame) else os.fspath(each) for each in items]
        for column, kind in layout.kinds.items():
            if all(isinstance(each, str) and each.lower().endswith(kind.suffixes) for each in sources):
                if layout.output or layout.inputs[1:]:
                    raise UsageError(f"{sources[0]} is a {kind.noun}; expected a table that names it")
                return [pd.DataFrame({layout.names[column][0]: sources})]
        return sources
    raise UsageError(
        f"{name} is {described(data)}; expected paths, DataFrames, dicts or a dict of equal lists"
    )


def _open(source: TableSource, layout: Layout, format: Format) -> Table:
    """A list of the only input needs no header."""
    is_list = not (layout.output or layout.inputs[1:] or layout.flagged) and format.header is None
    names = [name for each in layout.names.values() for name in each if format.header is not False]
    header = None if is_list else format.header is not False
    return open_table(source, names, encoding=format.encoding, header=header, surely_columns=True)


def _chosen_columns(table: Table, layout: Layout) -> dict[str, str]:
    if len(table.columns) == 1 and not (table.has_names or layout.output or layout.inputs[1:]):
        return {layout.inputs[0][0]: "0"}
    found = {role: next(filter(table.has, names), names[0]) for role, names in layout.names.items()}
    chosen: dict[str, str] = {}
    for roles in [*layout.inputs, *([[layout.output]] if layout.output else [])]:
        given = [role for role in roles if role in layout.flagged]
        role, *others = given or [role for role in roles if table.has(found[role])] or roles
        if others:
            has = f"has several of the columns {listed(roles)}, and the model reads one"
            lacks = f"has none of the columns {listed(roles)}; its columns are {listed(table.columns)}"
            raise UsageError(
                f"{table.name} {has if table.has(found[role]) else lacks}. Name it with either "
                + " or ".join(f"--{each}_column" for each in roles)
            )
        position = table.position(found[role], f"{role}_column")
        if position in map(table.position, chosen.values()):
            raise UsageError(f"{table.name}: the column {found[role]!r} is named for two purposes")
        chosen[role] = found[role]
    return chosen


def _frame(table: Table, columns: Mapping[str, str], layout: Layout, source: TableSource) -> pd.DataFrame:
    if not (parts := list(table.frames([*map(table.position, columns.values())]))):
        raise UsageError(f"{table.name} has no rows")
    frame = pd.concat(parts).set_axis([f"text:{role}" for role in columns], axis="columns")
    in_memory = not isinstance(source, str)
    frame["place"] = [f"{table.name}, row {n}" if in_memory else place(table.name, n) for n in frame.index]
    folder = Path(source).parent if isinstance(source, str) and Path(source).is_file() else Path()
    for role in columns:
        cells = frame[f"text:{role}"]
        if (empty := cells == "").any():
            raise UsageError(f"{frame['place'][empty].iloc[0]}: the row has no {role}")
        if kind := layout.kinds.get(role):
            firsts, found = frame[~cells.duplicated()], dict[str, tuple[Path, str]]()
            show = progress(f"Checking the {kind.noun}s of {table.name}", len(firsts))
            for cell, where in zip(firsts[f"text:{role}"], firsts["place"], strict=True):
                show(len(found))
                with naming(where, kind, path := _located(folder, cell)):
                    found[cell] = path, _checked_hash(path, kind)
            for index, label in enumerate(("path", "sha256")):
                frame[f"{label}:{role}"] = [found[cell][index] for cell in cells]
    return frame


def _located(folder: Path, cell: str) -> Path:
    """Windows writes backslashes, and macOS may name a file in another normal form than the table's."""
    forms = (cell, cell.replace("\\", "/"))
    paths = [folder / unicodedata.normalize(form, text) for text in forms for form in ("NFC", "NFD")]
    return next(filter(os.path.exists, paths), paths[0])


def _checked_hash(path: Path, kind: FileKind) -> str:
    size = path.stat().st_size
    if not (path.is_file() and size):
        raise UsageError("it is empty" if path.is_file() else "it is not a file")
    with path.open("rb") as file:
        kind.check(path)
        return hashlib.file_digest(file, "sha256").hexdigest()
