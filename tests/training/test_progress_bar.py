"""The time left, by a clock that only the test moves."""

import io
import logging
import types

import pytest

from seqjax.training import progress_bar


@pytest.fixture
def show(monkeypatch):
    """Logs these steps of 1,000, each at its second."""
    clock = types.SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(progress_bar, "time", clock)

    def show(seconds):
        with progress_bar.show_progress(0, 1000, ["loss"]) as report:
            for step, second in seconds.items():
                clock.now = second
                report({"step": step, "loss": 2.0, "tokens_per_second": 1234})

    return show


def test_a_log_has_a_line_each_half_minute_and_the_time_left_leaves_compiling_out(show, caplog):
    with caplog.at_level(logging.INFO, "seqjax"):
        show({100: 500, 110: 505, 200: 550, 1000: 950})
    assert caplog.messages == [
        "step 100/1000  loss 2.0000  1,234 tokens/s",
        "step 200/1000  loss 2.0000  1,234 tokens/s  0:06:40 left",
        "step 1000/1000  loss 2.0000  1,234 tokens/s",
    ]


def test_a_terminal_has_the_time_left_on_its_bar_and_no_lines(show, caplog, monkeypatch):
    monkeypatch.setattr(
        "sys.stderr", terminal := type("Terminal", (io.StringIO,), {"isatty": lambda _: True})()
    )
    monkeypatch.setattr("os.environ", {"TERM": "xterm", "COLUMNS": "100"})
    with caplog.at_level(logging.INFO, "seqjax"):
        show({100: 500, 200: 550})
    assert "0:06:40 left" in terminal.getvalue() and not caplog.messages
