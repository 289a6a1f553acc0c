import dataclasses
import json

import jax
import pytest

from seqjax.training.checkpoints import Checkpoints
from tests.texts import logged
from tests.training.parallel_cases import cases, write_data


@pytest.mark.slow
@pytest.mark.parametrize("name", ["words", "classifier", "memory"])
def test_bfloat16_rounds_the_products_and_nothing_that_is_kept(name, tmp_path):
    write_data(tmp_path)
    task, config = cases(tmp_path)[name]
    config = dataclasses.replace(config, cell="lstm", num_layers=1, steps=3, implementation="scan")
    task.train(config, tmp_path / "exact")
    rounded = dataclasses.replace(config, dtype="bfloat16", matmul_precision="high", deterministic=True)
    task.train(rounded, tmp_path / "rounded")
    exact, losses = ([row["loss"] for row in logged(tmp_path / run)[1:]] for run in ("exact", "rounded"))
    assert losses != exact and losses == pytest.approx(exact, rel=0.02)
    stored = [Checkpoints(tmp_path / "rounded")._load(3, part, None) for part in ("params", "training")]
    assert {str(leaf.dtype) for leaf in jax.tree.leaves(stored)} == {"float32", "int32"}
    record = json.loads((tmp_path / "rounded/run.json").read_text())
    assert (record["settings"]["matmul_precision"], record["devices"][0]["platform"]) == (
        "high",
        jax.default_backend(),
    )
