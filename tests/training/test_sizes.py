"""Sizes that are legal one by one, and too large together."""

import jax
import pytest

from seqjax import memory
from tests.training.small import flags


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sizes", "what"),
    [
        ({"hidden_size": 16384, "num_layers": 64}, "the model"),
        ({"hidden_size": 512, "batch_size": 4096, "length": 1000}, "a training step"),
        (
            {"hidden_size": 512, "batch_size": 4096, "length": 1000, "accumulation_steps": 2},
            "a training step",
        ),
        ({"dataset": "copying", "length": 100_000}, "the sequences"),
    ],
    ids=str,
)
def test_what_cannot_fit_is_refused_and_leaves_no_run(cli, tmp_path, monkeypatch, sizes, what):
    monkeypatch.setattr(memory, "host_bytes", lambda: 2**30)
    status, _, log = cli("train_memory", *flags(workdir=tmp_path, **sizes))
    assert status == 2 and f"error: {what}" in log and "GiB of memory" in log, log
    assert not [*tmp_path.glob("[!.]*")]


@pytest.mark.slow
def test_a_gradient_flow_that_cannot_fit_is_refused(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "host_bytes", lambda: 2**30)
    flags = "--cell=lstm", "--num_layers=16", "--distance=10000", f"--gradient_flow={tmp_path / 'a.png'}"
    status, _, log = cli("analyze", *flags)
    assert status == 2 and "GiB of memory" in log and "--distance" in log, log


def test_asking_for_the_cpu_opens_no_accelerator(cli, monkeypatch):
    updates = {}
    monkeypatch.setattr(jax.config, "update", updates.__setitem__)
    cli("generate", "--workdir=absent")
    assert not updates
    cli("generate", "--workdir=absent", "--platform=cpu")
    assert updates == {"jax_platforms": "cpu"}
