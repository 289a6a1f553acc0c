"""Marks for single cases of a test."""

import pandas as pd
import pytest

needs_pandas_3 = pytest.mark.skipif(pd.__version__ < "3", reason="its dates end in 2262")


def slow_but(cases, *quick):
    """For a property that many cases share: the quick tests check it on those named, or else on the first."""
    quick = quick or list(cases)[:1]
    assert all(each in cases for each in quick)
    return [pytest.param(each, marks=() if each in quick else pytest.mark.slow) for each in cases]
