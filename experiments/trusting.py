"""--trust_code, and the flagfiles that belong to a run and so name no code on the user's behalf."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from seqjax.experiments import flags
from seqjax.models import named_cells, trust
from seqjax.settings import Declaration, Settings, setting
from seqjax.training.run_directory import SWEEP_FILE


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trust(Settings):
    trust_code: bool = setting(
        False, "Import the module that a stored run names as its cell. It is not allowed in a flagfile."
    )


def take_flag(arguments: Sequence[str]) -> tuple[bool, list[str]]:
    """--trust_code, and the other arguments. No flagfile is read, or a run could vouch for itself."""
    own = [each for each in arguments if each.partition("=")[0] in ("--trust_code", "--notrust_code")]
    wanted = Trust.from_flags(flags.given(own, Trust.declarations())).trust_code
    return wanted, [each for each in arguments if each not in own]


def given(arguments: Sequence[str], declarations: Sequence[Declaration]) -> dict[str, Any]:
    """As `flags.given`. A cell or folder from a run's own flagfile needs the trust that the run would."""
    values = flags.given(arguments, declarations)
    if cells := _cells(values):
        own = flags.given(arguments, declarations, _belongs_to_a_run)
        for folder in _folders(values):
            for cell in cells:
                if cell not in _cells(own) or not _is_the_users_choice(cell, folder, _folders(own)):
                    trust.admit(cell, folder)
    return values


def _is_the_users_choice(cell: str, folder: str | None, own_folders: list[str | None]) -> bool:
    """Whether `folder` leads to the code that the user's own flags name, which is then imported their way."""
    if folder in own_folders:
        return True
    theirs, ours = (named_cells.search_path(each) for each in (folder, own_folders[0]))
    found = named_cells.find_module(cell, ours)
    if found is None or found != named_cells.find_module(cell, theirs):
        return False
    named_cells.import_class(cell, ours)
    return True


def _cells(values: dict[str, Any]) -> list[str]:
    return [cell for cell in (values.get("cell"), *values.get("vary_cell", ())) if cell and ":" in cell]


def _folders(values: dict[str, Any]) -> list[str | None]:
    return [values.get("cell_folder"), *values.get("vary_cell_folder", ())]


def _belongs_to_a_run(flagfile: Path) -> bool:
    folders = flagfile.parent, flagfile.resolve().parent
    return any((folder / name).exists() for folder in folders for name in ("run.json", SWEEP_FILE))
