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
from tests import labelled, texts

TRAINING = "--steps=4 --checkpoint_every=2 --eval_every=2 --hidden_size=3 --batch_size=2"
KINDS = {
    "lm": f"train_lm --train=text.txt --embedding_size=2 --sequence_length=8 --averaging=tail {TRAINING}",
    "ngram": "train_lm --train=text.txt --model=ngram --tokenizer=word --order=3",
    "classifier": f"train_classifier --train=rows.csv --embedding_size=2 --cell=gru {TRAINING}",
    "memory": f"train_memory --length=4 --cell=elman --optimizer=sgd {TRAINING}",
}
INPUTS = {"lm": "text.txt", "ngram": "text.txt", "classifier": "rows.csv", "memory": "sums.npz"}


def write_data(folder):
    texts.write(folder / "text.txt", texts.sentences(12))
    texts.write(folder / "rows.csv", labelled.as_csv(labelled.rows(30)))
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
