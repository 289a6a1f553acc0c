"""Which text a run trains on, and which it holds out."""

import gzip
import hashlib
import json
import random
import shutil
from unittest import mock

import pytest

from seqjax.data.text.corpus import Text
from seqjax.data.text.endings import endings_of
from seqjax.data.text.splits import new_text
from seqjax.errors import UsageError
from seqjax.tasks import lm
from seqjax.training.run_directory import RunDirectory
from tests.texts import config, sentences, write

BOOK, VALID, TEST, MORE = (sentences(100, seed) for seed in range(4))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "corpus").mkdir()
    for name, text in {"book.txt": BOOK, "valid.txt": VALID, "test.txt": TEST}.items():
        write(folder / name, text)
    return folder


def splits(workdir="run", **settings):
    task = lm.Task(config(**settings)).prepare(RunDirectory(workdir))
    return {name: task.preprocessor.decode(text.tokens.tolist()) for name, text in task.splits.items()}


@pytest.mark.parametrize("train", ["corpus", "corpus/*", ["corpus/book.txt", "corpus", "corpus/test.txt"]])
def test_held_out_and_repeated_files_are_left_out(folder, train, monkeypatch):
    monkeypatch.setattr("seqjax.data.io.text._BLOCK", 97)
    write(folder / "book (1).txt", BOOK)
    write(folder / "windows.txt", VALID.replace("\n", "\r\n").encode("utf-8-sig"))
    write(folder / "zipped.txt.gz", gzip.compress(TEST.encode()))
    write(folder / "trimmed.txt", VALID.rstrip())
    write(folder / "padded.txt", "\n" * 200 + BOOK + "\n" * 200)
    (folder / "link.txt").symlink_to("valid.txt")
    found = splits(train=train, valid=["corpus/valid.txt", "corpus/link.txt"], test="corpus/test.txt")
    assert found == {"train": BOOK, "valid": VALID, "test": TEST}


def test_the_last_tenth_is_cut_from_what_remains(folder):
    write(folder / "z.txt", BOOK)
    found, whole = splits(train="corpus", test="corpus/test.txt"), BOOK + VALID
    assert (found["train"], found["valid"]) == (whole[: len(whole) * 9 // 10], whole[len(whole) * 9 // 10 :])


@pytest.mark.parametrize("block", [97, 10**6])
def test_held_out_text_inside_another_file_is_left_out(folder, monkeypatch, block):
    monkeypatch.setattr("seqjax.data.io.text._BLOCK", block)
    unsplit = write(folder / "all.txt", BOOK + VALID + MORE + TEST + f"{block}\n")
    found = splits(train=unsplit, valid="corpus/valid.txt", test="corpus/test.txt")
    assert found == {"train": BOOK + MORE + f"{block}\n", "valid": VALID, "test": TEST}


def test_the_last_tenth_is_left_out_of_an_edited_copy(folder):
    book = BOOK + MORE
    found = splits(train=[write(folder / "a.txt", f"the fog\n{book}"), write(folder / "b.txt", book)])
    rest = book.removesuffix(found["valid"])
    assert len(rest) < len(book) and found["train"] == f"the fog\n{rest}{rest}"


def numbered(numbers):
    return "".join(f"line {number} says that the owl sees fog\n" for number in numbers)


@pytest.mark.parametrize("block", [97, 10**6])
def test_the_lines_of_a_shuffled_split_are_left_out_of_the_file_that_it_came_from(folder, monkeypatch, block):
    monkeypatch.setattr("seqjax.data.io.text._BLOCK", block)
    held = [*random.Random(block).sample(range(299), 30), 299]
    whole, valid = (
        write(folder / "all.txt", numbered(range(300))[:-1]),
        write(folder / "v.txt", numbered(held)),
    )
    found = splits(train=whole, valid=valid)
    assert found == {"train": numbered(sorted({*range(300)} - {*held})), "valid": numbered(held)}


def test_a_frequent_separator_hides_no_shared_lines(folder):
    rule = "-" * 30 + "\n"
    whole = write(folder / "all.txt", "".join(numbered([number]) + rule for number in range(300)))
    found = splits(train=whole, valid=write(folder / "v.txt", numbered(range(0, 300, 10)) + rule))
    assert found["train"] == numbered(number for number in range(300) if number % 10)


def test_lines_that_recur_by_chance_stay(folder):
    rng = random.Random(0)
    train, valid = (numbered(rng.choices(range(200), k=count)) for count in (400, 100))
    assert (
        splits(train=write(folder / "t.txt", train), valid=write(folder / "v.txt", valid))["train"] == train
    )


@pytest.mark.parametrize("place", [0, 150, 290, 300])
def test_the_last_tenth_holds_none_of_the_test_text(folder, place):
    rest, test = numbered(range(300)), numbered(range(500, 540))
    whole = write(folder / "all.txt", numbered(range(place)) + test + numbered(range(place, 300)))
    cut = len(rest) * 9 // 10
    found = splits(train=whole, test=write(folder / "t.txt", test))
    assert found == {"train": rest[:cut], "valid": rest[cut:], "test": test}


def test_a_held_out_text_that_grew_from_the_training_text_keeps_what_is_new(folder):
    grown = write(folder / "grown.txt", BOOK + MORE)
    assert splits(train="corpus/book.txt", valid=grown) == {"train": BOOK, "valid": MORE}
    with pytest.raises(UsageError, match="holds little but the text of --valid"):
        splits(train=write(folder / "edited.txt", BOOK + "the fog\n"), valid="corpus/book.txt")


def test_a_periodic_text_and_a_quotation_stay_in_training(folder):
    periodic = write(folder / "periodic.txt", "the owl sees fog\n" * 1000)
    assert splits(train=periodic)["train"] == "the owl sees fog\n" * 900
    quoting = write(folder / "quoting.txt", BOOK + VALID[:250] + MORE)
    assert splits(train=quoting, valid="corpus/valid.txt")["train"] == BOOK + VALID[:250] + MORE


@pytest.mark.slow
def test_a_file_that_init_from_trained_on_is_not_held_out(folder):
    lm.train(config(train="corpus", steps=1), "first")
    with pytest.raises(UsageError, match=r"has trained on the end of .*Give --valid"):
        splits(train="corpus/book.txt", init_from="first")
    files = ["corpus/book.txt", write(folder / "new.txt", "the owl sees fog\n")]
    assert splits(train=files, init_from="first") == {"train": BOOK, "valid": "the owl sees fog\n"}


@pytest.mark.slow
def test_a_file_that_a_format_1_run_trained_on_is_not_held_out(folder):
    lm.train(config(train="corpus/book.txt", valid="corpus/valid.txt", steps=1), "first")
    record = json.loads((path := folder.parent / "first/run.json").read_text())
    del record["pinned"], record["training_endings"], record["trained_files"]
    write(path, json.dumps(record | {"format_version": 1}))
    with pytest.raises(UsageError, match=r"has trained on the end of .*Give --valid"):
        splits(train="corpus/book.txt", init_from="first")
    assert splits(train="corpus/valid.txt", init_from="first")["valid"] == VALID[len(VALID) * 9 // 10 :]


def test_a_held_out_folder_loses_the_files_of_the_other_splits():
    found = splits(train="corpus/book.txt", valid="corpus", test="corpus/test.txt")
    assert found == {"train": BOOK, "valid": VALID, "test": TEST}


def test_only_one_file_named_as_both_is_trained_on_and_scored(folder):
    assert splits(train="corpus/book.txt", valid="corpus/../corpus/book.txt") == {
        "train": BOOK,
        "valid": BOOK,
    }
    for train, valid in (("corpus", "corpus"), ("corpus/book.txt", write(folder / "copy.txt", BOOK))):
        with pytest.raises(UsageError, match="holds nothing but the text of --valid"):
            splits(train=train, valid=valid)


def test_a_format_1_run_keeps_its_text_and_gives_todays_scores(folder):
    """Its files held what one joined file does, so a run on that file stands in for it."""
    write(folder / "book (1).txt", BOOK)
    write(folder / "valid.txt", VALID + "hail\n")
    joined = write(folder.parent / "joined.txt", BOOK + BOOK + TEST + VALID + "hail\n")
    settings = {"valid": "corpus/valid.txt", "model": "ngram", "tokenizer": "word", "vocab_size": 9}
    with mock.patch("seqjax.tasks.lm.data.shared_passages", lambda texts: {}):
        result = lm.train(lm.Config(train=joined, **settings), "run")
    record = json.loads((path := folder.parent / "run/run.json").read_text())
    assert record["data_sha256"]["train"] == hashlib.sha256(joined.read_bytes()).hexdigest()
    del record["pinned"], record["training_endings"]
    write(path, json.dumps(record | {"format_version": 1}))
    stale = {"loss": result["valid"]["loss"], "bits_per_character": 0.1}
    write(path.with_name("result.json"), json.dumps(result | {"valid": stale}))
    assert lm.train(lm.Config(train="corpus", **settings), "run") == result


@pytest.fixture(scope="module")
def source(finished_run, text_file):
    """A run, its text, and how much of that it trained on."""
    text = text_file.read_text(encoding="utf-8")
    return finished_run, text, len(text) * 9 // 10


@pytest.mark.parametrize(("before", "after"), [("", ""), ("", MORE), (MORE, ""), (MORE * 3, MORE[:50])])
def test_a_grown_text_holds_out_nothing_that_init_from_trained_on(
    source, tmp_path, before, after, monkeypatch
):
    monkeypatch.setattr("seqjax.data.io.text._BLOCK", 97)
    run, text, trained = source
    grown = before + text + after
    found = splits(train=write(tmp_path / "grown.txt", grown), init_from=run)
    assert found["valid"] == grown[max(len(before) + trained, len(grown) * 9 // 10) :]


def test_a_grown_text_is_scored_without_the_training_text(source, text_file, tmp_path):
    run, text, trained = source
    model = lm.load(run)
    expected = model.evaluate(write(tmp_path / "new.txt", TEST + text[trained:] + MORE))
    assert model.evaluate(write(tmp_path / "grown.txt", TEST + text + MORE)) == expected
    same_footer = sentences(400, seed=9) + text[-3000:]
    assert model.evaluate(write(tmp_path / "other.txt", same_footer))["tokens"] == len(same_footer)
    assert model.evaluate(text_file)["tokens"] == len(text)


@pytest.mark.parametrize("seed", range(5))
def test_an_edited_training_text_is_not_scored(source, tmp_path, seed):
    run, text, trained = source
    model, rng, edited = lm.load(run), random.Random(seed), text[:trained]
    for old, new in (("cat", "dog"), ("sees", "hears"), ("hears", "sees"), (sentences(1), "")):
        at = edited.index(old, rng.randrange(trained // 8, trained // 2))
        edited = edited[:at] + new + edited[at + len(old) :]
    expected = model.evaluate(write(tmp_path / "new.txt", TEST + text[trained:] + MORE))
    assert model.evaluate(write(tmp_path / "grown.txt", TEST + edited + text[trained:] + MORE)) == expected


def scored(trained, given):
    fingerprint = endings_of(Text.of("trained", trained))[1]
    return "".join(new_text(Text.of("given", given), fingerprint, "").pieces())


OLD, NEW = sentences(2000, seed=5), sentences(600, seed=6).upper()
PART = len(OLD) // 16 + 1


@pytest.mark.parametrize(
    ("given", "breaks"),
    [
        pytest.param(OLD[:500] + OLD[501:] + NEW, 0, id="a deleted character"),
        pytest.param(OLD[: 5 * PART + 9] + NEW + OLD[5 * PART + 9 :], 2, id="inserted"),
        pytest.param(OLD[: 5 * PART + 9] + NEW + OLD[9 * PART - 99 :], 2, id="replaced"),
        pytest.param(OLD[: 11 * PART + 9] + NEW, 1, id="cut short"),
        pytest.param(OLD[2 * PART + 9 :] + OLD[: 2 * PART + 9] + NEW, 1, id="a start that was moved"),
    ],
)
def test_only_new_text_is_scored_beside_a_rearranged_training_text(given, breaks):
    rest = scored(OLD, given)
    assert rest in NEW and len(rest) >= len(NEW) - breaks * PART


@pytest.mark.parametrize("trained", [OLD[:150], OLD[:3000] * 6], ids=["short", "repetitive"])
def test_an_unedited_copy_of_any_training_text_is_not_scored(trained):
    assert scored(trained, NEW + trained + NEW) == NEW + NEW


@pytest.mark.parametrize("seed", range(3))
def test_a_header_that_all_documents_have_is_no_sign_of_the_training_text(seed):
    def documents(first):
        return "".join(BOOK[:1000] + sentences(20 + each % 17, each) for each in range(first, first + 60))

    trained, other = documents(1000 * seed + 10), documents(1000 * seed + 100)
    assert scored(trained, other) == other == scored(trained, trained + other)


@pytest.mark.slow
def test_a_continued_run_keeps_its_split_and_remembers_its_sources(source, tmp_path):
    run, text, trained = source
    settings = {
        "train": write(tmp_path / "grown.txt", MORE + text),
        "init_from": shutil.copytree(run, "first"),
    }
    lm.train(config(**settings, valid="corpus/valid.txt", steps=1), "whole")
    with pytest.raises(UsageError, match=r"has trained on the end of .*Give --valid"):
        splits(**settings | {"init_from": "whole"})
    lm.train(config(train="corpus/test.txt", init_from="first", steps=1), "second")
    lm.train(config(**settings | {"init_from": "second"}, steps=1), "third")
    shutil.rmtree("second")
    assert splits("third", **settings | {"init_from": "second"})["valid"] == text[trained:]
