"""The speed of generation, from a run to its report."""

import csv
import io
import itertools
import json
import types

import pytest

from seqjax.tasks import lm
from seqjax.tasks.lm import speed
from tests.texts import config

pytestmark = pytest.mark.slow


def test_it_is_stored_beside_the_results_and_reported(text_file, tmp_path, cli, monkeypatch):
    # The first round compiles, and one of the others is disturbed.
    clock = itertools.accumulate([0, 100, 0, 2, 0, 2, 0, 50, 0, 2, 0, 2])
    monkeypatch.setattr(speed, "time", types.SimpleNamespace(perf_counter=clock.__next__))
    monkeypatch.setattr(speed, "batch_size", lambda: 8)
    plain, timed = tmp_path / "plain", tmp_path / "timed"
    lm.train(config(train=text_file, steps=2), plain)
    lm.train(config(train=text_file, steps=2, time_generation=True), timed)
    assert (plain / "result.json").read_bytes() == (timed / "result.json").read_bytes()
    assert "speeds" not in json.loads((plain / "run.json").read_text())

    columns = "--columns=cell,tokens_per_second,generated_tokens_per_second"
    status, table, _ = cli("report", str(timed), columns, "--output_format=csv")
    (row,) = csv.DictReader(io.StringIO(table))
    assert status == 0 and float(row["generated_tokens_per_second"]) == 8 * 500 / 2

    record = json.loads((plain / "run.json").read_text())
    record["host"]["cores"] += 1
    (plain / "run.json").write_text(json.dumps(record))
    status, _, log = cli("report", str(plain), str(timed))
    assert status == 0 and "different hardware" in log
