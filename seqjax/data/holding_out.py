"""Choosing the training, validation and test rows, so that no score is of rows that were trained on."""

import dataclasses
import logging
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, TypeVar

import numpy as np

from seqjax.data.io.hashes import content_hash
from seqjax.data.overlaps import held_out_files, repeated_files, was_taken_from
from seqjax.data.splits import Rows, SplitKeys, held_out_tenth
from seqjax.errors import UsageError

# So many copies of one input would pass for a validation set, and any guess can score 1 on them.
_MANY_COPIES = 20
_MAX_DROPPED_FRACTION = 0.9  # of the training rows, to a held-out split

_log = logging.getLogger(__name__)

_Rows = TypeVar("_Rows", bound=Rows)


@dataclasses.dataclass(frozen=True, eq=False)
class Split(Generic[_Rows]):
    rows: dict[str, _Rows]
    files: dict[str, bytes]  # for the run directory

    def describe(self) -> dict[str, Any]:
        """Entries for run.json."""
        valid = self.rows["valid"]
        return {
            "examples": {name: len(rows.origins) for name, rows in self.rows.items()},
            # Of which rows they are, whatever columns of them the model reads.
            "valid_sha256": content_hash([valid.keys().tobytes().hex(), *map(repr, valid.answers())]),
        }


def read_splits(data: Mapping[str, Any], read: Callable[..., Any], settings: Any) -> dict[str, Any]:
    """Calls `read(data, settings, training's schema, name)`. An object under two names is read once."""
    train = read(data["train"], settings, None, 'data["train"]')
    return {
        split: train if each is data["train"] else read(each, settings, train.schema, f'data["{split}"]')
        for split, each in data.items()
    }


def hold_out(
    given: Mapping[str, _Rows],
    earlier: SplitKeys,
    *,
    resumes: bool = False,
    unseen: _Rows | None = None,
    are_unique: bool = False,
    groups: Callable[[np.ndarray], np.ndarray] = np.asarray,
    noun: str = "rows",
    advice: str = "Give --valid",
) -> tuple[dict[str, _Rows], SplitKeys]:
    """The rows by split, and their keys joined to the `earlier` ones, of the weights that it starts from.

    For a run that `resumes`, those are its own. Copies of `unseen` are left out. `are_unique` is as in
    `SplitKeys`. Rows whose keys have the same `groups` are held out together.
    """
    rows = _without_overlaps(given, are_unique)
    if unseen is not None:
        rows["train"] = rows["train"].take(~np.isin(rows["train"].keys(), unseen.keys()))
    train, keys = rows["train"], rows["train"].keys()
    held = np.zeros(len(keys), bool)
    names = _held_out_splits(given)
    unscored = earlier.unscored if resumes else _seen_by_source([rows[n] for n in names], earlier)
    for name in names:
        rows[name] = _without_keys(rows[name], name, unscored, "the run in --init_from")
    if "valid" not in rows:
        sides = SplitKeys(groups(earlier.trained), groups(earlier.held_out))
        held = held_out_tenth(groups(keys), train.classes(), sides)
        if not held.any() or (held.sum() >= _MANY_COPIES and len(np.unique(keys[held])) == 1):
            cause = "that --init_from has not trained on" if len(earlier.trained) else "that differ"
            raise UsageError(f"{train.name} has too few {noun} {cause} to spare any for validation. {advice}")
        _log.info("There is no --valid, so about a tenth of the training rows is held out, by their content.")
        rows |= {"train": train.take(~held), "valid": train.take(held, f"a tenth of {train.name}")}
    split_keys = earlier | dataclasses.replace(SplitKeys.of(keys, held, are_unique), unscored=unscored)
    rows = {name: rows[name] for name in ("train", "valid", "test") if name in rows}
    return rows, split_keys


def rows_to_score(split_keys: SplitKeys, keys: np.ndarray, name: str) -> np.ndarray:
    """Marks all rows, unless they mix new ones with those of the run, as its file does once it has grown."""
    everything = np.ones(len(keys), bool)
    if not split_keys.are_reused_by(keys):
        return everything
    if not (new := split_keys.are_new(keys)).any():
        _log.warning(f"{name} holds only the run's own rows, so these scores are not held out.")
        return everything
    _log.info(f"{name}: {(~new).sum():,} rows repeat those of the run, and are not scored.")
    return new


def _held_out_splits(rows: Mapping[str, Rows]) -> list[str]:
    """A file that is named as both training and held-out data is meant as both."""
    return [
        name for name in ("valid", "test") if name in rows and not _is_named_as(rows[name], rows["train"])
    ]


def _is_named_as(rows: Rows, train: Rows) -> bool:
    """The counts tell a named set's made test split from its training rows, whose files it shares."""
    if len(rows.files) != len(train.files) or not rows.files:
        # All DataFrames may have one name.
        return rows.name == train.name and np.array_equal(rows.keys(), train.keys())
    return len(rows.origins) == len(train.origins) and all(map(os.path.samefile, rows.files, train.files))


def _without_overlaps(given: Mapping[str, _Rows], are_unique: bool) -> dict[str, _Rows]:
    rows, train = dict(given), given["train"]
    if (repeated := repeated_files(train)).any():
        _log.info(f"Training leaves out {repeated.sum():,} rows, of files that repeat an earlier one.")
        train = train.take(~repeated)
    for name in _held_out_splits(given):
        if (shared := held_out_files(train, rows[name])).any() and not shared.all():
            _log.info(f"Training leaves out {shared.sum():,} rows, of files that --{name} has too.")
            train = train.take(~shared)
        train, rows[name] = _apart(train, rows[name], name, are_unique)
    return rows | {"train": train}


def _apart(train: _Rows, held_out: _Rows, flag: str, are_unique: bool) -> tuple[_Rows, _Rows]:
    """Rows that one took from the other leave the side that loses the smaller share."""
    ours, theirs = train.keys(), held_out.keys()
    is_clear = SplitKeys.of(ours, are_unique=are_unique).are_reused_by(theirs)
    files = (theirs[held_out.origins == file] for file in np.unique(held_out.origins))
    if not (is_clear or any(was_taken_from(ours, file) for file in files)):
        return train, held_out
    shared = np.isin(ours, theirs)
    if shared.mean() > (held_out_share := np.isin(theirs, ours).mean()):
        return train, _without_keys(held_out, flag, ours, "--train")
    if shared.mean() <= _MAX_DROPPED_FRACTION:
        _log.info(f"Training leaves out {shared.sum():,} rows, which --{flag} has too.")
        return train.take(~shared), held_out
    if is_clear:
        raise UsageError(
            f"--train={train.name} has {held_out_share:.0%} of the rows of --{flag}={held_out.name}, and "
            f"too few others. Give other rows, or leave out --{flag}. To score the training rows, name one "
            "file as both"
        )
    return train, held_out


def _seen_by_source(held_out: Iterable[Rows], earlier: SplitKeys) -> np.ndarray:
    reused = [keys for rows in held_out if earlier.are_reused_by(keys := rows.keys())]
    return np.intersect1d(earlier.trained, np.concatenate([earlier.trained[:0], *reused]))


def _without_keys(rows: _Rows, flag: str, keys: np.ndarray, owner: str) -> _Rows:
    if not len(keys) or not (seen := np.isin(rows.keys(), keys)).any():
        return rows
    if seen.all():
        raise UsageError(f"--{flag}={rows.name} has nothing to score: {owner} has all its rows. Give others")
    _log.info(f"--{flag} leaves out {seen.sum():,} rows, which {owner} has too.")
    return rows.take(~seen)
