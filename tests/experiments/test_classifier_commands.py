import csv
import io
import json
import sys

import jax
import pandas as pd
import pytest
from matplotlib.image import imread

from seqjax.tasks import classifier
from tests.labelled import as_csv, flags, rows
from tests.texts import write


def feed(monkeypatch, data):
    monkeypatch.setattr(
        sys, "stdin", io.TextIOWrapper(data if isinstance(data, io.IOBase) else io.BytesIO(data))
    )


@pytest.mark.slow
def test_flags_cfg_repeats_a_headerless_run_and_evaluate_agrees(cli, tmp_path):
    train, test = (write(tmp_path / f"{n}.tsv", as_csv(rows(n, n), None, delimiter="\t")) for n in (90, 30))
    arguments = [*flags(train=train, test=test, model="linear"), "--noheader"]
    status, output, log = cli("train_classifier", *arguments, f"--workdir={tmp_path}/a")
    assert status == 0 and "about a tenth" in log and "majority class" in log
    assert (
        cli("train_classifier", f"--flagfile={tmp_path}/a/flags.cfg", f"--workdir={tmp_path}/b")[1] == output
    )
    _, scores, log = cli(
        "evaluate", f"--workdir={tmp_path}/a", f"--test={test}", f"--confusion={tmp_path}/c.png"
    )
    assert json.loads(output)["test"].items() <= json.loads(scores).items() and "precision" in log
    assert (imread(tmp_path / "c.png") == imread(tmp_path / "a/confusion_test.png")).all()
    lines = write(tmp_path / "lines.txt", "".join(f"{text}\n" for text, _ in rows(30, 30)))
    assert (
        len({cli("predict", f"--workdir={tmp_path}/a", f"--input={path}")[1] for path in (test, lines)}) == 1
    )


def test_predict_keeps_the_order_and_writes_no_formula(cli, classifier_run, tmp_path):
    texts = ["=tea()", "", "@spy\nagain", "-1", "+null"]
    path = write(tmp_path / "new.csv", as_csv(enumerate(texts), ("=id", "Text")))
    arguments = "predict", f"--workdir={classifier_run}", f"--input={path}", "--keep_columns==id,text"
    header, *written = csv.reader(io.StringIO(cli(*arguments)[1]))
    labels, probabilities, _ = classifier.load(classifier_run).predict(texts)
    assert header == ["label", "p_007", "p_=sum", "p_NA", "'=id", "text"]
    assert [row[0] for row in written[::2]] == ["'=sum", "007", "NA"]
    assert [row[-1] for row in written] == ["'=tea()", "", "'@spy\nagain", "-1", "'+null"]
    assert [float(p) for row in written for p in row[1:4]] == pytest.approx(probabilities.ravel(), abs=1e-8)
    objects = [json.loads(line) for line in cli(*arguments, "--output_format=jsonl")[1].splitlines()]
    assert [(row["label"], row["input"]["text"]) for row in objects] == list(zip(labels, texts, strict=True))


def test_predict_reads_standard_input(cli, classifier_run, monkeypatch):
    feed(monkeypatch, "café\r\n\r\nthe spy\r\n".encode("cp1252"))
    status, output, _ = cli("predict", f"--workdir={classifier_run}", "--encoding=cp1252")
    labels = [line.split(",")[0] for line in output.splitlines()]
    assert status == 0 and len(labels) == 4 and labels[1::2] == ["'=sum", "007"]


def test_predictions_come_before_the_input_has_been_read(classifier_run, monkeypatch):
    feed(monkeypatch, data := io.BytesIO(b"text,label\n" + b"the spy,\n" * 1_000_000))
    first = next(classifier.load(classifier_run).predict_file("-"))
    assert set(first.labels) == {"007"} and data.tell() < 100_000


MISTAKES = [
    ([], "give --train=FILE, or --dataset"),
    (["--train=absent.csv"], "absent.csv: No such file"),
    (["--dataset=imdb"], "one of sst2, trec"),
    (["--train=a.csv", "--label_column=stars"], "no column 'stars'; its columns are 'text', 'label'"),
    (["--train=a.csv", "--numeric_columns=age"], "no column 'age'"),
    (["--train=a.csv", "--encoding=klingon"], "--encoding=klingon"),
    (["--train=single.csv"], "a single class, 'x'"),
    (["--train=ids.csv"], "a different label in every row"),
    (["--train=prose.txt"], "may have no labels"),
    (["--train=two.csv"], "too few rows"),
    (["--train=copies.csv"], "too few rows that differ to spare any for validation. Give --valid"),
    (["--train=blank.csv"], "gives a single token"),
    (["--train=a.csv", "--test=two.csv"], "two.csv, line 3: the label 'new' was not seen in training"),
    (["--train=a.csv", "--class_weights=spam=2"], "the labels are '007', '=sum', 'NA'"),
    (["--train=a.csv", "--class_weights=NA=-1"], "above 0"),
    (["--train=a.csv", "--model=mlp", "--pooling=last"], "needs --model=rnn"),
    (["--train=a.csv", "--freeze_embeddings"], "needs pretrained ones"),
    (["--train=a.csv", "--one_hot", "--adversarial=0.1"], "--adversarial"),
    (["--train=a.csv", "--vectors=other.txt"], "a vector for no token"),
    (["--train=a.csv", "--vectors=a.csv"], "a.csv, line 1: expected a word and"),
    (["--train=a.csv", "--hub_model=."], "has no tokenizer.json"),
]


@pytest.mark.parametrize(("arguments", "message"), MISTAKES, ids=[" ".join(row[0]) for row in MISTAKES])
def test_a_mistake_ends_in_a_message_before_any_compiling(
    cli, tmp_path, monkeypatch, caplog, arguments, message
):
    monkeypatch.chdir(tmp_path)
    tables = {
        "a.csv": rows(30),
        "single.csv": [("a", "x")] * 9,
        "ids.csv": [("a", index) for index in range(20)],
        "two.csv": [("a", "NA"), ("b", "new")],
        "copies.csv": [("a", "x"), ("b", "y")] * 9,
        "blank.csv": [("", "x"), ("", "y")] * 9,
    }
    for name, table in tables.items():
        write(tmp_path / name, as_csv(table))
    write(tmp_path / "prose.txt", "".join(f"w{min(n, 20)} and {n}\n" for n in range(30)))
    write(tmp_path / "other.txt", "chat 1 2\n")
    with jax.log_compiles():
        status, output, log = cli("train_classifier", *arguments)
    assert (status, output) == (2, "") and message in log.splitlines()[-1]
    assert "Compiling" not in caplog.text and not (tmp_path / "runs").exists()


def test_a_command_refuses_a_run_of_the_wrong_task(cli, classifier_run, finished_run, table_file):
    assert "not a language model" in cli("generate", f"--workdir={classifier_run}")[2]
    assert "do not apply" in cli("predict", f"--workdir={finished_run}", "--output_format=csv")[2]
    assert (
        "do not apply"
        in cli("evaluate", f"--workdir={finished_run}", f"--test={table_file}", "--noheader")[2]
    )
    assert (
        "made by train_lm" in cli("train_classifier", f"--workdir={finished_run}", f"--train={table_file}")[2]
    )


@pytest.mark.slow
def test_predict_knows_the_labels_of_the_runs_own_lines_and_takes_a_dataframe(cli, tmp_path):
    lines = [f"{label} {text}\n" for text, label in rows(30)]
    own, other = (
        write(tmp_path / "own.txt", "".join(lines)),
        write(tmp_path / "other.txt", "".join(lines[1:])),
    )
    assert (
        cli("train_classifier", *flags(train=own, model="linear", steps=2), f"--workdir={tmp_path}/a")[0] == 0
    )
    model, texts = classifier.load(tmp_path / "a"), [text for text, _ in rows(30)]
    for source in (own, pd.DataFrame({"text": texts})):
        (found,) = model.predict_file(source)
        assert found.probabilities.tolist() == model.predict(texts).probabilities.tolist()
    status, _, log = cli("predict", f"--workdir={tmp_path}/a", f"--input={other}")
    assert status == 2 and "--format=labelled_lines" in log
