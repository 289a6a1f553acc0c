"""Attention's window, which by default just covers a run's longest sequence."""

import dataclasses
from collections.abc import Sequence

from seqjax.layers import Attention
from seqjax.models.named_cells import listed_cells
from seqjax.tasks.memory.config import Config


def with_window(config: Config, steps: int) -> Config:
    """Unless the options give one, or there is no attention."""
    if "attention" not in listed_cells(config.cell) or any(map(_is_window, config.cell_options)):
        return config
    option = f"{'attention.' * (config.cell != 'attention')}window={steps}"
    return dataclasses.replace(config, cell_options=(*config.cell_options, option))


def without_window(options: Sequence[str], steps: int) -> tuple[str, ...]:
    """Leaves out one that hides none of `steps`."""
    sizes = {option: option.partition("=")[2].strip() for option in options if _is_window(option)}
    return tuple(x for x in options if not (sizes.get(x, "").isdecimal() and int(sizes[x]) >= steps))


def shortest_window(config: Config) -> int | None:
    return min((each.window for each in config.make_pattern() if isinstance(each, Attention)), default=None)


def _is_window(option: str) -> bool:
    return option.partition("=")[0].strip() in ("window", "attention.window")
