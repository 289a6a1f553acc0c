"""What seqjax's conveniences cost: masks, `vmap`, length, chunks, regularisers, modules, saving and more.

Usage: .venv/bin/python launch/measure_overheads.py [PART ...]
"""

import dataclasses
import functools
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
from flax import nnx

import seqjax
from seqjax import benchmark
from seqjax.benchmark import timing, with_flax
from seqjax.benchmark.cases import Case, Shape
from seqjax.benchmark.runner import Runner, jax_layers
from seqjax.benchmark.with_seqjax import language_model_steps
from seqjax.data.text.windows import TrainingBatch
from seqjax.experiments import allocator, flags
from seqjax.interop import linen
from seqjax.interop.nnx import Recurrent
from seqjax.models.regularizers import Regularizers
from seqjax.tasks import lm
from seqjax.training import loop
from seqjax.training.metrics_log import MetricsLog

REPEATS = 21


def training(shape: Shape, mapped: bool = False, **options: Any) -> Runner:
    case = Case("lstm", seqjax.LSTM(shape.hidden), shape, "training")

    def apply(params: Any, xs: jax.Array, *_: Any) -> jax.Array:
        def run(xs: jax.Array) -> jax.Array:
            return seqjax.unroll(case.stack, params, xs, **options)[1]

        return jax.vmap(run)(xs) if mapped else run(xs)

    return jax_layers(case, apply, case.params()).runner()


def relative_times(runners: dict[str, Runner]) -> dict[str, float]:
    calls = {name: entry.call for name, entry in runners.items()}
    return timing.time_ratios(timing.time_interleaved(calls, REPEATS))


def options_cost() -> None:
    ratios = []
    for case in benchmark.Config(cell=("lstm",), passes=("training",)).cases():
        shape, rng = case.shape, np.random.default_rng(0)
        # So little padding that skipping it cannot hide the cost.
        mask, resets = (rng.random((shape.batch, shape.steps)) < share for share in (0.99, 0.05))
        runners = {
            "plain": training(shape),
            "masks and resets": training(shape, mask=mask, resets=resets),
            "vmap": training(shape, mapped=True),
        }
        ratios.append(relative_times(runners))
    summarise(ratios)


def summarise(ratios: list[dict[str, float]]) -> None:
    for name in ratios[0]:
        values = [ratio[name] for ratio in ratios]
        print(f"{name}: {statistics.geometric_mean(values):.2f}x the time, at most {max(values):.2f}x")


def length_cost() -> None:
    for steps, batch, hidden in ((128, 32, 64), (100, 8, 128), (1024, 8, 128), (35, 20, 640)):
        pair = {str(n): training(Shape(n, batch, hidden, hidden)) for n in (steps, 10 * steps)}
        compiles = " and ".join(f"{entry.compile_seconds:.2f} s" for entry in pair.values())
        [ratio] = relative_times(pair).values()
        print(f"{steps}x{batch}x{hidden}, ten times as long: {ratio:.1f}x the time; compiling {compiles}")


def chunk_memory() -> None:
    shape = Shape(16_384, 8, 128, 128)
    runners = {
        "flax": with_flax.build(Case("lstm", seqjax.LSTM(shape.hidden), shape, "training")),
        "auto": training(shape),
        "auto, chunk_size=128": training(shape, chunk_size=128),
        "scan, chunk_size=128": training(shape, chunk_size=128, implementation="scan"),
    }
    for name, entry in runners.items():
        print(f"{shape}, {name}: {(entry.memory_bytes or 0) / 2**20:,.1f} MiB")


def whole_step(config: lm.Config, regularizers: Regularizers) -> Runner:
    model, config = config.make_model(10_000), config.with_training_defaults(1, 10**6, 1)
    model, size = model.clone(regularizers=regularizers), (config.batch_size, config.sequence_length)
    params = jax.jit(functools.partial(config.init_params, model))(jax.random.key(0))
    inputs, targets = np.random.default_rng(0).integers(10_000, size=(2, *size), dtype=np.int32)
    return language_model_steps(model, params, TrainingBatch(inputs, targets, np.True_), config).runner()


def regularizers_cost() -> None:
    recipes, declarations = Path(__file__).parent / "recipes", lm.Config.declarations()
    awd, small = (
        lm.Config.from_flags(flags.given([f"--flagfile={recipes / name}.cfg"], declarations))
        for name in ("ptb_awd_lstm", "ptb_zaremba_small")
    )
    everything = awd.make_model(10_000).regularizers
    for name, config in (
        ("Zaremba's small model", small),
        ("AWD-LSTM", dataclasses.replace(awd, batch_size=20)),
    ):
        pair = {"plain": whole_step(config, Regularizers()), "regularised": whole_step(config, everything)}
        print(
            f"{name} with all of AWD-LSTM's regularisers: {relative_times(pair)['regularised']:.2f}x the time"
        )


def modules_cost() -> None:
    ratios = []
    for case in benchmark.Config(cell=("lstm",), passes=("training",)).cases():
        module, params = linen.Recurrent(case.stack), case.params()
        graph, state = nnx.split(Recurrent(case.stack, case.shape.features, params=params))
        runners = {
            "unroll": training(case.shape),
            "unroll again": training(case.shape),
            "Linen": jax_layers(
                case, lambda v, xs, *_, m=module: m.apply(v, xs)[1], {"params": {"weights": params}}
            ).runner(),
            "NNX": jax_layers(case, lambda s, xs, *_, g=graph: nnx.merge(g, s)(xs)[1], state).runner(),
        }
        ratios.append(relative_times(runners))
    summarise(ratios)


def bookkeeping_cost() -> None:
    """The loop does nothing else while it saves or logs, so that time is their whole cost."""
    spent: list[float] = []

    def timed(function: Any) -> Any:
        def call(*arguments: Any) -> None:
            start = time.perf_counter()
            function(*arguments)
            spent.append(time.perf_counter() - start)

        return call

    started = time.perf_counter()
    with (
        tempfile.TemporaryDirectory() as workdir,
        mock.patch.object(loop, "_save", timed(loop._save)),
        mock.patch.object(MetricsLog, "append", timed(MetricsLog.append)),
    ):
        result = lm.train(lm.Config(dataset="tinyshakespeare"), workdir)
    seconds, loss = time.perf_counter() - started, result["valid"]["loss"]
    print(f"checkpoints and logging: {sum(spent) / seconds:.1%} of a {seconds:.0f} s run to loss {loss:.3f}")


def import_cost() -> None:
    code = "import jax, time; t = time.perf_counter(); import seqjax; print(time.perf_counter() - t)"
    seconds = [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5)]
    print(f"importing seqjax after JAX: {statistics.median(seconds):.3f} s")


if __name__ == "__main__":
    print(f"seqjax {seqjax.__version__}, JAX {jax.__version__}, {jax.devices()[0].device_kind}")
    allocator.keep_freed_memory()
    parts = [options_cost, length_cost, chunk_memory, regularizers_cost]
    for part in [*parts, modules_cost, bookkeeping_cost, import_cost]:
        if part.__name__ in sys.argv or not sys.argv[1:]:
            part()
