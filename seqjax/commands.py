"""The table of commands. It imports nothing, so that the command line can answer without JAX."""

from typing import NamedTuple


class Command(NamedTuple):
    purpose: str
    task: str | None = None  # of a training command; imported only when it is needed


COMMANDS = {
    "train": Command("train a task of your own", "seqjax:Task"),
    "train_lm": Command("train a language model on text", "seqjax.tasks.lm:Task"),
    "train_classifier": Command(
        "train a model that labels texts or numeric sequences", "seqjax.tasks.classifier:Task"
    ),
    "train_tagger": Command("train a model that gives each word a tag", "seqjax.tasks.tagger:Task"),
    "train_forecaster": Command("train a model that continues a time series", "seqjax.tasks.forecaster:Task"),
    "train_translator": Command(
        "train a model that turns one sequence into a text", "seqjax.tasks.translator:Task"
    ),
    "train_transcriber": Command(
        "train a model that turns speech into text", "seqjax.experiments.transcriber:Task"
    ),
    "train_captioner": Command("train a model that describes pictures", "seqjax.experiments.captioner:Task"),
    "train_answerer": Command(
        "train a model that answers questions about texts or pictures", "seqjax.experiments.answerer:Task"
    ),
    "train_memory": Command(
        "train on a synthetic problem of recall or state tracking", "seqjax.tasks.memory:Task"
    ),
    "evaluate": Command("score a run on a file"),
    "predict": Command("give a run's predictions for a file"),
    "generate": Command("sample text from a language model"),
    "score": Command("give each line's log-probability under a language model"),
    "export": Command("write a run as ONNX, StableHLO or safetensors"),
    "analyze": Command("look into word vectors, gradient flow and gates"),
    "sweep": Command("search over the settings of a training command"),
    "report": Command("compare runs, a sweep's trials, or benchmark files"),
    "benchmark": Command("time the recurrent layers beside Flax and PyTorch"),
}
TRAINING_COMMANDS = {name: command.task for name, command in COMMANDS.items() if command.task}


def is_built_in(task: type) -> bool:
    """Whether a task's class has a command of its own, which its subclasses lack."""
    return "command" in vars(task) and task.__module__.startswith("seqjax.")
