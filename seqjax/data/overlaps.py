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
    """Marks the training rows that make up a held-out file: as a file of their own, or within others."""
    (ours, theirs), found = _row_ids(training, held_out), np.zeros(len(training.origins), bool)
    our_files, their_files = (
        [rows.origins == file for file in np.unique(rows.origins)] for rows in (training, held_out)
    )
    for wanted in (np.sort(theirs[file]) for file in their_files):
        if same := [file for file in our_files if np.array_equal(np.sort(ours[file]), wanted)]:
            found |= np.any(same, axis=0)
        elif _was_taken_from(ours, wanted):
            found |= np.isin(ours, wanted)
    return found


def _was_taken_from(training: np.ndarray, held_out: np.ndarray) -> bool:
    """Whether training has most of the held-out rows, and not just because few inputs are possible."""
    ours, theirs = np.unique(training), np.unique(held_out)
    shared = len(np.intersect1d(ours, theirs))
    has_copies = max(len(training) / len(ours), len(held_out) / len(theirs)) > 1.5
    return 2 * shared > len(theirs) and not (2 * shared > len(ours) and has_copies)


def _row_ids(*parts: Rows) -> list[np.ndarray]:
    """A number for each distinct pair of an input and its answer."""
    ids: dict[object, int] = {}
    pairs = (zip(rows.keys().tolist(), rows.answers(), strict=True) for rows in parts)
    return [np.array([ids.setdefault(pair, len(ids)) for pair in each]) for each in pairs]
