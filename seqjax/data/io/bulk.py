"""Reading a large table at once with pyarrow, if it needs none of the care that its lines otherwise get."""

from pathlib import Path

import pandas as pd

from seqjax.data.io.tables import Table, TableSource
from seqjax.data.io.text import DECOMPRESSORS, STANDARD_INPUT, reading

MIN_BYTES, _MAX_BYTES = 2**20, 2**29


def read_in_bulk(table: Table, source: TableSource, encoding: str) -> pd.DataFrame | None:
    """What `table.frames` would give for all columns, or `None`, which leaves the table unread."""
    path = (
        Path(source)
        if table.format == "table" and isinstance(source, str) and source != STANDARD_INPUT
        else None
    )
    if not (path and path.is_file() and path.stat().st_size >= MIN_BYTES and all(table.columns[1:])):
        return None
    with reading(table.name), DECOMPRESSORS.get(path.suffix.lower(), open)(path, "rb") as file:
        data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        return None
    import pyarrow as pa
    from pyarrow import csv

    names, first = list(map(str, range(len(table.columns)))), table.skipped.total() + table.has_header
    try:
        found = csv.read_csv(
            pa.BufferReader(data),
            csv.ReadOptions(use_threads=False, skip_rows=first, column_names=names, encoding=encoding),
            csv.ParseOptions(delimiter=table.separator, ignore_empty_lines=False),
            csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except (pa.ArrowException, UnicodeError):
        return None
    cells = found.to_pandas(types_mapper=lambda _: pd.StringDtype("pyarrow"))
    cells = cells.apply(lambda column: column.str.strip())
    # Printable ASCII without quotation marks needs no normalising, and hides no faulty quoting.
    is_plain = not any(cells[name].str.contains(r"[^ !#-~]").any() for name in names)
    is_row = (cells != "").any(axis=1) & (cells[names[-1]].str.lower() != table.columns[-1].lower())
    rows = cells[is_row]
    return rows.set_axis(rows.index + first + 1) if is_plain and is_row.is_monotonic_decreasing else None
