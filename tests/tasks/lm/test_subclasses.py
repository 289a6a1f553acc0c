"""A new loss and a new model, through every use of a run."""

import json
import signal

import jax
import numpy as np
import pytest

import seqjax
from seqjax.errors import Interrupted, UsageError
from seqjax.tasks import lm
from tests.tasks.lm.own_tasks import Bigram, Smoothed
from tests.texts import config, flags, logged, outcome, sentences, write

pytestmark = pytest.mark.slow


def test_a_new_loss_is_what_is_trained_on(text_file, finished_run, tmp_path):
    settings = config(train=text_file, init_from=finished_run, dropout=0, steps=1, shift_windows=False)
    seqjax.train(Smoothed(settings), tmp_path)
    start, text = lm.load(finished_run), text_file.read_text(encoding="utf-8")
    tokens = start.tokenizer.encode(text[: len(text) * 9 // 10])
    rows = tokens[(np.arange(4) * len(tokens) // 4)[:, None] + np.arange(17)]
    logs = np.asarray(jax.nn.log_softmax(start.model.apply({"params": start.params}, rows[:, :-1])[1]))
    expected = -(np.take_along_axis(logs, rows[:, 1:, None], -1).mean() + logs.mean()) / 2
    row = logged(tmp_path)[1]
    assert (row["loss"], row["accuracy"]) == pytest.approx(
        (expected, (logs.argmax(-1) == rows[:, 1:]).mean())
    )
    assert isinstance(lm.load(tmp_path).task, Smoothed)


def test_a_new_model_serves_every_command(text_file, cli, tmp_path):
    settings = {"train": text_file, "steps": 4, "log_every": 1, "init": "uniform", "documents": "lines"}
    own = "train", "--task=tests.tasks.lm.own_tasks:Bigram"
    assert cli(*own, *flags(**settings), f"--workdir={tmp_path}/whole")[0] == 0

    def interrupt(row):
        if row["step"] == 1:
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(Interrupted):
        seqjax.train(Bigram(config(**settings)), tmp_path / "run", on_log=interrupt)
    seqjax.train(Bigram(config(**settings)), tmp_path / "run")
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")

    trained, workdir = lm.load(tmp_path / "run"), f"--workdir={tmp_path}/run"
    params, path = trained.params, write(tmp_path / "test.txt", text := sentences(9, seed=1))
    dense, tokens = params["reader"]["Dense_0"], trained.tokenizer.encode("\n" + text)
    states = np.sin(params["embedding"] @ dense["kernel"] + dense["bias"][None])
    table = np.asarray(jax.nn.log_softmax(states @ params["output_table"].T + params["output_bias"][None]))
    loss = pytest.approx(-table[tokens[:-1], tokens[1:]].mean(), rel=1e-5)
    assert json.loads(cli("evaluate", workdir, f"--test={path}", "--dynamic")[1])["loss"] == loss
    row = cli("predict", workdir, f"--input={write(tmp_path / 'in.txt', 't')}", "--output_format=jsonl")[1]
    ((best, *_),) = json.loads(row)["candidates"]
    after = table[tokens[1]]
    assert best["probability"] == pytest.approx(np.exp(after[trained.tokenizer.encode(best["token"])[0]]))
    greedy = trained.generate("t", lm.SamplingConfig(length=1, temperature=0))
    assert greedy == ["t" + trained.tokenizer.decode([1 + after[1:].argmax()])]

    more = f"--train={text_file}", f"--valid={path}", f"--init_from={tmp_path}/run", "--steps=1"
    assert cli(*own, *more, f"--workdir={tmp_path}/next")[0] == 0
    assert logged(tmp_path / "next")[0]["valid_loss"] == loss
    with pytest.raises(UsageError, match=r"Dense_0|recurrent_0"):
        lm.train(config(train=text_file, init_from=tmp_path / "run"), tmp_path / "stock")
