import pytest

from seqjax.kernels import tuning


@pytest.fixture
def short_turns(monkeypatch):
    """For a test that counts no launches. Each copy of a step takes time to compile."""
    monkeypatch.setattr(tuning, "most_unrolled_steps", lambda: 2)
