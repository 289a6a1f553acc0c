import os
from pathlib import Path

import pytest

from seqjax.data.datasets.labelled_sets import LABELLED_SETS
from seqjax.data.io.row_settings import RowSettings
from seqjax.data.labelled import read_labelled, read_named_set


def local(path):
    found = Path(os.environ.get("SEQJAX_DATA", "absent"), path)
    if not found.exists():
        pytest.skip(f"$SEQJAX_DATA does not hold {path}")
    return str(found)


@pytest.mark.parametrize(
    ("name", "classes", "sizes"),
    [
        ("sst2", 2, {"train": 6920, "valid": 872, "test": 1821}),
        ("trec", 6, {"train": 5452, "test": 500}),
        ("trec_fine", 50, {"train": 5452, "test": 500}),
        ("mr", 2, 10662),
        ("sms_spam", 2, 5574),
        ("dna_splice", 3, 3190),
    ],
)
def test_named_sets_have_their_published_sizes(name, classes, sizes):
    dataset = LABELLED_SETS[name]
    local(dataset.files["train"][0].path)
    frames = {split: rows.frame for split, rows in read_named_set(name).items()}
    assert frames["train"]["label"].nunique() == classes
    if isinstance(sizes, dict):
        assert {split: len(frame) for split, frame in frames.items()} == sizes
    else:
        assert sum(map(len, frames.values())) == sizes and 0.18 < len(frames["test"]) / sizes < 0.22
        assert not set(frames["train"]["sequence"]) & set(frames["test"]["sequence"])


def test_a_real_spreadsheet_export_loses_no_row(caplog):
    settings = RowSettings(encoding="latin-1", label_column="v1")
    rows, found = read_labelled([local("sms_spam/spam.csv")], settings)
    assert rows.frame["label"].value_counts().to_dict() == {"ham": 4825, "spam": 747}
    assert found.text_column == "v2" and "50 rows" in caplog.text
