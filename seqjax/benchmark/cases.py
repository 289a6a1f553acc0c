"""What is timed: a case, and the arrays that every runner gets for it."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from seqjax.benchmark.arithmetic import attention_products, weight_products
from seqjax.cells import GRU
from seqjax.interop.standard import GATES
from seqjax.layers import Bidirectional, Block, Layer, Stack
from seqjax.memory import tree_bytes
from seqjax.models.backbones import RecurrentBackbone
from seqjax.models.language_model import LanguageModel
from seqjax.training.config import TrainingConfig


class Shape(NamedTuple):
    steps: int
    batch: int
    hidden: int
    features: int

    def __str__(self) -> str:
        return "x".join(map(str, self if self.features != self.hidden else self[:3]))


class Sequences(NamedTuple):
    """Arrays in the case's axis order."""

    xs: np.ndarray
    d_ys: np.ndarray  # zero at padding
    lengths: np.ndarray | None
    resets: np.ndarray | None


@dataclasses.dataclass(frozen=True)
class Case:
    label: str
    cell: Layer
    shape: Shape
    kind: str  # "forward", "training", or "step" for a language model's whole training step
    dtype: str = "float32"
    num_layers: int = 1
    bidirectional: bool = False
    time_major: bool = False
    padding: float = 0.0
    resets: float = 0.0
    vocab_size: int = 65
    optimizer: str = "adamw"

    @property
    def names(self) -> dict[str, str]:
        """What its rows start with."""
        return {"cell": self.label, "pass": self.kind, "shape": str(self.shape), "dtype": self.dtype}

    @property
    def stack(self) -> Stack:
        return Stack([Bidirectional(self.cell) if self.bidirectional else self.cell] * self.num_layers)

    @property
    def bare_cell(self) -> Layer:
        return self.cell.layer if isinstance(self.cell, Block) else self.cell

    @property
    def is_standard(self) -> bool:
        """Whether the peers have a cell of their own for this one."""
        return type(self.cell) in GATES

    @property
    def draws_noise(self) -> bool:
        return self.cell.is_stochastic and self.kind != "forward"

    def unrounded(self) -> "Case":
        """For converting a standard cell's weights. Each peer rounds in its own way."""
        return dataclasses.replace(self, cell=dataclasses.replace(self.cell, dtype=None))  # type: ignore[type-var]

    def as_peers_have_it(self) -> "Case":
        """Flax and PyTorch have only the GRU that resets after the product, which is as much arithmetic."""
        if type(self.cell) is not GRU:
            return self
        return dataclasses.replace(self, cell=dataclasses.replace(self.cell, reset_after=True))

    def model(self, implementation: str = "auto") -> LanguageModel:
        backbone = RecurrentBackbone(self.stack, implementation)
        return LanguageModel(self.vocab_size, self.shape.features, backbone, implementation=implementation)

    def update(self) -> TrainingConfig:
        """Every library's whole step is this update: AdamW, or SGD without momentum, after clipping."""
        rate, momentum = (1e-3, 0.9) if self.optimizer == "adamw" else (1.0, 0.0)
        config = TrainingConfig(optimizer=self.optimizer, momentum=momentum, schedule="constant")
        return config.with_defaults(steps=1, learning_rate=rate)

    def layer_weights(self, params: Any) -> tuple[Any, ...]:
        """Of a language model's parameters, those of its stack."""
        return RecurrentBackbone(self.stack).weights(params["reader"])

    def params(self) -> Any:
        """Random NumPy arrays, small enough that rounding errors fade along a sequence."""
        rng, scale = np.random.default_rng(0), 0.5 * max(self.shape.hidden, self.shape.features) ** -0.5
        if not self.is_standard:  # Only the cell knows what its parameters mean.
            return jax.tree.map(np.array, jax.jit(self._init)(jax.random.key(0)))
        return jax.tree.map(lambda x: scale * rng.standard_normal(x.shape, np.float32), self._param_shapes())

    def sequences(self) -> Sequences:
        steps, batch, _, features = self.shape
        rng, lengths = np.random.default_rng(1), self._lengths()
        xs = rng.standard_normal((batch, steps, features), np.float32)
        d_ys = rng.standard_normal((batch, steps, self.stack.output_size), np.float32)
        d_ys[np.arange(steps) >= lengths[:, None]] = 0
        resets = (rng.random((batch, steps)) < self.resets) & (np.arange(steps) < lengths[:, None])
        if self.time_major:
            xs, d_ys, resets = jax.tree.map(lambda x: x.swapaxes(0, 1).copy(), (xs, d_ys, resets))
        return Sequences(xs, d_ys, lengths if self.padding else None, resets if self.resets else None)

    def sequence_types(self) -> tuple[Any, ...]:
        """The shapes and types of `sequences`."""
        steps, batch, _, features = self.shape
        rows = (steps, batch) if self.time_major else (batch, steps)
        return (
            jax.ShapeDtypeStruct((*rows, features), np.float32),
            jax.ShapeDtypeStruct((*rows, self.stack.output_size), np.float32),
            jax.ShapeDtypeStruct((batch,), np.int32) if self.padding else None,
            jax.ShapeDtypeStruct(rows, bool) if self.resets else None,
        )

    def tokens(self) -> tuple[np.ndarray, np.ndarray]:
        """A language model's inputs and targets."""
        size = (self.shape.batch, self.shape.steps + 1)
        tokens = np.random.default_rng(1).integers(self.vocab_size, size=size, dtype=np.int32)
        return tokens[:, :-1].copy(), tokens[:, 1:].copy()

    def min_bytes(self) -> int:
        """What one runner holds: weights, inputs and each layer's outputs, and any gradients of those."""
        steps, batch, _, features = self.shape
        sequences = 4 * steps * batch * (features + self.num_layers * self.stack.output_size)
        return (self.weight_bytes() + sequences) * (1 if self.kind == "forward" else 2)

    def weight_bytes(self) -> int:
        return tree_bytes(self._param_shapes())

    def real_tokens(self) -> int:
        return int(self._lengths().sum())

    def flops(self) -> int:
        """The arithmetic of the matrix products as the equations have them, at real steps."""
        shapes = self._param_shapes()
        multiplied = [shapes["reader"], shapes["output_table"]] if self.kind == "step" else shapes
        products = weight_products(multiplied) * self.real_tokens()
        products += attention_products(self.stack, self._reach())
        return 2 * products * (1 if self.kind == "forward" else 3)

    def _reach(self) -> np.ndarray:
        """For each real step, the steps of its sequence up to it. A whole step goes on from the last one."""
        if self.kind == "step":
            return np.full(self.real_tokens(), np.iinfo(np.int32).max)
        steps = np.arange(self.shape.steps)
        resets: Any = self.resets and dataclasses.replace(self, time_major=False).sequences().resets
        starts = np.maximum.accumulate(np.where(resets, steps, 0), -1)
        is_real = steps < self._lengths()[:, None]
        return np.broadcast_to(steps - starts + 1, is_real.shape)[is_real]

    def _param_shapes(self) -> Any:
        return jax.eval_shape(self._init, jax.random.key(0))

    def _init(self, key: jax.Array) -> Any:
        return (
            self.model().init_params(key)
            if self.kind == "step"
            else self.stack.init(key, self.shape.features)
        )

    def _lengths(self) -> np.ndarray:
        """Spread evenly about the mean that `padding` asks for, in random order."""
        steps, batch = self.shape[:2]
        spread = min(self.padding, 1 - self.padding) * (2 * (np.arange(batch) + 0.5) / batch - 1)
        lengths = np.clip(np.rint(steps * (1 - self.padding + spread)), 1, steps).astype(np.int32)
        return np.random.default_rng(2).permutation(lengths)
