"""Training a forecaster."""

import dataclasses
import functools
import json
import logging
import math
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from seqjax.cells.base import Params
from seqjax.data.batching import LazyRows, TrainingBuckets
from seqjax.errors import Diverged, UsageError, described
from seqjax.models import linear_start
from seqjax.models.autoregression import Autoregression
from seqjax.models.filters import Smoothing, StateSpace
from seqjax.models.forecaster import Forecaster, Inputs
from seqjax.tasks.base import BuiltInTask
from seqjax.tasks.forecaster import data, scoring
from seqjax.tasks.forecaster.config import COMMAND, Config
from seqjax.tasks.forecaster.inference import TrainedModel
from seqjax.tasks.forecaster.preprocessor import Preprocessor
from seqjax.tasks.forecaster.windows import Batch, Split
from seqjax.training.devices import describe_machine, float64_device, in_float64
from seqjax.training.metrics import Metrics
from seqjax.training.run_directory import RunDirectory

_log = logging.getLogger(__name__)

# More would make validation slower, and hardly surer.
_MAX_VALIDATION_WINDOWS = 4096


@dataclasses.dataclass(frozen=True, eq=False)
class Task(BuiltInTask):
    """Continuing time series. The state is the calibrated "interval_widths".

    A batch has `inputs`, which are `models.forecaster.Inputs`, and `future_targets` `[B, horizon, targets]`.
    Both are standardised, with NaN for what is missing. A subclass's loss also selects the best checkpoint.

    Another `make_model` gives a Linen module, whose `__call__(inputs, deterministic)` gives forecasts like
    `future_targets`. Only a `Forecaster` has the linear start.
    """

    config: Config = Config()
    validation: Any = dataclasses.field(default=None, kw_only=True, compare=False, repr=False)

    command, trained_class = COMMAND, TrainedModel
    reported_metrics = ("loss", "mse", "mae", "mse_original", "mae_original", "interval_width", "smape")
    read_data = staticmethod(data.read_data)
    _token_noun = "time steps"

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
        if isinstance(task.model, nn.Module) != task.takes_steps:
            expected = "a Linen module" if task.takes_steps else "a model that is fitted without steps"
            raise UsageError(
                f"{type(self).__name__}.make_model returned {described(task.model)}; with "
                f"--model={task.config.model}, expected {expected}"
            )
        for split in task.splits.values():
            scoring.check_states(task.model, split.steps)
        valid = task.splits["valid"]
        if task.takes_steps and not run.pinned().get("validates_every_window"):
            valid = valid.thinned(_MAX_VALIDATION_WINDOWS)
        return dataclasses.replace(task, validation=valid)

    def restore(self, run: RunDirectory) -> Self:
        return dataclasses.replace(self, preprocessor=Preprocessor.load(run))

    def describe(self) -> dict[str, Any]:
        machine = {} if self.takes_steps else describe_machine([float64_device()])
        return {**super().describe(), "select_by": self.select_by, **machine}

    @functools.cached_property
    def order(self) -> TrainingBuckets:
        return TrainingBuckets(
            np.ones_like(self.splits["train"].origins), self.config.batch_size or 1, self.config.seed
        )

    def default_config(self) -> Config:
        config, preprocessor = self.config, self.preprocessor
        if getattr(self.model, "linear_path", False):
            linear_start.check_size(*config.window)
        config.check_batch(sum(config.window) * len(preprocessor.columns))
        epoch = self.order.steps_per_epoch
        config = config.with_training_defaults(epoch, len(preprocessor.targets), preprocessor.has_ids)
        _log.info(config.describe_length(epoch))
        return config

    def rows(self, rows: np.ndarray, width: int) -> Batch:
        return self.splits["train"].batch(rows, self.config)

    def count_tokens(self, index: int) -> int:
        return self.order.batch_size * self.config.window[0]

    def make_model(self) -> Any:
        config, preprocessor = self.config, self.preprocessor
        assert config.horizon and config.season
        if config.model == "ses":
            return Smoothing(config.horizon)
        if config.model == "ar":
            assert config.order
            return Autoregression(config.order, config.horizon)
        if config.model == "kalman":
            assert config.hidden_size
            return StateSpace(config.hidden_size, config.horizon, config.season)
        assert config.patch_length
        counts = {name: len(known) for name, known in preprocessor.categories.items()}
        return Forecaster(
            stack=config.make_stack(config.make_cells(), config.dropout),
            horizon=config.horizon,
            patch_length=config.patch_length,
            embedding_size=config.embedding_size,
            normalization=config.normalization,
            rescale=config.rescale,
            stepwise=config.decoding == "stepwise",
            linear_path=config.linear_path,
            mix_targets=config.mix_targets,
            category_counts=tuple(counts[name] for name in counts if name not in preprocessor.future),
            future_category_counts=tuple(counts[name] for name in counts if name in preprocessor.future),
            dropout=config.dropout,
            implementation=config.implementation,
            dtype=config.dtype,
        )

    def init(self, key: jax.Array) -> Params:
        inputs = self.preprocessor.blank_inputs(*self.config.window)
        found, variables = self.model.init_with_output(key, inputs, deterministic=True)
        method, expected = (
            f"{type(self).__name__}.make_model",
            (self.config.window[1], inputs.targets.shape[2]),
        )
        if getattr(found, "shape", None) != (1, *expected):
            raise UsageError(
                f"the model of {method} returned {described(found)}; expected [B, horizon, targets], of "
                f"shape {(1, *expected)}"
            )
        return variables["params"]

    def init_state(self, key: jax.Array) -> Any:
        count = self.config.window[1] * len(self.preprocessor.targets)
        return {"interval_widths": jnp.full(count, 2.0, jnp.float32)}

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
        if self.takes_steps:
            return self.bound(params)(inputs, deterministic=True)
        model, params = self.model, jax.tree.map(jnp.asarray, params)
        return model.forecast(params, model.states(params, jnp.asarray(inputs.targets))[:, -model.memory :])

    @functools.cached_property
    def compiled(self) -> Any:
        """`predict`, as `map_batches` takes it."""
        return jax.jit(lambda _, params, inputs: self.predict(params, inputs))

    def row_weights(self, batch: Batch) -> Any:
        return jnp.sum(~jnp.isnan(batch.future_targets), (1, 2))

    def loss(self, params: Params, batch: Batch, key: jax.Array | None) -> Any:
        """The "loss" that is logged is the squared error, so that it compares with validation's."""
        found = self.bound(params, key)(batch.inputs, deterministic=key is None)
        errors = jnp.where(jnp.isnan(batch.future_targets), 0, found - jnp.nan_to_num(batch.future_targets))
        count = jnp.sum(~jnp.isnan(batch.future_targets), (1, 2)).clip(1)
        mse = jnp.sum(errors**2, (1, 2)) / count
        if self.config.loss != "mae":
            return mse, {}
        mae = jnp.sum(jnp.abs(errors), (1, 2)) / count
        return mae, {"loss": mse, "mae": mae}

    def validate(self, params: Params, state: Any, step: int) -> tuple[Any, Metrics]:
        state = {"interval_widths": scoring.fit_widths(self, params, self.splits["train"], self.validation)}
        return state, self._metrics(params, state, self.validation)

    @property
    def select_by(self) -> str:
        """Among many series, the few with the largest errors would decide the squared error."""
        if self.preprocessor is None:
            return ""  # The data decides.
        by_mae = not self.takes_steps or (self.config.loss == "mae" and not self._has_own_loss)
        return "mae" if self.preprocessor.has_ids and by_mae else "loss"

    def evaluate(self, params: Params, state: Any, split: Split) -> Metrics:
        """Coverage is no measurement on the rows that fitted the intervals."""
        is_new = self.prepared is None or split is self.splits.get("test")
        with np.errstate(all="ignore"):
            return self._metrics(params, state, split, baselines=True, coverage=is_new)

    def score(self, params: Params, state: Any, run: RunDirectory) -> dict[str, Metrics]:
        scores = super().score(params, state, run)
        figures = (scores["valid"][name] for name in ("mse", "last_value_mse", "seasonal_naive_mse"))
        _log.info(
            "Validation mse: %.4g. Repeating the last value gives %.4g, and the last season %.4g.", *figures
        )
        if start := self._linear_start(params):
            for split, metrics in scores.items():
                linear = scoring.score(self, start, state, self.splits[split])
                metrics |= {f"linear_start_{name}": linear[name] for name in ("mse", "mae")}
            _log.info("The linear start gives %.4g.", scores["valid"]["linear_start_mse"])
        return scores

    @property
    def _has_own_loss(self) -> bool:
        return self.takes_steps and (type(self).loss, type(self).batch_loss) != (Task.loss, Task.batch_loss)

    def _metrics(self, params: Params, state: Any, split: Split, **options: bool) -> Metrics:
        """A subclass's loss replaces "loss". By the squared error, the linear start would often beat it."""
        metrics = scoring.score(self, params, state, split, **options)
        if not self._has_own_loss:
            return metrics
        windows = LazyRows(len(split.origins), lambda rows: split.batch(rows, self.config))
        own = super().evaluate(params, state, windows)
        return {**own, **metrics, "loss": own["loss"]}

    def _linear_start(self, params: Params) -> Params | None:
        config, train = self.config, self.splits["train"]
        if config.init_from or not (isinstance(self.model, Forecaster) and "linear" in params):
            return None
        limit = linear_start.most_windows(sum(config.window), len(self.preprocessor.columns))
        origins = train.thinned(limit).origins
        windows = train.steps.windows(origins, config), train.future_targets(origins, config.window[1])
        return linear_start.with_ridge_regression(params, self.model, *windows, config.season or 1)
