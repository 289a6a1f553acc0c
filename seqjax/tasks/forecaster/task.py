"""Training a forecaster."""

import dataclasses
import functools
import json
import logging
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.cells.base import Params
from seqjax.data.batching import TrainingBuckets
from seqjax.errors import Diverged
from seqjax.models.forecaster import Inputs
from seqjax.tasks.base import BuiltInTask
from seqjax.tasks.forecaster import data
from seqjax.tasks.forecaster.config import COMMAND, Config
from seqjax.tasks.forecaster.inference import TrainedModel
from seqjax.tasks.forecaster.linear_start import check_size, with_ridge_regression
from seqjax.tasks.forecaster.model import Model, apply, check_states, init_params, make_model
from seqjax.tasks.forecaster.preprocessor import Preprocessor
from seqjax.tasks.forecaster.scoring import Scorer
from seqjax.tasks.forecaster.splits import Split
from seqjax.training.devices import describe_machine, float64_device, in_float64
from seqjax.training.metrics import Metrics
from seqjax.training.run_directory import RunDirectory

_log = logging.getLogger(__name__)

# More would make validation slower, and hardly surer.
_MAX_VALIDATION_WINDOWS = 4096


class Batch(NamedTuple):
    inputs: Inputs
    future_targets: np.ndarray  # NaN where they are missing


@dataclasses.dataclass(frozen=True, eq=False)
class Task(BuiltInTask):
    """Continuing time series. A batch is a `Batch`. The state is the calibrated "interval_widths"."""

    config: Config = Config()
    validation: Any = dataclasses.field(default=None, kw_only=True, compare=False, repr=False)

    command, trained_class = COMMAND, TrainedModel
    reported_metrics = ("loss", "mse", "mae", "mse_original", "mae_original", "interval_width", "smape")
    read_data = staticmethod(data.read_data)

    @classmethod
    def comparison_basis(cls, run: Any, metric: str) -> dict[str, Any]:
        record, targets = run.record, sorted(json.loads(run.file("columns.json"))["targets"])
        basis = {"horizon": run.settings["horizon"], "targets": targets}
        basis["windows"] = record["windows"].get(run.split)
        if run.split not in record["data_sha256"] or not metric.endswith("_original"):
            # These place a split in the training file, and set the scale of the errors.
            rows = record["examples"]["train"], run.split == "test" and record["examples"]["valid"]
            basis |= {"training data": run.training_data, "split": rows}
        if metric in ("coverage", "interval_width"):
            basis["nominal value" if metric == "coverage" else "coverage"] = run.settings["coverage"]
        return basis | ({"season": run.settings["season"]} if metric.startswith("seasonal") else {})

    def prepare(self, run: RunDirectory) -> Self:
        """`validation` is the windows that select a checkpoint."""
        task = super().prepare(run)
        for split in task.splits.values():
            check_states(task.model, split.steps)
        valid, is_whole = (
            task.splits["valid"],
            run.pinned().get("validates_every_window") or not task.takes_steps,
        )
        return dataclasses.replace(
            task, validation=valid if is_whole else valid.thinned(_MAX_VALIDATION_WINDOWS)
        )

    def restore(self, run: RunDirectory) -> Self:
        return dataclasses.replace(self, preprocessor=Preprocessor.load(run))

    def describe(self) -> dict[str, Any]:
        return {**super().describe(), **({} if self.takes_steps else describe_machine([float64_device()]))}

    @functools.cached_property
    def order(self) -> TrainingBuckets:
        return TrainingBuckets(
            np.ones_like(self.splits["train"].origins), self.config.batch_size or 1, self.config.seed
        )

    def default_config(self) -> Config:
        config, preprocessor = self.config, self.preprocessor
        if config.linear_path:
            check_size(*config.window)
        config.check_batch(sum(config.window) * len(preprocessor.columns))
        epoch = self.order.steps_per_epoch
        config = config.with_training_defaults(epoch, len(preprocessor.targets), preprocessor.has_ids)
        _log.info(config.describe_length(epoch))
        return config

    def rows(self, rows: np.ndarray, width: int) -> Batch:
        split = self.splits["train"]
        future = split.future_targets(split.origins[rows], self.model.horizon)
        return Batch(split.steps.windows(split.origins[rows], self.config), future.astype(np.float32))

    def count_tokens(self, index: int) -> int:
        return self.order.batch_size * self.config.window[0]

    def make_model(self) -> Model:
        return make_model(self.config, self.preprocessor)

    def init(self, key: jax.Array) -> Params:
        return init_params(self.model, self.preprocessor, self.config, key)

    def init_state(self, key: jax.Array) -> Any:
        return {
            "interval_widths": jnp.full(self.model.horizon * len(self.preprocessor.targets), 2.0, jnp.float32)
        }

    def warm_start(self, params: Params, state: Any) -> tuple[Params, Any]:
        return super().warm_start(self._linear_start(params) or params, state)

    @property
    def takes_steps(self) -> bool:
        return self.config.model == "rnn"

    def fit(self) -> tuple[dict[str, Any], dict[str, Any]]:
        with in_float64():  # The filter's covariances and the least squares both need it.
            params = self.model.fit(self.splits["train"].steps.targets_by_series())
        with np.errstate(all="ignore"):
            state, metrics = self.validate(params, None, 1)
        if not math.isfinite(metrics["loss"]):
            raise Diverged(
                f"the forecasts of --model={self.config.model} grow without bound. Try a smaller --order or "
                "--horizon"
            )
        return params, state

    def predict(self, params: Params, inputs: Inputs) -> jax.Array:
        """Forecasts `[B, horizon, targets]`, standardised as the inputs are."""
        return apply(self.model, params, inputs)

    def row_weights(self, batch: Batch) -> Any:
        return jnp.sum(~jnp.isnan(batch.future_targets), (1, 2))

    def loss(self, params: Params, batch: Batch, key: jax.Array | None) -> Any:
        """The "loss" that is logged is the squared error, so that it compares with validation's."""
        found, known = (
            self.bound(params, key)(batch.inputs, deterministic=key is None),
            ~jnp.isnan(batch.future_targets),
        )
        errors, count = (
            jnp.where(known, found - jnp.nan_to_num(batch.future_targets), 0),
            self.row_weights(batch).clip(1),
        )
        mse, mae = jnp.sum(errors**2, (1, 2)) / count, jnp.sum(jnp.abs(errors), (1, 2)) / count
        return mae if self.config.loss == "mae" else mse, {"loss": mse, "mae": mae}

    def validate(self, params: Params, state: Any, step: int) -> tuple[Any, Metrics]:
        state = {
            "interval_widths": self.scorer(None).fit_widths(params, self.splits["train"], self.validation)
        }
        return state, self.scorer(state).score(params, self.validation, baselines=False, coverage=False)

    def selection_metric(self, metrics: Metrics) -> float:
        """Among many series, the few with the largest errors would decide the squared error."""
        return metrics["mae" if self.preprocessor.has_ids and self.config.loss == "mae" else "loss"]

    def evaluate(self, params: Params, state: Any, split: Split) -> Metrics:
        """Coverage is no measurement on the rows that fitted the intervals."""
        is_new = self.prepared is None or split is self.splits.get("test")
        with np.errstate(all="ignore"):
            return self.scorer(state).score(params, split, coverage=is_new)

    def score(self, params: Params, state: Any, run: RunDirectory) -> dict[str, Metrics]:
        scores = super().score(params, state, run)
        figures = (scores["valid"][name] for name in ("mse", "last_value_mse", "seasonal_naive_mse"))
        _log.info(
            "Validation mse: %.4g. Repeating the last value gives %.4g, and the last season %.4g.", *figures
        )
        if self.takes_steps and (start := self._linear_start(params)):
            for split, metrics in scores.items():
                linear = self.scorer(state).score(start, self.splits[split], baselines=False)
                metrics |= {f"linear_start_{name}": linear[name] for name in ("mse", "mae")}
            _log.info("The linear start gives %.4g.", scores["valid"]["linear_start_mse"])
        return scores

    def scorer(self, state: Any) -> Scorer:
        return Scorer(self.config, self.preprocessor, self.model, state)

    def _linear_start(self, params: Params) -> Params | None:
        if self.config.init_from or not self.config.linear_path:
            return None
        return with_ridge_regression(params, self.model, self.splits["train"], self.config)
