"""--trust_code, and the flagfiles that belong to a run and so name no code on the user's behalf."""

import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from seqjax.errors import UsageError
from seqjax.experiments import flags
from seqjax.models import imports, trust
from seqjax.models.named_cells import CELLS, listed_cells
from seqjax.settings import Declaration, Settings, setting
from seqjax.training.run_directory import SWEEP_FILE
from seqjax.training.task_settings import TASKS


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trust(Settings):
    trust_code: bool = setting(
        False,
        "Import the modules that a stored run names as its task and cell. It is not allowed in a flagfile.",
    )


def take_flag(arguments: Sequence[str]) -> tuple[bool, list[str]]:
    """--trust_code, and the other arguments. No flagfile is read, or a run could vouch for itself."""
    own = [each for each in arguments if each.partition("=")[0] in ("--trust_code", "--notrust_code")]
    wanted = Trust.from_flags(flags.given(own, Trust.declarations())).trust_code
    return wanted, [each for each in arguments if each not in own]


def given(
    arguments: Sequence[str],
    declarations: Sequence[Declaration],
    ignore_others: bool = False,
    stored: Sequence[str] = (),
) -> dict[str, Any]:
    """As `flags.given`. A class or folder from a run's own flagfile needs the trust that the run would."""
    values = flags.given(arguments, declarations, ignore_others=ignore_others, stored=stored)
    # Those files could lie outside the run, where they would pass for the user's own.
    if (varied := values.get("vary_flagfile")) and varied != flags.given(
        arguments, declarations, _belongs_to_a_run, ignore_others
    ).get("vary_flagfile"):
        raise UsageError("--vary_flagfile is in a flagfile of a run or sweep. Give it on the command line")
    for kind in (TASKS, CELLS):
        if names := _names(kind, values):
            own = flags.given(arguments, declarations, _belongs_to_a_run, ignore_others)
            for folder, name in itertools.product(_folders(kind, values), names):
                if name not in _names(kind, own) or not _is_the_users_choice(
                    kind, name, folder, _folders(kind, own)
                ):
                    trust.admit(kind, name, folder)
    return values


def _is_the_users_choice(
    kind: imports.Kind, name: str, folder: str | None, own_folders: list[str | None]
) -> bool:
    """Whether `folder` leads to the code that the user's own flags name, which is then imported their way."""
    if folder in own_folders:
        return True
    theirs, ours = (imports.search_path(each) for each in (folder, own_folders[0]))
    found = imports.find_module(kind, name, ours)
    if found is None or found != imports.find_module(kind, name, theirs):
        return False
    imports.import_class(kind, name, ours)
    return True


def _names(kind: imports.Kind, values: dict[str, Any]) -> list[str]:
    names = values.get(kind.flag), *values.get(f"vary_{kind.flag}", ())
    return [name for text in names if isinstance(text, str) for name in listed_cells(text) if ":" in name]


def _folders(kind: imports.Kind, values: dict[str, Any]) -> list[str | None]:
    return [values.get(f"{kind.flag}_folder"), *values.get(f"vary_{kind.flag}_folder", ())]


def _belongs_to_a_run(flagfile: Path) -> bool:
    folders = flagfile.parent, flagfile.resolve().parent
    return any((folder / name).exists() for folder in folders for name in ("run.json", SWEEP_FILE))
