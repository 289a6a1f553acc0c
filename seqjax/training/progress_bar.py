"""Progress on standard error: a bar on a terminal, and plain lines in a log."""

import contextlib
import contextvars
import datetime
import logging
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

_log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 30
_label = contextvars.ContextVar("label", default="")


@contextlib.contextmanager
def labelled(label: str) -> Iterator[None]:
    """Names the run on its bar, where it is one of several."""
    token = _label.set(label)
    try:
        yield
    finally:
        _label.reset(token)


@contextlib.contextmanager
def show_progress(
    first_step: int, steps: int, shown: Sequence[str], tokens: str = "tokens"
) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yields a function to call with each logged row. It shows those validation metrics."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    on_terminal = sys.stderr.isatty()
    columns = BarColumn(bar_width=20), MofNCompleteColumn(), TextColumn("{task.description}")
    label = [TextColumn(_label.get())] if _label.get() else []
    bar = Progress(
        *label,
        *columns,
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=2,
    )
    line = bar.add_task("compiling", total=steps, completed=first_step)
    # The pace is taken from the first row on, which leaves compiling out.
    first_row: tuple[int, float] | None = None
    last_line = time.monotonic()

    def show(row: dict[str, Any]) -> None:
        nonlocal first_row, last_line
        step, now = row["step"], time.monotonic()
        unit = "tokens" if "tokens_per_second" in row else "examples"
        speed = f"{row[f'{unit}_per_second']:,.0f} {tokens if unit == 'tokens' else unit}/s"
        figures = f"loss {row['loss']:.4f}  {speed}"
        if first_row is None:
            first_row = step, now
        elif step < steps:
            left = (steps - step) * (now - first_row[1]) / (step - first_row[0])
            figures += f"  {datetime.timedelta(seconds=round(left))} left"
        bar.update(line, completed=step, description=figures)
        if "valid_loss" in row:
            scores = (
                f"{name} {np.float64(row[f'valid_{name}']):.4f}"
                for name in dict.fromkeys(shown)
                if f"valid_{name}" in row
            )
            figures += f"  validation {', '.join(scores)}"
        elif on_terminal or now - last_line < _SECONDS_BETWEEN_LINES:
            return
        _log.info("step %d/%d  %s", step, steps, figures)
        last_line = now

    with bar if on_terminal else contextlib.nullcontext():
        yield show
