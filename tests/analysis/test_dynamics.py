import dataclasses
import json

import jax
import numpy as np
import pytest

import seqjax
from seqjax.analysis import gate_activity, gradient_norms
from seqjax.tasks import classifier, lm, memory
from tests import labelled
from tests.arrays import assert_close
from tests.marks import slow_but

XS = np.random.default_rng(0).standard_normal((9, 3)).astype(np.float32)


def random_params(layer):
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda x: rng.normal(0, 0.5, x.shape).astype("f"), layer.init(jax.random.key(0), 3))


@pytest.mark.parametrize("gain", [0.4, 1.0, 2.5])
def test_the_gradient_of_a_linear_cell_grows_by_its_gain(gain):
    # At zero, tanh has slope 1. Both matrices keep lengths, but for the gain.
    cell = seqjax.Elman(4)
    params = cell.init(jax.random.key(0), 4)
    params = params._replace(w_input=np.eye(4, dtype="f"), w_hidden=gain * params.w_hidden)
    norms = gradient_norms(cell, params, np.zeros((3, 120, 4)))
    np.testing.assert_allclose(norms[:80], gain ** np.arange(80), rtol=1e-3)
    assert norms[-1] == pytest.approx({0.4: 0, 1.0: 1, 2.5: np.inf}[gain], rel=1e-3, abs=1e-37)


def test_an_lstms_gates_give_its_outputs():
    cell = seqjax.LSTM(4)
    params = random_params(cell)
    activity, h, c = gate_activity(cell, params, XS), np.zeros(4), np.zeros(4)
    for x, (i, f, o, y) in zip(XS, zip(*activity.values(), strict=True), strict=True):
        c = f * c + i * np.tanh((x @ params.w_input + h @ params.w_hidden + params.bias)[8:12])
        h = o * np.tanh(c)
        assert_close(y, h)
    assert list(activity) == ["input gate", "forget gate", "output gate", "h"]


def test_a_grus_gates_give_its_outputs():
    cell = seqjax.GRU(4)
    params = random_params(cell)
    activity, h = gate_activity(cell, params, XS), np.zeros(4)
    for x, r, z, y in zip(XS, activity["reset gate"], activity["update gate"], activity["h"], strict=True):
        h = z * h + (1 - z) * np.tanh((x @ params.w_input + (r * h) @ params.w_hidden + params.bias)[8:])
        assert_close(y, h)


@pytest.mark.parametrize(
    "cell", [seqjax.LayerNormLSTM(4), seqjax.MogrifierLSTM(4), seqjax.MinGRU(4)], ids=str
)
@pytest.mark.slow
def test_the_share_of_the_state_that_is_kept_is_a_gate(cell):
    params = random_params(cell)
    carry, _ = seqjax.unroll(cell, params, XS[:-1])
    activity = gate_activity(cell, params, XS)
    if isinstance(cell, seqjax.MinGRU):
        kept, gate = jax.grad(lambda h: cell(params, h, XS[-1])[0].sum())(carry), 1 - activity["update gate"]
    else:
        kept = jax.grad(lambda c: cell(params, carry._replace(c=c), XS[-1])[0].c.sum())(carry.c)
        gate = activity["forget gate"]
    assert_close(gate[-1], kept)


def test_a_stacks_layer_reads_the_ones_below():
    stack = seqjax.Stack([seqjax.Bidirectional(seqjax.GRU(2)), seqjax.LSTM(4)])
    params = random_params(stack)
    assert_close(gate_activity(stack, params, XS)["h"], seqjax.unroll(stack, params, XS)[1])
    below = seqjax.unroll(stack.layers[0], params[0], XS)[1]
    assert_close(gate_activity(stack, params, XS, 0)["h"], below[:, :2])


@pytest.mark.slow
def test_a_language_models_reading_gives_its_states(finished_run):
    model = lm.load(finished_run)
    stack, params, xs, labels, _ = model.probe_inputs("\nthe cat")
    tokens, states = model.states("the cat")
    assert_close(seqjax.unroll(stack, params, xs)[1][0, 1:], states)
    assert labels[1:] == tokens


@pytest.mark.parametrize("subject", slow_but(["fresh", "lm", "classifier", "one_hot", "memory"], "lm"))
@pytest.mark.slow
def test_the_command_draws_both(subject, cli, tmp_path, finished_run, classifier_run, table_file):
    workdir = {"lm": finished_run, "classifier": classifier_run}.get(subject, tmp_path / "run")
    flags = [f"--workdir={workdir}", "--text=the $big$ old cat sees a spy _ \\ one"]
    if subject == "fresh":
        flags = ["--hidden_size=4"]
    elif subject == "one_hot":
        classifier.train(labelled.config(train=table_file, one_hot=True, steps=1), workdir)
    elif subject == "memory":
        memory.train(memory.Config(length=9, hidden_size=4, steps=1), workdir)
        flags.pop()
    pictures = f"--gradient_flow={tmp_path}/flow.png", f"--gates={tmp_path}/gates.png"
    status, output, log = cli("analyze", *flags, *pictures, "--distance=5")
    assert status == 0, log
    results = json.loads(output)
    assert len(results["gradient_flow"]["norms"]) == 6 and min(results["gradient_flow"]["norms"]) > 0
    assert results["gates"]["activity"]["forget"]["mean"] > 0.6
    assert all((tmp_path / name).read_bytes().startswith(b"\x89PNG") for name in ("flow.png", "gates.png"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "--text or --input"),
        (["--text=a"], "1 tokens"),
        (["--text=abc", "--layer=2"], "at most 1"),
        (["--cell=gru"], "fresh"),
    ],
)
def test_mistakes_are_named(flags, message, cli, finished_run, tmp_path):
    status, _, log = cli("analyze", f"--workdir={finished_run}", f"--gates={tmp_path}/a.png", *flags)
    assert status == 2 and message in log


def test_a_block_shows_its_layer_on_the_normalised_input():
    block = seqjax.Block(seqjax.MinGRU(3))
    params = random_params(block)
    normalised = params.gain * XS / np.sqrt(np.mean(XS**2, -1, keepdims=True) + 1e-6)
    assert_close(gate_activity(block, params, XS), gate_activity(block.layer, params.layer, normalised))


@pytest.mark.slow
def test_linear_recurrences_show_their_decay():
    def activity(layer):
        return gate_activity(layer, params := random_params(layer), XS), params

    found, params = activity(seqjax.LRU(2))
    assert_close(found["decay gate"], np.tile(np.exp(-np.exp(params.nu)), (9, 1)))
    found, params = activity(seqjax.GatedDeltaNet(2, heads=2))
    delta, beta = np.split(XS @ params.cell.w_gates, 2, -1)
    rate = np.exp(params.cell.log_a) * np.logaddexp(0, delta + params.cell.delta_bias)
    assert_close((found["decay gate"], found["write gate"]), (np.exp(-rate), 1 / (1 + np.exp(-beta))))
    assert [*activity(seqjax.Attention(2, window=3))[0]] == ["h"]


@pytest.mark.parametrize("log_decay", [None, -0.5])
def test_a_matrix_state_may_have_no_decay_or_one_for_all_steps(log_decay):
    @dataclasses.dataclass(frozen=True)
    class Plain(seqjax.MatrixCell):
        hidden_size: int

        def init(self, key, input_size):
            return np.ones(1, np.float32)

        def initial_carry(self, params, batch_shape=()):
            return jax.numpy.zeros((*batch_shape, 1, 3, 3))

        def project(self, params, x):
            return x[..., None, :]

        def matrix_form(self, params, x):
            return seqjax.MatrixForm(x, x, x, log_decay and jax.numpy.full((1,) * x.ndim, log_decay))

    decay = gate_activity(Plain(3), np.ones(1, np.float32), XS)["decay gate"]
    assert_close(decay, np.full((9, 1), np.exp(log_decay or 0)))
