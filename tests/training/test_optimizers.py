import numpy as np
import optax
import pytest

from seqjax.training.config import TrainingConfig
from seqjax.training.optimizers import learning_rate, make_optimizer
from tests.arrays import assert_close, random_like


@pytest.mark.parametrize(
    ("schedule", "falling"), [("constant", [6, 6, 6]), ("linear", [6, 4, 2]), ("cosine", [6, 4.5, 1.5])]
)
def test_schedules(schedule, falling):
    config = TrainingConfig(schedule=schedule, warmup_steps=2).with_defaults(steps=5, learning_rate=6)
    assert_close(learning_rate(config, np.arange(5)), np.array([2, 4, *falling]))


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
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
