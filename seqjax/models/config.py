"""The settings that describe a stack of recurrent layers."""

import dataclasses
from typing import Any

from seqjax.cells import GRU, LSTM, Elman
from seqjax.cells.gates import GatedCell
from seqjax.errors import UsageError
from seqjax.evaluators import IMPLEMENTATIONS
from seqjax.settings import Settings, setting

CELLS: dict[str, type[GatedCell]] = {"elman": Elman, "gru": GRU, "lstm": LSTM}
MAX_WIDTH = 16_384


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecurrentConfig(Settings):
    cell: str = setting("lstm", "The recurrent cell.", choices=tuple(CELLS))
    cell_options: tuple[str, ...] = setting(
        (), "The cell's options as name=value,...: activation=relu, reset_after=true, forget_bias=0."
    )
    hidden_size: int = setting(256, "Units in each recurrent layer.", at_least=1, at_most=MAX_WIDTH)
    last_hidden_size: int | None = setting(
        None, "Units in the last layer. Default: --hidden_size.", at_least=1, at_most=MAX_WIDTH
    )
    num_layers: int = setting(1, "Recurrent layers.", at_least=1, at_most=64)
    dtype: str = setting(
        "float32",
        "The type of the operands of the cells' matrix products. Parameters, carry and loss stay float32.",
        choices=("float32", "bfloat16"),
    )
    implementation: str = setting("auto", "How the recurrent layers are evaluated.", choices=IMPLEMENTATIONS)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.make_cell()

    def hidden_sizes(self) -> tuple[int, ...]:
        return (*[self.hidden_size] * (self.num_layers - 1), self.last_hidden_size or self.hidden_size)

    def make_cells(self) -> list[GatedCell]:
        return [dataclasses.replace(self.make_cell(), hidden_size=size) for size in self.hidden_sizes()]

    def make_cell(self) -> GatedCell:
        cell_class = CELLS[self.cell]
        defaults = {field.name: field.default for field in dataclasses.fields(cell_class)}
        del defaults["hidden_size"], defaults["dtype"]
        options: dict[str, Any] = {}
        try:
            for option in self.cell_options:
                name, _, text = (part.strip() for part in option.partition("="))
                if name not in defaults:
                    raise ValueError(
                        f"{self.cell} has no option {name!r}; expected one of {', '.join(defaults)}"
                    )
                options[name] = _parse_like(defaults[name], name, text)
            return cell_class(self.hidden_size, dtype=self.dtype, **options)
        except ValueError as error:
            raise UsageError(f"--cell_options={','.join(self.cell_options)}: {error}") from error


_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


def _parse_like(default: Any, name: str, text: str) -> Any:
    if not isinstance(default, bool):
        return type(default)(text)
    if text.lower() not in _BOOLEANS:
        raise ValueError(f"{name} is {text!r}; expected true or false")
    return _BOOLEANS[text.lower()]
