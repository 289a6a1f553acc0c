"""Which rows a classifier, a tagger and a translator train on."""

import contextlib
import dataclasses
import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest

from seqjax.data.datasets.labelled_sets import LABELLED_SETS
from seqjax.data.holding_out import Split, hold_out
from seqjax.data.io.row_settings import FileFormat
from seqjax.data.splits import SplitKeys
from seqjax.data.text.pairs import Pairs
from seqjax.errors import UsageError
from seqjax.tasks import classifier, splitting, tagger, translator
from tests import labelled, sequences
from tests.data.test_labelled_sets import local
from tests.formats.make import INPUTS, KINDS
from tests.texts import write

STORED = Path(__file__).parents[1] / "formats/1"
TASKS = {"classifier": classifier, "tagger": tagger, "translator": translator}
# The rows of each stored run, and the places of those that its release held out.
STORED_ROWS = {
    "classifier": (labelled.rows(30), [2, 24, 28]),
    "tagger": ([tuple(map(" ".join, zip(*each, strict=True))) for each in sequences.tagged(12)], [6]),
    "translator": (sequences.pairs(20), [1, 18]),
}
each_task = pytest.mark.parametrize("task", TASKS)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def made(task, count, start=0):
    answers = {"classifier": ["007", "NA"], "tagger": ["O O", "B-PER I-PER"], "translator": ["one", "two"]}
    return [(f"row n{index}", answers[task][index % 2]) for index in range(start, start + count)]


def saved(task, rows, name=None):
    if task == "tagger":
        text = sequences.as_columns(zip(words.split(), tags.split(), strict=True) for words, tags in rows)
    else:
        text = labelled.as_csv(rows) if task == "classifier" else sequences.as_tsv(rows)
    return write(Path(f"{name or ''}{INPUTS[task]}").absolute(), text)


def given_and_chosen(task, data=None, **settings):
    """The rows by split, before and after they are held apart. Nothing is fitted to them."""
    found = []

    def watched(given, *arguments, **options):
        found.extend([given, hold_out(given, *arguments, **options)[0]])
        raise InterruptedError

    with mock.patch.object(splitting, "hold_out", watched), contextlib.suppress(InterruptedError):
        TASKS[task].train(TASKS[task].Config(**settings), "unused", data=data)
    return found


def split(task, data=None, **settings):
    """The inputs of the training and validation rows."""
    _, rows = given_and_chosen(task, data, **settings)
    if task == "classifier":
        return [rows[name].frame["sequence"].tolist() for name in ("train", "valid")]
    if task == "tagger":
        return [list(map(" ".join, rows[name].words)) for name in ("train", "valid")]
    return [rows[name].sources for name in ("train", "valid")]


def stored(task):
    shutil.copy(STORED / INPUTS[task], ".")
    return shutil.copytree(STORED / task, task)


def texts(rows):
    return [text for text, _ in rows]


@each_task
def test_copies_in_another_case_or_with_another_answer_stay_together(task):
    rows = made(task, 300)
    copies = [(text.upper(), answer) for text, (_, answer) in zip(texts(rows), rows[::-1], strict=True)]
    train, valid = split(task, train=[saved(task, rows), saved(task, copies, "b")])
    assert len(train + valid) == 600 and 30 < len(valid) < 90
    assert not set(map(str.lower, train)) & set(map(str.lower, valid))


@each_task
def test_a_row_keeps_its_side_as_the_file_grows_and_is_reordered(task):
    _, before = split(task, train=saved(task, made(task, 200)))
    _, after = split(task, train=saved(task, made(task, 260)[::-1]))
    assert set(after) & set(texts(made(task, 200))) == set(before) < set(after)


def test_copies_of_numeric_sequences_stay_together():
    x = np.random.default_rng(0).normal(size=(200, 3, 2))
    np.savez("a.npz", x=x, y=np.arange(200) % 2)
    np.savez("b.npz", x=np.pad(x, [(0, 0), (0, 1), (0, 0)]).astype("f"), lengths=[3] * 200, y=[0] * 200)
    train, valid = (
        {np.float32(row[0, 0]) for row in rows} for rows in split("classifier", train=["a.npz", "b.npz"])
    )
    assert valid and not train & valid


def test_further_columns_tell_apart_only_rows_with_short_texts():
    rows = [
        ("" if index % 2 else f"a review that is number {index // 4}", index, index % 3)
        for index in range(400)
    ]
    path = write(Path("a.csv"), labelled.as_csv(rows, ("text", "price", "label")))
    train, valid = split("classifier", train=path, numeric_columns="price")
    assert set(train) & set(valid) == {""} and len(set(valid)) > 1


def test_every_tag_stays_in_training():
    rows = [(f"word n{index}", f"O T{index}") for index in range(60)]
    train, valid = split("tagger", train=saved("tagger", [*rows, ("the rest", "O O")]))
    assert (train, valid) == (texts(rows), ["the rest"])


def test_a_named_set_trains_on_no_copy_of_a_held_out_row():
    local(LABELLED_SETS["sms_spam"].files["train"][0].path)
    given, rows = given_and_chosen("classifier", dataset="sms_spam")
    train, valid, test = (
        {"".join(text.lower().split()) for text in each.frame["sequence"]} for each in rows.values()
    )
    assert not train & (valid | test) and len(rows["test"].frame) == len(given["test"].frame)


@each_task
def test_held_out_and_repeated_files_are_left_out_of_training(task):
    own, valid, test = made(task, 40), made(task, 9, 40), made(task, 9, 49)
    flags = {"valid": saved(task, valid, "valid"), "test": saved(task, test, "test")}
    files = [saved(task, own), flags["valid"], saved(task, own[::-1], "again"), saved(task, test, "copy")]
    assert split(task, train=files, **flags) == [texts(own), texts(valid)]
    assert split(task, train=saved(task, test + own + valid[::-1], "all"), **flags)[0] == texts(own)
    assert split(task, train=flags["valid"], **flags) == [texts(valid)] * 2


@each_task
@pytest.mark.parametrize("copies", [1, 3])
def test_a_held_out_file_that_is_mostly_training_rows_leaves_training(task, copies):
    rows = made(task, 60)
    valid = saved(task, rows[:10] + made(task, 3, 100), "valid")
    assert split(task, train=saved(task, rows * copies), valid=valid)[0] == texts(rows[10:] * copies)


@each_task
@pytest.mark.parametrize(("dropped", "new"), [(0, 30), (0, 900), (2, 30), (0, 1)])
def test_a_held_out_file_that_grew_from_the_training_file_keeps_its_new_rows(task, dropped, new):
    rows, later = made(task, 60), made(task, new, 60)
    valid = saved(task, rows[dropped:] + later, "valid")
    assert split(task, train=saved(task, rows), valid=valid) == [texts(rows), texts(later)]


@each_task
def test_rows_that_no_chance_would_share_leave_training(task):
    rows, valid = made(task, 200), made(task, 50, 180)
    found = split(task, train=saved(task, rows), valid=saved(task, valid, "valid"))
    assert found == [texts(rows[:180]), texts(valid)]


@each_task
@pytest.mark.parametrize("count", [60, 58])
def test_a_copy_of_the_training_file_is_no_validation_set(task, count):
    rows = made(task, 60)
    with pytest.raises(UsageError, match="name one file as both"):
        split(task, train=saved(task, rows), valid=saved(task, rows[:count][::-1], "copy"))


@each_task
def test_copies_within_a_file_hide_no_overlap(task):
    rows, later = made(task, 60) * 2, made(task, 9, 60)
    train = saved(task, rows)
    assert split(task, train=train, valid=saved(task, rows + later, "grown"))[1] == texts(later)
    with pytest.raises(UsageError, match="name one file as both"):
        split(task, train=train, valid=saved(task, rows, "copy"))


@each_task
def test_a_link_names_the_same_file(task):
    path = saved(task, rows := made(task, 60))
    (link := path.with_stem("link")).symlink_to(path)
    assert split(task, train=path, valid=link) == [texts(rows)] * 2


@pytest.mark.parametrize("task", ["tagger", "translator"])
@pytest.mark.parametrize("form", [list, lambda rows: pd.DataFrame(rows, columns=["text", "labels"])])
def test_data_in_memory_is_held_apart_as_files_are(task, form):
    def given(rows):
        return form([(text, answer.split() if task == "tagger" else answer) for text, answer in rows])

    rows, later = made(task, 200), made(task, 50, 180)
    train = given(rows)
    assert split(task, {"train": train}) == split(task, train=saved(task, rows))
    expected = [texts(rows[:180]), texts(later)]
    assert split(task, {"train": train, "valid": given(later)}) == expected
    assert split(task, {"train": train}, valid=saved(task, later)) == expected
    assert split(task, {"valid": given(later)}, train=saved(task, rows)) == expected
    assert split(task, {"train": train, "valid": train}) == [texts(rows)] * 2
    with pytest.raises(UsageError, match="name one file as both"):
        split(task, {"train": train, "valid": given(rows)})


def test_rows_that_only_share_a_name_are_held_apart():
    rows = made("translator", 230)
    parts = {"train": rows[:200], "valid": rows[180:]}
    given = {name: Pairs.read(each, FileFormat(), name="the DataFrame") for name, each in parts.items()}
    assert hold_out(given, SplitKeys())[0]["train"].sources == texts(rows[:180])


@pytest.mark.parametrize("possible", [50, 300, 1000, 5000])
def test_independent_draws_share_no_more_than_chance_explains(possible):
    rng = np.random.default_rng(0)
    for sizes in [(300, 100), (300, 1000), (1000, 300)] * 20:
        trained, later = (rng.integers(possible, size=size).astype(np.uint64) for size in sizes)
        assert not SplitKeys.of(trained).are_reused_by(later)


@pytest.mark.slow
@each_task
def test_rows_that_a_run_has_seen_score_neither_it_nor_its_successor(task, cli):
    rows, later = made(task, 60), made(task, 9, 60)
    own, grown, new = saved(task, rows), saved(task, rows + later, "grown"), saved(task, later, "new")
    command = f"train_{task}", "--steps=1", "--hidden_size=3", "--embedding_size=2", "--batch_size=4"
    status, output, log = cli(*command, f"--train={own}", f"--test={grown}", "--workdir=a")
    assert status == 0, log
    model = TASKS[task].load("a")
    found, expected = model.evaluate(grown), model.evaluate(new)
    assert found["loss"] == pytest.approx(expected["loss"], rel=1e-5)
    assert json.loads(output)["test"]["loss"] == pytest.approx(expected["loss"], rel=1e-5)
    assert (found["examples"], model.evaluate(own)["examples"]) == (9, 60)

    # Its own training rows, two of which --valid has by chance, must not change the split when it resumes.
    other, trained = made(task, 40, 100), set(split(task, train=own)[0])
    valid = saved(task, rows + other[:2] + later, "valid")
    flags = f"--train={saved(task, other, 'other')}", f"--valid={valid}", "--init_from=a", "--workdir=b"
    status, output, log = cli(*command, *flags)
    assert status == 0 and json.loads(Path("b/run.json").read_text())["examples"]["valid"] == 71 - len(
        trained
    )
    Path("b/result.json").unlink()
    assert cli(*command, *flags)[:2] == (0, output)


def test_runs_that_read_other_columns_of_the_same_rows_compare():
    rows = [(f"a review that is number {index}", index, index % 3) for index in range(100)]
    path = write(Path("a.csv"), labelled.as_csv(rows, ("text", "price", "label")))
    first, second = (
        Split(given_and_chosen("classifier", train=path, numeric_columns=columns)[1], {})
        for columns in ((), "price")
    )
    assert first.describe() == second.describe()


def test_draws_from_a_few_inputs_leave_training_whole():
    rows = made("classifier", 16)
    path, draws = saved("classifier", rows), saved("classifier", rows[:13] * 2, "test")
    assert split("classifier", train=path, valid=path, test=draws)[0] == texts(rows)


def test_many_copies_of_one_input_are_no_validation_set():
    rows = [(f"{a} {b}", str(a ^ b)) for a in (0, 1) for b in (0, 1)] * 100
    with pytest.raises(UsageError, match="too few rows that differ"):
        split("classifier", train=saved("classifier", rows))


@each_task
def test_rows_that_training_shares_by_chance_are_kept(task):
    rows = made(task, 8) * 5
    assert split(task, train=saved(task, rows), valid=saved(task, rows[:6], "valid"))[0] == texts(rows)


@each_task
@pytest.mark.parametrize("change", ["appended", "prepended", "reordered"])
def test_rows_that_a_stored_run_trained_on_never_validate_its_successor(task, change):
    source, (old, places), new = stored(task), STORED_ROWS[task], made(task, 60)
    trained = {text for place, text in enumerate(texts(old)) if place not in places}
    if change == "reordered":
        path = saved(task, sorted(old + new), "other")
    else:
        path = saved(task, old + new if change == "appended" else new + old)
    _, valid = split(task, train=path, init_from=source)
    assert set(valid) & set(texts(old)) == {old[place][0] for place in places} - trained
    assert set(valid) & set(texts(new))


@each_task
def test_a_stored_run_whose_rows_are_lost_needs_validation_rows(task):
    source, path = stored(task), saved(task, sorted(STORED_ROWS[task][0] + made(task, 9)))
    with pytest.raises(UsageError, match="Put that data back, or give --valid"):
        split(task, train=path, init_from=source)
    valid = made(task, 4, 100)
    assert split(task, train=path, valid=saved(task, valid, "valid"), init_from=source)[1] == texts(valid)


@pytest.mark.slow
def test_a_run_passes_on_the_rows_that_its_own_source_trained_on():
    first, second, third = (made("classifier", 60, start) for start in (0, 60, 120))
    valid = saved("classifier", made("classifier", 4, 500), "valid")
    config = labelled.config(train=saved("classifier", first), valid=valid, model="linear", steps=1)
    classifier.train(config, "a")
    with pytest.raises(UsageError, match="too few rows that --init_from has not trained on"):
        split("classifier", train=config.train, init_from="a")
    classifier.train(dataclasses.replace(config, train=saved("classifier", second), init_from="a"), "b")
    _, held = split("classifier", train=saved("classifier", first + second + third), init_from="b")
    assert held and set(held) <= set(texts(third))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*TASKS, "continued"])
def test_the_command_that_made_a_stored_run_resumes_it(kind, cli):
    run = Path(stored(kind))
    result = json.loads((run / "result.json").read_text())["valid"]
    (run / "result.json").unlink()
    shutil.rmtree(max((run / "checkpoints").iterdir()))
    for _ in range(2):  # The second reads the record that the first has written.
        status, output, log = cli(*KINDS[kind].split(), f"--workdir={run}")
        assert status == 0, log
        assert {name: json.loads(output)["valid"][name] for name in result} == pytest.approx(result, rel=1e-4)
