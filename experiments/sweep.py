"""`seqjax sweep`"""

import dataclasses
import re
import sys
from collections.abc import Sequence
from typing import Any

from seqjax.errors import UsageError
from seqjax.experiments import flags, trusting
from seqjax.experiments.command import asks_for_help, configure_jax, run
from seqjax.settings import Declaration, Settings, Spec, setting
from seqjax.strict_json import to_json
from seqjax.studies import Range, SweepConfig, sweep
from seqjax.tasks import TRAINING_COMMANDS, task_of
from seqjax.training import task_settings

_HELP = f"""usage: seqjax sweep COMMAND [--flag=value ...] --vary_FLAG=VALUES ...

Searches over the settings of {", ".join(TRAINING_COMMANDS)}, and prints the best as JSON.
That command's flags, which seqjax sweep COMMAND --help lists too, hold for every trial.
The same command with the same --workdir resumes, or adds a worker.

  --vary_FLAG=
      Values to try for any flag: a,b,c (default leaves it out), a range LOW..HIGH, or log:LOW..HIGH."""
_RANGE = re.compile(r"(log:)?([-+.\de]+?)\.\.([-+.\de]+)")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Output(Settings):
    workdir: str | None = setting(None, "The sweep's directory. Default: runs/sweep-<timestamp>.")


def main(arguments: Sequence[str]) -> int:
    if asks_for_help(arguments):
        named = (
            [type(task_settings.default_config(task_of(arguments[0])))]
            if arguments[0] in TRAINING_COMMANDS
            else []
        )
        print(_HELP, flags.describe([Output, SweepConfig, *named, trusting.Trust]), sep="\n\n")
        return 0
    return run(arguments, lambda rest: _sweep(*rest))


def _sweep(command: str = "", *arguments: str) -> None:
    if command not in TRAINING_COMMANDS:
        raise UsageError(f"name the training command first: seqjax sweep {' | '.join(TRAINING_COMMANDS)}")
    own, varied = [], {}
    for item in task_settings.declarations(task_of(command)):
        # On the command line, either form of a flag displaces the other from a flagfile.
        name, excluded = f"vary_{item.name}", item.spec.excludes
        own.append(dataclasses.replace(item, spec=dataclasses.replace(item.spec, excludes=(name, *excluded))))
        varied[item.name] = Declaration(name, str, True, False, (), Spec("Values to try.", excludes=excluded))
    values = trusting.given(
        arguments, [*Output.declarations(), *SweepConfig.declarations(), *own, *varied.values()]
    )
    configure_jax(values)
    settings = {item.name: values[item.name] for item in own if item.name in values}
    vary = {
        item.name: _axis(item, values[name]) for item in own if (name := varied[item.name].name) in values
    }
    result = sweep(command, settings, vary, SweepConfig.from_flags(values), Output.from_flags(values).workdir)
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
