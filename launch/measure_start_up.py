"""Times training commands on made-up files, from an empty cache and then from a filled one."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np


def sentences(count: int, length: int, vocabulary: int) -> list[list[str]]:
    words = np.array([f"w{index}" for index in range(vocabulary)], dtype=object)
    zipf = 1 / np.arange(1, vocabulary + 1)
    return np.random.default_rng(0).choice(words, (count, length), p=zipf / zipf.sum()).tolist()


def labelled(rows: list[list[str]]) -> str:
    return "text,label\n" + "".join(f"{' '.join(row)},{index % 2}\n" for index, row in enumerate(rows))


def series(steps: int) -> str:
    dates, values = (
        np.datetime64("2000-01-01T00:00") + np.arange(steps),
        np.random.default_rng(0).random(steps),
    )
    return "date,y\n" + "".join(f"{date},{value:.3f}\n" for date, value in zip(dates, values, strict=True))


def small_files() -> Iterator[tuple[str, str, str]]:
    """Each command, with the name and the text of its `--train` file."""
    rows = sentences(200, 8, 20)
    yield "train_lm", "book.txt", "\n".join(map(" ".join, rows))
    yield "train_classifier", "rows.csv", labelled(rows)
    yield "train_tagger", "tagged.txt", "\n".join("".join(f"{w} N{len(w)}\n" for w in row) for row in rows)
    yield "train_forecaster", "series.csv", series(500)
    yield "train_translator", "pairs.tsv", "".join(f"{' '.join(r)}\t{' '.join(r[::-1])}\n" for r in rows)
    yield "train_memory", "", ""


def large_files() -> Iterator[tuple[str, str, str]]:
    rows = sentences(500_000, 21, 30_000)
    text = "\n".join(map(" ".join, rows))
    yield "train_lm", "book.txt", (text * (10**9 // len(text) + 1))[: 10**9]
    yield "train_classifier", "rows.csv", labelled(rows)
    yield "train_forecaster", "series.csv", series(2_000_000)


def run(arguments: list[str], folder: str) -> tuple[float, float]:
    """Seconds, and the peak of resident memory in GiB."""
    line = ["time", "--format=%e %M", sys.executable, "-m", "seqjax", *arguments]
    environment = {name: value for name, value in os.environ.items() if "COMPILATION_CACHE" not in name}
    environment["SEQJAX_CACHE"] = f"{folder}/cache"
    if (done := subprocess.run(line, cwd=folder, env=environment, capture_output=True, text=True)).returncode:
        sys.exit(done.stderr)
    seconds, kibibytes = map(float, done.stderr.split()[-2:])
    return seconds, kibibytes / 2**20


def two_runs(arguments: list[str], name: str, text: str) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        if name:
            Path(folder, name).write_text(text)
            arguments = [*arguments, f"--train={name}"]
        return [figure for each in "ab" for figure in run([*arguments, f"--workdir={each}"], folder)]


def main(is_large: bool) -> None:
    files, flag, repeats = (large_files, "--dry_run", 1) if is_large else (small_files, "--steps=2", 3)
    for command, name, text in files():
        medians = np.median([two_runs([command, flag], name, text) for _ in range(repeats)], axis=0)
        print(
            "{}: {:.1f} s and {:.1f} GiB, then {:.1f} s and {:.1f} GiB".format(command, *medians), flush=True
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", action="store_true", help="dry runs on large files, with 2 GB of disk")
    is_large = parser.parse_args().large
    if not shutil.which("time"):
        parser.error("it needs GNU time, which reports a command's peak memory")
    main(is_large)
