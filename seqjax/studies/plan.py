"""What a sweep is to do, checked before anything runs."""

import dataclasses
import importlib.util
import math
from collections.abc import Mapping
from typing import Any

from seqjax.errors import UsageError
from seqjax.models.imports import find_class
from seqjax.models.named_cells import CELLS
from seqjax.settings import MAX_SEED, Section, Settings, setting
from seqjax.studies.space import Space
from seqjax.tasks import TRAINING_COMMANDS, task_of
from seqjax.training import task_settings

MAX_TRIALS = 10_000
_DEFAULT_TRIALS = 20
_DATA_FLAGS = {"train", "valid", "test", "dataset", "vectors", "hub_model", "encoding", "init_from"}
_MUTABLE_FLAGS = ("platform", "trials", "log_every", "checkpoint_every", "deterministic", "fsdp")


@dataclasses.dataclass(frozen=True, kw_only=True)
class SweepConfig(Settings):
    search: str | None = setting(
        None,
        "Grid search, random search, or Optuna's TPE (Bayesian optimisation). Default: grid, or tpe for a "
        "range or --trials.",
        choices=("grid", "random", "tpe"),
        section=Section.SEARCH,
    )
    trials: int | None = setting(
        None,
        f"Number of trials. Default: the whole grid, or {_DEFAULT_TRIALS}.",
        at_least=1,
        at_most=MAX_TRIALS,
    )
    seeds: tuple[int, ...] = setting(
        (),
        "Each trial runs with each of these, and scores their mean. Default: --seed.",
        at_least=0,
        at_most=MAX_SEED,
    )
    metric: str | None = setting(
        None,
        "The validation metric to select by. Default: --select_by, or else loss; "
        "accuracy for a tagger, and bits_per_character if the tokens vary.",
    )
    prune: bool = setting(
        False,
        "Percentile pruning: stop a trial early if it falls behind three quarters of the finished ones.",
    )
    search_seed: int = setting(0, "The random seed of the search.", at_least=0, at_most=MAX_SEED)


@dataclasses.dataclass(frozen=True)
class Plan:
    command: str
    settings: dict[str, Any]
    space: Space
    config: SweepConfig  # with its defaults filled in

    @classmethod
    def of(
        cls, command: str, settings: Mapping[str, Any], vary: Mapping[str, Any], config: SweepConfig
    ) -> "Plan":
        if command not in TRAINING_COMMANDS:
            raise UsageError(
                f"{command!r} is no training command; expected one of {', '.join(TRAINING_COMMANDS)}"
            )
        task = task_of(command)
        declared = {item.name: item for item in task_settings.declarations(task)}
        if unknown := (settings.keys() | vary.keys()) - declared.keys():
            raise UsageError(f"{command} has no setting {min(unknown)!r}")
        if not vary and len(config.seeds) < 2:
            raise UsageError("nothing varies. Give values, as in --vary_cell=gru,lstm, or several --seeds")
        fixed = {name: declared[name].checked(settings[name]) for name in settings if name not in vary}
        space, seed = Space(vary, declared), fixed.pop("seed", 0)
        tokens_vary = "bits_per_character" in task.reported_metrics and vary.keys() & {
            "tokenizer",
            "vocab_size",
        }
        config = dataclasses.replace(config, seeds=tuple(dict.fromkeys(config.seeds or [seed]))).or_else(
            search="grid" if space.is_grid and (config.trials or math.inf) >= space.size else "tpe",
            metric=fixed.get("select_by")
            or ("bits_per_character" if tokens_vary else task.reported_metrics[0]),
        )
        for cell in space.describe().get("cell", ()):
            find_class(CELLS, cell, fixed.get("cell_folder"))
        if config.metric not in task.reported_metrics:
            raise UsageError(f"--metric={config.metric}: expected one of {', '.join(task.reported_metrics)}")
        needed = task.metric_needs.get(config.metric)
        if needed and not importlib.util.find_spec(needed):
            raise UsageError(f"--metric={config.metric} needs a further library: pip install {needed}")
        if config.search == "grid" and not space.is_grid:
            raise UsageError("--search=grid needs lists of values, and no range")
        trials = min(
            config.trials or (space.size if config.search == "grid" else _DEFAULT_TRIALS), space.size
        )
        if trials > MAX_TRIALS:
            raise UsageError(
                f"the grid has {trials:,} points, and the limit is {MAX_TRIALS:,}. Give --trials"
            )
        return cls(command, fixed, space, dataclasses.replace(config, trials=int(trials)))

    @property
    def metric(self) -> str:
        assert self.config.metric
        return self.config.metric

    @property
    def varies_data(self) -> bool:
        return not _DATA_FLAGS.isdisjoint(self.space.axes)

    def flags(self) -> dict[str, Any]:
        """What defines the sweep. Workers may differ in their devices, and may raise the number of trials."""
        varied = {f"vary_{name}": axis for name, axis in self.space.describe().items()}
        flags = {"command": self.command, **self.settings, **varied, **self.config.as_dict()}
        return {name: value for name, value in flags.items() if name not in _MUTABLE_FLAGS}
