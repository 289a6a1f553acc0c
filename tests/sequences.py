"""Made-up series, tagged sentences and translations, and small runs on them."""

import random

import numpy as np
import pandas as pd

from seqjax.data.series.reader import read_series
from seqjax.data.series.schema import Schema
from seqjax.tasks import forecaster, tagger, translator

TINY = {"hidden_size": 16, "embedding_size": 16, "batch_size": 16, "learning_rate": 0.02}
TINY |= {"eval_every": 1000, "checkpoint_every": 1000}
NUMBERS = {"eins": "one", "zwei": "two", "drei": "three", "vier": "four", "fünf": "five", "$x$": "=six"}


def series(count, seed=0):
    """A noisy weekly wave, and an autoregression that is far from zero."""
    rng = np.random.default_rng(seed)
    wave = 10 + 3 * np.sin(np.arange(count) * 2 * np.pi / 7) + rng.normal(0, 0.3, count)
    drift = np.zeros(count)
    for step, noise in enumerate(rng.normal(0, 20, count)):
        drift[step] = 0.7 * drift[step - 1] + noise
    days = pd.date_range("2020-01-01", periods=count).strftime("%Y-%m-%d")
    return pd.DataFrame({"date": days, "wave": wave.round(3), "drift": (500 + drift).round(3)})


def read_table(source, usual=None, **flags):
    config = forecaster.Config(**flags)
    return read_series(
        source if isinstance(source, pd.DataFrame) else str(source), config, config, usual or Schema()
    )


def tagged(count, seed=0):
    """Names are new each time, so only their capitals give them away."""
    rng, sentences = random.Random(seed), []

    def name():
        return rng.choice("ABCDE") + "".join(rng.choices("abcde", k=4))

    for _ in range(count):
        sentence = []
        for _ in range(rng.randint(1, 3)):
            sentence += [(name(), "I-PER" if index else "B-PER") for index in range(rng.randint(1, 2))]
            sentence.append((rng.choice(["met", "#", "saw", name().lower()]), "O"))
        sentences.append(sentence)
    return sentences


def as_columns(sentences, between=" "):
    return "".join("".join(f"{word}{between}{tag}\n" for word, tag in each) + "\n" for each in sentences)


def pairs(count, seed=0):
    """Number words, translated in reverse order."""
    rng = random.Random(seed)
    sources = [rng.choices(list(NUMBERS), k=rng.randint(1, 5)) for _ in range(count)]
    return [(" ".join(words), " ".join(NUMBERS[word] for word in words[::-1])) for words in sources]


def as_tsv(rows):
    return "".join("\t".join(row) + "\n" for row in rows)


def forecasting(**settings):
    network = TINY | {"steps": 150} if settings.get("model", "rnn") == "rnn" else {}
    return forecaster.Config(**network | {"horizon": 5, "lookback": 14} | settings)


def tagging(**settings):
    return tagger.Config(**TINY | {"steps": 120, "character_size": 8} | settings)


def translating(**settings):
    return translator.Config(**TINY | {"steps": 2, "tokenizer": "word", "dropout": 0.0} | settings)
