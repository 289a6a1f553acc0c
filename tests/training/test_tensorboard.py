"""What the event file holds, read back record by record."""

import collections
import dataclasses
import json
import struct

import pytest
from markdown_it import MarkdownIt
from tensorboardX.crc32c import crc32c
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.plugin_hparams_pb2 import HParamsPluginData

import seqjax
from seqjax.errors import UsageError
from seqjax.tasks import lm
from tests.own_tasks import Ridge
from tests.texts import config, logged, outcome, write
from tests.training.small import Stop, stop_at

pytestmark = pytest.mark.slow

MARKUP = "# *a* _b_ <i>c</i> | [d](e)\n\n```\n- `f` &amp; é"
SHORT = {"steps": 6, "batch_size": 4, "eval_every": 2, "checkpoint_every": 2, "optimizer": "sgd"}


def events(workdir):
    """By tag, each step with its value."""
    (path,) = workdir.glob("events.out.tfevents.*")
    data, found = path.read_bytes(), collections.defaultdict(list)
    while data:
        (length,) = struct.unpack("<Q", data[:8])
        for start, end in ((0, 8), (12, 12 + length)):
            crc = crc32c(data[start:end])
            assert data[end : end + 4] == struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)
        event, data = Event.FromString(data[12 : 12 + length]), data[16 + length :]
        for value in event.summary.value:
            found[value.tag].append((event.step, value))
    return found


def texts(workdir, name):
    """Each step with its text, which Markdown must take for one block of code."""
    found = []
    for step, value in events(workdir)[f"{name}/text_summary"]:
        (block,) = MarkdownIt().parse(value.tensor.string_val[0].decode())
        assert block.type == "code_block" and value.metadata.plugin_data.plugin_name == "text"
        found.append((step, block.content.removesuffix("\n")))
    return found


@dataclasses.dataclass(frozen=True)
class Talking(Ridge):
    note: str = "<|a_b|>"

    def text_summaries(self, params, state):
        return {"markup": MARKUP, "bias": f"{float(params['b'])}"}


def test_a_resumed_run_has_its_figures_settings_result_and_texts_once_each(tmp_path):
    run, whole = tmp_path / "resumed", tmp_path / "whole"
    for stop in (1, 4):
        with pytest.raises(Stop):
            seqjax.train(Talking(), run, on_log=stop_at(stop), **SHORT)
    with (run / "texts.jsonl").open("a") as file:
        file.write('{"step": 6, "te')
    result = seqjax.train(Talking(), run, **SHORT)
    seqjax.train(Talking(), whole, **SHORT)
    found = events(run)
    losses = [(step, value.simple_value) for step, value in found["train/loss"]]
    assert losses == [(row["step"], pytest.approx(row["loss"])) for row in logged(run)]
    ((step, value),) = found["result/valid_loss"]
    assert (step, value.simple_value) == (result["step"], pytest.approx(result["valid"]["loss"]))

    ((_, table),) = texts(run, "settings")
    assert dict(line.split(None, 1) for line in table.splitlines()).items() >= {
        ("steps", "6"),
        ("note", "<|a_b|>"),
    }
    ((_, value),) = found["_hparams_/session_start_info"]
    hparams = HParamsPluginData.FromString(value.metadata.plugin_data.content).session_start_info.hparams
    assert (hparams["steps"].number_value, hparams["optimizer"].string_value) == (6, "sgd")

    assert texts(run, "markup") == [(step, MARKUP) for step in (0, 2, 4, 6)]
    assert texts(run, "bias") == texts(whole, "bias")
    assert float(dict(texts(run, "bias"))[result["step"]]) == seqjax.load(run, task=Talking)[1]["b"]


def test_texts_that_fail_cost_no_run_and_a_wrong_type_is_named(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(Talking, "text_summaries", lambda *_: 1 / 0)
    assert seqjax.train(Talking(), tmp_path / "failing", **SHORT)["valid"]
    assert caplog.text.count("Talking.text_summaries raised ZeroDivisionError") == 1
    monkeypatch.setattr(Talking, "text_summaries", lambda *_: ["a"])
    with pytest.raises(UsageError, match=r"Talking.text_summaries returned .*expected a dict of texts"):
        seqjax.train(Talking(), tmp_path / "wrong", **SHORT)


@pytest.mark.parametrize("extra", [{"documents": "lines"}, {"tokenizer": "word", "model": "feedforward"}])
def test_a_language_model_samples_what_it_has_learnt(tmp_path, extra):
    text = write(tmp_path / "text.txt", "*a cat* sat\n" * 300)
    lm.train(
        config(train=text, steps=150, eval_every=75, learning_rate=0.05, dropout=0, **extra), tmp_path / "run"
    )
    samples = dict(texts(tmp_path / "run", "sample"))
    assert [*samples] == [0, 75, 150] and samples[150].count("*a cat* sat\n") >= 14 > samples[0].count(
        "*a cat* sat\n"
    )
    assert json.loads((tmp_path / "run/texts.jsonl").read_text().splitlines()[-1])["step"] == 150


def test_samples_change_no_result(tmp_path, monkeypatch):
    text = write(tmp_path / "text.txt", "*a cat* sat\n" * 300)
    lm.train(config(train=text), tmp_path / "with")
    monkeypatch.setattr(lm.Task, "text_summaries", lambda *_: {})
    lm.train(config(train=text), tmp_path / "without")
    assert outcome(tmp_path / "with") == outcome(tmp_path / "without")
    assert texts(tmp_path / "with", "sample") and not texts(tmp_path / "without", "sample")
