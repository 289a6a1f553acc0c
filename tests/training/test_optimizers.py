import jax
import numpy as np
import optax
import pytest

from seqjax.training.config import TrainingConfig
from seqjax.training.optimizers import learning_rate, make_optimizer
from seqjax.training.roles import Roles
from tests.arrays import assert_close, random_like


@pytest.mark.parametrize(
    ("schedule", "falling"), [("constant", [6, 6, 6]), ("linear", [6, 4, 2]), ("cosine", [6, 4.5, 1.5])]
)
def test_schedules(schedule, falling):
    config = TrainingConfig(schedule=schedule, warmup_steps=2).with_defaults(steps=5, learning_rate=6)
    assert_close(learning_rate(config, np.arange(5)), np.array([2, 4, *falling]))


def test_step_decay_cuts_the_rate_after_each_epoch_from_a_given_one():
    config = TrainingConfig(schedule="step", decay_after=2, decay_factor=0.25, accumulation_steps=2)
    config = config.with_defaults(steps=10, learning_rate=64, batches_per_epoch=4)
    assert_close(learning_rate(config, np.arange(10)), np.array([64.0, 64, 64, 64, 16, 16, 4, 4, 1, 1]))


def test_a_setting_that_the_schedule_ignores_is_named_and_dropped(caplog):
    config = TrainingConfig(schedule="constant", decay_every=1).with_defaults(steps=3, learning_rate=2)
    assert (
        learning_rate(config, 2) == 2 and "Ignored with --schedule=constant: --decay_every=1" in caplog.text
    )


def test_muon_evens_out_the_hidden_matrices_updates_and_leaves_the_rest_to_adamw():
    shapes = {
        "recurrent": {"w_hidden": np.zeros((8, 32)), "bias": np.zeros(32)},
        "embedding": np.zeros((9, 8)),
    }
    params, grads = random_like(shapes, 0), random_like(shapes, 1)
    grads["recurrent"]["w_hidden"] *= np.geomspace(1, 0.05, 8, dtype=np.float32)[:, None]

    def first_update(name):
        config = TrainingConfig(optimizer=name, schedule="constant", weight_decay=0).with_defaults(1, 0.1)
        optimizer = make_optimizer(config, Roles(muon=["recurrent.w_hidden"]))
        return jax.jit(optimizer.update)(grads, optimizer.init(params), params)[0]

    muon, adamw = first_update("muon"), first_update("adamw")
    left, _, right = np.linalg.svd(grads["recurrent"]["w_hidden"], full_matrices=False)
    # In the gradient's own singular vectors, the update is nearly a multiple of the identity.
    scaled = left.T @ np.asarray(muon["recurrent"].pop("w_hidden")) @ right.T / (-0.1 * 0.2 * 32**0.5)
    assert np.abs(scaled - np.eye(8)).max() < 0.35
    for ours, theirs in (
        (muon["embedding"], adamw["embedding"]),
        (muon["recurrent"]["bias"], adamw["recurrent"]["bias"]),
    ):
        # Nesterov's momentum looks a step ahead.
        assert_close(ours, (1 + 0.9 / 1.9) * theirs)


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
@pytest.mark.slow
def test_updates_equal_pytorchs(torch, optimizer):
    config = TrainingConfig(optimizer=optimizer, schedule="constant").with_defaults(
        steps=5, learning_rate=0.1
    )
    params = random_like([np.zeros((3, 4)), np.zeros(4)], 0)
    theirs = [torch.tensor(array, requires_grad=True) for array in params]
    if optimizer == "adamw":
        groups = [{"params": theirs[:1], "weight_decay": 0.1}, {"params": theirs[1:], "weight_decay": 0}]
        oracle = torch.optim.AdamW(groups, lr=0.1, betas=(0.9, 0.99))
    else:
        oracle = torch.optim.SGD(theirs, lr=0.1, momentum=0.9)
    ours = make_optimizer(config)
    state = ours.init(params)
    for step, scale in enumerate([0.1, 5, 0.1, 1]):
        grads = random_like(params, step + 1, scale)
        updates, state = ours.update(grads, state, params)
        params = optax.apply_updates(params, updates)
        for tensor, grad in zip(theirs, grads, strict=True):
            tensor.grad = torch.tensor(grad)
        torch.nn.utils.clip_grad_norm_(theirs, 1.0)
        oracle.step()
    assert_close(params, [tensor.detach().numpy() for tensor in theirs])
