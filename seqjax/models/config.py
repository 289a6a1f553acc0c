"""The settings that describe a stack of recurrent layers, and any model's precision."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

from seqjax.cells import GRU, LRU, LSTM, RGLRU, SLSTM, Cell, Elman, MatrixCell
from seqjax.errors import UsageError
from seqjax.kernels.dispatch import IMPLEMENTATIONS
from seqjax.layers import BY_NAME, Attention, Block, Layer, Stack
from seqjax.models import imports, named_cells, trust
from seqjax.models.cell_checks import abstract_arguments, check_takes_and_gives_arrays
from seqjax.models.cell_outputs import Outputs, agree, cell_outputs
from seqjax.models.named_cells import CELLS, Pattern, listed_cells
from seqjax.plan import which_implementation
from seqjax.settings import Default, Section, Settings, setting

MAX_WIDTH = 16_384
# One block is no fair baseline: attention, for one, needs two to recall by content.
DEFAULT_BLOCKS = 2
CELL_HELP = (
    f"The recurrent cell or layer: {', '.join(BY_NAME)}, or your own as module:Class. A list, as in "
    "rglru,rglru,attention, mixes them, bottom first."
)
DEPTH_HELP = (
    "A list in --cell repeats to fill them. By default there is at least one for each listed, and with "
    f"--block at least {DEFAULT_BLOCKS}."
)
CELL_SETTINGS = ("cell", "cell_options", "block", "mlp_expansion", "residual")
LAYER_SETTINGS = (*CELL_SETTINGS, "hidden_size", "last_hidden_size", "num_layers")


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
        (),
        "The cell's options as name=value,...: activation=relu, reset_after=true, heads=2. Each goes to all "
        "listed cells that have it; attention.window=64 names one kind.",
    )
    hidden_size: int = setting(256, "Units in each recurrent layer.", at_least=1, at_most=MAX_WIDTH)
    last_hidden_size: int | None = setting(
        None, "Units in the last layer. Default: --hidden_size.", at_least=1, at_most=MAX_WIDTH
    )
    num_layers: int = setting(Default(1), f"Recurrent layers. {DEPTH_HELP}", at_least=1, at_most=64)
    block: bool = setting(
        False,
        "Wrap each layer in a pre-norm residual block with a gated MLP, as in a Transformer.",
        excludes=("residual",),
    )
    mlp_expansion: float = setting(
        Block.expansion,
        "With --block, the MLP's width over the layer's; 0 for no MLP.",
        at_least=0,
        at_most=64,
    )
    residual: bool = setting(
        False, "Residual connections around each recurrent layer but the first.", excludes=("block",)
    )
    implementation: str = setting(
        "auto",
        "The implementation of the recurrent layers.",
        choices=IMPLEMENTATIONS,
        section=Section.DEVICES,
    )

    default_layers: ClassVar[int] = 1

    # What `cell` was given as, if flags cannot describe it.
    cell_object: Any = dataclasses.field(default=None, compare=False, repr=False)

    @classmethod
    def from_stored(cls, values: Mapping[str, Any]) -> Self:
        """Making the settings imports their cells, which a stored run must not decide."""
        for name in _names_to_import(values):
            trust.admit(CELLS, name, values.get("cell_folder"))
        return super().from_stored(values)

    @classmethod
    def from_flags(cls, values: Mapping[str, Any]) -> Self:
        for name in _names_to_import(values):
            imports.find_class(CELLS, name, values.get("cell_folder"))
        return super().from_flags(values)

    def __post_init__(self) -> None:
        if named_cells.holds_layers(self.cell):
            self._describe(named_cells.as_pattern(self.cell, self.cell_folder))
        elif isinstance(self.cell, str | list | tuple):
            object.__setattr__(self, "cell", ",".join(listed_cells(self.cell)))
        is_depth_open, names = isinstance(self.num_layers, Default), listed_cells(self.cell)
        if is_depth_open:
            least = max(self.default_layers, DEFAULT_BLOCKS if self.block else 1)
            depth = least + -least % len(names)
            object.__setattr__(self, "num_layers", depth)
        super().__post_init__()
        if is_depth_open:
            object.__setattr__(self, "num_layers", Default(self.num_layers))
        object.__setattr__(
            self, "cell_object", named_cells.find_object(self.cell, self.cell_options, self.cell_object)
        )
        if not getattr(self, "parameters", None):
            self.make_pattern()
        elif not self.cell_object:  # The width may be yet to choose, and a cell may refuse the default.
            for name in names:
                imports.find_class(CELLS, name, self.cell_folder)
        if self.num_layers % len(names):
            raise UsageError(
                f"--num_layers={self.num_layers}: --cell={self.cell} lists {len(names)} layers, so expected "
                f"a multiple of {len(names)}"
            )
        # Kept with the run, which then finds its cells from any directory.
        folders = [*filter(None, map(imports.source_folder, names)), None]
        if not (self.cell_folder and self.cell_folder in folders):
            object.__setattr__(self, "cell_folder", folders[0])

    def _describe(self, pattern: Pattern) -> None:
        """Sets the flags that give these cells."""
        name, options = named_cells.describe(pattern)
        values: dict[str, Any] = {"cell_options": options}
        if not getattr(self, "parameters", None):  # That chooses the width.
            values["hidden_size"] = pattern[0].hidden_size
        for flag, value in values.items():
            if getattr(self, flag) not in (value, self.__dataclass_fields__[flag].default):
                raise UsageError(
                    f"the cell {self.cell} and {flag}={getattr(self, flag)} disagree; give only the cell"
                )
        for flag, value in (values | {"cell": name, "cell_object": pattern}).items():
            object.__setattr__(self, flag, value)

    @property
    def has_standard_cell(self) -> bool:
        """Whether each layer is known to meet its input only in one product, with `w_input`."""
        return all(type(layer) in (Elman, GRU, LSTM) for layer in self.make_cells())

    @property
    def has_modern_layers(self) -> bool:
        """They take a lower learning rate than the GRU and the LSTM."""
        return any(map(is_modern, self.make_cells()))

    @property
    def attention_window(self) -> int:
        """Unless --cell_options gives one. A task that knows its sequences' length overrides it."""
        return Attention.window

    def layer_settings(self, window: int = Attention.window) -> dict[str, Any]:
        """Those that give these very layers to another run, whose default `window` may differ."""
        values = {name: getattr(self, name) for name in LAYER_SETTINGS}
        if not self.cell_object and self.make_pattern() != self._named_pattern(self.hidden_size, window):
            values["cell_options"] = (f"window={self.attention_window}", *self.cell_options)
        return values

    def inheriting(self, source: str, values: Mapping[str, Any]) -> Self:
        """--cell_options may repeat any of the other run's, in any order."""
        ours, theirs = self.cell_options, values.get("cell_options", ())
        if ours and ours != theirs and set(ours) <= set(theirs) and self.cell == values["cell"]:
            return dataclasses.replace(self, cell_options=theirs).inheriting(source, values)
        return super().inheriting(source, values)

    def cell_outputs(self) -> Outputs | None:
        """What a run stores of the cells that are not built in."""
        if all(name in BY_NAME for name in listed_cells(self.cell)):
            return None
        # In float32, whose rounding hides no change.
        pattern = dataclasses.replace(self, dtype="float32").make_pattern()
        return {
            f"layer {index}, " * (len(pattern) > 1) + case: rows
            for index, (name, cell) in enumerate(zip(listed_cells(self.cell), pattern, strict=True))
            if name not in BY_NAME and pattern.index(cell) == index
            for case, rows in cell_outputs(cell, self.implementation == "associative").items()
        }

    def check_cell_outputs(self, stored: Mapping[str, Any] | None, run: object) -> None:
        if stored and not agree(stored, self.cell_outputs() or {}):
            own = [name for name in _names_to_import(self.as_dict()) if name not in BY_NAME]
            origin = " or ".join(dict.fromkeys(imports.locate(CELLS, name, []) for name in own))
            raise UsageError(
                f"the code of --cell={self.cell}, in {origin or 'this program'}, has changed since "
                f"the run in {run} was trained: it gives other outputs, so the weights no longer mean what "
                "they did. Restore the code, or train afresh in a new --workdir"
            )

    def check_layers(self) -> None:
        """Refuses layers that no command can use, and an implementation that cannot train them."""
        for cell in self.make_pattern():
            check_takes_and_gives_arrays(cell)
            # The data gives the parameters' sizes, so there are none yet.
            if self.implementation != "auto" and (trial := abstract_arguments(cell)):
                which_implementation(cell, *trial, implementation=self.implementation, key=True)
        self.make_stack(self.make_cells())

    def check_causal(self, user: str) -> None:
        for cell in self.make_pattern():
            if not cell.is_causal:
                raise UsageError(f"--cell: {type(cell).__name__} reads later steps, and {user} must not")

    def hidden_sizes(self) -> tuple[int, ...]:
        return (*[self.hidden_size] * (self.num_layers - 1), self.last_hidden_size or self.hidden_size)

    def make_cells(self) -> list[Layer]:
        """The model's layers, bottom first, each in its block if there are blocks."""
        sizes, length = self.hidden_sizes(), len(listed_cells(self.cell))
        patterns = {size: self.make_pattern(size) for size in dict.fromkeys(sizes)}
        layers = [patterns[size][index % length] for index, size in enumerate(sizes)]
        if not self.block:
            return layers
        return [
            Block(layer, self.mlp_expansion, final_norm=number == len(layers))
            for number, layer in enumerate(layers, 1)
        ]

    def make_cell(self, hidden_size: int | None = None) -> Layer:
        """One bare layer: the first that --cell lists."""
        return self.make_pattern(hidden_size)[0]

    def make_pattern(self, hidden_size: int | None = None) -> Pattern:
        """One bare layer for each name in --cell."""
        size = hidden_size or self.hidden_size or 1  # A task may leave the width to its data.
        if self.cell_object:
            return tuple(dataclasses.replace(cell, hidden_size=size) for cell in self.cell_object)
        return self._named_pattern(size, self.attention_window)

    def _named_pattern(self, size: int, window: int) -> Pattern:
        defaults: dict[type, dict[str, Any]] = {Attention: {"window": window}}
        return named_cells.make_pattern(
            self.cell, self.cell_options, size, self.dtype, self.cell_folder, defaults
        )

    def make_stack(self, layers: Sequence[Layer], dropout: float = 0.0) -> Stack:
        try:
            return Stack(layers, dropout, self.residual)
        except ValueError as error:
            raise UsageError(
                f"--residual with --last_hidden_size={self.last_hidden_size}: {error}"
            ) from error


def is_modern(layer: Layer) -> bool:
    """Whether it is a block, a state-space layer or any other that is no classic cell."""
    return isinstance(layer, LRU | RGLRU | SLSTM | MatrixCell) or not isinstance(layer, Cell)


def _names_to_import(values: Mapping[str, Any]) -> list[str]:
    if "cell" not in values or named_cells.holds_layers(values["cell"]):
        return []
    names = listed_cells(values["cell"])
    return [] if named_cells.is_an_object(names[0]) else names
