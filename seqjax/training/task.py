"""`Task`: what the training loop, and the commands that use a run, need to know of an experiment."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax
import numpy as np

from seqjax.cells.base import Carry, Params
from seqjax.data.batching import LazyRows, TrainingBuckets
from seqjax.data.io.npz import read_arrays
from seqjax.errors import UsageError
from seqjax.training import objective, splits
from seqjax.training.config import TrainingConfig
from seqjax.training.metrics import Metrics, is_maximized
from seqjax.training.packing import Packing
from seqjax.training.run_directory import RunDirectory
from seqjax.training.scored_run import ScoredRun
from seqjax.training.splits import Source
from seqjax.training.trained import TrainedModel

_DEFAULT_EPOCHS, _MIN_DEFAULT_BATCHES, _MAX_DEFAULT_BATCHES = 10, 1000, 10_000


@dataclasses.dataclass(frozen=True)
class Task:
    """Data, a model and a loss. A subclass is a frozen dataclass, and each of its fields becomes a flag.

    It needs `data`, `init` and `loss`. docs/task-reference.md explains the rest.

    Attributes:
      config: the training flags. A subclass may declare it again, with defaults of its own.
      select_by: the validation metric that selects the best checkpoint.
      maximize: the metrics that are better when higher, besides such usual ones as accuracy.
      reported_metrics: those that `report` shows. By default, all.
      metric_needs: the library that a metric needs, where that is not always installed.
      metric_if_varied: by setting, the metric that a sweep over it selects by, in place of `select_by`.
      command: the command that trains it.
      trained_class: the class of a run's `trained` model, which serves `evaluate`, `predict` and `analyze`.
      max_loss: a training loss above this has diverged, whatever it started from.
    """

    config: TrainingConfig = dataclasses.field(default=TrainingConfig(), kw_only=True, repr=False)

    select_by: ClassVar[Any] = "loss"
    maximize: ClassVar[tuple[str, ...]] = ()
    reported_metrics: ClassVar[tuple[str, ...]] = ()
    metric_needs: ClassVar[Mapping[str, str]] = {}
    metric_if_varied: ClassVar[Mapping[str, str]] = {}
    command: ClassVar[str] = "train"
    trained_class: ClassVar[type[TrainedModel]] = TrainedModel
    max_loss: ClassVar[float] = np.inf
    _loss_in_other_units: ClassVar[tuple[str, ...]] = ()  # metrics that a paper's table can do without
    _token_noun: ClassVar[str] = "tokens"  # what `count_tokens` counts
    _may_lack_cell: ClassVar[bool] = False  # whether subclasses get --cell without asking for it

    def data(self) -> Mapping[str, Any]:
        """Splits by name: "train", "valid" and any others. Each is a pytree of arrays with the rows first."""
        raise self._lacks("data(self)")

    def init(self, key: jax.Array) -> Params:
        """The initial parameters: any pytree."""
        raise self._lacks("init(self, key)")

    def loss(self, params: Params, batch: Any, key: jax.Array | None, *_: Any, **extras: Any) -> Any:
        """One value a row, and optionally a dict of such metrics. `key` is `None` in evaluation.

        With a further parameter `state` or `carry`, it gets that too, and returns the next after the metrics.
        """
        raise self._lacks("loss(self, params, batch, key)")

    def batch_loss(
        self, params: Params, batch: Any, key: jax.Array | None, weights: Any, *_: Any, **extras: Any
    ) -> Any:
        """As `loss`, but one scalar. The rows' `weights` sum to 1."""
        return objective.weighted_rows(self, params, batch, key, weights, extras)

    def row_weights(self, batch: Any) -> Any:
        """How much each row counts in the means, such as its length. `None` is equally."""
        return None

    def predict(self, params: Params, *inputs: Any, **extras: Any) -> Any:
        """The function that `seqjax.load` gives. With a further parameter `state`, it gets that too."""
        raise self._lacks("predict(self, params, x)")

    def prepare(self, run: RunDirectory) -> Self:
        """The task with what depends on the data filled in. It comes before all else in training."""
        return self

    def default_config(self) -> TrainingConfig:
        """`config` with the length of the run, the learning rate and whatever else was left open."""
        config, epoch = self.config, self.order.steps_per_epoch if "train" in self.splits else None
        if config.epochs and not epoch:
            raise UsageError("--epochs: the data is drawn without end, so give --steps")
        batches = np.clip(_DEFAULT_EPOCHS * (epoch or 1), _MIN_DEFAULT_BATCHES, _MAX_DEFAULT_BATCHES)
        steps = config.planned_steps(epoch or 1, max(int(batches), epoch or 1))
        return config.with_defaults(steps, 0.1 if config.optimizer == "sgd" else 0.003, 10, epoch or 1)

    def batch(self, index: int) -> Any:
        """The training batch that follows `index` others. It depends only on that and `config.seed`."""
        drawn, train = self.order.batch(index)[0], self.splits["train"]
        return LazyRows(len(drawn), lambda rows: splits.take(train, drawn[rows]))

    def count_tokens(self, index: int) -> int | None:
        """The tokens in that batch, for the log's speed. With `None` it counts examples."""
        return None

    def files(self) -> Mapping[str, str | bytes]:
        """What to store in the run directory besides the weights, by name."""
        return {}

    def restore(self, run: RunDirectory) -> Self:
        """The task with its `files` read back. It takes the place of `prepare` when a run is loaded."""
        return self

    def sources(self) -> Mapping[str, Source]:
        """What identifies the data. A resume refuses other data, and a report keeps its scores apart."""
        found = {name: splits.source_of(split) for name, split in self.splits.items()}
        if type(self).batch is Task.batch or not self.takes_steps:
            return found
        # Of one seed, so that runs with others have the same data.
        method, task = f"{type(self).__name__}.batch", self._with(dataclasses.replace(self.config, seed=0))
        first, again = (splits.source_of(task._first_batch()) for _ in range(2))
        if first != again:
            raise UsageError(
                f"{method} returned two different batches for the index 0. Draw from the index and "
                "self.config.seed alone, as with np.random.default_rng([self.config.seed, index]), or no run "
                "could resume"
            )
        return found | {"drawn": first}

    def describe(self) -> Mapping[str, Any]:
        """Entries for run.json, among them "examples": the size of each split."""
        return {"examples": {name: splits.count_rows(split) for name, split in self.splits.items()}}

    def init_state(self, key: jax.Array) -> Any:
        """What the model needs that takes no gradient, such as batch statistics. `key` is that of `init`."""
        return None

    def initial_carry(self, params: Params, batch_size: int) -> Carry:
        """What each row of a batch hands to that of the next, as in truncated BPTT."""
        return None

    def warm_start(self, params: Params, state: Any) -> tuple[Params, Any]:
        """What a new run starts from, given the initial ones. By default, those of any --init_from."""
        source = self.config.init_from
        return (params, state) if source is None else self.trained_class.weights_of(self, source)

    @property
    def takes_steps(self) -> bool:
        return type(self).fit is Task.fit

    def fit(self) -> tuple[dict[str, Any], dict[str, Any] | None]:
        """In place of `init` and steps, for a model with a closed form: its parameters and state, by name."""
        raise self._lacks("fit(self)")

    def evaluate(self, params: Params, state: Any, split: Any) -> Metrics:
        """A split's figures, among them "loss". By default, the means of what `loss` gives."""
        return objective.mean_metrics(self, params, state, split)

    def predict_split(self, params: Params, state: Any, split: Any) -> Any:
        """What `predict` gives for every row, as NumPy arrays, for metrics that need a whole split."""
        return jax.tree.map(
            lambda *parts: np.concatenate(parts), *objective.predictions(self, params, state, split)
        )

    def validate(self, params: Params, state: Any, step: int) -> tuple[Any, Metrics]:
        """The state, which this may calibrate, and the figures that select a checkpoint."""
        return state, self.evaluate(params, state, self.splits["valid"])

    def text_summaries(self, params: Params, state: Any) -> Mapping[str, str]:
        """Texts by name, such as samples, for TensorBoard. One process asks for them at each validation."""
        return {}

    def selection_metric(self, metrics: Metrics) -> float:
        """What checkpoint selection and early stopping minimise."""
        if (value := metrics.get(self.select_by)) is None:
            raise UsageError(f"select_by is {self.select_by!r}; expected one of {', '.join(metrics)}")
        is_all = type(self).validate is Task.validate and type(self).score is Task.score
        if is_all and (unknown := [name for name in self.maximize if name not in metrics]):
            raise UsageError(f"maximize has {unknown[0]!r}; expected a tuple of any of {', '.join(metrics)}")
        # Such metrics often tie, so the loss breaks ties.
        return 1e-9 * metrics["loss"] - value if is_maximized(self.select_by, self.maximize) else value

    def score(self, params: Params, state: Any, run: RunDirectory) -> dict[str, Metrics]:
        """The final figures of each held-out split. It may write reports with `run.write`."""
        return {
            name: self.evaluate(params, state, each) for name, each in self.splits.items() if name != "train"
        }

    def speeds(self, params: Params, state: Any) -> Mapping[str, float]:
        """Rates by name, measured after the last step. They vary from run to run, so they are no results."""
        return {}

    @classmethod
    def comparison_basis(cls, run: ScoredRun, metric: str) -> dict[str, Any]:
        """By name, what two runs must share, besides their held-out data, for `metric` to rank them.

        If there is an entry "nominal value", they rank by their distance from it.
        """
        return {}

    def amend(self, result: dict[str, Any]) -> dict[str, Any]:
        """What `train` returns, given the contents of result.json."""
        return result

    def read(self, path: str) -> Any:
        """A file as a split, for the commands `evaluate` and `predict`. By default, .npz or .npy."""
        return read_arrays(path)

    @functools.cached_property
    def splits(self) -> Mapping[str, Any]:
        """What `data` gives, read once."""
        needed = ("train", "valid") if type(self).batch is Task.batch else ("valid",)
        with jax.ensure_compile_time_eval():  # It may first be asked for inside `init`.
            return splits.checked_splits(self.data(), f"{type(self).__name__}.data", needed)

    @functools.cached_property
    def order(self) -> TrainingBuckets:
        """The training rows of each batch, which are shuffled anew in each epoch."""
        lengths = np.ones(splits.count_rows(self.splits["train"]), int)
        return TrainingBuckets(lengths, self.config.batch_size, self.config.seed)

    @classmethod
    def _reported_settings(cls, stored: dict[str, Any]) -> dict[str, Any]:
        return stored

    @classmethod
    def _libraries(cls, settings: Mapping[str, Any]) -> list[str]:
        """The optional ones that training with these settings needs."""
        return []

    def _around_loss(
        self, own: objective.Override, params: Params, batch: Any, key: jax.Array | None, weights: Any
    ) -> tuple[Any, ...]:
        """A subclass's loss, with those of a built-in task's flags that it ignores and that can be added."""
        return own.call(batch, key, weights)

    @functools.cached_property
    def _ignored(self) -> dict[str, bool]:
        return {}

    @functools.cached_property
    def _texts(self) -> dict[Any, str]:
        return {}

    @functools.cached_property
    def _packing(self) -> Packing:
        return Packing(self)

    @functools.cached_property
    def _programs(self) -> objective.Programs:
        return objective.Programs.of(self)

    def _with(self, config: TrainingConfig) -> Self:
        """A copy that shares the data, whichever of the two reads it first."""
        copy = dataclasses.replace(self, config=config)
        vars(copy).update(
            {"splits": self.splits} if "splits" in vars(self) else {"data": lambda: self.splits}
        )
        if "order" in vars(self) and (config.batch_size, config.seed) == (
            self.config.batch_size,
            self.config.seed,
        ):
            vars(copy)["order"] = self.order
        return copy

    def _first_batch(self) -> Any:
        method = f"{type(self).__name__}.batch"
        batch = splits.checked_split(self.batch(0), method, scalars=True)
        return splits.checked_split(
            splits.take(batch, np.arange(splits.count_rows(batch))), method, scalars=True
        )

    def _lacks(self, method: str) -> UsageError:
        return UsageError(f"{type(self).__name__} has no method {method}")
