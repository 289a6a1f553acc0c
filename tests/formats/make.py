"""Stores a tiny run of each kind that the current format lacks: `python -m tests.formats.make [KIND ...]`.

Stored runs are never made again. They are what users have on their disks.
"""

import contextlib
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import seqjax
from seqjax import interop
from seqjax.__main__ import main
from seqjax.data.datasets.memory_problems import adding
from seqjax.layers import BY_NAME
from seqjax.training.migration import FORMAT_VERSION
from tests import labelled, media, own_cells, own_tasks, sequences, texts

STEPS = "--steps=4 --checkpoint_every=2 --eval_every=2 --batch_size=2"
TRAINING, WINDOW = f"{STEPS} --hidden_size=3", "--lookback=4 --horizon=2"
MODERN = "lru,rglru,mamba,slstm,mlstm,gated_deltanet,attention"
SERIES = f"--train=series.csv {WINDOW} --split=40,20"
SHOPS = f"--train=shops.csv --id_column=shop --future_covariates=holiday {WINDOW}"
PICTURES = "--train=pictures.csv --image_size=16 --image_channels=2"
LM = f"train_lm --train=text.txt --embedding_size=2 --sequence_length=8 {TRAINING}"
CLASSIFIER = f"train_classifier --train=rows.csv {TRAINING}"
# So fast that validation stalls before the checkpoint that tests resume from.
STALLING = "--eval_every=1 --optimizer=sgd --learning_rate=4"
KINDS = {
    "lm": f"{LM} --averaging=tail",
    "ngram": "train_lm --train=text.txt --model=ngram --tokenizer=word --order=3",
    "classifier": f"{CLASSIFIER} --embedding_size=2 --cell=gru",
    "memory": f"train_memory --length=4 --cell=elman --optimizer=sgd {TRAINING}",
    "tagger": f"train_tagger --train=tagged.txt --embedding_size=2 --character_size=2 {TRAINING}",
    "translator": f"train_translator --train=pairs.tsv --embedding_size=4 --tokenizer=word {TRAINING}",
    "forecaster": f"train_forecaster {SERIES} --embedding_size=2 --target_columns=wave {TRAINING}",
    **{model: f"train_forecaster {SERIES} --model={model}" for model in ("ar", "ses")},
    "kalman": f"train_forecaster {SERIES} --model=kalman --hidden_size=1 --target_columns=drift",
    "muon": f"{LM} --optimizer=muon",
    "plateau": f"{LM} {STALLING} --schedule=plateau",
    "nonmonotone": f"{LM} {STALLING} --schedule=constant --averaging=nonmonotone --average_patience=0",
    "masked": f"{LM} --objective=masked --tokenizer=word",
    "feedforward": f"{LM} --model=feedforward --order=3",
    "bpe": f"{LM} --tokenizer=bpe --vocab_size=280",
    "vectors": f"{CLASSIFIER} --vectors=vectors.txt",
    "own_cell": f"{LM} --cell=stored_cell:Leaky --cell_folder=code --cell_options=leak=0.25",
    "continued": f"{CLASSIFIER} --embedding_size=2 --cell=gru --init_from=classifier",
    "transferred": f"{CLASSIFIER} --init_from=lm",
    "transcriber": f"train_transcriber --train=speech.csv --num_layers=1 --nobidirectional {TRAINING}",
    "captioner": f"train_captioner {PICTURES} --embedding_size=4 --tokenizer=word {TRAINING}",
    "answerer": f"train_answerer --train=stories.csv --hops=2 --valid=stories.csv {TRAINING}",
    "modern": f"{LM} --cell={MODERN} --num_layers=7 --block --hidden_size=4 --embedding_size=4",
    "documents": f"{LM} --documents=lines --schedule=wsd --averaging=ema --freeze=embedding",
    "regression": f"{CLASSIFIER} --train=numbers.csv --regression --embedding_size=2 --ngrams=2",
    "shops": f"train_forecaster {SHOPS} {TRAINING}",
    "parity": f"train_memory --dataset=parity --length=4 --test_length=6 {TRAINING}",
    "own_task": f"train --task=stored_task:Centred --task_folder=code --penalty=0.5 {STEPS}",
}
SWEEP = f"sweep train_memory --length=4 --vary_cell=elman,gru --seeds=0,1 {TRAINING} --workdir=sweep"
_INPUT_OF = {"train_lm": "text.txt", "train_classifier": "rows.csv", "train_memory": "sums.npz"}
_INPUT_OF |= {"train_tagger": "tagged.txt", "train_translator": "pairs.tsv", "train_forecaster": "series.csv"}
_INPUT_OF |= {
    "train_transcriber": "speech.csv",
    "train_captioner": "pictures.csv",
    "train_answerer": "stories.csv",
    "train": "points.npz",
}
INPUTS = {kind: _INPUT_OF[command.split()[0]] for kind, command in KINDS.items()}
INPUTS |= {"regression": "numbers.csv", "shops": "later_shops.csv", "parity": "bits.npz"}
LAYERS = {
    "layer": seqjax.Stack([seqjax.Bidirectional(seqjax.GRU(2, reset_after=True)), seqjax.LSTM(3)]),
    "blocks": seqjax.Stack([seqjax.CausalConv(2), *(seqjax.Block(kind(4)) for kind in BY_NAME.values())]),
}


def write_data(folder):
    texts.write(folder / "text.txt", texts.sentences(12))
    texts.write(folder / "rows.csv", labelled.as_csv(labelled.rows(30)))
    texts.write(folder / "tagged.txt", sequences.as_columns(sequences.tagged(12)))
    texts.write(folder / "pairs.tsv", sequences.as_tsv(sequences.pairs(20)))
    table = sequences.series(75).assign(kind=["dry", "dry", "wet"] * 25)
    texts.write(folder / "series.csv", table.to_csv(index=False))
    np.savez(folder / "sums.npz", **adding(np.random.default_rng(0), 3, 4)._asdict())
    texts.write(folder / "vectors.txt", "spy 0.5 -1.0\ntea -0.25 0.75\nthe 0.1 0.2\nunseen 1.0 1.0\n")
    media.write_all(folder, 6)
    numbers = [(text, len(text) / 4) for text, _ in labelled.rows(30)]
    texts.write(folder / "numbers.csv", labelled.as_csv(numbers))
    for name, count in (("shops.csv", 40), ("later_shops.csv", 60)):
        shops = [sequences.series(60, n)[:count].assign(shop=f"s{n}") for n in range(2)]
        table = pd.concat(shops).assign(holiday=lambda each: each.index % 5 == 0)
        table.loc[table.index >= count - 2, ["wave", "drift"]] = None
        texts.write(folder / name, table.to_csv(index=False))
    np.savez(folder / "bits.npz", inputs=[[1, 0, 1], [1, 1, 1]], targets=[[0], [1]])
    np.savez(folder / "points.npz", **own_tasks.rows(4, 3))
    (folder / "code").mkdir()
    shutil.copy(own_cells.__file__, folder / "code/stored_cell.py")
    shutil.copy(own_tasks.__file__, folder / "code/stored_task.py")


def record(path, *arguments):
    with path.open("w", encoding="utf-8") as file, contextlib.redirect_stdout(file):
        assert main([*arguments]) == 0


def store_run(kind):
    assert main([*KINDS[kind].split(), f"--workdir={kind}"]) == 0
    for command, flag in (("evaluate", "test"), ("predict", "input")):
        record(Path(f"{kind}.{command}.txt"), command, f"--workdir={kind}", f"--{flag}={INPUTS[kind]}")


def store_sweep():
    record(Path("sweep.output.txt"), *SWEEP.split())
    record(Path("sweep.report.txt"), "report", "sweep", "--output_format=csv")


def store_weights(name):
    layer, xs = LAYERS[name], jax.random.normal(jax.random.key(1), (2, 5, 2))
    interop.save_safetensors(f"{name}.safetensors", layer, params := layer.init(jax.random.key(0), 2))
    np.savez(f"{name}.npz", xs=xs, ys=seqjax.unroll(layer, params, xs)[1])


def keep(scratch, target):
    """Copies what is new, with paths made relative."""
    for pattern in ("*.cfg", "*.json", "*.log", "*.txt"):
        for path in scratch.rglob(pattern):
            path.write_bytes(path.read_bytes().replace(f"{scratch}/".encode(), b""))
    unread = shutil.ignore_patterns("curves.png", "events.*", ".seqjax.*", "__pycache__")
    for path in [*scratch.iterdir(), *scratch.glob("code/*.py")]:
        if not (copy := target / path.relative_to(scratch)).exists():
            shutil.copytree(path, copy, ignore=unread) if path.is_dir() else shutil.copy(path, copy)


if __name__ == "__main__":
    target = Path(__file__).resolve().parent / str(FORMAT_VERSION)
    target.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_data(Path.cwd())
        shutil.copytree(target, ".", dirs_exist_ok=True)
        others = {"sweep": store_sweep} | {
            f"{name}.safetensors": partial(store_weights, name) for name in LAYERS
        }
        for kind in [kind for kind in sys.argv[1:] or [*KINDS, *others] if not Path(kind).exists()]:
            others[kind]() if kind in others else store_run(kind)
        keep(Path.cwd(), target)
