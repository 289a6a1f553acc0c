"""The speed of cells that the kernel knows nothing of, and of single steps beside ONNX Runtime.

Usage: python launch/measure_cells.py [PART ...]. The part "stream" needs the `peers` extra.
"""

import argparse
import dataclasses
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import seqjax
from seqjax.benchmark import Config, with_seqjax
from seqjax.benchmark.cases import Case
from seqjax.benchmark.timing import time_interleaved, time_ratios

REPEATS = 9


@dataclasses.dataclass(frozen=True)
class OwnLSTM(seqjax.Cell):
    """As someone might write it, with weights laid out as PyTorch's are."""

    hidden_size: int

    def init(self, key: jax.Array, input_size: int) -> dict[str, jax.Array]:
        size, (u, w) = self.hidden_size, jax.random.split(key)
        draw = jax.nn.initializers.glorot_uniform()
        return {
            "u": draw(u, (4 * size, input_size)),
            "w": draw(w, (4 * size, size)),
            "b": jnp.zeros(4 * size),
        }

    def initial_carry(self, params: Any, batch_shape: tuple[int, ...] = ()) -> tuple[jax.Array, ...]:
        return (jnp.zeros((*batch_shape, self.hidden_size)),) * 2

    def project(self, params: Any, x: jax.Array) -> jax.Array:
        return x @ params["u"].T

    def step(self, params: Any, carry: Any, projected: jax.Array) -> tuple[Any, jax.Array]:
        (h, c), size = carry, self.hidden_size
        z = projected + h @ params["w"].T + params["b"]
        i, f, g, o = (z[..., gate * size : (gate + 1) * size] for gate in range(4))
        c = jax.nn.sigmoid(f + 1) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h


def training_passes(title: str, methods: dict[str, tuple[Callable[[int], Any], str]]) -> None:
    rows = {}
    for case in Config(cell=("lstm",), passes=("training",)).cases():
        calls = {
            name: with_seqjax.build(Case(name, make(case.shape.hidden), case.shape, "training"), how).call
            for name, (make, how) in methods.items()
        }
        rows[str(case.shape)] = time_ratios(time_interleaved(calls, REPEATS))
    show(title, rows)


def show(title: str, rows: dict[str, dict[str, float]]) -> None:
    print(title)
    for name in next(iter(rows.values())):
        mean = statistics.geometric_mean(row[name] for row in rows.values())
        print(
            f"  {name}: {mean:.2f}  ({', '.join(f'{label} {row[name]:.2f}' for label, row in rows.items())})"
        )


def lstms() -> None:
    cells: dict[str, Any] = {"LSTM": seqjax.LSTM, "own LSTM": OwnLSTM, "LayerNormLSTM": seqjax.LayerNormLSTM}
    cells["bfloat16"] = lambda size: seqjax.LSTM(size, dtype=jnp.bfloat16)
    methods = {name: (make, "fused") for name, make in cells.items()} | {"own LSTM, scan": (OwnLSTM, "scan")}
    training_passes("A training pass, over the built-in LSTM's time", methods)


def mogrifier() -> None:
    methods: Any = {how: (seqjax.MogrifierLSTM, how) for how in ("fused", "scan")}
    training_passes("The Mogrifier LSTM's training pass, over its fused time", methods)


def onnx_step(params: Any) -> Callable[[Any, np.ndarray], tuple[Any, np.ndarray]]:
    import onnx
    import onnxruntime

    def gates(weights: Any) -> np.ndarray:
        i, f, g, o = np.split(np.asarray(weights).T, 4)
        return np.concatenate([i, o, f, g])[None]

    size, bias = len(params.w_hidden), gates(params.bias)
    weights = {"W": gates(params.w_input), "R": gates(params.w_hidden), "B": np.hstack([bias, 0 * bias])}
    inputs, outputs = (
        [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, 1, size]) for name in names]
        for names in ("xhc", "HC")
    )
    node = onnx.helper.make_node("LSTM", ["x", *weights, "", "h", "c"], ["", "H", "C"], hidden_size=size)
    constants = [onnx.numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = onnx.helper.make_graph([node], "step", inputs, outputs, constants)
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=9)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    zeros = np.zeros((1, 1, size), np.float32)

    def step(carry: Any, x: np.ndarray) -> tuple[Any, np.ndarray]:
        h, c = carry or (zeros, zeros)
        carry = session.run(None, {"x": x, "h": h, "c": c})
        return carry, carry[0]

    return step


def jit_step(cell: seqjax.Cell, params: Any) -> Callable[[Any, np.ndarray], tuple[Any, np.ndarray]]:
    compiled, initial = jax.jit(cell), cell.initial_carry(params, (1, 1))

    def step(carry: Any, x: np.ndarray) -> tuple[Any, np.ndarray]:
        carry, y = compiled(params, carry or initial, x)
        return carry, np.asarray(y)

    return step


def stream() -> None:
    rows = {}
    for size in (64, 128, 256, 512):
        cell, x = seqjax.LSTM(size), np.random.default_rng(0).standard_normal((1, 1, size), np.float32)
        params = cell.init(jax.random.key(0), size)
        steps = {
            "stream": seqjax.stream(cell, params),
            "ONNX Runtime": onnx_step(params),
            "jax.jit": jit_step(cell, params),
        }
        seconds: dict[str, list[float]] = {name: [] for name in steps}
        for _ in range(3 * REPEATS):
            outputs = []
            for name, step in steps.items():
                time.sleep(0.1)  # ONNX Runtime's threads spin for longer than the benchmark waits.
                carry, start = None, time.perf_counter()
                for _ in range(500):
                    carry, y = step(carry, x)
                seconds[name].append((time.perf_counter() - start) / 500)
                outputs.append(y)
            np.testing.assert_allclose(outputs[1:], [outputs[0]] * 2, atol=1e-2)
        rows[f"H={size} in {1e6 * statistics.median(seconds['stream']):.0f} us:"] = time_ratios(seconds)
    show("One LSTM step at batch 1, NumPy in and out, over the time of stream", rows)


def main() -> None:
    parts = {part.__name__: part for part in (lstms, mogrifier, stream)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=f"some of {', '.join(parts)}")
    if unknown := set(names := parser.parse_args().parts) - parts.keys():
        parser.error(f"there is no part {min(unknown)}")
    for name in names:
        parts[name]()


if __name__ == "__main__":
    main()
