import json

import numpy as np
import pytest

from seqjax.errors import Diverged
from seqjax.studies import trials
from seqjax.training.checkpoints import Checkpoints
from seqjax.training.migration import FORMAT_VERSION
from seqjax.training.run_directory import RunDirectory


@pytest.fixture
def trained(monkeypatch):
    """Replaces training by a formula, and lists the runs. The test loss ranks them the other way round.

    `trials.train.first` is called before each run, with its config and the number of runs so far.
    """
    calls = []

    def train(task, workdir, on_log=None):
        config = task.config
        run, rate = RunDirectory(workdir), config.learning_rate or 0.1
        if run.result():
            return run.result()
        calls.append((config.hidden_size, rate, config.seed))
        train.first(config, len(calls))
        if rate > 5:
            raise Diverged("too fast")
        loss = abs(np.log10(rate) + 2) + 1 / config.hidden_size + config.seed + (config.length == 500)
        (run.path / "checkpoints/6").mkdir(parents=True, exist_ok=True)
        record = {"format_version": FORMAT_VERSION, "command": "train_memory", "pinned": {}}
        record |= {"data_files": {}, "data_sha256": {}, "settings": config.as_dict() | {"steps": 6}}
        run.write("run.json", json.dumps(record))
        rows = [
            {"step": step, "seconds": step, "valid_loss": loss + 6 - step, "valid_accuracy": loss}
            for step in range(7)
        ]
        for count, row in enumerate(rows if on_log else [], 1):
            run.write("metrics.jsonl", "\n".join(map(json.dumps, rows[:count])))
            on_log(row)
        result = {"step": 6, "valid": {"loss": loss, "accuracy": loss}, "test": {"loss": -loss}}
        run.write("result.json", json.dumps(result))
        return result

    train.first = lambda config, count: None
    monkeypatch.setattr(trials, "train", train)
    monkeypatch.setattr(Checkpoints, "best", lambda self, abstract: self.require_scored())
    return calls
