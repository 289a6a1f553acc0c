"""Stores a tiny run of each kind that the current format lacks: `python -m tests.formats.make`.

Stored runs are never made again. They are what users have on their disks.
"""

import contextlib
import shutil
import tempfile
from pathlib import Path

import numpy as np

from seqjax.__main__ import main
from seqjax.data.memory_problems import adding
from seqjax.training.run_directory import FORMAT_VERSION
from tests import labelled, sequences, texts

TRAINING = "--steps=4 --checkpoint_every=2 --eval_every=2 --hidden_size=3 --batch_size=2"
SERIES = "--train=series.csv --lookback=4 --horizon=2 --split=40,20"
KINDS = {
    "lm": f"train_lm --train=text.txt --embedding_size=2 --sequence_length=8 --averaging=tail {TRAINING}",
    "ngram": "train_lm --train=text.txt --model=ngram --tokenizer=word --order=3",
    "classifier": f"train_classifier --train=rows.csv --embedding_size=2 --cell=gru {TRAINING}",
    "memory": f"train_memory --length=4 --cell=elman --optimizer=sgd {TRAINING}",
    "tagger": f"train_tagger --train=tagged.txt --embedding_size=2 --character_size=2 {TRAINING}",
    "translator": f"train_translator --train=pairs.tsv --embedding_size=4 --tokenizer=word {TRAINING}",
    "forecaster": f"train_forecaster {SERIES} --embedding_size=2 --target_columns=wave {TRAINING}",
    **{model: f"train_forecaster {SERIES} --model={model}" for model in ("ar", "ses")},
    "kalman": f"train_forecaster {SERIES} --model=kalman --hidden_size=1 --target_columns=drift",
}
INPUTS = {"lm": "text.txt", "ngram": "text.txt", "classifier": "rows.csv", "memory": "sums.npz"}
INPUTS |= {"tagger": "tagged.txt", "translator": "pairs.tsv"}
INPUTS |= dict.fromkeys(("forecaster", "ar", "ses", "kalman"), "series.csv")


def write_data(folder):
    texts.write(folder / "text.txt", texts.sentences(12))
    texts.write(folder / "rows.csv", labelled.as_csv(labelled.rows(30)))
    texts.write(folder / "tagged.txt", sequences.as_columns(sequences.tagged(12)))
    texts.write(folder / "pairs.tsv", sequences.as_tsv(sequences.pairs(20)))
    table = sequences.series(60).assign(kind=["dry", "dry", "wet"] * 20)
    texts.write(folder / "series.csv", table.to_csv(index=False))
    np.savez(folder / "sums.npz", **adding(np.random.default_rng(0), 3, 4)._asdict())


def store(kind, scratch, target):
    run = scratch / kind
    assert main([*KINDS[kind].split(), f"--workdir={kind}"]) == 0
    for command, flag in (("evaluate", "test"), ("predict", "input")):
        with (
            (target / f"{kind}.{command}.txt").open("w", encoding="utf-8") as file,
            contextlib.redirect_stdout(file),
        ):
            assert main([command, f"--workdir={kind}", f"--{flag}={INPUTS[kind]}"]) == 0
    for name in ("flags.cfg", "run.json"):
        (run / name).write_text((run / name).read_text().replace(f"{scratch}/", ""))
    for marker in run.glob("checkpoints/**/commit_success.txt"):
        marker.write_text(marker.read_text().replace(f"{scratch}/", ""))
    # Nothing reads these back.
    shutil.copytree(run, target / kind, ignore=shutil.ignore_patterns("*.png", "events.*", ".seqjax.*"))


if __name__ == "__main__":
    target = Path(__file__).resolve().parent / str(FORMAT_VERSION)
    target.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_data(Path.cwd())
        for kind in [kind for kind in KINDS if not (target / kind).exists()]:
            if not (target / INPUTS[kind]).exists():
                shutil.copy(INPUTS[kind], target)
            shutil.copy(target / INPUTS[kind], ".")
            store(kind, Path.cwd(), target)
