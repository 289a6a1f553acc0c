"""A run of each task. `python -m tests.training.parallel_cases DATA FOLDER JSON [ADDRESS ID]` trains them."""

import dataclasses
import json
import random
import sys
from pathlib import Path

import jax
from jax._src.distributed import global_state

from seqjax.experiments import answerer, captioner, transcriber
from seqjax.tasks import classifier, forecaster, lm, memory, tagger, translator
from tests import labelled, media, sequences, texts

# Six rows divide among two devices, and not among four.
SHARED = {"steps": 40, "batch_size": 6, "log_every": 1, "eval_every": 20, "checkpoint_every": 20}
SHARED |= {"hidden_size": 16, "dropout": 0.2}
WORDS = {"tokenizer": "word", "num_layers": 2, "softmax_samples": 300, "weight_dropout": 0.2}
WORDS |= {"embedding_dropout": 0.1, "activation_penalty": 2, "temporal_penalty": 1, "accumulation_steps": 2}
PICTURES = {
    "image_size": 16,
    "embedding_size": 16,
    "beam_size": 1,
    "optimizer": "adamw",
    "image_channels": (8,),
}
SERIES = {"target_columns": "wave", "decoding": "stepwise", "patch_length": 2, "learning_rate": 0.005}


def write_data(folder):
    rng = random.Random(0)
    texts.write(folder / "words.txt", " ".join(f"w{int(900 * rng.random() ** 2)}" for _ in range(4000)))
    texts.write(folder / "text.txt", texts.sentences(100))
    texts.write(folder / "rows.csv", labelled.as_csv(labelled.rows(120)))
    texts.write(folder / "tagged.txt", sequences.as_columns(sequences.tagged(60)))
    texts.write(folder / "pairs.tsv", sequences.as_tsv(sequences.pairs(60)))
    texts.write(folder / "series.csv", sequences.series(90).assign(kind=["a", "b"] * 45).to_csv(index=False))
    media.write_all(folder, 30)


def cases(data):
    return {
        "words": (lm, texts.config(train=data / "words.txt", **SHARED, **WORDS)),
        "masked": (lm, texts.config(train=data / "text.txt", objective="masked", cell="gru", **SHARED)),
        "classifier": (classifier, labelled.config(train=data / "rows.csv", **SHARED)),
        "memory": (memory, memory.Config(length=9, num_layers=2, cell="min_gru", **SHARED)),
        "tagger": (tagger, sequences.tagging(train=data / "tagged.txt", **SHARED)),
        "translator": (translator, sequences.translating(train=data / "pairs.tsv", beam_size=1, **SHARED)),
        "forecaster": (forecaster, sequences.forecasting(train=data / "series.csv", **SERIES, **SHARED)),
        "transcriber": (transcriber, transcriber.Config(train=data / "speech.csv", num_layers=1, **SHARED)),
        "captioner": (captioner, captioner.Config(train=data / "pictures.csv", **PICTURES, **SHARED)),
        "answerer": (answerer, answerer.Config(train=data / "stories.csv", hops=1, **SHARED)),
    }


def train_all(data, folder, names=None, **settings):
    for name, (task, config) in cases(data).items():
        if name in (names or [name]):
            task.train(dataclasses.replace(config, **settings), folder / name)


def number_as_a_pod_does():
    """The devices' `process_index` follows the wiring there, and is not the process's rank."""
    own = global_state.process_id
    global_state.process_id = global_state.num_processes - 1 - own
    jax.devices()
    global_state.process_id = own
    assert jax.process_index() != own


if __name__ == "__main__":
    data, folder, settings, *place = sys.argv[1:]
    if place:
        address, options = place[0], {"cluster_detection_method": "deactivate"}
        jax.distributed.initialize(address, 2, int(place[1]), coordinator_bind_address=address, **options)
        number_as_a_pod_does()
    train_all(Path(data), Path(folder), **json.loads(settings))
