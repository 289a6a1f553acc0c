"""Made-up labelled rows, and a small run on them."""

import csv
import io
import random

from seqjax.tasks import classifier

TINY = {"hidden_size": 8, "embedding_size": 8, "batch_size": 8, "steps": 60, "learning_rate": 0.02}
TINY |= {"eval_every": 30, "checkpoint_every": 1000}
CUES = {"007": ["spy", "agent"], "NA": ["null", "nothing"], "=sum": ["café", "tea"]}


def rows(count, seed=0, longest=6):
    """Each text holds one word that gives its label away."""
    rng, made = random.Random(seed), []
    for index in range(count):
        label = list(CUES)[index % 3]
        words = [
            *rng.choices(["the", "a", "big,", "old", "one"], k=rng.randrange(longest)),
            rng.choice(CUES[label]),
        ]
        made.append((" ".join(rng.sample(words, len(words))), label))
    return made


def as_csv(rows, header=("text", "label"), **dialect):
    file = io.StringIO()
    csv.writer(file, **{"lineterminator": "\n"} | dialect).writerows([header, *rows] if header else rows)
    return file.getvalue()


def config(**settings):
    return classifier.Config(**TINY | settings)


def flags(**settings):
    return [f"--{name}={value}" for name, value in (TINY | settings).items()]
