"""An Optax optimiser in place of the built-in ones."""

import copy
import dataclasses
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import seqjax
from seqjax.errors import UsageError
from seqjax.tasks import lm
from seqjax.training.checkpoints import Checkpoints
from seqjax.training.config import TrainingConfig
from seqjax.training.optimizers import make_optimizer, with_fingerprint
from tests import texts
from tests.arrays import assert_close, assert_equal, random_like
from tests.training.small import train

PARAMS = random_like({"cell": {"w": np.zeros((3, 4)), "b": np.zeros(4)}, "out": np.zeros((4, 2))}, 0)


def fingerprint(optimizer):
    return with_fingerprint(TrainingConfig(optimizer=optimizer), lambda key: PARAMS).optimizer


def by_label(rate, slow="cell"):
    labels = {"cell": "fast", "out": "fast"} | {slow: "slow"}
    return optax.partition({"slow": optax.adamw(rate), "fast": optax.sgd(0.1)}, labels)


OPTIMIZERS = {
    "adam": optax.adam,
    "by label": by_label,
    "reads the loss": lambda rate: optax.polyak_sgd(max_learning_rate=rate),
    "holds a key": lambda rate: optax.noisy_sgd(rate, key=jax.random.key(3)),
    "accumulates": lambda rate: optax.MultiSteps(optax.sgd(rate), 2),
    "injected": lambda rate: optax.inject_hyperparams(optax.sgd)(rate),
    "late schedule": lambda rate: optax.sgd(lambda count: jnp.where(count < 10**6, 0.1, rate)),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_is_the_whole_update(name):
    config = TrainingConfig(optimizer=OPTIMIZERS[name](0.01)).with_defaults(steps=100, learning_rate=5)
    assert config.learning_rate is None

    @jax.jit(static_argnums=0)
    def trained(optimizer):
        def step(pair, scale):
            grads = optax.tree.scale(scale, pair[0])
            updates, state = optimizer.update(grads, pair[1], pair[0], value=scale)
            return (optax.apply_updates(pair[0], updates), state), None

        return jax.lax.scan(step, (PARAMS, optimizer.init(PARAMS)), np.float32([9, 0.1, 3]))[0]

    ours, state = trained(make_optimizer(config))
    assert_close(ours, trained(OPTIMIZERS[name](0.01))[0], 1e-6)
    assert all(np.asarray(leaf).dtype.kind in "fiu" for leaf in jax.tree.leaves(state))


def test_freezing_and_factors_apply_around_it():
    config = TrainingConfig(optimizer=by_label(0.01), freeze="w", learning_rate_factors={"out": 3})
    optimizer, plain = make_optimizer(config), by_label(0.01)
    updates, state = optimizer.update(PARAMS, optimizer.init(PARAMS), PARAMS)
    expected = plain.update(PARAMS, plain.init(PARAMS), PARAMS)[0]
    assert_close((updates["cell"]["b"], updates["out"]), (expected["cell"]["b"], 3 * expected["out"]))
    assert (3, 4) not in map(np.shape, jax.tree.leaves(state))


def test_a_fingerprint_tells_optimisers_apart_and_not_their_copies():
    def every():
        others = [by_label(0.01, "out"), optax.adam(0.01, b2=0.99), optax.noisy_sgd(0.01, key=4)]
        return [
            *map(
                fingerprint, [make(rate) for make in OPTIMIZERS.values() for rate in (0.01, 0.0101)] + others
            )
        ]

    first = every()
    assert len(set(first)) == len(first) and every() == first
    wider = with_fingerprint(
        TrainingConfig(optimizer=optax.adam(0.01)), lambda key: PARAMS | {"out": np.zeros((9, 2), "f")}
    )
    assert wider.optimizer == first[0]


@pytest.mark.slow
def test_a_fingerprint_is_the_same_in_another_process():
    code = f"from {__name__} import *; print(*(fingerprint(make(0.1)) for make in OPTIMIZERS.values()))"
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert output.split() == [fingerprint(make(0.1)) for make in OPTIMIZERS.values()]


def test_settings_keep_it_through_copies_and_store_only_its_name():
    optimizer = optax.adam(0.1)
    config = lm.Config.from_flags({"optimizer": optimizer, "clip_norm": 0}).with_defaults(3, 1.0)
    for each in (
        dataclasses.replace(config, seed=1),
        copy.deepcopy(config),
        lm.Config.from_flags(config.as_dict()),
    ):
        assert each.optimizer.transformation.init is optimizer.init
    assert pickle.loads(pickle.dumps(config.as_dict()))["optimizer"] == "optax"


@pytest.mark.parametrize(
    "settings",
    [
        {"learning_rate": 0.1},
        {"schedule": "cosine"},
        {"warmup_steps": 3},
        {"clip_norm": 1.0},
        {"momentum": 0.9},
        {"weight_decay": 0.1},
        {"weight_decay_overrides": "out=0.1"},
    ],
    ids=str,
)
def test_a_setting_that_would_do_nothing_is_refused(settings):
    with pytest.raises(UsageError, match=f"whole update, so --{next(iter(settings))}="):
        TrainingConfig.from_flags({"optimizer": optax.adam(0.1), **settings})


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (optax.lbfgs(), "no `value_fn`"),
        (optax.adam, "what it returns"),
        ("optax:12ab", "from Python"),
        (3, "type str"),
    ],
    ids=["line search", "not called", "stored", "number"],
)
def test_what_cannot_train_is_refused(optimizer, message):
    with pytest.raises(UsageError, match=message):
        fingerprint(optimizer)


@pytest.mark.slow
def test_a_run_resumes_only_with_the_same_optimiser_and_is_read_without_it(tmp_path, cli):
    def optimizer(rate=0.01):
        plateau = optax.contrib.reduce_on_plateau(accumulation_size=3)
        return optax.chain(optax.add_noise(0.01, 0.5, key=0), optax.adam(rate), plateau)

    resumed, whole = tmp_path / "resumed", tmp_path / "whole"
    train(resumed, optimizer=optimizer(), steps=2)
    for other, message in ((optimizer(0.02), "another Optax optimiser"), ("adamw", "only Python can give")):
        with pytest.raises(UsageError, match=message):
            train(resumed, optimizer=other)
    assert train(resumed, optimizer=optimizer()) == train(whole, optimizer=optimizer())
    for part in ("params", "training"):
        assert_equal(*(Checkpoints(run)._load(4, part) for run in (resumed, whole)))
    assert texts.logged(resumed) == texts.logged(whole) and "learning_rate" not in texts.logged(whole)[-1]
    assert_equal(seqjax.load(resumed)[1], seqjax.load(whole)[1])
    assert cli("report", str(whole))[0] == 0
    status, _, log = cli("train_memory", f"--flagfile={whole}/flags.cfg", f"--workdir={whole}")
    assert status == 2 and "Give the optimiser itself, from Python" in log


@pytest.mark.slow
def test_a_language_model_gets_what_the_same_built_in_optimiser_gives(tmp_path, text_file):
    built_in = {"learning_rate": 0.02, "weight_decay": 0, "clip_norm": 0, "schedule": "constant"}
    for name, settings in (("ours", built_in), ("optax", {"optimizer": optax.adam(0.02, b2=0.99)})):
        lm.train(texts.config(train=text_file, steps=4, **settings), tmp_path / name)
    assert_close(lm.load(tmp_path / "optax").params, lm.load(tmp_path / "ours").params)
