"""`seqjax COMMAND --flag=value ...`"""

import difflib
import gc
import importlib
import sys

from seqjax import __version__
from seqjax.commands import COMMANDS, TRAINING_COMMANDS


def main(argv: list[str] | None = None) -> int:
    name, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in TRAINING_COMMANDS:
        return importlib.import_module("seqjax.experiments.training").training_command(name)(arguments)
    if name in COMMANDS:
        return importlib.import_module(f"seqjax.experiments.{name}").main(arguments)
    if name == "--version":
        print(f"seqjax {__version__}")
    elif name in ("--help", "-h", "help"):
        print("usage: seqjax COMMAND [--flag=value ...]\n")
        for command, (purpose, _) in COMMANDS.items():
            print(f"  {command:<19}{purpose}")
        print("\nseqjax COMMAND --help lists a command's flags.")
    else:
        close = difflib.get_close_matches(name, COMMANDS, n=1)
        advice = f"Did you mean {close[0]}?" if close else f"Expected one of {', '.join(COMMANDS)}"
        print(f"error: {name!r} is not a command. {advice}", file=sys.stderr)
        return 2
    return 0


def program() -> None:
    """`main`, in a process of its own."""
    # Imports and tracing make millions of lasting objects, which Python would keep searching for cycles.
    gc.set_threshold(50_000)
    status = main()
    gc.freeze()  # And once more at the exit.
    sys.exit(status)


if __name__ == "__main__":
    program()
