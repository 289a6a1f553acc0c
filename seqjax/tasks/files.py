"""Which files a run reads."""

import os
from collections.abc import Mapping, Sequence
from typing import Protocol, TypeAlias

import pandas as pd

from seqjax.data.datasets.downloads import NamedSet
from seqjax.data.io.tables import TableSource
from seqjax.errors import UsageError

File: TypeAlias = str | os.PathLike[str] | pd.DataFrame
Files: TypeAlias = File | Sequence[File]


class _DataFlags(Protocol):
    @property
    def train(self) -> Sequence[str]: ...
    @property
    def valid(self) -> Sequence[str]: ...
    @property
    def test(self) -> Sequence[str]: ...
    @property
    def dataset(self) -> str | None: ...


def as_sources(files: Files) -> list[TableSource]:
    """From one file or DataFrame, or several."""
    each = [files] if isinstance(files, str | os.PathLike | pd.DataFrame) else files
    return [file if isinstance(file, pd.DataFrame) else os.fspath(file) for file in each]


def as_paths(files: str | os.PathLike[str] | Sequence[str | os.PathLike[str]]) -> list[str]:
    """From one file or several."""
    return [os.fspath(path) for path in ([files] if isinstance(files, str | os.PathLike) else files)]


def files_by_split(config: _DataFlags, named_sets: Mapping[str, NamedSet]) -> dict[str, Sequence[str]]:
    """Those of --train, --valid and --test, and a data set's for the splits that these leave open."""
    if not (config.train or config.dataset):
        raise UsageError(f"give --train=FILE, or --dataset with one of {', '.join(named_sets)}")
    named = named_sets[config.dataset].fetch() if config.dataset else {}
    given = {"train": config.train, "valid": config.valid, "test": config.test}
    return {split: paths or named[split] for split, paths in given.items() if paths or split in named}
