"""`checkpoints/<step>/`, each written whole or not at all. The only module that imports Orbax."""

import contextlib
import dataclasses
import logging
import shutil
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as orbax_v0
from orbax.checkpoint import v1 as orbax

from seqjax.cells.base import Params
from seqjax.errors import UsageError, lack_of_room
from seqjax.training.step import TrainState

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Position:
    """How far a run has come. Each checkpoint holds one."""

    step: int = 0
    seconds: float = 0.0
    best_step: int | None = None
    best_badness: float | None = None
    validations_since_best: int = 0
    starting_loss: float | None = None  # in the validation of step 0
    # The badness at each regular validation after step 0, in a run that heeds them.
    history: Sequence[float] = ()
    last_row: str | None = None  # of metrics.jsonl, whose last line a crash can tear


class Checkpoints:
    """Keeps the two latest checkpoints and the best. Reading creates nothing, and is safe during training."""

    def __init__(self, run_directory: Path) -> None:
        self._root = run_directory.resolve() / "checkpoints"
        self._known: dict[int, dict[str, Any]] = {}

    def steps(self) -> list[int]:
        return sorted(int(path.name) for path in self._root.glob("*") if path.name.isdecimal())

    def require_one(self) -> list[int]:
        """As `steps`, but an error if there are none."""
        if not (steps := self.steps()):
            raise UsageError(f"the run in {self._root.parent} has no checkpoint yet")
        return steps

    def latest(self) -> Position:
        steps = self.steps()
        return self._position(steps[-1]) if steps else Position()

    def save(self, state: TrainState, position: Position) -> None:
        parts = {"params": _flatten(state.params), "training": _flatten(state._replace(params=None))}
        parts = {name: arrays for name, arrays in parts.items() if arrays}
        self._root.mkdir(exist_ok=True)
        checksums = {name: _checksum(arrays) for name, arrays in parts.items()}
        metadata = {"position": dataclasses.asdict(position), "checksums": checksums}
        try:
            _write(self._root / str(position.step), parts, metadata)
        except Exception as error:
            # Orbax's threads may still be writing, so what is half done stays until the next start.
            if (cause := lack_of_room(error)) is None:
                raise
            raise cause from error
        self._known[position.step] = metadata
        self.tidy()

    def newest_is_damaged(self) -> bool:
        """Raises if a resume needs an older one that is damaged: the best, or the one to go back to."""
        if not (steps := self.steps()):
            return False
        try:
            self._verify(steps[-1])
        except UsageError as error:
            for step in steps[-2:-1]:
                self._verify(step)
                self._verify_best_of(step)
            _log.warning(
                "The checkpoint of step %d is damaged, and is set aside: %s",
                steps[-1],
                _brief(error.__cause__),
            )
            return True
        self._verify_best_of(steps[-1])
        return False

    def set_newest_aside(self) -> None:
        newest = self._root / str(self.steps()[-1])
        shutil.rmtree(newest.with_suffix(".damaged"), ignore_errors=True)
        newest.rename(newest.with_suffix(".damaged"))
        self._known.clear()

    def tidy(self) -> None:
        """Deletes checkpoints that are no longer needed, and whatever a killed run left half done."""
        steps = self.steps()
        needed = {*steps[-2:], *(self._position(step).best_step for step in steps[-2:])}
        for step in set(steps) - needed:
            # Renamed first: a checkpoint that is half deleted must not look like one.
            (self._root / str(step)).rename(self._root / f"{step}.discarded")
            self._known.pop(step, None)
        for pattern in ("*.discarded", "*.orbax-checkpoint-tmp*"):
            for path in self._root.glob(pattern):
                shutil.rmtree(path)

    def restore(self, step: int, like: TrainState) -> TrainState:
        rest = self._load(step, "training", like._replace(params=None))
        return rest._replace(params=self._load(step, "params", like.params))

    def best_params(self, like: Params) -> tuple[int, Params]:
        """The best step so far and its parameters; the latest, if no step has been validated.

        If `like` is `None` they are NumPy arrays by name, as they were stored.
        """
        while True:
            steps = self.require_one()
            try:
                if (best := self._position(steps[-1]).best_step) is None:
                    best = steps[-1]
                elif best == 0:
                    _log.warning(
                        "In %s, no step has done better than the starting weights, so those are used.",
                        self._root.parent,
                    )
                return best, self._load(best, "params", like)
            except UsageError:
                # A run that is training may have deleted the checkpoint while it was being read.
                if self.steps() == steps:
                    raise

    def _position(self, step: int) -> Position:
        return Position(**self._metadata(step)["position"])

    def _metadata(self, step: int) -> dict[str, Any]:
        if step not in self._known:
            with self._reading(step) as path:
                metadata = orbax.checkpointables_metadata(path).custom_metadata
                self._known[step] = {name: metadata[name] for name in ("position", "checksums")}
        return self._known[step]

    def _verify(self, step: int) -> None:
        for part in self._metadata(step)["checksums"]:
            self._load(step, part, None)

    def _verify_best_of(self, step: int) -> None:
        if (best := self._position(step).best_step) is not None and best != step:
            self._load(best, "params", None)

    def _load(self, step: int, part: str, like: Any) -> Any:
        checksums = self._metadata(step)["checksums"]
        with self._reading(step) as path:
            stored = orbax.load_checkpointables(path, {part: None})[part]
            if _checksum(stored) != checksums[part]:
                raise ValueError("its arrays do not match their checksum")

        def take(key_path: Any, expected: Any) -> jax.Array:
            if not expected.size:
                return jnp.zeros(expected.shape, expected.dtype)
            if (array := stored.get(_name(key_path))) is None or array.shape != expected.shape:
                raise UsageError(
                    f"{path} holds another model, with no {_name(key_path)} of shape {expected.shape}"
                )
            return jnp.array(array, expected.dtype)

        return stored if like is None else jax.tree.map_with_path(take, like)

    @contextlib.contextmanager
    def _reading(self, step: int) -> Iterator[Path]:
        path = self._root / str(step)
        try:
            with _alone():
                yield path
        except MemoryError:
            raise
        except Exception as error:  # Orbax and TensorStore report a damaged file in many ways.
            is_newest = self.steps()[-1:] == [step]
            remedy = "repeat the training command to make it again" if is_newest else "restore it from a copy"
            raise UsageError(
                f"cannot read the checkpoint {path} ({_brief(error)}). If it is damaged, {remedy}"
            ) from error


def _write(path: Path, parts: dict[str, Any], metadata: dict[str, Any]) -> None:
    """With Orbax's older interface, since the newer cannot save from one process of several."""
    alone = {"multiprocessing_options": _alone().multiprocessing.v0()}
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


def _alone() -> Any:
    """A context in which Orbax does not wait for other processes."""
    context = orbax.Context()
    context.multiprocessing.primary_host = jax.process_index()
    context.multiprocessing.active_processes = {jax.process_index()}
    return context


def _brief(error: BaseException | None) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"


def _checksum(arrays: dict[str, np.ndarray]) -> int:
    checksum = 0
    for name in sorted(arrays):
        checksum = zlib.crc32(np.ascontiguousarray(arrays[name]).data, zlib.crc32(name.encode(), checksum))
    return checksum


def _flatten(tree: Any) -> dict[str, np.ndarray]:
    """Plain arrays by name, which any device and any later release can read. Orbax takes no empty ones."""
    return {_name(path): np.asarray(leaf) for path, leaf in jax.tree.leaves_with_path(tree) if np.size(leaf)}


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")
