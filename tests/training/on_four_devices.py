"""FSDP, and where validation and float64 run. `test_parallel.py` runs this file with four CPU devices."""

import collections
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax._src import compiler

import seqjax
from seqjax.data.text.tokenizer import TokenizedText
from seqjax.tasks import forecaster, memory
from seqjax.tasks.lm import scoring
from seqjax.training import evaluation
from seqjax.training.checkpoints import Checkpoints
from seqjax.training.parallel import DataParallel
from seqjax.training.run_directory import RunDirectory
from seqjax.training.stepper import Stepper, trace_task
from tests import texts
from tests.arrays import assert_close
from tests.training.small import TINY, train
from tests.training.test_own_tasks import make

# No axis of any array divides by four.
ODD = {"hidden_size": 101, "cell": "gru", "learning_rate": 0.001}


def test_fsdp_keeps_a_quarter_on_each_device_and_gathers_nothing_in_a_loop(tmp_path, monkeypatch):
    def live_bytes(row):
        sizes = collections.Counter()
        for array in jax.live_arrays():
            for shard in array.addressable_shards:
                sizes[shard.device, shard.data.unsafe_buffer_pointer()] = shard.data.nbytes
        held.append(max(sum(n for (at, _), n in sizes.items() if at == each) for each in jax.devices()))

    # On an accelerator there is no branch. XLA keeps a CPU's if it has a collective, and copies its weights.
    monkeypatch.setattr("seqjax.execution._by_platform", lambda on_a_cpu, _: on_a_cpu())
    programs, found = [], {}
    monkeypatch.setattr("seqjax.training.stepper.check_program", lambda program, *_: programs.append(program))
    for fsdp in (True, False):
        held = []
        train(tmp_path / str(fsdp), live_bytes, **ODD, optimizer="adamw", averaging="tail", fsdp=fsdp)
        found[fsdp] = max(held)
    weights = sum(x.nbytes for x in jax.tree.leaves(memory.load(tmp_path / "True").params))
    assert found[False] >= 4 * weights and found[True] < 1.1 * weights
    sharded, replicated = (program.memory_analysis() for program in programs)
    assert sharded.argument_size_in_bytes < 0.27 * replicated.argument_size_in_bytes
    peaks = [each.argument_size_in_bytes + each.temp_size_in_bytes for each in (sharded, replicated)]
    assert peaks[0] < peaks[1]
    inner, _, entry = programs[0].as_text().partition("\nENTRY ")
    assert " all-gather(" in entry and not any(f" {op}(" in inner for op in ("all-gather", "all-reduce"))


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": "muon", "clip_norm": 0.01},
        {"optimizer": optax.adam(0.001), "learning_rate": None, "freeze": "w_input", "chunk_size": 3},
        {"accumulation_steps": 3, "averaging": "tail", "average_start": 1},
    ],
    ids=["muon", "optax, frozen and chunked", "accumulated and averaged"],
)
def test_fsdp_saves_what_a_replicated_run_saves_and_resumes_exactly(tmp_path, settings):
    def saved(name):
        return [Checkpoints(tmp_path / name)._load(4, part) for part in ("params", "training")]

    train(tmp_path / "replicated", **ODD | settings)
    train(tmp_path / "sharded", **ODD | settings, fsdp=True)
    assert_close(saved("sharded"), saved("replicated"), 1e-5)
    for steps in (2, 4):
        train(tmp_path / "resumed", **ODD | settings, fsdp=True, steps=steps)
    assert_close(saved("resumed"), saved("sharded"), 0)


@pytest.mark.parametrize("name", ["Ridge", "Contrastive", "Weighted", "Linen", "Nnx", "Wave", "Centred"])
def test_a_users_task_gives_what_it_does_on_one_device(name, tmp_path, monkeypatch):
    """Six rows are padded to eight."""
    task = make(name, **{"noise": 0.3} if name == "Ridge" else {})
    settings = {"steps": 4, "batch_size": 6, "log_every": 1, "eval_every": 2, "learning_rate": 0.05}
    seqjax.train(task, tmp_path / "four", fsdp=name in ("Nnx", "Wave"), **settings)
    monkeypatch.setattr(
        "seqjax.training.run.DataParallel", lambda devices, *rest: DataParallel(devices[:1], *rest)
    )
    seqjax.train(task, tmp_path / "one", **settings)
    for four, one in zip(texts.logged(tmp_path / "four"), texts.logged(tmp_path / "one"), strict=True):
        assert four == pytest.approx(one, rel=1e-4, abs=1e-6)


def test_a_sharded_step_lowers_for_a_tpu(tmp_path):
    task = memory.Task(memory.Config(**TINY | ODD, fsdp=True).with_training_defaults(None)).prepare(
        RunDirectory(tmp_path)
    )
    traced = trace_task(task, {})
    state = traced.init_state()
    parallel = DataParallel(jax.devices(), task.config, jax.eval_shape(lambda: state))
    step, batch = Stepper(task, parallel, traced.roles)._train_step, parallel.shard_batch(task.batch(0))
    with parallel.scope():
        lowered = step.trace(parallel.shard_state(jax.device_get(state)), batch, 0).lower(
            lowering_platforms=("tpu",)
        )
    assert "num_partitions = 4" in lowered.as_text() and not re.search("f64|@seqjax", lowered.as_text())


def test_each_device_takes_its_own_batches_and_results_keep_their_order():
    @jax.jit(static_argnums=(0, 3))
    def scaled(model, params, x, power):
        return params * x**power, jax.lax.axis_index("batches")

    shapes = [(2, 1)] * 6 + [(3, 1)] + [(3, 2)] * 2
    with evaluation.on_devices(jax.devices(), jnp.float32(3), {}) as params:
        found = evaluation.map_batches(
            scaled, None, params, range(9), lambda i: (np.full(shapes[i][0], i), shapes[i][1])
        )
        order, results = zip(*found, strict=True)
    assert order == tuple(range(9))
    assert [y.tolist() for y, _ in results] == [[3 * i**power] * n for i, (n, power) in enumerate(shapes)]
    assert [device for _, device in results] == [0, 1, 2, 3, 0, 1, 0, 0, 1]


@pytest.mark.parametrize("streams", [3, 10])
def test_a_texts_streams_score_as_on_one_device(streams):
    model = texts.config().make_model(11)
    params = model.init_params(jax.random.key(0))
    tokens = np.random.default_rng(0).integers(11, size=9000)
    text = TokenizedText(tokens, 0, len(tokens), 0, 0.0)
    expected = scoring.score_causal(model, params, text, streams)
    with evaluation.on_devices(jax.devices(), params, {}) as params:
        assert scoring.score_causal(model, params, text, streams) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("model", ["rnn", "ses", "ar", "kalman"])
def test_a_forecaster_gives_no_float64_to_the_accelerator(tmp_path, monkeypatch, model):
    """The last device stands in for a TPU, and the first for its host."""

    def recording(backend, computation, *rest, **options):
        program = compile_program(backend, computation, *rest, **options)
        used.update(program.local_devices())
        wide.update(program.local_devices() if "f64" in str(computation) else ())
        return program

    compile_program, (host, *_, accelerator) = compiler.compile_or_get_cached, jax.devices()
    wide, used = set(), set()
    jax.clear_caches()
    monkeypatch.setattr(compiler, "compile_or_get_cached", recording)
    monkeypatch.setattr("seqjax.training.devices.find_device", lambda config: accelerator)
    series, forecasts = 10 + np.sin(np.arange(120) / 2) + np.random.default_rng(0).random(120) / 5, []
    for offset in (0, 1e9):
        path = texts.write(tmp_path / f"{offset}.csv", "y\n" + "\n".join(map(str, series + offset)))
        config = forecaster.Config(train=path, model=model, horizon=3, lookback=12, steps=5)
        forecaster.train(config, tmp_path / str(offset))
        with jax.default_device(accelerator):
            trained = forecaster.load(tmp_path / str(offset))
            forecasts.append(trained.predict(series + offset).values - offset)
    assert accelerator in used and wide == (set() if model == "rnn" else {host})
    # float32 has steps of 64 at that offset. The filter's optimum is flat, so any rounding moves it.
    assert_close(forecasts[1], forecasts[0], 1e-2 if model == "kalman" else 1e-4)
