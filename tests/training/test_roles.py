"""Freezing, numbers by path, declared exemptions from decay, and Muon's matrices, on any tree."""

import dataclasses
import functools
import json
import logging

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqjax
from seqjax.errors import UsageError
from seqjax.interop import linen
from seqjax.tasks import lm
from seqjax.training.checkpoints import Checkpoints
from seqjax.training.config import TrainingConfig
from seqjax.training.optimizers import keep_frozen, make_optimizer, stop_frozen
from seqjax.training.paths import by_path, matches
from seqjax.training.roles import find_roles
from tests import texts
from tests.arrays import assert_close, assert_equal, random_like
from tests.training.small import Stop, flags, stop_at, train

KEY, XS, TOKENS = jax.random.key(0), np.ones((2, 5, 3), np.float32), np.ones((2, 5), np.int32)


@dataclasses.dataclass(frozen=True)
class Decaying(seqjax.Cell):
    hidden_size: int

    def init(self, key, input_size):
        rates = seqjax.no_decay(jnp.ones((2, self.hidden_size)))
        return {"rates": rates, "w": jax.random.normal(key, (input_size, self.hidden_size))}

    def initial_carry(self, params, batch_shape=()):
        return jnp.zeros((*batch_shape, self.hidden_size))

    def project(self, params, x):
        return x @ params["w"]

    def step(self, params, carry, projected):
        h = jnp.exp(-params["rates"].sum(0))[None] * carry + projected
        return h, h


def configured(**settings):
    return TrainingConfig(schedule="constant", **settings).with_defaults(steps=3, learning_rate=0.1)


def zeros(**shapes):
    return lambda key: {name: jnp.zeros(shape) for name, shape in shapes.items()}


def functional(layer, redraw=lambda params: params):
    def loss(params):
        return (seqjax.unroll(layer, params["a"], XS)[1] @ params["z"]).sum()

    return lambda key: {"a": redraw(layer.init(key, 3)), "z": jnp.ones((layer.output_size, 2))}, loss


def loaded():
    weights = jax.device_get(Decaying(4).init(KEY, 3))
    return lambda key: {"a": weights, "z": jnp.ones((4, 2))}, functional(Decaying(4))[1]


def stepped_by_hand():
    cell = Decaying(4)
    return functional(cell)[0], lambda p: cell.step(p["a"], XS[:, 0, :1], cell.project(p["a"], XS[:, 0]))[
        1
    ].sum()


def in_linen(scanned=False):
    class Model(nn.Module):
        @nn.compact
        def __call__(self):
            ys = nn.RNN(linen.RNNCell(Decaying(4)))(XS) if scanned else linen.Recurrent(Decaying(4))(XS)[1]
            return nn.Dense(2)(ys).sum()

    return Model().init, Model().apply


def in_nnx():
    pytest.importorskip("seqjax.interop.nnx", exc_type=ImportError)
    from flax import nnx

    def split(key):
        rngs = nnx.Rngs(key)
        layers = nnx.List(
            [seqjax.interop.nnx.Recurrent(Decaying(4), 3, rngs=rngs), nnx.Linear(4, 2, rngs=rngs)]
        )
        return nnx.split(layers)

    def loss(state):
        recurrent, output = nnx.merge(graph, state)
        return output(recurrent(XS)[1]).sum()

    graph = split(KEY)[0]
    return lambda key: split(key)[1], loss


def in_equinox():
    eqx = pytest.importorskip("equinox")

    class Model(eqx.Module):
        a: dict
        z: jax.Array
        activation: object

        def __call__(self):
            return (self.activation(seqjax.unroll(Decaying(4), self.a, XS)[1]) @ self.z).sum()

    def split(key):
        return eqx.partition(Model(Decaying(4).init(key, 3), jnp.ones((4, 2)), jnp.tanh), eqx.is_array)

    static = split(KEY)[1]
    return lambda key: split(key)[0], lambda params: eqx.combine(params, static)()


MODELS = {
    "plain": lambda: functional(Decaying(4)),
    "nested": lambda: functional(seqjax.Stack([seqjax.Bidirectional(Decaying(4)), Decaying(4)])),
    "redrawn": lambda: functional(Decaying(4), functools.partial(jax.tree.map, lambda x: jnp.ones(x.shape))),
    "loaded": loaded,
    "linen": in_linen,
    "linen_cell": lambda: in_linen(scanned=True),
    "nnx": in_nnx,
    "equinox": in_equinox,
}


def first_update(config, init, loss, grads=None):
    params, optimizer = init(KEY), make_optimizer(config, find_roles(config, init, loss, {}))
    grads = jax.tree.map(jnp.zeros_like, params) if grads is None else grads
    return by_path(params), by_path(jax.jit(optimizer.update)(grads, optimizer.init(params), params)[0])


@pytest.mark.parametrize("model", [*MODELS, "by_hand"])
@pytest.mark.slow
def test_a_declared_array_takes_no_decay_wherever_its_cell_sits(model):
    config = configured(optimizer="sgd", weight_decay=0.5, weight_decay_overrides={"rates": 3})
    params, updates = first_update(config, *MODELS.get(model, stepped_by_hand)())
    for path, array in params.items():
        assert_close(updates[path], array * (-0.05 if array.ndim > 1 and "rates" not in path else 0))


@pytest.mark.parametrize("model", MODELS)
def test_muon_takes_a_cells_multiplied_matrices_wherever_it_sits(model):
    init, loss = MODELS[model]()
    expected = [path for path in by_path(jax.eval_shape(init, KEY)) if "w" in path.split(".")]
    assert find_roles(configured(optimizer="muon"), init, loss, {}).muon == expected != []


@pytest.mark.parametrize("model", ["equinox", pytest.param("nnx", marks=pytest.mark.slow)])
def test_muon_and_freezing_work_on_a_modules_tree(model):
    init, loss = MODELS[model]()
    config = configured(optimizer="muon", freeze="rates")
    grads = jax.grad(lambda params: loss(stop_frozen(config, params)))(init(KEY))
    for path, update in first_update(config, init, loss, grads)[1].items():
        assert update.any() == ("rates" not in path)


def own_loop(p):
    def step(h, x):
        return jnp.tanh(x @ p["a"] + h @ p["b"]), None

    return (jax.lax.scan(step, jnp.zeros((2, 4)), XS.swapaxes(0, 1))[0] @ p["c"]).sum()


def tied(p):
    xs = p["a"][TOKENS[:1]] + p["d"][None]
    return (jax.jit(lambda xs: jax.nn.relu(xs @ p["b"].T) @ p["c"])(xs) @ p["a"].T).sum()


@pytest.mark.parametrize(
    ("shapes", "loss", "expected"),
    [
        ({"a": (3, 4), "b": (4, 4), "c": (4,)}, own_loop, ["b"]),
        ({"a": (9, 4), "b": (6, 4), "c": (6, 4), "d": (5, 4)}, tied, ["b", "c"]),
        ({"a": (3, 4), "b": (4, 2)}, lambda p: (jnp.tanh(XS @ p["a"]) @ p["b"]).sum(), ["a"]),
        (
            {"a": (9, 4), "b": (4, 2), "c": (2, 4), "d": (4, 1)},
            lambda p: (
                jnp.ones(10) @ (jax.nn.one_hot(TOKENS, 9) @ p["a"] @ (p["b"] @ p["c"]) @ p["d"]).ravel()
            ),
            ["b", "c"],
        ),
    ],
    ids=["own loop", "tied embedding and positions", "one hidden layer", "one-hot and low rank"],
)
def test_muon_leaves_embeddings_and_output_layers_whatever_their_names(shapes, loss, expected, caplog):
    with caplog.at_level(logging.INFO, "seqjax"):
        assert find_roles(configured(optimizer="muon"), zeros(**shapes), loss, {}).muon == expected
    assert f"Muon takes {len(expected)} of {len(shapes)} arrays" in caplog.text


def test_muon_without_matrices_is_refused():
    with pytest.raises(UsageError, match="this model has none"):
        find_roles(
            configured(optimizer="muon"), zeros(hidden_0=(3, 2)), lambda p: (XS @ p["hidden_0"]).sum(), {}
        )
    with pytest.raises(UsageError, match="all are frozen"):
        find_roles(configured(optimizer="muon", freeze="a"), *MODELS["plain"](), {})


@pytest.mark.slow
def test_a_muon_run_from_before_keeps_its_choice_by_name(tmp_path, text_file, caplog):
    """The activation penalty makes the last hidden layer an output, which the names did not show."""
    settings = {"model": "feedforward", "num_layers": 2, "activation_penalty": 1, "optimizer": "muon"}
    config = texts.config(train=text_file, **settings, steps=1)
    with caplog.at_level(logging.INFO, "seqjax"):
        lm.train(config, tmp_path)
        assert "reader.hidden_1" not in caplog.text
        record = json.loads((tmp_path / "run.json").read_text())
        record["pinned"] = {"muon_by_name": True}
        (tmp_path / "run.json").write_text(json.dumps(record))
        for name in ("result.json", "checkpoints"):
            (tmp_path / name).rename(tmp_path / f"{name}.old")
        lm.train(config, tmp_path)
    assert "reader.hidden_0.kernel, reader.hidden_1.kernel" in caplog.text
    assert json.loads((tmp_path / "run.json").read_text())["pinned"] == {"muon_by_name": True}


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("out", "01"),
        (".out", "0"),
        ("cell", "12"),
        ("cell.out", "1"),
        ("*out", "013"),
        ("cell.*.[w]", "2"),
        ("ou", ""),
    ],
)
def test_a_pattern_matches_whole_parts_of_a_path(pattern, expected):
    paths = ["out", "cell.out", "cell.0.w", "readout.w"]
    assert "".join(str(index) for index, path in enumerate(paths) if matches(path, [pattern])) == expected


@pytest.mark.slow
def test_groups_equal_pytorchs(torch):
    config = configured(
        freeze="frozen", learning_rate_factors=["*=3", "a=0.5"], weight_decay_overrides={"b": 0.4, "c": 0}
    )
    params = random_like(zeros(a=(3, 4), b=(4,), c=(2, 2), frozen=(2, 3))(KEY), 0)
    theirs = {name: torch.tensor(params[name], requires_grad=True) for name in "abc"}
    groups = {"a": (0.05, 0.1), "b": (0.3, 0.4), "c": (0.3, 0)}
    groups = [{"params": [theirs[name]], "lr": lr, "weight_decay": wd} for name, (lr, wd) in groups.items()]
    oracle, ours = torch.optim.AdamW(groups, betas=(0.9, 0.99)), make_optimizer(config)
    state, start = ours.init(params), params["frozen"]
    assert not any("frozen" in path for path in by_path(state))
    for step, scale in enumerate([0.1, 5, 1]):
        grads = random_like(params, step + 1, scale)
        updates, state = ours.update(grads, state, params)
        params = keep_frozen(config, jax.tree.map(jnp.add, params, updates), params)
        for name, tensor in theirs.items():
            tensor.grad = torch.tensor(grads[name])
        torch.nn.utils.clip_grad_norm_(theirs.values(), 1.0)
        oracle.step()
    assert_close(params, {name: x.detach().numpy() for name, x in theirs.items()} | {"frozen": start})


@pytest.mark.slow
def test_frozen_weights_keep_their_bits_and_are_left_out_of_the_norm(tmp_path, caplog):
    def run(name, **settings):
        rows, stored = [], functools.partial(Checkpoints(tmp_path / name)._load, part="params")
        with pytest.raises(Stop):
            train(
                tmp_path / name, lambda row: (rows.append(row), stop_at(4)(row)), weight_decay=0.5, **settings
            )
        return rows[0]["grad_norm"], stored(0), stored(2)

    with caplog.at_level(logging.INFO, "seqjax"):
        norm, start, end = run("a", freeze="recurrent", averaging="tail", average_start=0, optimizer="adamw")
    assert "Frozen: 3 of 5 arrays, with 18 of 22 parameters" in caplog.text
    for path in start:
        assert (start[path].tobytes() == end[path].tobytes()) == path.startswith("recurrent")
    assert np.hypot(norm, run("b", freeze="output")[0]) == pytest.approx(run("c")[0], rel=1e-5)


def test_a_frozen_matrix_costs_no_gradient():
    def products(config):
        def loss(params):
            params = stop_frozen(config, params)
            return (jnp.tanh(XS @ params["a"]) @ params["b"]).sum()

        return str(jax.make_jaxpr(jax.grad(loss))(zeros(a=(3, 4), b=(4, 2))(KEY))).count("dot_general")

    assert [products(configured(freeze=name)) for name in ((), "b", "a")] == [5, 4, 3]


@pytest.mark.slow
def test_a_run_with_groups_resumes_exactly_and_only_with_them(tmp_path):
    settings = {"freeze": "bias", "learning_rate_factors": {"output": 0.1}, "accumulation_steps": 2}
    for name, steps in (("resumed", 2), ("resumed", 4), ("whole", 4)):
        train(tmp_path / name, **settings, steps=steps)
    assert_equal(*(Checkpoints(tmp_path / name)._load(4, "params") for name in ("resumed", "whole")))
    with pytest.raises(UsageError, match="it has --freeze=bias"):
        train(tmp_path / "whole", **settings | {"freeze": ()})


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--freeze=output,cell", "no parameter matches cell. The paths are:\n  output.bias [1]\n"),
        ("--freeze=output,recurrent", "leaves nothing to train"),
        ("--learning_rate_factors=out=2", "--learning_rate_factors: no parameter matches out."),
        ("--weight_decay_overrides=out=2", "--weight_decay_overrides: no parameter matches out."),
        ("--learning_rate_factors=output", "expected pattern=number"),
        ("--weight_decay_overrides=output=-1", "at least 0"),
    ],
)
def test_a_wrong_pattern_is_refused_before_anything_is_written(cli, tmp_path, flag, message):
    status, _, log = cli("train_memory", *flags(workdir=tmp_path / "run"), flag)
    assert status == 2 and message in log and not (tmp_path / "run").exists()
