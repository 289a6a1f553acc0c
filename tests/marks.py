"""Marks for single cases of a test."""

import os

import pandas as pd
import pytest

from seqjax.benchmark import offline

needs_pandas_3 = pytest.mark.skipif(pd.__version__ < "3", reason="its dates end in 2262")
# Where SEQJAX_REQUIRE_GPU_COMPILER is set, as in .ci/run, such a test runs anyway and so fails.
needs_gpu_compiler = pytest.mark.skipif(
    offline.missing() is not None and not os.environ.get("SEQJAX_REQUIRE_GPU_COMPILER"),
    reason=f"cannot compile for a GPU: {offline.missing()}",
)


def slow_but(cases, *quick):
    """For a property that many cases share: the quick tests check it on those named, or else on the first."""
    quick = quick or list(cases)[:1]
    assert all(each in cases for each in quick)
    return [pytest.param(each, marks=() if each in quick else pytest.mark.slow) for each in cases]
