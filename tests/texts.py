"""Made-up text, and a small run on it."""

import json
import random

import jax

from seqjax.tasks import lm
from seqjax.training.checkpoints import Checkpoints

TINY = {
    "hidden_size": 16,
    "embedding_size": 8,
    "batch_size": 4,
    "sequence_length": 16,
    "steps": 12,
    "dropout": 0.1,
}


def sentences(count, seed=0):
    """Each line holds three free choices among four words, so its entropy is 3 ln 4 nats."""
    rng = random.Random(seed)
    choices = (
        ["cat", "dog", "élan", "owl"],
        ["sees", "hears", "likes", "finds"],
        ["rain", "snow", "wind", "fog"],
    )
    return "".join("the {} {} {}\n".format(*map(rng.choice, choices)) for _ in range(count))


def write(path, text):
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def content(text):
    return "".join(text.pieces())


def flags(**settings):
    return [f"--{name}={value}" for name, value in (TINY | settings).items()]


def config(**settings):
    return lm.Config(**TINY | settings)


def logged(workdir):
    """The rows of metrics.jsonl, without the figures that depend on the clock."""
    rows = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    return [
        {k: v for k, v in row.items() if k != "seconds" and not k.endswith("_per_second")} for row in rows
    ]


def outcome(workdir):
    """Everything that a resumed run must share, to the bit, with an uninterrupted one."""
    weights = [leaf.tobytes() for leaf in jax.tree.leaves(lm.load(workdir).params)]
    return (workdir / "result.json").read_text(), logged(workdir), weights, Checkpoints(workdir).latest().step


def snapshot(directory):
    return {
        path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and path.suffix != ".lock"
    }
