"""Tasks as a user would write them."""

from __future__ import annotations

import dataclasses
import json
from typing import Optional

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import seqjax


def rows(count, seed):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((count, 3), "f") + 1
    return {"x": x, "y": x @ np.float32([1, -2, 0.5]) + 0.1 * rng.standard_normal(count, "f")}


@dataclasses.dataclass(frozen=True)
class Ridge(seqjax.Task):
    penalty: float = 0.1
    noise: Optional[float] = None  # noqa: UP045

    def data(self):
        return {"train": rows(12, 0), "valid": rows(7, 1), "test": rows(5, 2)}

    def init(self, key):
        return {"w": jnp.float32([0.5, 0.25, -0.5]), "b": 0.0}

    def predict(self, params, x):
        return x @ params["w"] + params["b"]

    def loss(self, params, batch, key):
        x = batch["x"]
        if self.noise and key is not None:
            x += self.noise * jax.random.normal(key, x.shape)
        error, size = self.predict(params, x) - batch["y"], jnp.sum(params["w"] ** 2)
        return error**2 + self.penalty * size, {"mae": jnp.abs(error), "size": size}


class Contrastive(Ridge):
    """Each row picks its own target among the batch's."""

    def batch_loss(self, params, batch, key, weights):
        distances = (self.predict(params, batch["x"])[:, None] - batch["y"][None]) ** 2
        return -jnp.mean(jnp.diag(jax.nn.log_softmax(-distances)))


class Weighted(Ridge):
    def row_weights(self, batch):
        return jnp.abs(batch["y"])


class _Normalised(nn.Module):
    @nn.compact
    def __call__(self, x, training):
        return nn.Dense(1)(nn.BatchNorm(use_running_average=not training, momentum=0.5)(x))[:, 0]


class Linen(Ridge):
    def init(self, key):
        return _Normalised().init(key, jnp.zeros((1, 3)), False)["params"]

    def init_state(self, key):
        return _Normalised().init(key, jnp.zeros((1, 3)), False)["batch_stats"]

    def predict(self, params, x, state):
        return _Normalised().apply({"params": params, "batch_stats": state}, x, False)

    def loss(self, params, batch, key, state):
        variables = {"params": params, "batch_stats": state}
        found, updated = _Normalised().apply(variables, batch["x"], key is not None, mutable="batch_stats")
        return (found - batch["y"]) ** 2, {}, updated["batch_stats"]


class Nnx(Ridge):
    def init(self, key):
        from flax import nnx

        rngs = nnx.Rngs(key)
        layers = (
            nnx.BatchNorm(3, momentum=0.5, rngs=rngs),
            nnx.Dropout(0.2, rngs=rngs),
            nnx.Linear(3, 1, rngs=rngs),
        )
        return nnx.Sequential(*layers)

    def predict(self, model, x):
        return model(x)[:, 0]

    def loss(self, model, batch, key):
        return (self.predict(model, batch["x"]) - batch["y"]) ** 2


class Equinox(Ridge):
    def make(self, key):
        import equinox as eqx

        norm = eqx.nn.BatchNorm(3, "rows", momentum=0.5, mode="batch")
        return eqx.nn.Sequential([norm, eqx.nn.Dropout(0.2), eqx.nn.MLP(3, "scalar", 4, 1, key=key)])

    def init(self, key):
        import equinox as eqx

        return eqx.nn.make_with_state(self.make)(key)[0]

    def init_state(self, key):
        import equinox as eqx

        return eqx.nn.make_with_state(self.make)(key)[1]

    def run(self, model, x, state, key):
        import equinox as eqx

        model, keys = (
            eqx.nn.inference_mode(model, key is None),
            jax.random.split(jax.random.key(0) if key is None else key, len(x)),
        )
        return jax.vmap(lambda x, key: model(x, state, key=key), axis_name="rows", out_axes=(0, None))(
            x, keys
        )

    def predict(self, model, x, state):
        return self.run(model, x, state, None)[0]

    def loss(self, model, batch, key, state):
        found, state = self.run(model, batch["x"], state, key)
        return (found - batch["y"]) ** 2, {}, state


@dataclasses.dataclass(frozen=True)
class Wave(seqjax.Task):
    """Truncated BPTT along endless waves, which are drawn."""

    config: seqjax.RecurrentTrainingConfig = seqjax.RecurrentTrainingConfig(cell="gru", hidden_size=4)

    def waves(self, start, count):
        times = (
            np.arange(count)[:, None, None]
            + self.config.seed * (start >= 0)
            + start
            + np.arange(6)[None, :, None]
        )
        return np.sin(times / 2).astype("f")

    def data(self):
        return {"valid": self.waves(-100, 5)}

    def batch(self, index):
        return self.waves(5 * index, self.config.batch_size)

    def count_tokens(self, index):
        return 5 * self.config.batch_size

    def init(self, key):
        return self.config.make_cell().init(key, 1)

    def initial_carry(self, params, batch_size):
        return self.config.make_cell().initial_carry(params, (batch_size,))

    def loss(self, params, batch, key, carry):
        carry, ys = seqjax.unroll(self.config.make_cell(), params, batch[:, :-1], carry)
        return jnp.mean((ys[..., :1] - batch[:, 1:]) ** 2, (1, 2)), {}, carry


@dataclasses.dataclass(frozen=True)
class Centred(Ridge):
    """It stores a statistic of the data, calibrates an offset, and selects by a metric of a whole split."""

    centre: np.ndarray = dataclasses.field(default=None, compare=False)

    select_by, maximize = "correlation", ("correlation",)

    def prepare(self, run):
        return dataclasses.replace(self, centre=self.splits["train"]["x"].mean(0))

    def files(self):
        return {"centre.json": json.dumps(self.centre.tolist())}

    def restore(self, run):
        return dataclasses.replace(self, centre=np.float32(run.read_json("centre.json")))

    def init_state(self, key):
        return 0.0

    def predict(self, params, x, state=0.0):
        return (x - self.centre[None]) @ params["w"] + state

    def evaluate(self, params, state, split):
        found = self.predict_split(params, state, split)
        whole = {"correlation": np.corrcoef(found, split["y"])[0, 1], "bias": np.mean(found - split["y"])}
        return super().evaluate(params, state, split) | whole

    def validate(self, params, state, step):
        return super().validate(
            params, state - self.evaluate(params, state, self.splits["valid"])["bias"], step
        )


class LeastSquares(Ridge):
    def fit(self):
        x, y = self.splits["train"].values()
        *w, b = np.linalg.lstsq(np.pad(x, [(0, 0), (0, 1)], constant_values=1), y)[0]
        return {"w": np.array(w), "b": np.array(b)}, None
