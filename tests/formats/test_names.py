"""Keys that have been renamed since format 1, where the stored runs alone would not show a mistake."""

import json
from pathlib import Path

import pytest

from seqjax.training.checkpoints import Checkpoints
from seqjax.training.migration import migrate
from seqjax.training.migration.names import migrated_arrays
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


@pytest.mark.parametrize(
    ("settings", "pin"),
    [({"optimizer": "muon"}, "muon_by_name"), ({"accumulation_steps": 2}, "equal_batches")],
)
def test_format_1_keeps_its_way_of_stepping(settings, pin):
    stored = json.loads((LM / "run.json").read_text())
    assert pin not in migrate(stored)["pinned"]
    assert migrate(stored | {"settings": stored["settings"] | settings})["pinned"][pin]
