"""--chunk_size: the same step in less memory."""

import jax
import numpy as np
import pytest

import seqjax
from seqjax.scan import default_chunk_size
from seqjax.tasks import classifier, lm
from seqjax.training import stepper
from seqjax.training.checkpoints import Checkpoints
from tests import labelled, texts
from tests.arrays import assert_close, problem


def test_the_default_reaches_a_function_that_was_traced_before_and_yields_to_an_argument():
    p = problem(cell := seqjax.GRU(3))

    def chunked(default, function):
        with default_chunk_size(default):
            return str(jax.make_jaxpr(function)(p.params))

    def outputs(params, **options):
        return seqjax.unroll(cell, params, p.xs, implementation="reference", **options)[1]

    compiled = jax.jit(outputs)
    assert ["remat" in chunked(size, compiled) for size in (None, 2, None)] == [False, True, False]
    assert chunked(2, lambda params: outputs(params, chunk_size=3)) == chunked(
        3, lambda params: outputs(params)
    )


def language_model(folder, length, **settings):
    text = texts.write(folder / "text.txt", texts.sentences(length))
    return lm, texts.config(train=text, sequence_length=length, dropout=0, **settings)


def sequence_classifier(folder, length, **settings):
    rng = np.random.default_rng(0)
    np.savez(folder / "rows.npz", x=rng.standard_normal((20, length, 2), "f"), y=np.arange(20) % 2)
    return classifier, labelled.config(train=folder / "rows.npz", dropout=0, **settings)


@pytest.mark.slow
@pytest.mark.parametrize("make", [language_model, sequence_classifier])
def test_a_long_step_has_the_same_gradients_in_less_memory(make, tmp_path, monkeypatch):
    sizes = {}

    def note(program, *_):
        sizes[size] = program.memory_analysis().temp_size_in_bytes

    monkeypatch.setattr(stepper, "check_program", note)
    # One such step subtracts the gradient.
    settings = {"optimizer": "sgd", "learning_rate": 1, "clip_norm": 0, "schedule": "constant", "steps": 1}
    for size in (None, 48):
        task, config = make(tmp_path, 2048, **settings, hidden_size=64, batch_size=4, chunk_size=size)
        task.train(config, tmp_path / str(size))
    assert sizes[48] < sizes[None] / 2
    assert_close(*(Checkpoints(tmp_path / str(size))._load(1, "params") for size in sizes), 1e-5)
