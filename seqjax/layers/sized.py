"""What the layers that `--cell` names share with a cell: a width that is their first field."""

import dataclasses

from seqjax.cells.layer import Layer
from seqjax.cells.shapes import check_size


@dataclasses.dataclass(frozen=True)
class SizedLayer(Layer):
    """A layer with `hidden_size` outputs, which draws no random numbers."""

    hidden_size: int

    is_stochastic = False

    @property
    def output_size(self) -> int:
        return self.hidden_size

    def check_sizes(self, *options: str) -> None:
        """`hidden_size` and these are positive integers, unless one is left at a default of `None`."""
        for name in ("hidden_size", *options):
            if (size := getattr(self, name)) is not self.__dataclass_fields__[name].default:
                check_size(name, size)
