"""What the built-in tasks share: their data flags, their splits, what they store, and --init_from."""

import dataclasses
import functools
import glob
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self, TypeAlias, TypeVar

import jax
import numpy as np
import pandas as pd

from seqjax.cells.base import Params
from seqjax.data.batching import LazyRows
from seqjax.data.datasets.downloads import NamedSet
from seqjax.data.io.schema import Schema
from seqjax.data.io.tables import TableSource
from seqjax.errors import UsageError, described, listed, require
from seqjax.memory import check_fits
from seqjax.pictures import PICTURE_FILE, check_picture
from seqjax.settings import Section, Settings, setting
from seqjax.tasks import load_run
from seqjax.training import run as runs
from seqjax.training.checkpoints import Checkpoints
from seqjax.training.collectives import on_every_process
from seqjax.training.config import RecurrentTrainingConfig, TrainingConfig
from seqjax.training.devices import find_device
from seqjax.training.divergence import MAX_NORMALISED_LOSS
from seqjax.training.migration.rows import as_started
from seqjax.training.migration.text import charges_for_unknown
from seqjax.training.run_directory import RunDirectory
from seqjax.training.scored_run import ScoredRun
from seqjax.training.splits import Source
from seqjax.training.stored import has_started, stored_config
from seqjax.training.task import Task
from seqjax.training.trained import TrainedModel

File: TypeAlias = str | os.PathLike[str] | pd.DataFrame
Files: TypeAlias = File | Sequence[File]

SPLITS = ("train", "valid", "test")

_Config = TypeVar("_Config", bound=TrainingConfig)


def data_setting(help: str, **spec: Any) -> Any:
    """The data is compared by content on a resume, so the settings that locate it may change."""
    return setting((), help, is_path=True, defines_result=False, section=Section.DATA, **spec)


def dataset_setting(named_sets: Iterable[str], help: str = "A named data set, in place of --train.") -> Any:
    return setting(None, help, choices=tuple(named_sets), excludes=("train",), defines_result=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataConfig(RecurrentTrainingConfig):
    """Each task declares `train` and `valid` again, to say what they take."""

    train: tuple[str, ...] = data_setting("")
    valid: tuple[str, ...] = data_setting("")
    test: tuple[str, ...] = data_setting("Data like that of --valid, to score once, at the end.")
    dataset: str | None = None

    def files_by_split(self, named_sets: Mapping[str, NamedSet], data: Mapping[str, Any]) -> dict[str, Any]:
        """Those of the flags or of `data`, and a data set's for the splits that these leave open."""
        if not (self.train or self.dataset or "train" in data):
            raise UsageError(f"give --train=FILE, or --dataset with one of {', '.join(named_sets)}")
        named = named_sets[self.dataset].fetch() if self.dataset else {}
        given = {**named, **{name: getattr(self, name) for name in SPLITS if getattr(self, name)}, **data}
        return {name: given[name] for name in SPLITS if name in given}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plot(Settings):
    plot: str | None = setting(
        None,
        f"Draw the forecast, or the attention on the first source or picture, in {PICTURE_FILE}.",
        is_path=True,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.plot:
            check_picture(self.plot, "seqjax predict --plot")


@dataclasses.dataclass(frozen=True, eq=False)
class Prepared:
    """A run's data, once it is read, split and encoded."""

    preprocessor: Any  # what was fitted to it, with `files()` to store
    splits: dict[str, Any]
    sources: dict[str, Source]
    facts: dict[str, Any]  # for run.json
    files: Mapping[str, str | bytes] = dataclasses.field(default_factory=dict)  # that record the split
    language_model: Any = None  # that the run starts from


@dataclasses.dataclass(frozen=True, eq=False)
class BuiltInTask(Task):
    """A subclass gives `read_data`, `restore` and `make_model`, and then the members of any `Task`.

    Attributes:
      in_memory: data by split, in place of the files of --train, --valid and --test.
      preprocessor: the tokeniser, labels or scaling, which `prepare` fits and `restore` reads back.
      prepared: the data, in training.
    """

    in_memory: Any = dataclasses.field(default=None, kw_only=True, compare=False, repr=False)
    preprocessor: Any = dataclasses.field(default=None, kw_only=True, compare=False, repr=False)
    prepared: Any = dataclasses.field(default=None, kw_only=True, compare=False, repr=False)

    max_loss: ClassVar[float] = MAX_NORMALISED_LOSS
    _loss_in_other_units: ClassVar[tuple[str, ...]] = ("perplexity", "bits_per_character")

    @classmethod
    def train(
        cls,
        config: Any,
        workdir: str | os.PathLike[str] | None = None,
        *,
        data: Mapping[str, Any] | None = None,
        on_log: runs.OnLog = None,
        dry_run: bool = False,
    ) -> dict[str, Any]:
        """Trains in `workdir`, or resumes the run there, and returns its result.

        `data` holds DataFrames, lists or arrays for any of "train", "valid" and "test". `dry_run` is as for
        `seqjax.train`.
        """
        return runs.train(cls(config=config, in_memory=data), workdir, on_log=on_log, dry_run=dry_run)

    @classmethod
    def load(cls, workdir: str | os.PathLike[str]) -> Any:
        """The best checkpoint so far of the run in `workdir`, which may still be training."""
        if (command := RunDirectory(workdir).existing_record()["command"]) != cls.command:
            raise UsageError(f"{workdir} holds a run of {command}, not {cls.trained_class.noun}")
        return load_run(workdir)

    @staticmethod
    def likelihood_basis(run: ScoredRun, metric: str) -> dict[str, Any]:
        """Bits per character compare across vocabularies if unknown tokens cost, or bpe has none."""
        tokenizer, is_by_character = run.settings["tokenizer"], metric == "bits_per_character"
        if is_by_character and (charges_for_unknown({**run.scores}) or tokenizer == "bpe"):
            return {"charge for unknown tokens": True}
        tokens = RunDirectory.sha256_of(run.file("tokenizer.json") or str(run.settings["vocab_size"]))
        return {"vocabulary": (tokenizer, tokens)}

    @classmethod
    def _reported_settings(cls, stored: dict[str, Any]) -> dict[str, Any]:
        """A baseline has no cell, and must not pass for the default one."""
        return stored if stored.get("model", "rnn") == "rnn" else stored | {"cell": stored["model"]}

    @classmethod
    def _libraries(cls, settings: Mapping[str, Any]) -> list[str]:
        """A run keeps what it took from the hub, and --init_from brings that."""
        model = None if settings.get("init_from") else settings.get("hub_model")
        needed = [cls.metric_needs.get(settings.get("select_by", ""))]
        needed += ["huggingface_hub"] if model and not Path(model).expanduser().is_dir() else []
        return [*filter(None, needed)]

    def read_data(self, config: Any, run: RunDirectory, data: Mapping[str, Any]) -> tuple[Prepared, Any]:
        """The data, and `config` with all that it inherits and every default that shapes the model."""
        raise NotImplementedError

    def make_model(self) -> Any:
        raise NotImplementedError

    @functools.cached_property
    def model(self) -> Any:
        return self.make_model()

    def bound(self, params: Params, key: jax.Array | None = None) -> Any:
        """The Flax model with its parameters, and with `key` for its dropout."""
        return self.model.bind({"params": params}, rngs=None if key is None else {"dropout": key})

    def prepare(self, run: RunDirectory) -> Self:
        settings = self.config.as_dict() | ({"hub_model": None} if has_started(run) else {})
        require(self._libraries(settings), "This run")
        on_every_process(_check_settings, self.config, run)
        data = {} if self.in_memory is None else self.in_memory
        if not (isinstance(data, Mapping) and data.keys() <= {*SPLITS}):
            raise UsageError(f"data is {described(data)}; expected a dict of any of {listed(SPLITS)}")
        for split in data:
            # A task that has no --train draws its data, and --dataset only says of what form.
            if hasattr(self.config, split) and (
                getattr(self.config, split) or (split == "train" and getattr(self.config, "dataset", None))
            ):
                raise UsageError(f"the {split} data is given twice: in `data` and in the config. Give one")
        prepared, config = self.read_data(as_started(self.config, self.command, run.record()), run, data)
        return dataclasses.replace(self, config=config, preprocessor=prepared.preprocessor, prepared=prepared)

    def data(self) -> Mapping[str, Any]:
        return self.prepared.splits

    @functools.cached_property
    def splits(self) -> Mapping[str, Any]:
        return self.data()

    def sources(self) -> Mapping[str, Source]:
        return self.prepared.sources

    def describe(self) -> Mapping[str, Any]:
        return self.prepared.facts

    def files(self) -> Mapping[str, str | bytes]:
        return {**(self.preprocessor.files() if self.preprocessor else {}), **self.prepared.files}

    @property
    def select_by(self) -> str:
        return getattr(self.config, "select_by", "loss")

    def batch(self, index: int) -> Any:
        drawn, width = self.order.batch(index)
        return LazyRows(len(drawn), lambda rows: self.rows(drawn[rows], width))

    def rows(self, rows: np.ndarray, width: int) -> Any:
        """These training rows as a batch, for a task whose `order` draws them from buckets of that width."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class BuiltInModel(TrainedModel):
    @property
    def model(self) -> Any:
        return self.task.model

    @property
    def preprocessor(self) -> Any:
        return self.task.preprocessor

    def files(self) -> Mapping[str, str | bytes]:
        """Without the hashes of the training rows."""
        return self.preprocessor.files() if self.preprocessor else {}

    @property
    def schema(self) -> Schema:
        """How the run's training file was read."""
        return Schema(**self.run.existing_record()["schema"])


def source_run(config: TrainingConfig, run: RunDirectory) -> RunDirectory | None:
    """The run that --init_from names. One that has started needs it no longer, and stands in for it."""
    started = has_started(run)
    return None if config.init_from is None else run if started else RunDirectory(config.init_from)


def inheriting(
    config: _Config, source: RunDirectory, command: str, names: Iterable[str], **values: Any
) -> _Config:
    """`config` with the settings in `names` as `source` has them, and with any further `values`."""
    theirs = stored_config(source, type(config), command)
    Checkpoints(source.path).require_one()
    return config.inheriting(str(source.path), {name: getattr(theirs, name) for name in names} | values)


def as_sources(files: Files) -> list[TableSource]:
    """From one file or DataFrame, or several."""
    each = [files] if isinstance(files, str | os.PathLike | pd.DataFrame) else files
    return [file if isinstance(file, pd.DataFrame) else os.fspath(file) for file in each]


def check_batch(config: TrainingConfig, width: int, vectors: np.ndarray | None) -> None:
    """Refuses what no memory would hold. Each step of a batch is given a row of `vectors`, on the host."""
    config.check_batch(width)
    if vectors is not None:
        size = config.batch_size * width * vectors[:1].nbytes
        check_fits(size, f"the vectors of a batch of {width:,} steps", "--batch_size or --max_length")


def _check_settings(config: Any, run: RunDirectory) -> None:
    """What needs no data comes first, since reading may take long."""
    # --init_from may bring other layers, and a model that is no RNN has none.
    if not config.init_from and getattr(config, "model", "rnn") == "rnn":
        with jax.default_device(find_device(config)):
            config.check_layers()
    paths = [path for split in SPLITS for path in getattr(config, split, ())]
    if not run.record() and getattr(config, "vectors", None):  # A run that has started keeps its own copy.
        paths.append(config.vectors)
    for path in (path for path in paths if glob.escape(path) == path):
        try:
            Path(path).stat()
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}") from error
