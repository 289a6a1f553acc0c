import dataclasses
import json
import re

import numpy as np
import pandas as pd
import pytest

import seqjax
from seqjax.experiments import answerer
from seqjax.tasks.table.reading import layout_of, read_rows
from tests import media


@pytest.mark.parametrize(
    "parts",
    [
        ["It costs 3.50 now. ", "Really?! ", 'He said "no." ', "No end"],
        ["A line\n\n  ", "another line\r\n", "and a third."],
        ["他来了。", "她走了！"],  # noqa: RUF001
    ],
)
def test_a_context_is_cut_into_sentences_and_loses_nothing(parts):
    assert list(map(str.strip, answerer.SENTENCE.findall("".join(parts)))) == list(map(str.strip, parts))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    workdir, data = (
        tmp_path_factory.mktemp("answers"),
        {"train": media.stories(1500), "valid": media.stories(60, 1)},
    )
    answerer.train(answerer.Config(**media.TINY | {"batch_size": 32}, steps=400, hops=2), workdir, data=data)
    return workdir


@pytest.mark.slow
def test_it_answers_from_the_sentence_that_it_shows(run, tmp_path, cli):
    rows = media.stories(60, 2)
    path = media.table(tmp_path / "a.csv", pd.DataFrame(rows).drop(columns="answer"))
    found = list(map(json.loads, cli("predict", f"--workdir={run}", f"--input={path}")[1].splitlines()))
    assert np.mean([ours["answer"] == row["answer"] for ours, row in zip(found, rows, strict=True)]) > 0.95
    supported = 0
    for ours, row in zip(found, rows, strict=True):
        sentences = re.findall(r"\w[^.]*\.", row["context"])
        for hop in ours["hops"]:
            assert len(hop["weights"]) == len(sentences) and sum(hop["weights"]) == pytest.approx(1, abs=1e-3)
            assert (hop["sentence"], hop["weight"]) == (
                sentences[np.argmax(hop["weights"])],
                max(hop["weights"]),
            )
        supported += f"{row['question'][9:-1]} went to the {row['answer']}." in [
            hop["sentence"] for hop in ours["hops"]
        ]
    assert supported > 50 and len(found[0]["hops"]) == 2


@pytest.mark.slow
def test_an_unknown_answer_is_missed_and_the_majority_is_trainings(run):
    model = answerer.load(run)
    frame = pd.DataFrame(media.stories(40, 3)).assign(context=lambda rows: "Bea sang. " + rows["context"])
    frame.loc[:9, "answer"] = "attic"
    scores, commonest = model.evaluate(frame), pd.DataFrame(media.stories(1500))["answer"].mode()[0]
    assert (
        scores["accuracy"] == np.mean(frame["answer"] == model.predict(frame))
        and scores["unknown_share"] == 0.25
    )
    assert scores["majority_accuracy"] == np.mean(frame["answer"] == commonest)
    assert scores["loss"] == pytest.approx(model.evaluate(frame[10:])["loss"], 1e-4)
    assert np.isnan(model.evaluate(frame[:10])["loss"])


@pytest.mark.slow
def test_padding_is_not_read(run):
    function, params = seqjax.load(run)
    rows = media.stories(1, 4)
    long = {
        "context": "Ada went " * 40 + "home. " + "So. " * 9,
        "question": "And where is Ada now?",
        "answer": "x",
    }
    alone, beside = (function(params, function.encode(each))["logits"] for each in (rows, [*rows, long]))
    np.testing.assert_allclose(alone[0], beside[0], atol=1e-4)


@pytest.mark.slow
def test_it_answers_about_pictures(tmp_path, cli):
    train, test = media.pictures(tmp_path, 100), media.pictures(tmp_path, 20, 1, "test")
    flags = media.flags(train=train, test=test, workdir=tmp_path / "run", steps=250, image_size=16, hops=1)
    assert json.loads(cli("train_answerer", *flags)[1])["test"]["accuracy"] > 0.95
    output = cli("predict", f"--workdir={tmp_path}/run", f"--input={test}", f"--plot={tmp_path}/a.svg")[1]
    (hop,) = json.loads(output.splitlines()[0])["hops"]
    assert np.shape(hop["weights"]) == (4, 4) and np.array(hop["weights"])[*hop["region"]] == hop["weight"]
    assert "hop 1" in (tmp_path / "a.svg").read_text()
    status, _, log = cli(
        "evaluate", f"--workdir={tmp_path}/run", f"--test={test}", "--context_column=caption"
    )
    assert status == 2 and "the run's model reads no context" in log


def test_answers_that_differ_in_spelling_get_a_warning(caplog):
    answers = ["hall", "Hall.", "yes", "attic", "yes"]
    frame = pd.DataFrame({"context": "Ada is in.", "question": "Where?", "answer": answers})
    task = answerer.Task()
    assets = {"answers.json": json.dumps(sorted(set(answers))).encode()}
    rows = read_rows(frame, layout_of(task, {}, {}), answerer.Format())
    assert dataclasses.replace(task, preprocessor=assets).make_facts(rows) == {"commonest": "yes"}
    assert caplog.messages[-1].endswith("count as separate ones: ['hall', 'Hall.'].")
