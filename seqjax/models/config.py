"""The settings that describe a stack of recurrent layers, and any model's precision."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

from seqjax.cells import BY_NAME, GRU, LSTM, Cell, Elman
from seqjax.errors import UsageError
from seqjax.kernels.dispatch import IMPLEMENTATIONS
from seqjax.layers import Layer, Stack
from seqjax.models import imports, named_cells, trust
from seqjax.models.cell_checks import abstract_arguments, check_takes_and_gives_arrays
from seqjax.models.cell_outputs import Outputs, agree, cell_outputs
from seqjax.plan import which_implementation
from seqjax.settings import Section, Settings, setting

MAX_WIDTH = 16_384
CELL_HELP = f"The recurrent cell: {', '.join(BY_NAME)}, or your own as module:Class."
LAYER_SETTINGS = ("cell", "cell_options", "hidden_size", "last_hidden_size", "num_layers", "residual")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrecisionConfig(Settings):
    dtype: str = setting(
        "float32",
        "Mixed precision: the dtype of the operands of the model's matmuls, forward and backward. Sums, "
        "parameters, carry and loss stay float32.",
        choices=("float32", "bfloat16"),
        section=Section.DEVICES,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecurrentConfig(PrecisionConfig):
    cell: Any = setting("lstm", CELL_HELP, section=Section.MODEL)
    cell_folder: str | None = setting(
        None,
        "Where to look first for the module of --cell. Default: the current directory, then Python's path.",
        is_path=True,
        defines_result=False,
    )
    cell_options: tuple[str, ...] = setting(
        (), "The cell's options as name=value,...: activation=relu, reset_after=true, forget_bias=0."
    )
    hidden_size: int = setting(256, "Units in each recurrent layer.", at_least=1, at_most=MAX_WIDTH)
    last_hidden_size: int | None = setting(
        None, "Units in the last layer. Default: --hidden_size.", at_least=1, at_most=MAX_WIDTH
    )
    num_layers: int = setting(1, "Recurrent layers.", at_least=1, at_most=64)
    residual: bool = setting(False, "Residual connections around each recurrent layer but the first.")
    implementation: str = setting(
        "auto",
        "The implementation of the recurrent layers.",
        choices=IMPLEMENTATIONS,
        section=Section.DEVICES,
    )

    # What `cell` was given as, if flags cannot describe it.
    cell_object: Any = dataclasses.field(default=None, compare=False, repr=False)

    @classmethod
    def from_stored(cls, values: Mapping[str, Any]) -> Self:
        """Making the settings imports their cell, which a stored run must not decide."""
        if "cell" in values and not named_cells.is_an_object(str(values["cell"])):
            trust.admit(named_cells.CELLS, str(values["cell"]), values.get("cell_folder"))
        return super().from_stored(values)

    @classmethod
    def from_flags(cls, values: Mapping[str, Any]) -> Self:
        if isinstance(values.get("cell"), str) and not named_cells.is_an_object(values["cell"]):
            imports.find_class(named_cells.CELLS, values["cell"], values.get("cell_folder"))
        return super().from_flags(values)

    def __post_init__(self) -> None:
        if isinstance(self.cell, Cell):
            self._describe(self.cell)
        super().__post_init__()
        object.__setattr__(
            self, "cell_object", named_cells.find_object(self.cell, self.cell_options, self.cell_object)
        )
        if not getattr(self, "parameters", None):
            self.make_cell()
        elif not self.cell_object:  # The width may be yet to choose, and the cell may refuse the default.
            imports.find_class(named_cells.CELLS, self.cell, self.cell_folder)
        # Kept with the run, which then finds its cell from any directory.
        object.__setattr__(self, "cell_folder", imports.source_folder(self.cell))

    def _describe(self, cell: Cell) -> None:
        """Sets the flags that give this cell."""
        name, options = named_cells.describe(cell)
        values = {"cell_options": options, "hidden_size": cell.hidden_size}
        for flag, value in values.items():
            if getattr(self, flag) not in (value, self.__dataclass_fields__[flag].default):
                raise UsageError(
                    f"the cell {cell} and {flag}={getattr(self, flag)} disagree; give only the cell"
                )
        for flag, value in (values | {"cell": name, "cell_object": cell}).items():
            object.__setattr__(self, flag, value)

    @property
    def has_standard_cell(self) -> bool:
        """Whether the cell is known to meet its input only in one product, with `w_input`."""
        return type(self.make_cell()) in (Elman, GRU, LSTM)

    def cell_outputs(self) -> Outputs | None:
        """What a run stores of a cell that is not built in."""
        if self.cell in BY_NAME:
            return None
        # In float32, whose rounding hides no change.
        cell = dataclasses.replace(self, dtype="float32").make_cell()
        return cell_outputs(cell, self.implementation == "associative")

    def check_cell_outputs(self, stored: Mapping[str, Any] | None, run: object) -> None:
        if stored and not agree(stored, self.cell_outputs() or {}):
            origin = "this program" if self.cell_object else imports.locate(named_cells.CELLS, self.cell, [])
            raise UsageError(
                f"the code of --cell={self.cell}, in {origin}, has changed since "
                f"the run in {run} was trained: it gives other outputs, so the weights no longer mean what "
                "they did. Restore the code, or train afresh in a new --workdir"
            )

    def check_layers(self) -> None:
        """Refuses layers that no command can use, and an implementation that cannot train them."""
        cell = self.make_cell()
        check_takes_and_gives_arrays(cell)
        self.make_stack(self.make_cells())
        # The data gives the parameters' sizes, so there are none yet.
        if self.implementation != "auto" and (trial := abstract_arguments(cell)):
            which_implementation(cell, *trial, implementation=self.implementation, key=True)

    def hidden_sizes(self) -> tuple[int, ...]:
        return (*[self.hidden_size] * (self.num_layers - 1), self.last_hidden_size or self.hidden_size)

    def make_cells(self) -> list[Cell]:
        return [self.make_cell(size) for size in self.hidden_sizes()]

    def make_cell(self, hidden_size: int | None = None) -> Cell:
        size = hidden_size or self.hidden_size
        if self.cell_object:
            return dataclasses.replace(self.cell_object, hidden_size=size)
        return named_cells.make_cell(self.cell, self.cell_options, size, self.dtype, self.cell_folder)

    def make_stack(self, layers: Sequence[Layer], dropout: float = 0.0) -> Stack:
        try:
            return Stack(layers, dropout, self.residual)
        except ValueError as error:
            raise UsageError(
                f"--residual with --last_hidden_size={self.last_hidden_size}: {error}"
            ) from error
