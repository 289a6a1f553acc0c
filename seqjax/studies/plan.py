"""What a sweep is to do, checked before anything runs."""

import contextlib
import dataclasses
import functools
import json
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from seqjax.commands import TRAINING_COMMANDS
from seqjax.errors import UsageError, described, require
from seqjax.models.config import RecurrentConfig
from seqjax.models.imports import find_class
from seqjax.models.named_cells import CELLS, listed_cells
from seqjax.settings import MAX_SEED, Declaration, Section, Settings, declarations_of, displaced_by, setting
from seqjax.strict_json import to_json
from seqjax.studies.space import FLAGFILE, Range, Space
from seqjax.tasks import task_named
from seqjax.training import task_settings
from seqjax.training.run_directory import RunDirectory
from seqjax.training.sizing import unlogged
from seqjax.training.task import Task
from seqjax.training.task_entry import scored_by, stock_class
from seqjax.training.task_settings import TASKS, NamedTask

MAX_TRIALS = 10_000
_DEFAULT_TRIALS = 20
_MUTABLE_FLAGS = (
    "task_folder",
    "platform",
    "trials",
    "log_every",
    "checkpoint_every",
    "deterministic",
    "fsdp",
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SweepConfig(Settings):
    search: str | None = setting(
        None,
        "Grid search, random search, or Optuna's TPE (Bayesian optimisation). Default: grid, or tpe if "
        "there is a range or --trials is smaller than the grid.",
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
        "The validation metric to select by. Default: the one that selects each run's best checkpoint, or "
        "bits_per_character if the tokens vary and --select_by is not given.",
    )
    prune: bool = setting(
        False,
        "Percentile pruning: stop a trial early if it falls behind three quarters of the finished ones.",
    )
    search_seed: int = setting(0, "The random seed of the search.", at_least=0, at_most=MAX_SEED)


@dataclasses.dataclass(frozen=True)
class Plan:
    task: Task | type[Task]  # an instance only if flags cannot give all that it holds
    settings: dict[str, Any]
    space: Space
    config: SweepConfig  # with its defaults filled in

    @classmethod
    def of(
        cls,
        given: str | Task | type[Task],
        settings: Mapping[str, Any],
        vary: Mapping[str, Any],
        config: SweepConfig,
        begun: Mapping[str, Any] | None = None,
    ) -> "Plan":
        """A sweep keeps the search and the metric of the flags that it has `begun` with, if it can.

        Their defaults depend on --trials and on the data.
        """
        former_search, former_metric = (begun["search"], begun["metric"]) if begun else (None, None)
        task, settings = _task_and_flags(given, settings, vary)
        kind = task if isinstance(task, type) else type(task)
        declared = {item.name: item for item in swept_flags(kind)}
        flagfiles = _named_settings(vary[FLAGFILE]) if FLAGFILE in vary else {}
        if unknown := (vary.keys() - {FLAGFILE}).union(settings, *flagfiles.values()) - declared.keys():
            is_field = (name := min(unknown)) in kind.__dataclass_fields__
            raise UsageError(
                f"no flag can give {name}, so set it in the task that is swept"
                if is_field
                else f"{given if isinstance(given, str) else kind.__name__} has no setting {name!r}"
            )
        if not vary and len(config.seeds) < 2:
            raise UsageError(
                "nothing varies. Give values, as in --vary_hidden_size=16,32, or several --seeds"
            )
        fixed = {name: declared[name].checked(settings[name]) for name in settings if name not in vary}
        seed = fixed.pop("seed", declared["seed"].default)
        if flagfiles:
            fixed, flagfiles = _shared_and_own(fixed, flagfiles, {"seed", *vary}, declared)
            vary = {**vary, FLAGFILE: flagfiles}
        space = Space(vary, declared)
        if space.is_grid or former_search != "grid":
            config = config.or_else(search=former_search)
        config = dataclasses.replace(config, seeds=tuple(dict.fromkeys(config.seeds or [seed]))).or_else(
            search="grid" if space.is_grid and (config.trials or math.inf) >= space.size else "tpe",
            metric=config.metric or cls(task, fixed, space, config)._default_metric(former_metric),
        )
        if isinstance(task_settings.default_config(kind), RecurrentConfig):
            for own in flagfiles.values() or [{}]:
                for cell in space.describe().get("cell", [own["cell"]] if "cell" in own else []):
                    for name in listed_cells(cell):
                        find_class(CELLS, name, (fixed | own).get("cell_folder"))
        # What a user's class measures shows only when it is first validated.
        if (
            config.metric not in kind.reported_metrics
            and stock_class(kind) is not Task
            and not scored_by(kind)
        ):
            raise UsageError(f"--metric={config.metric}: expected one of {', '.join(kind.reported_metrics)}")
        needed = [kind.metric_needs.get(str(config.metric)), *kind._libraries(fixed)]
        require(["optuna", *filter(None, needed)], "This sweep")
        if config.search == "grid" and not space.is_grid:
            raise UsageError("--search=grid needs lists of values, and no range")
        trials = min(
            config.trials or (space.size if config.search == "grid" else _DEFAULT_TRIALS), space.size
        )
        if trials > MAX_TRIALS:
            raise UsageError(
                f"the grid has {trials:,} points, and the limit is {MAX_TRIALS:,}. Give --trials"
            )
        return cls(task, fixed, space, dataclasses.replace(config, trials=int(trials)))

    @property
    def metric(self) -> str:
        assert self.config.metric
        return self.config.metric

    @property
    def kind(self) -> type[Task]:
        return self.task if isinstance(self.task, type) else type(self.task)

    @property
    def naming(self) -> dict[str, Any]:
        """The flags that name a user's task."""
        return task_settings.naming(self.kind)

    @property
    def command(self) -> str:
        return Task.command if self.naming else self.kind.command

    @functools.cached_property
    def varied(self) -> set[str]:
        """The settings that differ between trials, by an axis or between flagfiles."""
        files = self.space.flagfiles.values()
        return {
            item.name
            for item in task_settings.declarations(self.kind)
            if item.name in self.space.axes
            or len({repr(own.get(item.name, item.default)) for own in files}) > 1
        }

    @functools.cached_property
    def varies_data(self) -> bool:
        """Whether it may. What locates the data does not define the result, since the content does."""
        free = [item for item in task_settings.declarations(self.kind) if not item.spec.defines_result]
        return any(item.name in self.varied for item in [*free, *declarations_of(self.kind)])

    def settings_at(self, point: Mapping[str, Any]) -> dict[str, Any]:
        """All that a trial with these varied settings is given, but for the seed."""
        own = self.space.flagfiles[point[FLAGFILE]] if FLAGFILE in point else {}
        return self.settings | own | {name: point[name] for name in point if name != FLAGFILE}

    def with_seeds(self, seeds: Sequence[int]) -> "Plan":
        return dataclasses.replace(self, config=dataclasses.replace(self.config, seeds=tuple(seeds)))

    def grown_to(self, flags: Mapping[str, Any]) -> "Plan":
        """The plan that another worker's `flags` define. This user has not named it, so it must not train."""
        declared = {item.name: item for item in swept_flags(self.kind)}
        axes = {name: flags[f"vary_{name}"] for name in declared if f"vary_{name}" in flags}
        vary = {name: Range(**axis) if isinstance(axis, dict) else axis for name, axis in axes.items()}
        vary |= {FLAGFILE: flags["flagfiles"]} if "flagfiles" in flags else {}
        settings = {name: value for name, value in self.settings.items() if name in _MUTABLE_FLAGS}
        settings |= {name: value for name, value in flags.items() if name in declared}
        config = dataclasses.replace(self.config, seeds=flags["seeds"], search=flags["search"])
        return Plan(self.task, settings, Space(vary, declared), config)

    def task_with(self, settings: Mapping[str, Any]) -> Task:
        if isinstance(self.task, type):
            return task_settings.from_flags(self.task, settings)
        return task_settings.with_flags(self.task, settings)

    def flags(self) -> dict[str, Any]:
        """What defines the sweep, as JSON gives it."""
        varied = {f"vary_{name}": axis for name, axis in self.space.describe().items()}
        objects = {} if isinstance(self.task, type) else task_settings.objects(self.task)
        flags = {"command": self.command, **self.naming, **objects, **self.settings, **varied}
        if self.space.flagfiles:
            flags["flagfiles"] = {label: _defining(own) for label, own in self.space.flagfiles.items()}
        return json.loads(to_json(_defining(flags | self.config.as_dict())))

    def _default_metric(self, former: str | None) -> str:
        kind, stock = self.kind, stock_class(self.kind)
        if given := self.settings.get("select_by"):
            return given
        if isinstance(own := getattr(kind, "select_by", None), str) and (own != "loss" or stock is not Task):
            return own
        for name in sorted(self.varied & kind.metric_if_varied.keys()):
            return kind.metric_if_varied[name]
        if isinstance(own, str):
            return own
        if former in kind.reported_metrics and own is stock.select_by:
            return former
        # First without the varied settings, so that the order of their values does not decide.
        for settings in (self.settings, self.settings_at(self.space.corner())):
            with contextlib.suppress(Exception), unlogged():  # The trials will say what is wrong.
                task = self.task_with(settings)  # Its select_by is empty if the data decides.
                return task.select_by or task.prepare(RunDirectory.named_by_time(task.command)).select_by
        return next(iter(kind.reported_metrics), "loss")


def swept_flags(cls: type[Task]) -> list[Declaration]:
    declared = task_settings.declarations(cls)
    if clash := {item.name for item in declared} & SweepConfig().as_dict().keys():
        raise UsageError(f"{cls.__name__} has a field {min(clash)}, which is a flag of a sweep. Rename it")
    return declared


def _defining(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Workers may differ in their devices, and may raise the number of trials."""
    return {name: value for name, value in flags.items() if name not in _MUTABLE_FLAGS}


def _named_settings(axis: Any) -> dict[str, dict[str, Any]]:
    named = axis.items() if isinstance(axis, Mapping) else ()
    if not named or not all(isinstance(label, str) and isinstance(own, Mapping) for label, own in named):
        raise UsageError(
            f'vary["{FLAGFILE}"] is {described(axis)}; expected dicts of settings by name, as in '
            '{"small": {"hidden_size": 8}, "deep": {"num_layers": 2}}'
        )
    return {label: dict(own) for label, own in named}


def _shared_and_own(
    fixed: Mapping[str, Any],
    flagfiles: Mapping[str, Mapping[str, Any]],
    replaced: Collection[str],
    declared: Mapping[str, Declaration],
) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """Lays each file over the `fixed` settings. Returns what they all give, and what else each gives."""
    laid = {}
    for label, own in flagfiles.items():
        try:
            own = {name: declared[name].checked(own[name]) for name in own if name not in replaced}
        except UsageError as error:
            raise UsageError(f"{label}: {error}") from error
        displaced = displaced_by(own, declared)
        laid[label] = {name: fixed[name] for name in fixed if name not in displaced} | own
    first, *others = laid.values()
    shared = dict(item for item in first.items() if all(item in other.items() for other in others))
    return shared, {label: {k: v for k, v in own.items() if k not in shared} for label, own in laid.items()}


def _task_and_flags(
    given: str | Task | type[Task], settings: Mapping[str, Any], vary: Mapping[str, Any]
) -> tuple[Task | type[Task], Mapping[str, Any]]:
    """An instance's own values become flags, so that sweep.json and best.cfg have them."""
    if isinstance(given, str) and given in TRAINING_COMMANDS:
        naming = NamedTask.__dataclass_fields__ if given == Task.command else ()
        return task_named(given, settings), {name: settings[name] for name in settings if name not in naming}
    if isinstance(given, type) and TASKS.holds(given):
        return given, settings
    if not isinstance(given, Task):
        raise UsageError(
            f"{repr(given) if isinstance(given, str) else described(given)} is no training command or task; "
            f"expected one of {', '.join(TRAINING_COMMANDS)}, or a subclass of seqjax.Task or an instance"
        )
    task, declared = task_settings.with_flags(given, {}), task_settings.declarations(type(given))
    values = task_settings.own_settings(task) | task.config.as_dict()
    displaced = displaced_by(dict.fromkeys([*settings, *vary], True), {item.name: item for item in declared})
    own = {
        item.name: values[item.name]
        for item in declared
        if item.name not in displaced and values.get(item.name, item.default) != item.default
    }
    is_plain = type(task.config) is type(task_settings.default_config(type(task)))
    return type(task) if is_plain and task_settings.is_from_flags(task) else task, {**own, **settings}
