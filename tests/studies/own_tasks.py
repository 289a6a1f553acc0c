"""Tasks as a user writes them. Tests copy this file to a folder that is not on Python's path."""

import dataclasses
import os
import signal
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import seqjax
from seqjax.tasks import memory


def splits(seed):
    xs = np.random.default_rng(seed).normal(size=(3, 16, 2)).astype(np.float32)
    return {
        name: {"x": x, "y": x[:, 0] - 2 * x[:, 1]}
        for name, x in zip(("train", "valid", "far"), xs, strict=True)
    }


@dataclasses.dataclass(frozen=True)
class Line(seqjax.Task):
    width: int = 2
    weight: float = 0.0
    squash: Callable = jnp.tanh
    config: seqjax.TrainingConfig = seqjax.TrainingConfig(steps=4, batch_size=4, learning_rate=0.1)

    maximize = ("closeness",)

    def data(self):
        return splits(0)

    def init(self, key):
        return {"in": jax.random.normal(key, (2, self.width)), "out": jnp.full(self.width, 0.1)}

    def predict(self, params, x):
        return self.squash(x @ params["in"]) @ params["out"]

    def loss(self, params, batch, key):
        error = self.predict(params, batch["x"]) - batch["y"]
        penalty = self.weight * jnp.sum(params["in"] ** 2)
        return error**2 + penalty, {"mae": jnp.abs(error), "closeness": -jnp.abs(error)}


class Wider(Line):
    def init(self, key):
        return super().init(jax.random.fold_in(key, 1))


class Doubled(Line):
    def loss(self, params, batch, key):
        loss, metrics = super().loss(params, batch, key)
        return 2 * loss, metrics


class Plain(Line):
    """It reports its loss without the penalty."""

    def loss(self, params, batch, key):
        loss, metrics = super().loss(params, batch, key)
        return loss, metrics | {"loss": metrics["mae"] ** 2}


class Close(Line):
    select_by, reported_metrics = "closeness", ("mae",)

    @classmethod
    def comparison_basis(cls, run, metric):
        return {"width": run.settings["width"]} if metric == "mae" else {}


class Drawn(Line):
    def data(self):
        return splits(self.config.seed)


class FromFile(Line):
    def data(self):
        return splits(0) | {"train": splits(int(Path("source").read_text()))["train"]}


class Greedy(Line):
    def init(self, key):
        if self.width == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().init(key)


@dataclasses.dataclass(frozen=True)
class Scaled(memory.Task):
    scale: float = 2.0

    def loss(self, params, batch, key):
        loss, metrics = super().loss(params, batch, key)
        return self.scale * loss, metrics


class Rescored(memory.Task):
    def evaluate(self, params, state, split):
        return {"loss": 0.0, "mse": super().evaluate(params, state, split)["mse"]}
