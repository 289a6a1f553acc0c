"""Marks for single cases of a test."""

import pytest


def case(*values, slow, **options):
    return pytest.param(*values, marks=[pytest.mark.slow] * slow, **options)


def slow_but(cases, *quick):
    """For a property that many cases share: the quick tests check it on those named."""
    assert set(quick) <= set(cases)
    return [case(each, slow=each not in quick) for each in cases]
