"""Each task with some of the modern layers. Compiling is the cost, so the layers take turns."""

import dataclasses
import functools
import json
import re

import flax.linen as nn
import jax
import numpy as np
import pytest

import seqjax
from seqjax.interop.linen import Recurrent, RNNCell
from seqjax.tasks import classifier, forecaster, lm, tagger, translator
from seqjax.training.dry_run import outline
from seqjax.training.paths import by_path
from seqjax.training.roles import find_roles
from tests import labelled, sequences, texts
from tests.arrays import assert_close, assert_equal
from tests.training.small import Stop, stop_at

pytestmark = pytest.mark.slow

HYBRID = {"cell": "lru,attention", "cell_options": "window=5", "block": True, "hidden_size": 12}
HYBRID |= {"tokenizer": "word", "documents": "files", "checkpoint_every": 6, "log_every": 1}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory, text_file):
    workdir = tmp_path_factory.mktemp("hybrid")
    lm.train(texts.config(train=text_file, **HYBRID), workdir)
    return workdir


def falls(workdir):
    losses = [row["loss"] for row in texts.logged(workdir) if "loss" in row]
    return np.isfinite(losses).all() and np.mean(losses[-3:]) < np.mean(losses[:3])


def test_a_complex_state_and_a_cache_are_resumed_to_the_bit(hybrid, text_file, tmp_path):
    config = texts.config(train=text_file, **HYBRID)
    with pytest.raises(Stop):
        lm.train(config, tmp_path, on_log=stop_at(9))
    lm.train(config, tmp_path)
    assert texts.outcome(tmp_path) == texts.outcome(hybrid) and falls(hybrid)


def test_generating_by_steps_agrees_with_reading_at_once(hybrid, cli):
    status, text, _ = cli("generate", f"--workdir={hybrid}", "--prompt=the", "--length=9", "--temperature=0")
    trained = lm.load(hybrid)
    ids = np.array([trained.tokenizer.start_id, *trained.tokenizer.encode(text)])[:11]
    _, logits = trained.model.apply({"params": trained.params}, ids)
    assert status == 0 and logits.argmax(-1)[1:-1].tolist() == ids[2:].tolist()


def test_a_flagfile_derives_the_depth_again(hybrid, cli):
    flags = f"--flagfile={hybrid}/flags.cfg", "--cell=attention", "--noblock", "--dry_run"
    assert json.loads(cli("train_lm", *flags)[1])["settings"]["num_layers"] == 1


def test_a_bidirectional_classifier_starts_with_the_blocks_states(hybrid, table_file, tmp_path):
    options = {"steps": 1, "learning_rate": 1e-9, "adversarial": 0}
    classifier.train(classifier.Config(train=table_file, init_from=hybrid, **options), tmp_path)
    source, trained = lm.load(hybrid), classifier.load(tmp_path)
    ids = source.tokenizer.encode("the cat sees snow")
    weights, xs = trained.params["recurrent"]["weights"], trained.preprocessor.pretrained[ids]
    ours = jax.jit(lambda: seqjax.unroll(trained.model.stack, weights, xs)[1])()
    assert_close(
        ours[:, :12], jax.jit(lambda: source.model.bind({"params": source.params}).hidden_states(ids)[1])()
    )


@pytest.mark.parametrize(
    ("task", "config", "data"),
    [
        (
            classifier,
            labelled.config(cell="mamba", one_hot=True, bidirectional=False),
            labelled.rows(60, longest=2),
        ),
        (
            tagger,
            sequences.tagging(cell="rglru", cell_options="heads=1", block=True, num_layers=1),
            sequences.tagged(30),
        ),
        (translator, sequences.translating(cell="gated_deltanet", beam_size=2), sequences.pairs(20)),
        (
            forecaster,
            sequences.forecasting(
                cell="mlstm", decoding="stepwise", patch_length=2, dtype="bfloat16", linear_path=False
            ),
            sequences.series(120),
        ),
    ],
    ids=["classifier", "tagger", "translator", "forecaster"],
)
def test_a_task_learns_at_its_default_rate(task, config, data, tmp_path):
    config = dataclasses.replace(config, learning_rate=None, steps=60, log_every=5)
    result = task.train(config, tmp_path, data={"train": data, "valid": data})
    assert falls(tmp_path) and np.isfinite(result["valid"]["loss"])
    assert task.load(tmp_path).config.learning_rate <= 0.003


def test_streams_and_flax_cells_step_through_blocks():
    config = seqjax.RecurrentTrainingConfig(cell="lru,attention", hidden_size=4, block=True)
    stack, xs = config.make_stack(config.make_cells()), np.random.default_rng(0).random((2, 3, 3), np.float32)
    params = jax.jit(stack.init, static_argnums=1)(jax.random.key(0), 3)
    expected = jax.jit(functools.partial(seqjax.unroll, stack))(params, xs)[1]
    assert_close(
        jax.jit(nn.RNN(RNNCell(stack)).apply)({"params": {"cell": {"weights": params}}}, xs), expected
    )
    step, carry = seqjax.stream(stack, params), None
    for time in range(3):
        carry, y = step(carry, xs[:, time])
        assert_close(y, expected[:, time])


def test_uniform_initialisation_spares_modern_layers():
    config = texts.config(cell="gru,rglru", init="uniform", init_scale=0.01)
    model, key = config.make_model(9), jax.random.key(0)
    own, drawn = jax.jit(lambda: (model.init_params(key), config.init_params(model, key)))()
    assert_equal(drawn["reader"].pop("recurrent_1"), own["reader"]["recurrent_1"])
    assert all(np.abs(leaf).max() <= 0.01 for leaf in jax.tree.leaves(drawn))


def test_weight_dropout_reaches_each_block_of_an_slstm_and_skips_other_layers():
    config = texts.config(cell="slstm,min_gru", cell_options="heads=2", weight_dropout=0.5, dropout=0)
    config.check_layers()
    model, tokens, rng = config.make_model(9), np.arange(8)[None], np.random.default_rng(0)
    shapes = jax.eval_shape(model.init_params, jax.random.key(0))
    params = jax.tree.map(lambda x: 0.3 * rng.standard_normal(x.shape, x.dtype), shapes)

    def total(params):
        bound = model.bind({"params": params}, rngs={"dropout": jax.random.key(1)})
        return bound.hidden_states(tokens, deterministic=False)[1].sum()

    for path, grad in by_path(jax.jit(jax.grad(total))(params)["reader"]).items():
        assert np.mean(grad == 0) == pytest.approx(
            0.5 if "w_hidden" in path else 0, abs=0.26 if grad.ndim == 1 else 0.1
        ), path


def test_muon_takes_the_projections_and_decays_take_no_weight_decay():
    config = seqjax.RecurrentTrainingConfig(
        cell="lru,rglru,mamba,mlstm,gated_deltanet,slstm,attention",
        hidden_size=4,
        block=True,
        optimizer="muon",
    )
    model, xs = Recurrent(config.make_stack(config.make_cells())), np.ones((2, 3, 4), np.float32)
    init = lambda key: model.init(key, xs)  # noqa: E731
    roles = find_roles(config, init, lambda params: model.apply(params, xs)[1].sum(), {})
    matrices = {path for path, x in by_path(jax.eval_shape(init, jax.random.key(0))).items() if x.ndim == 2}
    assert {path.rpartition(".")[2] for path in matrices - {*roles.muon}} == {"kernel", "log_a"}
    assert {re.findall(r"[a-z_]+", path)[-1] for path in roles.no_decay} == {
        "b_real",
        "b_imag",
        "w_gates",
        "log_a",
    }


def test_the_width_of_a_mixed_model_is_the_nearest():
    def count(**size):
        config = lm.Config(cell="attention,min_gru", block=True, **size)
        found = outline(lm.Task(config, in_memory={"train": texts.sentences(50)}))
        return found["settings"]["hidden_size"], found["parameters"]

    # A second head starts at 65, and a block as wide as the embedding has no projection.
    counts = dict(count(hidden_size=width) for width in range(63, 67))
    target = (counts[64] + 2 * counts[65]) // 3
    assert count(parameters=target)[0] == min(counts, key=lambda width: abs(counts[width] - target))


def test_a_sweep_varies_a_mixed_cell_and_a_report_shows_it(cli, tmp_path):
    flags = "--length=4", "--hidden_size=2", "--steps=1", '--vary_cell=elman,"elman,attention"'
    assert cli("sweep", "train_memory", *flags, f"--workdir={tmp_path}")[0] == 0
    status, table, _ = cli("report", tmp_path, "--by=cell", "--output_format=csv")
    assert status == 0 and '"elman,attention"' in table and len(table.splitlines()) == 3


def test_fine_tuning_at_another_bptt_length_keeps_attentions_window(text_file, tmp_path):
    config = texts.config(train=text_file, cell="attention", hidden_size=8, sequence_length=4, steps=1)
    lm.train(config, source := tmp_path / "source")
    for _ in range(2):  # The second finds it finished.
        lm.train(
            texts.config(train=text_file, hidden_size=8, init_from=source, sequence_length=9, steps=1),
            tmp_path / "tuned",
        )
    assert lm.load(tmp_path / "tuned").config.make_cell().window == 4


def test_fine_tuning_may_repeat_any_of_the_sources_cell_options(text_file, tmp_path):
    def config(*options, **settings):
        return texts.config(
            train=text_file, cell="attention", cell_options=options, hidden_size=8, steps=1, **settings
        )

    lm.train(config("heads=2", sequence_length=4), source := tmp_path / "source")
    for index, options in enumerate([("heads=2",), ("heads=2", "window=4")]):
        lm.train(config(*options, init_from=source, sequence_length=9), tuned := tmp_path / str(index))
        assert lm.load(tuned).config.make_cell() == seqjax.Attention(8, heads=2, window=4)
    with pytest.raises(ValueError, match="holds a different model"):
        lm.train(config("heads=4", init_from=source, sequence_length=9), tmp_path / "other")
