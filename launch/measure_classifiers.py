"""Measures the tables of docs/classification.md.

Usage: python launch/measure_classifiers.py DIRECTORY [SET ...]

Runs are kept in DIRECTORY, and finished ones are not repeated. The SVM needs scikit-learn.
"""

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

from seqjax.data.labelled import read_named_set

RECIPES = Path(__file__).parent / "recipes"
SEEDS = (0, 1, 2)
POOLED = ["--ngrams=0", "--pooling=mean", "--dropout=0.1", "--epochs=20"]
# For each recipe, what the linear and feed-forward models change in it.
BASELINES = {"sst2": POOLED, "trec": POOLED, "dna_splice": []}
WITH_DEFAULTS = ("mr", "sms_spam", "trec_fine")


def variants(dataset: str) -> dict[str, list[str]]:
    if dataset in WITH_DEFAULTS:
        return {"defaults": [f"--dataset={dataset}"]}
    recipe = f"--flagfile={RECIPES / dataset}.cfg"
    baselines = {model: [recipe, f"--model={model}", *BASELINES[dataset]] for model in ("mlp", "linear")}
    return {"recipe": [recipe], **baselines}


def train(flags: list[str], workdir: Path) -> tuple[float, float]:
    """The test accuracy, and the seconds that the whole command took."""
    timing = workdir.with_suffix(".seconds")
    if not timing.exists():
        started = time.monotonic()
        command = [sys.executable, "-m", "seqjax", "train_classifier", *flags, f"--workdir={workdir}"]
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            sys.exit(done.stderr)
        timing.write_text(str(time.monotonic() - started))
    return json.loads((workdir / "result.json").read_text())["test"]["accuracy"], float(timing.read_text())


def svm_accuracy(name: str) -> float:
    """With scikit-learn's defaults, on all the training rows: it needs none for validation."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.pipeline import make_pipeline
    from sklearn.svm import LinearSVC

    splits = read_named_set(name)
    training, test = splits["train"].frame, splits["test"].frame
    svm = make_pipeline(TfidfVectorizer(ngram_range=(1, 2)), LinearSVC(random_state=0))
    return svm.fit(training["sequence"], training["label"]).score(test["sequence"], test["label"])


def main(directory: str, *datasets: str) -> None:
    for dataset in datasets or (*BASELINES, *WITH_DEFAULTS):
        for name, flags in variants(dataset).items():
            runs = [train([*flags, f"--seed={s}"], Path(directory, f"{dataset}-{name}-{s}")) for s in SEEDS]
            accuracies, seconds = zip(*runs, strict=True)
            mean, spread = statistics.mean(accuracies), statistics.stdev(accuracies)
            print(f"{dataset} {name}: {mean:.3f} ± {spread:.3f}, at most {max(seconds):.0f} s", flush=True)
        if dataset != "dna_splice":
            print(f"{dataset} TF-IDF bigram SVM: {svm_accuracy(dataset):.3f}", flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= {*BASELINES, *WITH_DEFAULTS}:
        sys.exit(__doc__)
    main(*sys.argv[1:])
