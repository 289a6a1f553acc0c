"""`seqjax COMMAND --flag=value ...`"""

import difflib
import gc
import importlib
import sys

from seqjax import __version__

COMMANDS = {
    "train": "train a task of your own",
    "train_lm": "train a language model on text",
    "train_classifier": "train a model that labels texts or numeric sequences",
    "train_tagger": "train a model that gives each word a tag",
    "train_forecaster": "train a model that continues a time series",
    "train_translator": "train a model that turns one sequence into a text",
    "train_memory": "train on a synthetic problem of recall or state tracking",
    "evaluate": "score a run on a file",
    "predict": "give a run's predictions for a file",
    "generate": "sample text from a language model",
    "score": "give each line's log-probability under a language model",
    "analyze": "look into word vectors, gradient flow and gates",
    "sweep": "search over the settings of a training command",
    "report": "compare runs, a sweep's trials, or benchmark files",
    "benchmark": "time the recurrent layers beside Flax and PyTorch",
}


def main(argv: list[str] | None = None) -> int:
    name, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in COMMANDS:
        return importlib.import_module(f"seqjax.experiments.{name}").main(arguments)
    if name == "--version":
        print(f"seqjax {__version__}")
    elif name in ("--help", "-h", "help"):
        print("usage: seqjax COMMAND [--flag=value ...]\n")
        for command, purpose in COMMANDS.items():
            print(f"  {command:<18}{purpose}")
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
