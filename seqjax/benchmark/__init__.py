"""Timing recurrent layers and training steps beside other libraries, in one run."""

from seqjax.benchmark.config import Config
from seqjax.benchmark.measure import run

__all__ = ["Config", "run"]
