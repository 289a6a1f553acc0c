"""Keys that have been renamed since format 1, where the stored runs alone would not show a mistake."""

import json
from pathlib import Path

import pytest

from seqjax.training.checkpoints import Checkpoints
from seqjax.training.migration.names import migrated_arrays, migrated_benchmark_rows
from seqjax.training.run_directory import RunDirectory

LM = Path(__file__).parent / "1/lm"


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ("iterate.blank", "raw_params.embedded_mask_token"),
        ("iterate.widths", "raw_params.interval_widths"),
        ("optimizer.momentum.trace.blank", "optimizer.momentum.trace.embedded_mask_token"),
        ("iterate.recurrent.weights.0.widths", "raw_params.recurrent.weights.0.widths"),
        ("carry.0.blank", "carry.0.blank"),
    ],
)
def test_arrays_are_renamed_but_for_a_cells_own_and_only_in_format_1(stored, expected):
    assert migrated_arrays({stored: 0}, {"position": {}}) == {expected: 0}
    assert migrated_arrays({stored: 0}, {"progress": {}}) == {stored: 0}


def test_a_checkpoint_keeps_its_best_metric():
    progress = Checkpoints(LM).latest()
    rows = map(json.loads, (LM / "metrics.jsonl").read_text().splitlines())
    assert progress.best_metric == next(
        row["valid_loss"] for row in rows if row["step"] == progress.best_step
    )


def test_a_record_names_its_implementation():
    stored, record = json.loads((LM / "run.json").read_text()), RunDirectory(LM).existing_record()
    assert record["implementation"] == stored["evaluator"] and "evaluator" not in record


def test_a_released_benchmark_file_is_reported_beside_a_new_one(cli, tmp_path):
    case = {"cell": "gru", "pass": "forward", "shape": "3x2x4", "seconds": 0.5}
    rows = {
        "old": case | {"contender": "auto", "evaluator": "fused"},
        "new": case | {"method": "auto", "implementation": "fused"},
    }
    assert migrated_benchmark_rows([rows["old"]]) == [rows["new"]]
    for name, row in rows.items():
        results = {"settings": {"implementation": ["auto"]}, "devices": [{"kind": "cpu"}], "rows": [row]}
        (tmp_path / f"{name}.json").write_text(json.dumps(results))
    status, output, log = cli("report", tmp_path / "old.json", tmp_path / "new.json", "--output_format=csv")
    assert (status, output.splitlines()[1:]) == (0, ["gru,forward,3x2x4,auto,500.0,500.0,1.0"]), log
