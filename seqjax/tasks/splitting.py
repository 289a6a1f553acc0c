"""The training, validation and test rows of a classifier, a tagger or a translator."""

import dataclasses
import logging
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

import numpy as np

from seqjax.data.overlaps import held_out_files, repeated_files
from seqjax.data.splits import Rows, Sides, held_out_tenth
from seqjax.errors import UsageError
from seqjax.training.migration import rows as migration
from seqjax.training.run_directory import RunDirectory, as_archive

_SIDES_FILE = "split.npz"
# So many copies of one input would pass for a validation set, and any guess can score 1 on them.
_MANY_COPIES = 20

_log = logging.getLogger(__name__)

_Rows = TypeVar("_Rows", bound=Rows)


@dataclasses.dataclass(frozen=True, eq=False)
class Split(Generic[_Rows]):
    rows: dict[str, _Rows]
    files: dict[str, bytes]  # for the run directory

    def describe(self) -> dict[str, Any]:
        """Entries for run.json."""
        return {
            "examples": {name: len(rows.origins) for name, rows in self.rows.items()},
            "valid_sha256": self.rows["valid"].sha256(),
        }


def split_rows(
    given: Mapping[str, _Rows],
    run: RunDirectory,
    source: RunDirectory | None,
    read: Callable[[dict[str, Any]], _Rows],
    *,
    unseen: _Rows | None = None,
    noun: str = "rows",
    advice: str = "Give --valid",
) -> Split[_Rows]:
    """Splits the rows that the flags gave. `source` is the run of this task whose weights `run` starts from.

    `read` gives the --train rows that a run's stored settings name. Copies of `unseen` are left out.
    """
    if (pinned := migration.pinned_split(run.pinned(), given)) is not None:
        return Split(pinned, {})
    rows = dict(given) | {"train": _without_overlaps(given)}
    if unseen is not None:
        rows["train"] = rows["train"].take(~np.isin(rows["train"].keys(), unseen.keys()))
    train, keys = rows["train"], rows["train"].keys()
    held = np.zeros(len(keys), bool)
    earlier = _sides_of(source, given["train"], read, needed="valid" not in rows) if source else Sides()
    if "valid" not in rows:
        held = held_out_tenth(keys, train.classes(), earlier)
        if not held.any() or (held.sum() >= _MANY_COPIES and len(np.unique(keys[held])) == 1):
            cause = "that --init_from has not trained on" if len(earlier.trained) else "that differ"
            raise UsageError(f"{train.name} has too few {noun} {cause} to spare any for validation. {advice}")
        _log.info("There is no --valid, so about a tenth of the training rows is held out, by their content.")
        rows |= {"train": train.take(~held), "valid": train.take(held, f"a tenth of {train.name}")}
    sides = earlier | Sides(keys[~held], keys[held])
    rows = {name: rows[name] for name in ("train", "valid", "test") if name in rows}
    return Split(rows, {_SIDES_FILE: as_archive(dataclasses.asdict(sides))})


def _without_overlaps(given: Mapping[str, _Rows]) -> _Rows:
    train = given["train"]
    if (repeated := repeated_files(train)).any():
        _log.info(f"Training leaves out {repeated.sum():,} rows, of files that repeat an earlier one.")
        train = train.take(~repeated)
    for name in [name for name in ("valid", "test") if name in given]:
        # Data that is named as both is meant as both.
        if (shared := held_out_files(train, given[name])).any() and not shared.all():
            _log.info(f"Training leaves out {shared.sum():,} rows, which are those of --{name}.")
            train = train.take(~shared)
    return train


def _sides_of(
    source: RunDirectory, train: Rows, read: Callable[[dict[str, Any]], Rows], needed: bool
) -> Sides:
    if (source.path / _SIDES_FILE).exists():
        return Sides(**source.read_arrays(_SIDES_FILE))
    if (sides := migration.recovered_sides(source, train, read)) is None and needed:
        raise UsageError(
            f"--init_from={source.path} does not list the rows that it trained on, and its --train data has "
            "moved or changed, so validation could get those rows. Put that data back, or give --valid"
        )
    return sides or Sides()
