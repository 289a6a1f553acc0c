"""Preventing leakage: the rows that a run has trained or validated on, which are never scored again."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from seqjax.data.series.reader import Series
from seqjax.errors import UsageError
from seqjax.tasks.forecaster.config import COMMAND, Config
from seqjax.tasks.forecaster.fingerprint import Fingerprint
from seqjax.tasks.forecaster.preprocessor import Preprocessor
from seqjax.tasks.stored import stored_config
from seqjax.training.migration.series import recovered_rows
from seqjax.training.run_directory import RunDirectory, as_archive

FILE = "seen_rows.npz"


class Rows(NamedTuple):
    """The first rows of one file."""

    fingerprint: Fingerprint
    trained: int  # so many of them; the rest validated
    has_dates: bool  # and not step numbers
    inherited: bool = False  # from the run that --init_from named

    @classmethod
    def of(cls, series: Series, targets: Sequence[str], trained: int, season: int) -> Self:
        fingerprint = Fingerprint.of(_values(series, targets), series.instants(), season)
        return cls(fingerprint, trained, bool(series.timeline.date_format))


@dataclasses.dataclass(frozen=True, eq=False)
class Seen:
    files: tuple[Rows, ...] = ()

    def __add__(self, other: "Seen") -> "Seen":
        return Seen(self.files + other.files)

    def in_training(self) -> "Seen":
        return Seen(
            tuple(rows._replace(fingerprint=rows.fingerprint.head(rows.trained)) for rows in self.files)
        )

    def inherited(self) -> "Seen":
        return Seen(tuple(rows for rows in self.files if rows.inherited))

    def handed_on(self) -> "Seen":
        return Seen(tuple(rows._replace(inherited=True) for rows in self.files))

    def repeated_in(self, series: Series, targets: Sequence[str]) -> np.ndarray:
        """`[rows, targets]`. Where most of a row's values are repeated, the rest count as revised."""
        values, times = _values(series, targets), series.instants()
        found = np.zeros(values.shape, bool)
        for rows in self.files:
            are_comparable = rows.has_dates == bool(series.timeline.date_format)
            found |= rows.fingerprint.repeated_in(values, times if are_comparable else times * np.nan)
        return found | (found.mean(1, keepdims=True) > 0.5)

    def assets(self) -> dict[str, bytes]:
        arrays = {
            f"{index}/{name}": np.asarray(value)
            for index, rows in enumerate(self.files)
            for name, value in (vars(rows.fingerprint) | rows._asdict()).items()
            if name != "fingerprint"
        }
        return {FILE: as_archive(arrays)}

    @classmethod
    def load(cls, run: RunDirectory) -> Self:
        if not (run.path / FILE).exists():
            raise UsageError(f"{run.path / FILE} is missing, so the rows that the run has seen are not known")
        files: dict[str, dict[str, np.ndarray]] = {}
        for key, array in run.read_arrays(FILE).items():
            index, name = key.split("/")
            files.setdefault(index, {})[name] = array
        roles = [[each.pop(name).item() for name in Rows._fields[1:]] for each in files.values()]
        return cls(
            tuple(Rows(Fingerprint(**each), *role) for each, role in zip(files.values(), roles, strict=True))
        )


def seen_by(run: RunDirectory, given: Series) -> Seen:
    """`given` is the table that they are wanted for."""
    if not (run.path / FILE).exists():
        config, preprocessor = stored_config(run, Config, COMMAND), Preprocessor.load(run)
        if (found := recovered_rows(run, config, preprocessor, given)) is not None:
            return Seen(
                tuple(Rows.of(rows, preprocessor.targets, n, config.season or 1) for rows, n in found)
            )
    return Seen.load(run)


def _values(series: Series, targets: Sequence[str]) -> np.ndarray:
    return series.numbers(targets)[series.positions]
