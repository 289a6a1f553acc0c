"""The settings of a forecaster's run, and the defaults that are chosen from the data."""

import dataclasses
from typing import Self

from seqjax.data.datasets.sequence_sets import SERIES_SETS
from seqjax.data.io.row_settings import TableFormat
from seqjax.data.series.schema import TimeFormat
from seqjax.data.series.season import MAX_STEPS
from seqjax.errors import UsageError
from seqjax.models.config import CELL_HELP, MAX_WIDTH
from seqjax.settings import Section, as_flag, setting
from seqjax.tasks.base import DataConfig, data_setting, dataset_setting

COMMAND = "train_forecaster"

_MAX_STATES = 64
_MAX_DEFAULT_LOOKBACK = 512
_MAX_DEFAULT_PATCHES = 24
_MANY_WINDOWS, _RATE_OF_LARGE_BATCHES = 10_000, 0.003
_RNN_SETTINGS = (
    *("normalization", "rescale", "patch_length", "decoding", "linear_path", "mix_targets", "embedding_size"),
    *("cell", "cell_options", "block", "mlp_expansion", "num_layers", "dropout", "loss", "future_covariates"),
    *("steps", "epochs", "learning_rate", "init_from"),
    *("freeze", "learning_rate_factors", "weight_decay_overrides", "chunk_size"),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(DataConfig, TableFormat, TimeFormat):
    train: tuple[str, ...] = data_setting(
        "A table with a row for each time and a column for each series, or many series by --id_column.",
        excludes=("dataset",),
    )
    valid: tuple[str, ...] = data_setting("A table to validate on. Default: as --split says.")
    dataset: str | None = dataset_setting(SERIES_SETS)
    split: tuple[float, ...] = setting(
        (),
        "TRAIN,VALID,TEST as row counts or fractions, oldest first. Default: the last tenth validates.",
        at_least=0,
    )
    target_columns: tuple[str, ...] = setting(
        (),
        "The series to forecast, for which the other columns are covariates. Default: all that hold numbers.",
    )
    category_columns: tuple[str, ...] = setting(
        (), "Covariates to treat as categorical, though they hold numbers."
    )
    future_covariates: tuple[str, ...] = setting(
        (),
        "Covariates that are known in advance, such as holidays and prices. The model sees them over the "
        "horizon too.",
    )
    log_transform: bool | None = setting(
        None,
        "Model the logarithm of each target that is positive in training. Default: with --id_column, "
        "if that makes their changes more alike.",
    )
    clip_at_zero: bool | None = setting(
        None,
        "Stop forecasts and lower bounds at 0, for each target that is never negative in training. "
        "Default: with --id_column, or if the target looks like a count or an amount.",
    )

    horizon: int | None = setting(
        None,
        "Forecast horizon, in steps. Default: a season, or else 12.",
        at_least=1,
        at_most=MAX_STEPS,
        section=Section.FORECAST,
    )
    lookback: int | None = setting(
        None,
        "Look-back window (context length), in steps. Default: chosen from the horizon, the season and the "
        "data.",
        at_least=1,
        at_most=MAX_STEPS,
    )
    season: int | None = setting(
        None,
        "Seasonal period, in steps; 1 for none. Default: by the dates, or else by autocorrelation.",
        at_least=1,
        at_most=MAX_STEPS,
    )
    coverage: float = setting(
        0.9, "Nominal coverage of the conformal prediction intervals.", above=0, below=1
    )

    batch_size: int | None = setting(  # type: ignore[assignment]
        None,
        "Windows in each batch. Default: 32, or 128 if --id_column gives many windows.",
        at_least=1,
        at_most=2**20,
        section=Section.TRAINING,
    )

    model: str = setting(
        "rnn",
        "An RNN, AR(p), simple exponential smoothing, or a linear Gaussian state-space model with a Kalman "
        "filter.",
        choices=("rnn", "ar", "ses", "kalman"),
        section=Section.MODEL,
    )
    order: int | None = setting(None, "The p of --model=ar. Default: --lookback.", at_least=1, at_most=4096)
    cell: str = setting("gru", CELL_HELP)
    hidden_size: int | None = setting(  # type: ignore[assignment]
        None,
        "Units in each recurrent layer, or kalman's states. Default: 128, or enough for the season.",
        at_least=1,
        at_most=MAX_WIDTH,
    )
    embedding_size: int = setting(64, "Dimension of each patch's embedding.", at_least=1, at_most=MAX_WIDTH)
    patch_length: int | None = setting(
        None,
        f"Patch length: time steps in each input to the RNN. Default: for at most {_MAX_DEFAULT_PATCHES} "
        "patches.",
        at_least=1,
        at_most=MAX_STEPS,
    )
    normalization: str = setting(
        "last",
        "Instance normalisation: subtract each window's last value or mean, and add it back to the forecast.",
        choices=("last", "mean", "none"),
    )
    rescale: bool = setting(
        False, "Also divide each window by its standard deviation, and scale the forecast back, as in RevIN."
    )
    decoding: str = setting(
        "direct",
        "direct multi-step forecasting, or stepwise: autoregressive, a patch at a time.",
        choices=("direct", "stepwise"),
    )
    linear_path: bool = setting(
        True, "Linear skip connection: add a linear map of the window to the network's forecast."
    )
    mix_targets: bool = setting(
        False,
        "Channel mixing: each target's forecast also sees the other targets. Otherwise the model is "
        "channel-independent.",
    )
    dropout: float = setting(
        0.3, "Dropout after each recurrent layer.", at_least=0, below=1, section=Section.LOSS
    )
    loss: str | None = setting(
        None,
        "The training loss: mean squared or mean absolute error. Default: mse, or mae with --id_column.",
        choices=("mse", "mae"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for flag in ("train", "valid", "test"):
            if len(getattr(self, flag)) > 1:
                raise UsageError(f"--{flag} names {len(getattr(self, flag))} files; expected one table")
        counts = sum(self.split) > 1 + 1e-9
        if self.split and (
            len(self.split) not in (2, 3) or (counts and any(part % 1 for part in self.split))
        ):
            raise UsageError(
                f"{self.split_flag}: expected TRAIN,VALID,TEST as whole numbers of rows, "
                "or as fractions that add up to at most 1"
            )
        if self.order and self.lookback and self.order > self.lookback and self.model == "ar":
            raise UsageError(f"--order={self.order} is more than --lookback={self.lookback}")
        if self.model == "kalman" and (self.hidden_size or 0) > _MAX_STATES:
            raise UsageError(
                f"--hidden_size={self.hidden_size}: --model=kalman takes at most {_MAX_STATES} states"
            )

    def check_layers(self) -> None:
        super().check_layers()
        if self.decoding == "stepwise":
            self.check_causal("--decoding=stepwise")

    @property
    def split_flag(self) -> str:
        return as_flag("split", [f"{part:.12g}" for part in self.split])

    @property
    def window(self) -> tuple[int, int]:
        """The look-back and the horizon, once they are chosen."""
        assert self.lookback and self.horizon
        return self.lookback, self.horizon

    def without_unused_settings(self) -> Self:
        # A classic model's stored settings name the loss that it is fitted by.
        config = dataclasses.replace(self, loss=None) if self.model != "rnn" and self.loss == "mse" else self
        config = config.only_with("model", ("rnn",), *_RNN_SETTINGS).only_with("model", ("ar",), "order")
        return config.only_with("model", ("rnn", "kalman"), "hidden_size")

    def with_series_defaults(self, has_ids: bool, takes_logs: bool) -> Self:
        """Among many series, a few with large errors would outweigh the rest in a squared loss."""
        loss = "mae" if has_ids and self.model == "rnn" else "mse"
        return self.or_else(loss=loss, log_transform=takes_logs if has_ids else None)

    def with_window_defaults(self, season: int, training_steps: int, held_out_steps: int) -> Self:
        """docs/forecasting.md gives the rules."""
        horizon = self.horizon or max(
            1, min(season if season > 1 else 12, held_out_steps, training_steps // 4)
        )
        wanted = max(min(max(8 * horizon, 4 * season, 48), _MAX_DEFAULT_LOOKBACK), min(horizon, 4096))
        lookback = max(1, min(wanted, training_steps // 4))
        lookback = self.lookback or max(
            lookback - (lookback % season if lookback > season else 0), self.order or 1
        )
        config = self.or_else(season=season, horizon=horizon, lookback=lookback)
        if self.model == "rnn":
            min_patch = -(-lookback // _MAX_DEFAULT_PATCHES)
            fitting = (n for n in range(min_patch, 2 * min_patch) if season % n == 0 or n % season == 0)
            return config.or_else(hidden_size=128, patch_length=next(fitting, min_patch))
        states = 5 + 2 * min(season // 2, 5) if self.model == "kalman" else None
        return config.or_else(hidden_size=states, order=min(lookback, 4096) if self.model == "ar" else None)

    def with_batch_defaults(self, has_ids: bool, windows: int) -> Self:
        """Batches that mix many series are noisy. Larger ones allow a higher rate."""
        is_large = has_ids and self.model == "rnn" and windows >= _MANY_WINDOWS
        rate = _RATE_OF_LARGE_BATCHES if is_large and self.optimizer != "sgd" else None
        return self.or_else(batch_size=128 if is_large else 32, learning_rate=rate)

    def with_training_defaults(self, batches_per_epoch: int, targets: int, has_ids: bool) -> Self:
        assert self.lookback and self.patch_length
        width = targets * -(-self.lookback // self.patch_length)
        passes = 3 if has_ids else 1  # Many series take longer to overfit.
        batches = self.default_batches(
            batches_per_epoch, width, epochs=4 * passes, min_batches=1000, tokens=12_000_000 * passes
        )
        rate = 0.1 if self.optimizer == "sgd" else 0.001
        return self.with_defaults(self.planned_steps(batches_per_epoch, batches), rate, 20, batches_per_epoch)
