"""The split of a task's rows, as its run stores it."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from seqjax.data.holding_out import Split, hold_out
from seqjax.data.splits import Rows, SplitKeys
from seqjax.errors import UsageError
from seqjax.training.migration.rows import pinned_split, recovered_split_keys
from seqjax.training.run_directory import RunDirectory, as_archive

KEYS_FILE = "split.npz"

_Read = Callable[[dict[str, Any]], Rows]


def split_rows(
    given: Mapping[str, Rows], run: RunDirectory, source: RunDirectory | None, read: _Read, **options: Any
) -> Split[Any]:
    """`hold_out`, with its `options`. `source` is the run of this task whose weights `run` starts from.

    `read` gives the --train rows that a run's stored settings name.
    """
    if (pinned := pinned_split(run.pinned(), given)) is not None:
        return Split(pinned, {})
    earlier = _split_keys_of(source, given, read) if source else SplitKeys()
    rows, split_keys = hold_out(given, earlier, resumes=source is run, **options)
    return Split(rows, {KEYS_FILE: as_archive(dataclasses.asdict(split_keys))})


def stored_split_keys(run: RunDirectory) -> SplitKeys:
    """Empty for a run that keeps none."""
    arrays: dict[str, Any] = run.read_arrays(KEYS_FILE) if (run.path / KEYS_FILE).exists() else {}
    return SplitKeys(**arrays)


def _split_keys_of(source: RunDirectory, given: Mapping[str, Rows], read: _Read) -> SplitKeys:
    if (source.path / KEYS_FILE).exists():
        return stored_split_keys(source)
    if (split_keys := recovered_split_keys(source, given["train"], read)) is None and "valid" not in given:
        raise UsageError(
            f"--init_from={source.path} does not list the rows that it trained on, and its --train data has "
            "moved or changed, so validation could get those rows. Put that data back, or give --valid"
        )
    return split_keys or SplitKeys()
