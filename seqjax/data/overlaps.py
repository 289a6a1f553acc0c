"""Files that training was given twice, or that it shares with a held-out split."""

import numpy as np

from seqjax.data.splits import Rows


def repeated_files(rows: Rows) -> np.ndarray:
    """Marks the files whose rows, in any order, are those of an earlier one."""
    repeated, origins = np.zeros(len(rows.origins), bool), rows.origins
    if len(files := np.unique(origins)) > 1:
        (ids,), seen = _row_ids(rows), set[bytes]()
        for file in files:
            content = np.sort(ids[origins == file]).tobytes()
            repeated[origins == file] = content in seen
            seen.add(content)
    return repeated


def held_out_files(training: Rows, held_out: Rows) -> np.ndarray:
    """Marks the training files whose rows, in any order, are those of a held-out file."""
    (ours, theirs), found = _row_ids(training, held_out), np.zeros(len(training.origins), bool)
    contents = {np.sort(theirs[held_out.origins == file]).tobytes() for file in np.unique(held_out.origins)}
    for file in np.unique(training.origins):
        found[training.origins == file] = np.sort(ours[training.origins == file]).tobytes() in contents
    return found


def was_taken_from(training: np.ndarray, held_out: np.ndarray) -> bool:
    """Whether training has most of the held-out keys, and not just because few inputs are possible."""
    ours, theirs = np.unique(training), np.unique(held_out)
    shared = len(np.intersect1d(ours, theirs))
    has_copies = max(len(training) / len(ours), len(held_out) / len(theirs)) > 1.5
    return 2 * shared > len(theirs) and not (2 * shared > len(ours) and has_copies)


def _row_ids(*parts: Rows) -> list[np.ndarray]:
    """A number for each distinct pair of an input and its answer."""
    ids: dict[object, int] = {}
    pairs = (zip(rows.keys().tolist(), rows.answers(), strict=True) for rows in parts)
    return [np.array([ids.setdefault(pair, len(ids)) for pair in each]) for each in pairs]
