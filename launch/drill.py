"""Kills and damages training runs, and checks that each still ends as an undisturbed one does.

Usage, on Linux: .venv/bin/python launch/drill.py [--kills=50] [--seed=0] [--small_disk=FOLDER]
"""

import argparse
import contextlib
import itertools
import os
import random
import resource
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from seqjax.training.checkpoints import Checkpoints
from seqjax.training.metrics_log import logged_rows
from seqjax.training.run_directory import RunDirectory

STEPS, EVAL_EVERY = 240, 20
# Whatever a checkpoint must hold: dropout, a carry, a plateau schedule and an average.
FLAGS = f"""--steps={STEPS} --eval_every={EVAL_EVERY} --checkpoint_every=15 --log_every=1 --hidden_size=32
--embedding_size=8 --batch_size=8 --sequence_length=32 --dropout=0.1 --learning_rate=0.05 --schedule=plateau
--averaging=tail --average_start=150""".split()
MOMENTS = ("start-up", "mid-save", "validation", "any step")
KILLS_IN_A_RUN = 10


class Run:
    def __init__(self, text: Path, path: Path) -> None:
        self.path = path
        self._command = [
            sys.executable,
            "-m",
            "seqjax",
            "train_lm",
            f"--train={text}",
            f"--workdir={path}",
            *FLAGS,
        ]

    @contextlib.contextmanager
    def started(self) -> Iterator[subprocess.Popen[str]]:
        with subprocess.Popen(
            self._command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
        ) as process:
            try:
                yield process
            finally:
                process.kill()

    def finish(self) -> Any:
        """All that must be the same to the bit: the result, the log but for its clocks, and the weights."""
        with self.started() as process:
            log = process.communicate()[1]
        if process.returncode:
            sys.exit(f"{self.path.name} did not finish:\n{log}")
        clocks = ("seconds", "tokens_per_second")
        rows = [
            {name: row[name] for name in row if name not in clocks}
            for row in logged_rows(RunDirectory(self.path))
        ]
        step, weights, _ = Checkpoints(self.path).best(None)
        return (
            (self.path / "result.json").read_text(),
            rows,
            step,
            {k: v.tobytes() for k, v in weights.items()},
        )

    def rows(self) -> list[dict[str, Any]]:
        return [row for row in logged_rows(RunDirectory(self.path)) if row["step"]]

    def saved_step(self) -> int:
        return max(Checkpoints(self.path).steps(), default=0)

    def is_saving(self) -> bool:
        return any(self.path.glob("checkpoints/*tmp*"))

    def is_validating(self) -> bool:
        return len(self.rows()) % EVAL_EVERY == EVAL_EVERY - 1

    def wait_for_step(self, process: subprocess.Popen[str], step: int, since: float) -> None:
        """Until this process, and not an earlier one, has logged the step."""
        log, saved = self.path / "metrics.jsonl", self.saved_step()
        wait(
            process,
            lambda: log.exists() and log.stat().st_mtime > since and len(self.rows()) >= max(step, saved + 1),
        )


def wait(process: subprocess.Popen[str], ready: Callable[[], bool]) -> None:
    while not ready():
        if process.poll() is not None:
            sys.exit(f"the run ended before its fault:\n{process.communicate()[1]}")
        time.sleep(0.002)


def kill(run: Run, moment: str, rng: random.Random, start_up_seconds: float) -> None:
    since, step = time.time(), run.saved_step() + rng.randint(1, 15)
    with run.started() as process:
        if moment == "start-up":
            deadline, log = since + rng.uniform(0, start_up_seconds), run.path / "metrics.jsonl"
            wait(process, lambda: time.time() > deadline or (log.exists() and log.stat().st_mtime > since))
            return
        run.wait_for_step(process, step, since)
        holds = {"mid-save": run.is_saving, "validation": run.is_validating}.get(moment, lambda: True)
        # Frozen first, to be sure of where the kill lands.
        while True:
            wait(process, holds)
            time.sleep(rng.uniform(0, 0.01))
            process.send_signal(signal.SIGSTOP)
            os.waitpid(process.pid, os.WUNTRACED)
            if holds():
                return
            process.send_signal(signal.SIGCONT)


def truncate_the_newest_checkpoint(run: Run, rng: random.Random) -> None:
    files = [path for path in (run.path / f"checkpoints/{run.saved_step()}").rglob("*") if path.is_file()]
    largest = max(files, key=lambda path: path.stat().st_size)
    os.truncate(largest, rng.randrange(largest.stat().st_size))


def tear_the_log(run: Run, rng: random.Random) -> None:
    """In the line of the newest checkpoint's step, which training does not write again."""
    log = run.path / "metrics.jsonl"
    lines = log.read_bytes().splitlines(keepends=True)[: run.saved_step() + 1]  # from step 0
    log.write_bytes(b"".join(lines)[: -rng.randrange(2, len(lines[-1]))])


def fill_the_disk(run: Run, small_disk: Path | None) -> None:
    """Without a small disk to fill, a limit on the size of files makes the writes fail."""
    since, filler = time.time(), run.path.with_name("filler")
    with run.started() as process:
        run.wait_for_step(process, run.saved_step() + 5, since)
        if small_disk:
            with contextlib.suppress(OSError), filler.open("wb", buffering=0) as file:
                while file.write(bytes(4096)):
                    pass
        else:
            size = (run.path / "metrics.jsonl").stat().st_size + 16_000
            resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (size, size))
        log = process.communicate()[1]
    filler.unlink(missing_ok=True)
    if process.returncode != 1 or "no room" not in log.splitlines()[-1] or "Traceback" in log:
        sys.exit(f"a full disk gave no clear message:\n{log}")


def drill(scratch: Path, kills: int, rng: random.Random, small_disk: Path | None) -> None:
    text = scratch / "text.txt"
    text.write_text(" ".join(rng.choices(["the", "owl", "sees", "rain", "and", "snow\n"], k=100_000)))
    began, undisturbed = time.time(), Run(text, scratch / "undisturbed")
    expected = undisturbed.finish()
    start_up_seconds = time.time() - began - undisturbed.rows()[-1]["seconds"]
    moments = list(itertools.islice(itertools.cycle(MOMENTS), kills))
    rng.shuffle(moments)

    def check(run: Run, faults: str) -> None:
        if run.finish() != expected:
            sys.exit(f"{faults}: the run ended differently")
        print(f"{faults}: the same result, log and weights", flush=True)

    while moments:
        run, done = Run(text, scratch / f"killed-{len(moments)}"), Counter[str]()
        while moments and done.total() < KILLS_IN_A_RUN and run.saved_step() < STEPS - 3 * EVAL_EVERY:
            kill(run, moments[-1], rng, start_up_seconds)
            done[moments.pop()] += 1
        check(run, "killed in " + ", ".join(f"{moment} ({count})" for moment, count in sorted(done.items())))
    with tempfile.TemporaryDirectory(dir=small_disk or scratch) as folder:
        run = Run(text, Path(folder) / "damaged")
        for damage in (truncate_the_newest_checkpoint, tear_the_log):
            since = time.time()
            with run.started() as process:
                run.wait_for_step(process, run.saved_step() + 35, since)
            damage(run, rng)
        fill_the_disk(run, small_disk)
        check(run, "a truncated checkpoint, a torn log line and a full disk")
    print(f"{kills} of {kills} kills, and nothing lost")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--small_disk", type=Path, help="a file system of a few megabytes, which is filled up"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SEQJAX_CACHE"] = f"{scratch}/cache"
        drill(Path(scratch), options.kills, random.Random(options.seed), options.small_disk)
