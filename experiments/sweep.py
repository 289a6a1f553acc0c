"""`seqjax sweep`"""

import dataclasses
import itertools
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from seqjax.commands import TRAINING_COMMANDS
from seqjax.errors import UsageError
from seqjax.experiments import flags, trusting
from seqjax.experiments.command import asks_for_help, configure_jax, run
from seqjax.experiments.training import describe_flags, task_flags
from seqjax.settings import Declaration, Settings, Spec, as_flag, displaced_by, setting
from seqjax.strict_json import to_json
from seqjax.studies import Range, SweepConfig, list_trials, sweep
from seqjax.studies.dry_run import as_text
from seqjax.studies.plan import swept_flags
from seqjax.studies.space import FLAGFILE, Axis

_HELP = f"""usage: seqjax sweep COMMAND [--flag=value ...] --vary_FLAG=VALUES ...

Searches over the settings of {", ".join(TRAINING_COMMANDS)}, and prints the best as JSON.
That command's flags, which seqjax sweep COMMAND --help lists too, hold for every trial.
For a task of your own, the command is train --task=module:Class.
The same command with the same --workdir resumes, or adds a worker. With more values, seeds or trials it
grows the sweep, and keeps what has finished.

  --vary_FLAG=
      Values to try for any flag: a,b,c (default leaves it out), a range LOW..HIGH, or log:LOW..HIGH.
  --vary_flagfile=
      Flag files to try, for settings that go together: small.cfg,large.cfg. Each overrides a
      --flagfile, and the command line overrides each."""
_FLAGFILES = Declaration(f"vary_{FLAGFILE}", str, True, False, (), Spec("Files to try.", is_path=True))
_RANGE = re.compile(r"(log:)?([-+.\de]+?)\.\.([-+.\de]+)")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Output(Settings):
    workdir: str | None = setting(None, "The sweep's directory. Default: runs/sweep-<timestamp>.")
    dry_run: bool = setting(False, "List the trials and their sizes, and train nothing.")


def main(arguments: Sequence[str]) -> int:
    if asks_for_help(arguments):
        return run(arguments, lambda rest: _help(*rest), tuned=False)
    return run(arguments, lambda rest: _sweep(*rest))


def _help(command: str, *arguments: str) -> None:
    groups = [Output, SweepConfig]
    is_named = command in TRAINING_COMMANDS
    text = (
        describe_flags(command, arguments, groups) if is_named else flags.describe([*groups, trusting.Trust])
    )
    print(_HELP, text, sep="\n\n")


def _sweep(command: str = "", *arguments: str) -> None:
    if command not in TRAINING_COMMANDS:
        raise UsageError(f"name the training command first: seqjax sweep {' | '.join(TRAINING_COMMANDS)}")
    # A run's flags.cfg names its task too.
    paths = trusting.given(arguments, [_FLAGFILES], ignore_others=True).get(_FLAGFILES.name, ())
    files = {label: f"--flagfile={path}" for label, path in _labelled(paths).items()}
    tasks = [task_flags(command, [*arguments, file]) for file in files.values()]
    cls, declared = tasks[0] if tasks else task_flags(command, arguments)
    if any(other is not cls for other, _ in tasks):
        raise UsageError(
            "--vary_flagfile: the files name different tasks. Sweep each, and report them together"
        )
    swept, own, varied = swept_flags(cls), [], {}
    naming = [item for item in declared if item.name not in {each.name for each in swept}]
    for item in swept:
        # On the command line, either form of a flag displaces the other from a flagfile.
        name, excluded = f"vary_{item.name}", item.spec.excludes
        own.append(dataclasses.replace(item, spec=dataclasses.replace(item.spec, excludes=(name, *excluded))))
        others = [item.name, *displaced_by({item.name: True}, {each.name: each for each in swept})]
        varied[item.name] = Declaration(name, str, True, False, (), Spec("Values to try.", excludes=others))
    of_the_sweep = [*Output.declarations(), *SweepConfig.declarations(), _FLAGFILES, *varied.values()]
    values = trusting.given(arguments, known := [*of_the_sweep, *naming, *own])
    settings = {item.name: values[item.name] for item in own if item.name in values}
    vary: dict[str, Axis] = {
        item.name: _axis(item, values[name]) for item in own if (name := varied[item.name].name) in values
    }
    # An axis holds for every file, even if a fixed flagfile gave it.
    axes = [as_flag(f"vary_{name}", values[f"vary_{name}"]) for name in vary]
    held = {}
    for label, file in files.items():
        laid = trusting.given([*arguments, file, *axes], known)
        if wrong := [item.name for item in of_the_sweep if laid.get(item.name) != values.get(item.name)]:
            raise UsageError(f"{label}: --{wrong[0]} is a flag of the whole sweep. Move it out of this file")
        held[label] = {item.name: laid[item.name] for item in own if item.name in laid}
    if held:
        # Each file now has all that holds with it.
        vary[FLAGFILE], first = held, next(iter(held.values()))
        settings = {name: settings[name] for name in settings.keys() & {"seed"}}
        values |= {name: x for name, x in first.items() if all(each.get(name) == x for each in held.values())}
    configure_jax(values)
    output = Output.from_flags(values)
    given = cls, settings, vary, SweepConfig.from_flags(values), output.workdir
    sys.stdout.write(as_text(list_trials(*given)) if output.dry_run else to_json(sweep(*given)))


def _labelled(names: Sequence[str]) -> dict[str, Path]:
    """Each file by its name, with as many of its folders as tell it from the others."""
    paths = [*dict.fromkeys(map(Path, _FLAGFILES.checked(names)))]

    def label(path: Path) -> str:
        endings = (path.parts[-count:] for count in itertools.count(1))
        unique = (e for e in endings if not any(p.parts[-len(e) :] == e for p in paths if p != path))
        return str(Path(*next(unique)))

    return {label(path): path for path in paths}


def _axis(item: Declaration, texts: Sequence[str]) -> Range | list[Any]:
    where = f"--vary_{item.name}: "
    if len(texts) == 1 and (match := _RANGE.fullmatch(texts[0])):
        return Range(
            flags.convert(item, match[2], where), flags.convert(item, match[3], where), bool(match[1])
        )
    if item.kind is bool:
        if wrong := {*texts} - {"true", "false"}:
            raise UsageError(f"{where}{min(wrong)!r} is neither true nor false")
        return [text == "true" for text in texts]
    return [item.default if text == "default" else flags.convert(item, text, where) for text in texts]


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
