"""--cell with a list, --block, and the layers that they make."""

import dataclasses
import json
import shutil
import sys

import pytest

from seqjax import LSTM, RGLRU, Attention, Block, Mamba
from seqjax.errors import UsageError
from seqjax.models import imports
from seqjax.models.config import DEFAULT_BLOCKS, RecurrentConfig
from seqjax.tasks import forecaster, lm, translator
from tests import texts
from tests.models import own_layers


def test_a_list_repeats_and_each_option_goes_to_the_cells_that_have_it():
    options = "attention.heads=1", "heads=2", "window=9"
    config = RecurrentConfig(
        cell="rglru, attention", cell_options=options, hidden_size=8, last_hidden_size=4, num_layers=4
    )
    assert config.cell == "rglru,attention"
    assert config.make_cells() == [RGLRU(8, 2), Attention(8, 1, 9), RGLRU(8, 2), Attention(4, 1, 9)]


def test_blocks_wrap_the_models_layers_and_the_last_has_a_norm():
    config = RecurrentConfig(cell="mamba", hidden_size=8, num_layers=2, block=True, mlp_expansion=0)
    assert config.make_cells() == [Block(Mamba(8), 0), Block(Mamba(8), 0, final_norm=True)]
    assert config.make_cell(3) == Mamba(3)


def test_the_depth_follows_the_cells_unless_it_is_given():
    plain = RecurrentConfig()
    blocks = dataclasses.replace(plain, block=True)
    mixed = dataclasses.replace(blocks, cell=["gru", "gru", "lru"])
    assert [each.num_layers for each in (plain, blocks, mixed)] == [1, DEFAULT_BLOCKS, 3]
    assert dataclasses.replace(RecurrentConfig(num_layers=1), block=True).num_layers == 1
    assert plain.inheriting("a run", {"block": True, "num_layers": 1}).num_layers == 1
    assert blocks.inheriting("a run", {"block": True, "num_layers": 5}).num_layers == 5


@pytest.mark.parametrize(
    ("cells", "name", "options"),
    [
        ([LSTM(8), Attention(8, window=3)], "lstm,attention", ("attention.window=3",)),
        (
            [Attention(8), Attention(8, window=3)],
            "<Attention>,<Attention>",
            ("attention.window=256", "attention.window=3"),
        ),
        ([own_layers.Smoothed(8, 2.0)], "tests.models.own_layers:Smoothed", ("gain=2.0",)),
    ],
)
def test_layers_may_be_objects(cells, name, options):
    config = RecurrentConfig(cell=cells)
    assert (config.cell, config.cell_options, config.make_cells()) == (name, options, cells)
    assert RecurrentConfig.from_stored(config.as_dict()).make_cells() == cells


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cell": "gru,lru", "num_layers": 1}, "lists 2 layers, so expected a multiple of 2"),
        ({"cell": "gru,,lru"}, "expected one of elman, .*attention"),
        ({"cell": "rglru,slstm", "cell_options": "window=3"}, "rglru has no option 'window'.*slstm has no"),
        ({"cell": "rglru,attention", "cell_options": "rglru.window=3"}, "rglru has no option 'window'"),
        ({"cell": "rglru", "cell_options": "attention.heads=3"}, "attention is not among the cells"),
        ({"cell": Block(Mamba(4))}, "Block needs .* hidden_size.*--block"),
        ({"cell": [LSTM(4), Mamba(8)]}, r"hidden sizes \[4, 8\]"),
        ({"block": True, "residual": True}, "give only one"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(UsageError, match=message):
        RecurrentConfig(**settings)


def test_a_layer_that_reads_ahead_cannot_predict_what_comes_next():
    cell = own_layers.Peeking(2)
    for config in (
        lm.Config(cell=cell),
        translator.Config(cell=cell),
        forecaster.Config(cell=cell, decoding="stepwise"),
    ):
        with pytest.raises(UsageError, match="Peeking reads later steps"):
            config.check_layers()
    lm.Config(cell=cell, objective="masked").check_layers()


@pytest.mark.slow
def test_an_own_layer_in_a_list_needs_trust_and_must_not_change(cli, text_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    code = shutil.copy(own_layers.__file__, tmp_path / "my_layers.py")
    flags = texts.flags(
        train=text_file, cell="elman,my_layers:Smoothed", cell_options="Smoothed.gain=2", steps=1
    )

    def afresh(*arguments):
        sys.modules.pop("my_layers", None)
        with imports.one_command():
            return cli(*arguments)

    assert afresh("train_lm", *flags, "--workdir=run")[0] == 0
    assert json.loads((tmp_path / "run/run.json").read_text())["cell_outputs"]
    evaluate = "evaluate", "--workdir=run", f"--test={text_file}"
    assert afresh(*evaluate)[0] == 0

    monkeypatch.setenv("SEQJAX_CACHE", str(tmp_path / "another user"))
    for command in (evaluate, ("train_lm", "--flagfile=run/flags.cfg", "--workdir=copy")):
        assert "--trust_code" in afresh(*command)[2] and "my_layers" not in sys.modules
    code.write_text(code.read_text().replace("self.gain * xs", "self.gain + xs"))
    assert "has changed since" in afresh(*evaluate, "--trust_code")[2]
    del sys.modules["my_layers"]


@pytest.mark.parametrize(("options", "window"), [((), 20), (("heads=2",), 20), (("window=256",), 256)])
def test_a_language_models_window_is_its_bptt_length_and_passes_to_another_task(options, window):
    config = lm.Config(cell="gru,attention", cell_options=options, sequence_length=20)
    assert config.make_cells()[1].window == window
    assert RecurrentConfig(**config.layer_settings()).make_cells() == config.make_cells()
