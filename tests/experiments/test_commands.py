import json
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from absl import flags as absl_flags

from seqjax.commands import COMMANDS
from tests.texts import flags, outcome, sentences, write


def test_bare_seqjax_lists_the_commands(cli):
    status, output, _ = cli()
    assert status == 0 and all(name in output for name in COMMANDS)
    assert cli("trian_lm")[0] == 2


@pytest.mark.parametrize("name", COMMANDS)
def test_help_shows_only_the_commands_own_flags(cli, name):
    status, output, _ = cli(name, *["train_lm"] * (name == "sweep"), "--help")
    assert status == 0 and ("--platform" in output) == (name != "report") and "logtostderr" not in output
    assert ("--learning_rate" in output) == name.startswith(("train", "sweep"))
    assert "platform" not in absl_flags.FLAGS


@pytest.mark.slow
def test_flags_cfg_repeats_a_run_even_from_a_resaved_file(cli, finished_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "windows.txt", sentences(400).replace("\n", "\r\n").encode("utf-8-sig"))
    status, output, log = cli("train_lm", f"--flagfile={finished_run / 'flags.cfg'}", "--train=windows.txt")
    (workdir,) = (tmp_path / "runs").glob("train_lm-*")
    assert status == 0 and json.loads(output) == json.loads((workdir / "result.json").read_text())
    assert "last tenth" in log and "step 12/12" in log and "\x1b" not in log
    assert outcome(workdir) == outcome(finished_run)


def test_evaluate_agrees_with_the_result(cli, finished_run, tmp_path):
    text = sentences(400)
    tenth = write(tmp_path / "tenth.txt", text[len(text) * 9 // 10 :].encode("cp1252"))
    status, output, _ = cli("evaluate", f"--workdir={finished_run}", f"--test={tenth}", "--encoding=cp1252")
    result = json.loads((finished_run / "result.json").read_text())
    assert status == 0 and result["valid"].items() <= json.loads(output).items()


def test_an_implementation_that_cannot_run_ends_in_a_message(cli, text_file, tmp_path):
    arguments = flags(
        train=text_file, workdir=tmp_path, implementation="fused", cell="tests.own_cells:Sorting"
    )
    status, _, log = cli("train_lm", *arguments)
    assert status == 2 and "cannot run this call" in log.splitlines()[-1]
    assert "which the kernel lacks" in log.splitlines()[-1]


@pytest.mark.slow
def test_a_script_shows_a_bar_on_a_terminal(text_file, tmp_path):
    script = Path(__file__).parents[2] / "experiments/train_lm.py"
    ours, theirs = pty.openpty()
    command = [sys.executable, script, *flags(train=text_file, workdir=tmp_path)]
    process = subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=theirs, env=os.environ | {"TERM": "xterm"}
    )
    os.close(theirs)
    shown = b""
    while b"Scoring" not in shown:
        shown += os.read(ours, 4096)
    assert json.loads(process.communicate()[0])["step"] == 12
    os.close(ours)
    # So short a run may end between two redraws. Only the last state is sure to be drawn.
    assert re.search(r"━[^\r\n]*12/12[^\r\n]*tokens/s", shown.decode())


MISTAKES = [
    (["--train=absent.txt"], "absent.txt: No such file"),
    (["--train="], "--train is empty"),
    (["--train=*.none"], "matches no files"),
    (["--train=empty.txt"], "empty.txt is empty"),
    (["--train=short.txt"], "short.txt is too short"),
    (["--train=letter.txt"], "letter.txt is too short"),
    (["--train=latin.txt"], "--encoding"),
    (["--train=short.txt", "--encoding=klingon"], "--encoding=klingon"),
    (["--train=short.txt", "--dataset=ptb"], "give only one"),
    (["--valid=empty.txt"], "empty.txt is empty"),
    (["--dataset=wiki"], "one of python_docs, python_prose, tinyshakespeare, timemachine, ptb"),
    (["--cell=lsmt"], "--cell=lsmt: expected one of elman, gru, lstm"),
    (["--cell_options=peepholes=1"], "expected one of forget_bias"),
    (["--cell_options=forget_bias=nan"], "forget_bias"),
    (["--hidden_size=0"], "--hidden_size=0: expected at least 1"),
    (["--hidden_size=1000000"], "at most 16,384"),
    (["--hidden_size=big"], "--hidden_size=big: expected a whole number"),
    (["--batch_size=1000000", "--sequence_length=100000"], "--batch_size"),
    (["--dropout=1"], "--dropout=1.0: expected at least 0 and below 1"),
    (["--learning_rate=nan"], "--learning_rate=nan: expected a finite number"),
    (["--learning_rate=-1"], "--learning_rate=-1.0: expected above 0"),
    (["--steps=5", "--epochs=1"], "give only one"),
    (["--epochs=1e300"], "--epochs"),
    (["--tokenizer=bpe", "--vocab_size=9"], "at least 256"),
    (["--hiden_size=3"], "Did you mean: hidden_size"),
    (["short.txt"], "'short.txt' is not a flag"),
    (["--flagfile=absent.cfg"], "cannot read the flagfile absent.cfg"),
    (["--workdir=short.txt"], "short.txt is a file"),
    (["--workdir=short.txt/run"], "cannot write there"),
    (["--init_from=absent"], "absent holds no run"),
]


@pytest.mark.parametrize(("arguments", "message"), MISTAKES, ids=[" ".join(row[0]) for row in MISTAKES])
def test_a_mistake_ends_in_a_message_before_any_compiling(
    cli, tmp_path, monkeypatch, caplog, arguments, message
):
    monkeypatch.chdir(tmp_path)
    for name, content in {
        "empty.txt": "",
        "letter.txt": "a",
        "short.txt": "abc",
        "latin.txt": b"caf\xe9 " * 99,
    }.items():
        write(tmp_path / name, content)
    with jax.log_compiles():
        status, output, log = cli("train_lm", *arguments)
    assert (status, output) == (2, "") and message in log.splitlines()[-1]
    assert "Compiling" not in caplog.text and not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate"], "--workdir is required"),
        (["generate", "--workdir=absent"], "absent holds no run"),
        (["generate", "--workdir=absent", "--top_p=0"], "--top_p=0.0"),
        (["evaluate", "--workdir=absent"], "--test is required"),
        (["benchmark", "--shapes=12x3"], "expected TxBxH"),
        (["benchmark", "--preset=char_lm", "--bidirectional"], "--bidirectional"),
    ],
    ids=str,
)
def test_mistakes_in_the_other_commands(cli, arguments, message):
    status, _, log = cli(*arguments)
    assert status == 2 and message in log
