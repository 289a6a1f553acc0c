"""`seqjax analyze` on a run of each built-in task."""

import dataclasses
import json

import numpy as np
import pytest

from seqjax.tasks import classifier, memory
from tests.training.parallel_cases import cases, write_data

INPUTS = {
    "words": "words.txt",
    "masked": "text.txt",
    "classifier": "rows.csv",
    "tagger": "text.txt",
    "translator": "text.txt",
    "forecaster": "series.csv",
    "transcriber": "speech.csv",
    "captioner": "pictures.csv",
    "answerer": "stories.csv",
    "memory": "sums.npz",
    "numeric": "sums.npz",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", INPUTS)
def test_gates_and_gradient_flow_of_a_file(name, tmp_path, cli):
    write_data(tmp_path)
    x = np.random.default_rng(0).random((20, 12, 2))
    np.savez(tmp_path / "sums.npz", x=x, y=np.arange(20) % 2)
    numeric = classifier, classifier.Config(train=tmp_path / "sums.npz", hidden_size=4)
    task, config = cases(tmp_path).get(name, numeric)
    task.train(dataclasses.replace(config, cell="gru", steps=1), tmp_path / "run")
    pictures = f"--gates={tmp_path}/gates.png", f"--gradient_flow={tmp_path}/flow.png", "--distance=3"
    status, output, log = cli(
        "analyze", f"--workdir={tmp_path}/run", f"--input={tmp_path / INPUTS[name]}", *pictures
    )
    assert status == 0, log
    found = json.loads(output)
    assert (
        found["gates"]["activity"].keys() == {"reset", "update"} and min(found["gradient_flow"]["norms"]) > 0
    )
    if task is memory:
        np.testing.assert_allclose(
            memory.load(tmp_path / "run").probe_inputs(None, tmp_path / "sums.npz").xs, x, 1e-6
        )
