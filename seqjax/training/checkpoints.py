"""`checkpoints/<step>/`, each written whole or not at all. The only module that imports Orbax."""

import contextlib
import dataclasses
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from orbax.checkpoint import v1 as orbax

from seqjax.cells.base import Params
from seqjax.errors import UsageError
from seqjax.training.step import TrainState


@dataclasses.dataclass(frozen=True)
class Position:
    """How far a run has come. Each checkpoint holds one."""

    step: int = 0
    seconds: float = 0.0
    best_step: int | None = None
    best_badness: float | None = None
    validations_since_best: int = 0
    # The badness at each regular validation, in a run that heeds them.
    history: Sequence[float] = ()


class Checkpoints:
    """Keeps the two latest checkpoints and the best. Reading creates nothing, and is safe during training."""

    def __init__(self, run_directory: Path) -> None:
        self._root = run_directory.resolve() / "checkpoints"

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
        metadata = dataclasses.asdict(position)
        orbax.save_checkpointables(self._root / str(position.step), parts, custom_metadata=metadata)
        self.tidy()

    def tidy(self) -> None:
        """Deletes checkpoints that are no longer needed, and whatever a killed run left half done."""
        steps = self.steps()
        needed = {*steps[-2:], *(self._position(step).best_step for step in steps[-2:])}
        for step in set(steps) - needed:
            # Renamed first: a checkpoint that is half deleted must not look like one.
            (self._root / str(step)).rename(self._root / f"{step}.discarded")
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
                best = self._position(steps[-1]).best_step or steps[-1]
                return best, self._load(best, "params", like)
            except UsageError:
                # A run that is training may have deleted the checkpoint while it was being read.
                if self.steps() == steps:
                    raise

    def _position(self, step: int) -> Position:
        with self._reading(step) as path:
            return Position(**orbax.checkpointables_metadata(path).custom_metadata)

    def _load(self, step: int, part: str, like: Any) -> Any:
        with self._reading(step) as path:
            stored = orbax.load_checkpointables(path, {part: None})[part]
            if like is None:
                return stored

            def take(key_path: Any, expected: Any) -> jax.Array:
                if not expected.size:
                    return jnp.zeros(expected.shape, expected.dtype)
                if (array := stored.get(_name(key_path))) is None:
                    raise ValueError(f"it holds another model, with no {_name(key_path)}")
                if array.shape != expected.shape:
                    raise ValueError(f"{_name(key_path)} has shape {array.shape}; expected {expected.shape}")
                return jnp.array(array, expected.dtype)

            return jax.tree.map_with_path(take, like)

    @contextlib.contextmanager
    def _reading(self, step: int) -> Iterator[Path]:
        path = self._root / str(step)
        try:
            yield path
        except Exception as error:  # Orbax and TensorStore report a damaged file in many ways.
            cause = str(error).partition("\n")[0][:200]
            raise UsageError(
                f"cannot read the checkpoint {path} ({type(error).__name__}: {cause}). "
                "If it is damaged, restore it from a copy, or move it away to use an earlier one"
            ) from error


def _flatten(tree: Any) -> dict[str, np.ndarray]:
    """Plain arrays by name, which any device and any later release can read. Orbax takes no empty ones."""
    return {_name(path): np.asarray(leaf) for path, leaf in jax.tree.leaves_with_path(tree) if np.size(leaf)}


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")
