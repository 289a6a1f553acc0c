"""Training a forecaster."""

import dataclasses
import functools
import logging
import math
import os
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.cells.base import Carry, Params
from seqjax.data.batching import TrainingBuckets
from seqjax.errors import Diverged
from seqjax.models.forecaster import Forecaster, Inputs
from seqjax.models.padding import mean_of_rows
from seqjax.tasks.forecaster import trained
from seqjax.tasks.forecaster.config import COMMAND, Config
from seqjax.tasks.forecaster.linear_start import check_size, with_ridge_regression
from seqjax.tasks.forecaster.model import Classic, check_states, init_params, make_model
from seqjax.tasks.forecaster.preparation import Data, prepare
from seqjax.tasks.forecaster.scoring import Scorer
from seqjax.tasks.forecaster.splits import Split
from seqjax.tasks.preflight import open_run
from seqjax.training import run as runs
from seqjax.training.devices import float64_device, in_float64
from seqjax.training.run_directory import RunDirectory
from seqjax.training.task import Metrics, Source

_log = logging.getLogger(__name__)

# More would make validation slower, and hardly surer.
_MAX_VALIDATION_WINDOWS = 4096


class Batch(NamedTuple):
    inputs: Inputs
    future_targets: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class ForecasterTask:
    config: Config
    model: Forecaster
    data: Data
    order: TrainingBuckets
    validation: Split  # the windows that select a checkpoint
    command: str = COMMAND

    @property
    def sources(self) -> dict[str, Source]:
        return self.data.sources

    def describe_data(self) -> dict[str, Any]:
        return self.data.describe_data()

    def assets(self) -> dict[str, str | bytes]:
        return self.data.assets()

    def init(self, key: jax.Array) -> tuple[Params, Carry]:
        return init_params(self.model, self.data.preprocessor, self.config, key), ()

    def starting_params(self, initial: Params) -> Params:
        if self.config.init_from:
            return trained.load(self.config.init_from).params
        return self._linear_start(initial) or initial

    def batch(self, index: int, rows: np.ndarray) -> Batch:
        split, horizon = self.data.splits["train"], self.model.horizon
        origins = split.origins[self.order.batch(index)[0][rows]]
        return Batch(
            split.steps.windows(origins, self.config),
            split.future_targets(origins, horizon).astype(np.float32),
        )

    def count_tokens(self, index: int) -> int:
        return self.order.batch_size * self.config.window[0]

    def loss(self, params: Params, carry: Carry, batch: Batch, key: jax.Array) -> tuple[jax.Array, Carry]:
        found = self.model.bind({"params": params}, rngs={"dropout": key})(batch.inputs, deterministic=False)
        known, rows = ~jnp.isnan(batch.future_targets), self.order.batch_size
        errors = jnp.where(known, found - jnp.nan_to_num(batch.future_targets), 0)
        losses = errors**2
        if self.config.loss == "mae":  # In the gradient alone, so that the value compares with validation's.
            losses = jnp.abs(errors) + jax.lax.stop_gradient(losses - jnp.abs(errors))
        return mean_of_rows(losses, rows) / mean_of_rows(known.astype(losses.dtype), rows), carry

    def validate(self, params: Params) -> tuple[Params, Metrics]:
        scorer = Scorer(self.config, self.data.preprocessor, self.model)
        widths = scorer.fit_widths(params, self.data.splits["train"], self.validation)
        params = params | {"interval_widths": jnp.asarray(widths)}
        return params, scorer.score(params, self.validation, baselines=False, coverage=False)

    def selection_metric(self, metrics: Metrics) -> float:
        """Among many series, the few with the largest errors would decide the squared error."""
        return metrics["mae" if self.data.preprocessor.has_ids and self.config.loss == "mae" else "loss"]

    def score(self, params: Params, run: RunDirectory) -> dict[str, Metrics]:
        scorer = Scorer(self.config, self.data.preprocessor, self.model)
        scores = _final_scores(scorer, params, self.data)
        if start := self._linear_start(params):
            for split, metrics in scores.items():
                linear = scorer.score(start, self.data.splits[split], baselines=False)
                metrics |= {f"linear_start_{name}": linear[name] for name in ("mse", "mae")}
            _log.info("The linear start gives %.4g.", scores["valid"]["linear_start_mse"])
        return scores

    def _linear_start(self, params: Params) -> Params | None:
        if self.config.init_from or not self.config.linear_path:
            return None
        return with_ridge_regression(params, self.model, self.data.splits["train"], self.config)


def train(
    config: Config, workdir: str | os.PathLike[str] | None = None, *, on_log: runs.OnLog = None
) -> dict[str, Any]:
    """Trains a forecaster in `workdir`, or resumes the run there, and returns its result."""
    run = open_run(config, workdir, COMMAND)
    data, config = prepare(config, run)
    model = make_model(config, data.preprocessor)
    if not isinstance(model, Forecaster):
        for split in data.splits.values():
            check_states(model, split.steps)
        return runs.fit_closed_form(
            data, config, run, functools.partial(_fit, model, data, config), float64_device()
        )
    if config.linear_path:
        check_size(*config.window)
    config.check_batch(sum(config.window) * len(data.preprocessor.columns))
    assert config.batch_size
    order = TrainingBuckets(np.ones_like(data.splits["train"].origins), config.batch_size, config.seed)
    config = config.with_training_defaults(
        order.steps_per_epoch, len(data.preprocessor.targets), data.preprocessor.has_ids
    )
    _log.info(config.describe_length(order.steps_per_epoch))
    valid = data.splits["valid"]
    valid = valid if run.pinned().get("validates_every_window") else valid.thinned(_MAX_VALIDATION_WINDOWS)
    task = ForecasterTask(config, model, data, order, valid)
    return runs.train(task, config, run, task.starting_params, on_log)


def _fit(model: Classic, data: Data, config: Config) -> tuple[Params, dict[str, Metrics]]:
    scorer, train = Scorer(config, data.preprocessor, model), data.splits["train"]
    with in_float64():  # The filter's covariances and the least squares both need it.
        params = model.fit(train.steps.targets_by_series())
    with np.errstate(all="ignore"):
        params["interval_widths"] = scorer.fit_widths(params, train, data.splits["valid"])
        scores = {
            "train": scorer.score(params, train, baselines=False, coverage=False),
            **_final_scores(scorer, params, data),
        }
    if not math.isfinite(scores["valid"]["loss"]):
        raise Diverged(
            f"the forecasts of --model={config.model} grow without bound. Try a smaller --order or --horizon"
        )
    return params, scores


def _final_scores(scorer: Scorer, params: Params, data: Data) -> dict[str, Metrics]:
    scores = {
        name: scorer.score(params, split, coverage=name == "test")
        for name, split in data.splits.items()
        if name != "train"
    }
    figures = (scores["valid"][name] for name in ("mse", "last_value_mse", "seasonal_naive_mse"))
    _log.info(
        "Validation mse: %.4g. Repeating the last value gives %.4g, and the last season %.4g.", *figures
    )
    return scores
