"""`checkpoints/<step>/`, each written whole or not at all. The only module that imports Orbax."""

import contextlib
import dataclasses
import logging
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as orbax_v0
from orbax.checkpoint import v1 as orbax

from seqjax.cells.base import Params
from seqjax.errors import UsageError, disk_full_error, is_out_of_memory
from seqjax.memory import parameter_count
from seqjax.training import damage
from seqjax.training.collectives import rank
from seqjax.training.migration.arrays import unindexed_arrays
from seqjax.training.migration.names import migrated_arrays, migrated_progress
from seqjax.training.packing import Buffers
from seqjax.training.paths import by_path, path_name
from seqjax.training.run_directory import RunDirectory
from seqjax.training.step import TrainState

_log = logging.getLogger(__name__)

# Buffers are stored with the parameters, under this name.
_BUFFERS = "_buffers"
_PLAIN_PATH = re.compile(r"[\w/.-]+", re.ASCII)


class OtherModel(UsageError):
    """A checkpoint's arrays are not those of the model."""


class Damaged(UsageError):
    """A checkpoint's files are not what was written."""

    def __init__(self, message: str, evidence: str = "", finding: str = "") -> None:
        super().__init__(message)
        self.evidence, self.finding = evidence, finding  # The finding is the message without its remedy.


@dataclasses.dataclass(frozen=True)
class Progress:
    """How far a run has come. Each checkpoint holds one."""

    step: int = 0
    seconds: float = 0.0
    best_step: int | None = None
    best_metric: float | None = None
    validations_since_best: int = 0
    starting_loss: float | None = None  # in the validation of step 0
    # The selection metric at each regular validation after step 0, if the schedule depends on it.
    history: Sequence[float] = ()
    last_row: str | None = None  # of metrics.jsonl, whose last line a crash can tear
    decay_start: int | None = None  # of --schedule=wsd, whose checkpoint a longer run goes on from


class Checkpoints:
    """Keeps the two latest checkpoints, that of any `decay_start`, and the best as of each of those.

    Reading creates nothing, and is safe during training.
    """

    def __init__(self, run_directory: Path, check_claim: Callable[[], None] = lambda: None) -> None:
        self._root, self._check_claim = run_directory.resolve() / "checkpoints", check_claim
        self._known: dict[int, dict[str, Any]] = {}

    def steps(self) -> list[int]:
        try:  # Not `glob`, to which a folder that it may not read is empty.
            return sorted(int(path.name) for path in self._root.iterdir() if path.name.isdecimal())
        except (FileNotFoundError, NotADirectoryError):
            return []

    def require_one(self) -> list[int]:
        """As `steps`, but an error if there are none."""
        if not (steps := self.steps()):
            if (self._root.parent / "result.json").exists():
                raise UsageError(f"the checkpoints in {self._root} are missing. Restore them from a copy")
            raise UsageError(f"the run in {self._root.parent} has no checkpoint yet")
        return steps

    def require_scored(self) -> list[int]:
        """As `require_one`, and an error too if the one that the run's result is of is missing."""
        try:  # First, since a run that is training may finish at any moment.
            result = RunDirectory(self._root.parent).result()
        except UsageError:
            result = None
        steps = self.require_one()
        if result and result["step"] not in steps:
            raise self._damaged(result["step"], "it is missing")
        return steps

    def latest(self) -> Progress:
        steps = self.steps()
        return self._progress(steps[-1]) if steps else Progress()

    def save(self, state: TrainState, progress: Progress) -> None:
        parts = {
            "params": _flatten(state.params) | _flatten({_BUFFERS: state.buffers}),
            "training": _flatten(state._replace(params=None, buffers=None)),
        }
        parts = {name: arrays for name, arrays in parts.items() if arrays}
        self._check_claim()
        self._root.mkdir(exist_ok=True)
        checksums = {name: _checksum(arrays) for name, arrays in parts.items()}
        metadata = {"progress": dataclasses.asdict(progress), "checksums": checksums}
        try:
            with _alone() as context, _plainly(self._root) as root:
                _write(root / str(progress.step), parts, metadata, context)
            damage.list_files(self._root / str(progress.step))
        except Exception as error:
            # Orbax's threads may still be writing, so what is half done stays until the next start.
            if (cause := disk_full_error(error)) is None:
                raise
            raise cause from error
        self._known[progress.step] = metadata
        self.tidy()

    def newest_is_damaged(self) -> bool:
        """Raises if a resume needs an older one that is damaged: the best, or the one to go back to."""
        if not (steps := self.steps()):
            return False
        try:
            self._verify(steps[-1])
        except Damaged as error:
            for step in steps[-2:-1]:
                self.check_resumable(step)
            _log.warning(
                "The checkpoint of step %d is damaged, and is set aside: %s",
                steps[-1],
                error.evidence,
            )
            return True
        self._verify_best_of(steps[-1])
        return False

    def check_resumable(self, step: int) -> None:
        """Raises `Damaged` unless that checkpoint is whole, and so are the best weights up to it."""
        self._verify(step)
        self._verify_best_of(step)

    def discard_after(self, step: int) -> None:
        """The newest first, so that what a kill leaves is an earlier state of the run."""
        self._check_claim()
        for later in reversed(self.steps()):
            if later > step:
                self._discard(later)

    def set_newest_aside(self) -> None:
        newest = self._root / str(self.steps()[-1])
        shutil.rmtree(newest.with_suffix(".damaged"), ignore_errors=True)
        newest.rename(newest.with_suffix(".damaged"))
        self._known.clear()

    def tidy(self) -> None:
        """Deletes checkpoints that are no longer needed, and whatever a killed run left half done."""
        self._check_claim()
        steps = self.steps()
        needed: set[int | None] = {*steps[-2:], self.latest().decay_start}
        for step in [step for step in steps if step in needed]:
            with contextlib.suppress(Damaged):  # Nothing could go back to it.
                needed.add(self._progress(step).best_step)
        for step in set(steps) - needed:
            self._discard(step)
        for pattern in ("*.discarded", "*.orbax-checkpoint-tmp*"):
            for path in self._root.glob(pattern):
                shutil.rmtree(path)

    def restore(self, step: int, abstract: TrainState) -> TrainState:
        """As NumPy arrays, since no one device may have room for them."""
        rest = self._filled(abstract._replace(params=None, buffers=None), self._load(step, "training"), step)
        params, buffers = self._model(step, (abstract.params, abstract.buffers))
        return rest._replace(params=params, buffers=buffers)

    def best(self, abstract: tuple[Params, Buffers] | None) -> tuple[int, Params, Buffers]:
        """The best step so far, its parameters and its buffers; the latest, if no step has been validated.

        If `abstract` is `None` they are NumPy arrays by name, as they were stored.
        """
        best, model = self._of_the_best(lambda step: self._model(step, abstract))
        if best == 0:
            _log.warning(
                "In %s, no step has done better than the starting weights, so those are used.",
                self._root.parent,
            )
        params, buffers = model if abstract is None else jax.device_put(model)
        return best, params, buffers

    def count_parameters(self) -> int:
        return parameter_count(self._of_the_best(lambda step: self._model(step, None)[0])[1])

    def best_checksum(self) -> tuple[int, int]:
        """The step of `best`, and the checksum of its arrays."""
        return self._of_the_best(lambda step: self._metadata(step)["checksums"]["params"])

    def _discard(self, step: int) -> None:
        """`tidy` deletes it. A checkpoint that is half deleted must not look like one."""
        (self._root / str(step)).rename(self._root / f"{step}.discarded")
        self._known.pop(step, None)

    def _of_the_best(self, read: Callable[[int], Any]) -> tuple[int, Any]:
        while True:
            steps = self.require_scored()
            try:
                best = self._progress(steps[-1]).best_step
                best = steps[-1] if best is None else best
                return best, read(best)
            except (UsageError, OSError):
                # A run that is training may have deleted the checkpoint while it was being read.
                if self.steps() == steps:
                    raise

    def _progress(self, step: int) -> Progress:
        return Progress(**self._metadata(step)["progress"])

    def _metadata(self, step: int) -> dict[str, Any]:
        if step not in self._known:
            with self._reading(step) as path:
                damage.check_metadata(path)
                metadata = orbax.checkpointables_metadata(path).custom_metadata
                required = {"progress": migrated_progress(metadata), "checksums": metadata["checksums"]}
                self._known[step] = metadata | required
        return self._known[step]

    def _verify(self, step: int) -> None:
        for part in self._metadata(step)["checksums"]:
            self._load(step, part)

    def _verify_best_of(self, step: int) -> None:
        if (best := self._progress(step).best_step) is not None and best != step:
            self._load(best, "params")

    def _model(self, step: int, abstract: tuple[Params, Buffers] | None) -> tuple[Params, Buffers]:
        stored, prefix = self._load(step, "params"), f"{_BUFFERS}.state."
        if abstract is not None:
            unused = {name for name in stored if not name.startswith(_BUFFERS)} - by_path(abstract[0]).keys()
            params, buffers = (
                self._filled(each, stored, step) for each in (abstract[0], {_BUFFERS: abstract[1]})
            )
            if unused:
                raise OtherModel(
                    f"{self._root / str(step)} holds another model, which also has {min(unused)}"
                )
            return params, buffers[_BUFFERS]
        state = {name.removeprefix(prefix): stored.pop(name) for name in [*stored] if name.startswith(prefix)}
        return stored, {"state": state or None}

    def _load(self, step: int, part: str) -> dict[str, np.ndarray]:
        metadata = self._metadata(step)
        with self._reading(step) as path:
            stored = unindexed_arrays(self._root / str(step) / part, path / part)
            stored = stored or orbax.load_checkpointables(path, {part: None})[part]
        if _checksum(stored) != metadata["checksums"][part]:
            raise self._damaged(step, "its arrays do not match their checksum")
        return migrated_arrays(stored, metadata)

    def _filled(self, abstract: Any, stored: dict[str, np.ndarray], step: int) -> Any:
        def take(key_path: Any, expected: Any) -> np.ndarray:
            name = path_name(key_path)
            if not expected.size or (name not in stored and name.startswith("train_metrics.others.")):
                return np.zeros(expected.shape, expected.dtype)
            if (array := stored.get(name)) is None or array.shape != expected.shape:
                raise OtherModel(
                    f"{self._root / str(step)} holds another model, with no {name} of shape {expected.shape}"
                )
            return np.array(array, expected.dtype)

        return jax.tree.map_with_path(take, abstract)

    @contextlib.contextmanager
    def _reading(self, step: int) -> Iterator[Path]:
        path = self._root / str(step)
        try:
            with _alone() as context, context, _plainly(self._root) as root:
                yield root / str(step)
        except Exception as error:  # What Orbax raises says little of the cause, so the files are examined.
            if any(map(is_out_of_memory, _chain(error))):
                raise MemoryError(f"while reading the checkpoint {path}") from error
            if evidence := damage.evidence(path, error):
                raise self._damaged(step, evidence) from error
            raise OSError(
                f"cannot read the checkpoint {path} ({_brief(_chain(error)[-1])}). Nothing shows that it is "
                "damaged, so it is left as it is"
            ) from error

    def _damaged(self, step: int, evidence: str) -> Damaged:
        is_newest = step >= max(self.steps(), default=step + 1)
        remedy = "repeat the training command to make it again" if is_newest else "restore it from a copy"
        finding = f"cannot read the checkpoint {self._root / str(step)}: {evidence}"
        return Damaged(f"{finding}. To mend that, {remedy}", evidence, finding)


@contextlib.contextmanager
def _plainly(folder: Path) -> Iterator[Path]:
    """A path to `folder` for Orbax, which takes brackets for a pattern and a backslash for a separator."""
    if _PLAIN_PATH.fullmatch(str(folder)):
        yield folder
        return
    parent = None if _PLAIN_PATH.fullmatch(tempfile.gettempdir()) else "/tmp"
    with tempfile.TemporaryDirectory(prefix="seqjax-", dir=parent) as scratch:
        (link := Path(scratch, "checkpoints")).symlink_to(folder)
        yield link


def _write(path: Path, parts: dict[str, Any], metadata: dict[str, Any], context: Any) -> None:
    """With Orbax's older interface, since the newer cannot save from one process of several."""
    alone = {"multiprocessing_options": context.multiprocessing.v0()}
    # Trained weights hardly compress.
    handlers = {name: orbax_v0.PyTreeCheckpointHandler(use_compression=False, **alone) for name in parts}
    registry = orbax_v0.handlers.DefaultCheckpointHandlerRegistry()
    for name, handler in handlers.items():
        registry.add(name, orbax_v0.args.PyTreeSave, handler)
    options = orbax_v0.CompositeOptions(**alone)
    handler = orbax_v0.CompositeCheckpointHandler(handler_registry=registry, composite_options=options)
    items = {name: orbax_v0.args.PyTreeSave(arrays) for name, arrays in parts.items()}
    with orbax_v0.Checkpointer(handler, **alone) as checkpointer:
        checkpointer.save(path, orbax_v0.args.Composite(**items), custom_metadata=metadata)


@contextlib.contextmanager
def _alone() -> Iterator[Any]:
    """Yields a context in which Orbax does not wait for other processes.

    Its newer interface numbers them by rank. The older follows `jax.process_index`, which differs on a TPU
    pod, and writes NumPy's arrays only in its own process 0. A flag of Orbax's makes it use the rank too.
    """
    context = orbax.Context()
    context.multiprocessing.primary_host, context.multiprocessing.active_processes = rank(), {rank()}
    if rank() == jax.process_index():
        yield context
        return
    from absl import flags
    from absl.testing import flagsaver

    flags.FLAGS.mark_as_parsed()  # Or Orbax could not read it.
    with flagsaver.flagsaver(experimental_orbax_use_distributed_process_id=True):
        yield context


def _chain(error: BaseException) -> list[BaseException]:
    return [error, *(_chain(error.__cause__) if error.__cause__ else [])]


def _brief(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"


def _checksum(arrays: dict[str, np.ndarray]) -> int:
    checksum = 0
    for name in sorted(arrays):
        checksum = zlib.crc32(np.ascontiguousarray(arrays[name]).data, zlib.crc32(name.encode(), checksum))
    return checksum


def _flatten(tree: Any) -> dict[str, np.ndarray]:
    """Plain arrays by name, which any device and any later release can read. Orbax takes no empty ones."""
    return {
        path_name(path): np.asarray(leaf) for path, leaf in jax.tree.leaves_with_path(tree) if np.size(leaf)
    }
