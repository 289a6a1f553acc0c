"""Which parameters an optimiser treats apart: by the settings' patterns, and by the model's use of them."""

import logging
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax

from seqjax.cells import marks
from seqjax.cells.base import Params
from seqjax.errors import UsageError
from seqjax.training import dataflow
from seqjax.training.config import TrainingConfig
from seqjax.training.migration.optimizers import pinned_muon_matrices
from seqjax.training.paths import by_path, matches

_log = logging.getLogger(__name__)


class Roles(NamedTuple):
    """Paths of parameters."""

    no_decay: Collection[str] = ()
    muon: Collection[str] = ()


NO_ROLES = Roles()


def find_roles(
    config: TrainingConfig,
    init: Callable[[jax.Array], Params],
    loss: Callable[[Params], jax.Array],
    pinned: Mapping[str, Any],
) -> Roles:
    """Checks the settings' patterns too, and logs what it finds. `pinned` is the run's."""
    jaxpr, params = dataflow.trace(init, jax.random.key(0))
    arrays = by_path(params)
    _check_patterns(config, arrays)
    trained = [path for path in arrays if not matches(path, config.freeze)]
    if config.freeze:
        if not any(arrays[path].size for path in trained):
            raise UsageError(f"--freeze={','.join(config.freeze)} leaves nothing to train. {_listed(arrays)}")
        _log.info("Frozen: %s.", _count(arrays.keys() - trained, arrays))
    if not (config.weight_decay or config.weight_decay_overrides or config.optimizer == "muon"):
        return NO_ROLES

    drawn = zip(arrays, dataflow.Uses().follow(jaxpr, [dataflow.Flow()]), strict=True)
    uses = dataflow.Uses(frozenset(path for path, array in arrays.items() if array.ndim > 1))
    flows = [dataflow.Flow(holds=frozenset([path])) for path in arrays]
    [of_loss] = uses.follow(dataflow.trace(loss, params)[0], flows)
    no_decay = [path for path, flow in drawn if marks.NO_DECAY in flow.holds or path in uses.no_decay]
    if no_decay:
        _log.info("Declared to take no weight decay: %s.", _count(no_decay, arrays))
    if config.optimizer != "muon":
        return Roles(no_decay)

    if (muon := pinned_muon_matrices(pinned, arrays)) is None:
        hidden = _hidden_matrices(uses, of_loss, {path for path in arrays if arrays[path].ndim == 2})
        if not (muon := [path for path in trained if path in hidden]):
            raise UsageError(
                "--optimizer=muon has nothing to train: it takes the 2-D weight matrices of recurrent and "
                f"hidden layers, and {'all are frozen' if hidden else 'this model has none'}. "
                "Give --optimizer=adamw"
            )
    _log.info("Muon takes %s: %s. AdamW takes the rest.", _count(muon, arrays), ", ".join(muon))
    return Roles(no_decay, muon)


def _hidden_matrices(uses: dataflow.Uses, of_loss: dataflow.Flow, matrices: set[str]) -> set[str]:
    """Those of seqjax's layers, and those between other weights. Failing both, those before other weights."""
    dense = uses.multiplied - uses.looked_up
    in_layers = uses.in_a_layer & (uses.multiplied | uses.looked_up)
    between = dense & uses.follow_weights - of_loss.last
    return matrices & (in_layers | between) or matrices & dense & uses.precede_weights


def _check_patterns(config: TrainingConfig, arrays: Mapping[str, Any]) -> None:
    for flag, patterns in config.path_patterns().items():
        for pattern in patterns:
            if not any(matches(path, [pattern]) for path in arrays):
                raise UsageError(f"--{flag}: no parameter matches {pattern}. {_listed(arrays)}")


def _listed(arrays: Mapping[str, Any]) -> str:
    return "The paths are:" + "".join(f"\n  {path} {list(array.shape)}" for path, array in arrays.items())


def _count(paths: Collection[str], arrays: Mapping[str, Any]) -> str:
    size, total = (sum(arrays[path].size for path in each) for each in (paths, arrays))
    return f"{len(paths)} of {len(arrays)} arrays, with {size:,} of {total:,} parameters"
