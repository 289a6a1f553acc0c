"""`seqjax sweep`"""

import dataclasses
import re
import sys
from collections.abc import Sequence
from typing import Any

from seqjax.errors import UsageError
from seqjax.experiments import flags, trusting
from seqjax.experiments.command import asks_for_help, configure_jax, run
from seqjax.experiments.training import describe_flags, task_flags
from seqjax.settings import Declaration, Settings, Spec, displaced_by, setting
from seqjax.strict_json import to_json
from seqjax.studies import Range, SweepConfig, sweep
from seqjax.studies.plan import swept_flags
from seqjax.tasks import TRAINING_COMMANDS

_HELP = f"""usage: seqjax sweep COMMAND [--flag=value ...] --vary_FLAG=VALUES ...

Searches over the settings of {", ".join(TRAINING_COMMANDS)}, and prints the best as JSON.
That command's flags, which seqjax sweep COMMAND --help lists too, hold for every trial.
For a task of your own, the command is train --task=module:Class.
The same command with the same --workdir resumes, or adds a worker.

  --vary_FLAG=
      Values to try for any flag: a,b,c (default leaves it out), a range LOW..HIGH, or log:LOW..HIGH."""
_RANGE = re.compile(r"(log:)?([-+.\de]+?)\.\.([-+.\de]+)")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Output(Settings):
    workdir: str | None = setting(None, "The sweep's directory. Default: runs/sweep-<timestamp>.")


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
    cls, declared = task_flags(command, arguments)
    swept, own, varied = swept_flags(cls), [], {}
    naming = [item for item in declared if item.name not in {each.name for each in swept}]
    for item in swept:
        # On the command line, either form of a flag displaces the other from a flagfile.
        name, excluded = f"vary_{item.name}", item.spec.excludes
        own.append(dataclasses.replace(item, spec=dataclasses.replace(item.spec, excludes=(name, *excluded))))
        others = [*displaced_by({item.name: True}, {each.name: each for each in swept})]
        varied[item.name] = Declaration(name, str, True, False, (), Spec("Values to try.", excludes=others))
    values = trusting.given(
        arguments, [*Output.declarations(), *SweepConfig.declarations(), *naming, *own, *varied.values()]
    )
    configure_jax(values)
    settings = {item.name: values[item.name] for item in own if item.name in values}
    vary = {
        item.name: _axis(item, values[name]) for item in own if (name := varied[item.name].name) in values
    }
    result = sweep(cls, settings, vary, SweepConfig.from_flags(values), Output.from_flags(values).workdir)
    sys.stdout.write(to_json(result))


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
