"""Training batches of rows of many lengths."""

import jax
import numpy as np

from seqjax.memory import check_fits
from seqjax.training.config import TrainingConfig


def check_batch(config: TrainingConfig, width: int, vectors: np.ndarray | None) -> None:
    """Refuses what no memory would hold. Each step of a batch is given a row of `vectors`, on the host."""
    config.check_batch(width)
    if vectors is not None:
        size = config.batch_size * width * vectors[:1].nbytes
        check_fits(size, f"the vectors of a batch of {width:,} steps", "--batch_size or --max_length")


def own_rows(drawn: np.ndarray, rows: np.ndarray, config: TrainingConfig) -> np.ndarray:
    """Those of a batch that are asked for. A small batch is filled up only for several devices."""
    if len(drawn) < config.batch_size and jax.device_count(config.platform) == 1:
        rows = rows[: len(drawn)]
    return drawn[rows % len(drawn)]
