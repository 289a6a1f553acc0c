import dataclasses
import json
import shutil

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import seqjax
from seqjax import benchmark
from seqjax.benchmark import timing
from seqjax.benchmark.with_run import StoredRun
from seqjax.errors import UsageError
from seqjax.tasks import classifier, lm
from tests import labelled, texts

pytestmark = pytest.mark.slow

X = np.random.default_rng(0).normal(size=(4, 5, 2)).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class Own(seqjax.Task):
    hidden_size: int = 3

    @property
    def layer(self):
        return seqjax.Stack([seqjax.Bidirectional(seqjax.Elman(self.hidden_size)), seqjax.Elman(1)])

    def data(self):
        return {"train": {"x": X}, "valid": {"x": X}}

    def init(self, key):
        return self.layer.init(key, 2)

    def loss(self, params, batch, key):
        return jnp.sum((seqjax.unroll(self.layer, params, batch["x"])[1] - 1) ** 2, axis=(1, 2))


@pytest.fixture(autouse=True)
def no_large_product(monkeypatch):
    monkeypatch.setattr(timing, "matmul_flops_per_second", lambda platform, dtype: 1e9)


@pytest.fixture(scope="module")
def own_run(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("own")
    return str(workdir), seqjax.train(Own(), workdir, steps=2, batch_size=4, optimizer=optax.sgd(0.01))


def subjects(workdir, task=None, **settings):
    stored = StoredRun(workdir, task, trust_code=False)
    return stored.subjects(stored.with_defaults(benchmark.Config(workdir=workdir, **settings)))


def test_what_is_timed_is_the_runs_own_loss_on_the_named_implementation(own_run):
    workdir, result = own_run
    given = Own(config=seqjax.TrainingConfig(optimizer=optax.sgd(0.01)))
    models, _ = subjects(workdir, given)
    assert [model.names["pass"] for model in models] == ["forward", "step"]
    for model in models:
        (entry,) = model.entries(["reference"])
        assert entry.runner.implementation == "reference"
        assert entry.runner.results["losses"] == pytest.approx(result["valid"]["loss"], rel=1e-5)
    (entry,) = subjects(workdir)[0][1].entries(["scan"])
    assert entry.runner is None and "Optax" in entry.row["note"]


def test_a_runs_layers_are_found_at_each_size(own_run):
    models, cases = subjects(own_run[0], passes="forward", hidden_size="4..8", batch_size=2)
    assert [model.names["shape"] for model in models] == ["5x2x4", "5x2x8"]
    assert [(case.label, str(case.shape)) for case in cases] == [
        *[("elman", "5x2x1x8"), ("elman", "5x2x1x16")],
        *[("elman bidirectional", "5x2x4x2"), ("elman bidirectional", "5x2x8x2")],
    ]
    with pytest.raises(UsageError, match="no such setting"):
        subjects(own_run[0], sequence_length=4)


def test_every_batch_size_has_the_first_batchs_length(tmp_path):
    rows = [(" ".join(["word"] * (3 if n % 2 else 200) + [str(n)]), "ab"[n % 4 > 1]) for n in range(80)]
    table = texts.write(tmp_path / "a.csv", labelled.as_csv(rows))
    classifier.train(labelled.config(train=table, steps=1), tmp_path / "run")
    models, _ = subjects(str(tmp_path / "run"), passes="forward", batch_size="1..32")
    lengths, sizes, _ = zip(*(model.names["shape"].split("x") for model in models), strict=True)
    assert len({*lengths}) == 1 and sizes == ("1", "2", "4", "8", "16", "32")


def test_a_run_on_data_in_memory_reads_no_other(tmp_path):
    lm.train(texts.config(steps=1), tmp_path, data={"train": texts.sentences(100)})
    assert "given its data in Python" in subjects(str(tmp_path), passes="forward")[0][0].note


def test_a_runs_code_is_imported_only_if_it_is_trusted(own_run, cli, tmp_path):
    run = shutil.copytree(own_run[0], tmp_path / "run")
    record = json.loads((run / "run.json").read_text())
    record["settings"] |= {"task": "stranger:Own", "task_folder": str(tmp_path)}
    (run / "run.json").write_text(json.dumps(record))
    (tmp_path / "stranger.py").write_text("raise AssertionError('imported')")
    status, _, log = cli("benchmark", f"--workdir={run}", f"--output={tmp_path}/b.json")
    assert status == 2 and "--trust_code" in log


def test_a_run_is_only_read_and_needs_no_data(cli, tmp_path):
    text = texts.write(tmp_path / "a.txt", texts.sentences(100))
    lm.train(config := texts.config(train=text, steps=1), run := tmp_path / "run")
    before = {path: path.stat().st_mtime_ns for path in [run, *run.rglob("*")]}
    models, cases = subjects(str(run), dtype=["float32", "bfloat16"], passes="forward")
    shape = f"{config.sequence_length}x{config.batch_size}x{config.hidden_size}"
    assert [(model.names["shape"], model.note) for model in models] == [(shape, None)] * 2
    assert [(case.label, case.dtype) for case in cases] == [("lstm", "float32"), ("lstm", "bfloat16")]
    with pytest.raises(UsageError, match=r"tokens in a step$"):  # No reason to do without the data.
        subjects(str(run), batch_size=2**20, sequence_length=32)
    texts.write(text, texts.sentences(100, seed=1))
    assert "has changed" in subjects(str(run), passes="forward")[0][0].note
    text.unlink()
    flags = "--passes=step", "--repeats=1", "--implementation=scan", "--noplot", f"--output={tmp_path}/b.json"
    assert cli("benchmark", f"--workdir={run}", *flags)[0] == 0
    (row,) = json.loads((tmp_path / "b.json").read_text())["rows"]
    assert row["shape"] == shape and "random batch" in row["note"] and not list(tmp_path.glob("*.png"))
    tokens = config.sequence_length * config.batch_size
    assert row["tokens_per_second"] * row["seconds"] == pytest.approx(tokens)
    assert before == {path: path.stat().st_mtime_ns for path in [run, *run.rglob("*")]}
    with pytest.raises(UsageError, match="needs the training data"):
        subjects(str(run), sequence_length=4)
