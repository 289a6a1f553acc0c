"""What every task on a table gets, shown on one of a user's own: the brightness of a picture."""

import dataclasses
import json
import os
import shutil
import tracemalloc
import unicodedata

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import soundfile
from PIL import Image

import seqjax
from seqjax import UsageError, audio, images
from seqjax.experiments import answerer, captioner, transcriber
from seqjax.tasks import table
from seqjax.training.run_directory import RunDirectory
from tests import media


@dataclasses.dataclass(frozen=True, eq=False)
class Brightness(table.Task):
    inputs, output, file_kinds = ("image",), "level", {"image": images.PICTURE}

    def encode(self, rows):
        pixels = rows.read_files("image", lambda path: images.read_picture(path, 2), key="2 by 2").stacked()
        return {"pixels": pixels} | (
            {"level": np.array(rows["level"], np.float32)} if "level" in rows else {}
        )

    def init(self, key):
        return {"gain": jnp.zeros(())}

    def predict(self, params, batch):
        return params["gain"] * batch["pixels"].mean((1, 2, 3)) / 255

    def loss(self, params, batch, key):
        error = self.predict(params, batch) - batch["level"]
        return error**2, {"mae": jnp.abs(error)}

    def answer(self, params, split):
        return [{"level": f"{level:.1f}"} for level in self.map_rows(self.predict, params, split)]


def greys(folder, levels, name="levels.csv"):
    for level in levels:
        Image.new("L", (3, 2), level).save(folder / f"{level}.png")
    return media.table(folder / name, [{"image": f"{level}.png", "level": level / 255} for level in levels])


def prepared(task, workdir, data=None, **settings):
    config = dataclasses.replace(task().config, **settings)
    return task(config=config, in_memory=data).prepare(RunDirectory(workdir / "run"))


def test_a_users_own_task_trains_scores_and_predicts(tmp_path, cli):
    train, test = greys(tmp_path, range(0, 250, 5)), greys(tmp_path, [51, 204, 102], "test.csv")
    result = seqjax.train(Brightness(), tmp_path / "run", train=train, test=test, steps=60, learning_rate=0.1)
    function, params = seqjax.load(tmp_path / "run")
    errors = (float(params["gain"]) - 1) * np.array([0.2, 0.8, 0.4])
    assert result["test"] == pytest.approx({"loss": np.mean(errors**2), "mae": np.abs(errors).mean()}, 1e-3)
    np.testing.assert_allclose(function(params, function.encode(test)), [0.2, 0.8, 0.4], atol=0.02)
    assert (
        json.loads(cli("evaluate", f"--workdir={tmp_path}/run", f"--test={test}")[1]).items()
        >= result["test"].items()
    )

    def predicted(path, *flags):
        return cli("predict", f"--workdir={tmp_path}/run", f"--input={path}", *flags)[1]

    shutil.copy(tmp_path / "51.png", tmp_path / "=a b.png")
    (tmp_path / "list.txt").write_text("204.png\n=a b.png\n")
    assert predicted(test) == "0.2\n0.8\n0.4\n" and predicted(tmp_path / "51.png") == "0.2\n"
    assert (
        predicted(tmp_path / "list.txt", "--output_format=csv") == "image,level\n204.png,0.8\n'=a b.png,0.2\n"
    )
    (tmp_path / "wide.csv").write_text("image\n51.png\n", "utf-16")
    assert predicted(tmp_path / "wide.csv", "--encoding=utf-16") == "0.2\n"
    assert function.trained.predict(pd.Series([tmp_path / "102.png", tmp_path / "51.png"])) == ["0.4", "0.2"]


def test_every_form_of_a_table_has_the_same_content(tmp_path, monkeypatch):
    frame = pd.read_csv(clean := media.pictures(tmp_path, 12, name="bilder é"))[["image", "caption"]]
    (other := tmp_path / "other").mkdir()
    frame.assign(image="../" + frame["image"]).to_parquet(other / "a.parquet")
    frame.assign(image=frame["image"].str.replace("/", "\\")).to_json(
        tmp_path / "a.jsonl", orient="records", lines=True
    )
    frame.to_csv(tmp_path / "a.tsv", sep="\t", header=False, index=False)
    text = frame.rename(columns=str.title).to_csv(sep=";", lineterminator="\r\n")
    (tmp_path / "excel.csv").write_text(f"My pictures;;\r\n\r\n{text};;\r\n", "utf-8-sig")
    shutil.copytree(tmp_path / "bilder é", other / unicodedata.normalize("NFD", "bilder é"))
    frame.set_axis(["file", "text"], axis=1).to_csv(other / "mac.csv", encoding="cp1252")
    monkeypatch.chdir(tmp_path)
    forms = [
        {"train": clean},
        {"train": other / "a.parquet"},
        {"train": "a.jsonl"},
        {"train": "a.tsv", "header": False, "image_column": "0", "caption_column": "1"},
        {"train": "excel.csv"},
        {"train": other / "mac.csv", "image_column": "file", "caption_column": "text", "encoding": "cp1252"},
        *({"data": {"train": each}} for each in (frame, frame.to_dict("list"), frame.to_dict("records"))),
    ]
    tasks = [prepared(captioner.Task, tmp_path, **form) for form in forms]
    assert len({task.sources()["train"].sha256 for task in tasks}) == 1
    assert len({tuple(task.splits["valid"].rows["caption"]) for task in tasks}) == 1


def long_recording(path):
    soundfile.write(path, np.zeros(1000 * (audio.MAX_SECONDS + 1)), 1000)


def half(path):
    Image.effect_noise((64, 64), 50).save(path)
    path.write_bytes(path.read_bytes()[:2000])


FAULTS = {
    "missing": (os.remove, "No such file"),
    "empty": (lambda path: path.write_bytes(b""), "it is empty"),
    "text": (lambda path: path.write_text("<html>404</html>"), "it is not a"),
    "folder": (lambda path: (path.unlink(), path.mkdir()), "it is not a file"),
    "pipe": (lambda path: (path.unlink(), os.mkfifo(path)), "it is not a file"),
}
OF_RECORDINGS = {
    "no samples": (lambda path: soundfile.write(path, [], 8000, format="WAV"), "it has no samples"),
    "NaN": (lambda path: soundfile.write(path, [np.nan] * 9000, 8000, "FLOAT", format="WAV"), "not a finite"),
    "long": (long_recording, "over the limit of 300"),
    "short": (lambda path: soundfile.write(path, np.ones(80), 8000), "too long for its recording"),
}
OF_PICTURES = {
    "half": (half, "truncated"),
    "large": (lambda path: Image.new("1", (9000, 9000)).save(path), "over the limit of 80,000,000 pixels"),
    "huge": (lambda path: Image.new("1", (14_000, 14_000)).save(path), "over the limit of 80,000,000 pixels"),
}


@pytest.mark.parametrize(
    ("command", "fault"),
    [("transcriber", each) for each in FAULTS | OF_RECORDINGS]
    + [("captioner", each) for each in FAULTS | OF_PICTURES],
)
def test_a_faulty_file_is_named_with_its_row_before_training(tmp_path, cli, command, fault):
    make, name, line = (
        (media.recordings, "3.flac", 5) if command == "transcriber" else (media.pictures, "3.png", 8)
    )
    train, test = make(tmp_path, 8), make(tmp_path, 5, 1, "test")
    spoil, message = (FAULTS | OF_RECORDINGS | OF_PICTURES)[fault]
    spoil(tmp_path / "test" / name)
    status, _, log = cli(
        f"train_{command}", f"--train={train}", f"--test={test}", f"--workdir={tmp_path}/run"
    )
    assert status == 2 and not (tmp_path / "run").exists()
    assert all(each in log.splitlines()[-1] for each in (f"test.csv, line {line}: ", name, message))


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("image,question,answer\n0.png,,x\n", {}, "line 2: the row has no question"),
        ("image,question,answer\n", {}, "has no rows"),
        ("image,question\n0.png,a\n", {}, "no column 'answer'.*--answer_column"),
        ("story,question,answer\na,b,c\n", {}, "none of the columns.*--context_column or --image_column"),
        ("image,context,question,answer\n0.png,a,b,c\n", {}, "several of the columns"),
        ("context,question,answer\na,b,c\n", {"answer_column": "question"}, "named for two purposes"),
        ("context,question,answer\na,b,c\na,d,e\n", {}, "too few context inputs that differ"),
        ("context,question,answer\na,b,c\nd,e,f\n", {"image_size": 32}, "--image_size is for pictures"),
        (f"context,question,answer\n{'a. ' * 2049},b,c\nd,e,f\n", {}, "line 2: .* limit of 2,048 sentences"),
    ],
    ids=range(9),
)
def test_a_faulty_table_is_refused(tmp_path, text, flags, message):
    greys(tmp_path, [0])
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(UsageError, match=message):
        prepared(answerer.Task, tmp_path, train=tmp_path / "a.csv", **flags)


def contents(task, split):
    return {path.read_bytes() for path in task.splits[split].rows["image"]}


@pytest.mark.parametrize("task", [captioner.Task, answerer.Task])
@pytest.mark.parametrize("count", [2, 100])
def test_validation_takes_whole_pictures_whatever_their_names(tmp_path, task, count):
    frame = pd.read_csv(media.pictures(tmp_path, count))
    shutil.copytree(tmp_path / "pictures", tmp_path / "copies")
    frame.loc[::2, "image"] = frame["image"].str.replace("pictures", "copies")
    found = prepared(task, tmp_path, train=media.table(tmp_path / "both.csv", frame))
    assert not contents(found, "train") & contents(found, "valid") and 0 < len(contents(found, "valid")) < 20
    assert sum(map(len, found.splits.values())) == 2 * count


def test_one_test_picture_in_training_is_left_out(tmp_path):
    train, test = media.pictures(tmp_path, 60), media.pictures(tmp_path, 30, 1, "test")
    shutil.copy(tmp_path / "pictures/7.png", tmp_path / "test/3.png")
    found = prepared(captioner.Task, tmp_path, train=train, test=test)
    assert not (contents(found, "train") | contents(found, "valid")) & contents(found, "test")
    assert len(found.splits["test"]) == 60 and sum(map(len, found.splits.values())) == 178


def test_other_captions_of_the_training_pictures_are_no_test(tmp_path):
    frame = pd.read_csv(media.pictures(tmp_path, 30))
    train, test = (media.table(tmp_path / f"{start}.csv", frame[start::2]) for start in (0, 1))
    with pytest.raises(UsageError, match="has 100% of the rows of --test"):
        prepared(captioner.Task, tmp_path, train=train, test=test)


def test_a_file_is_decoded_once_until_it_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("SEQJAX_CACHE", str(tmp_path / "cache"))
    paths, read = [], images.read_picture
    monkeypatch.setattr(images, "read_picture", lambda path, size: paths.append(path) or read(path, size))
    tables = {"train": greys(tmp_path, [1, 2, 3, 2]), "valid": greys(tmp_path, [4], "valid.csv")}

    def levels():
        return (
            prepared(Brightness, tmp_path, **tables)
            .splits["train"]
            .batch(np.arange(4))["pixels"][:, 0, 0, 0]
            .tolist()
        )

    assert levels() == [1, 2, 3, 2] and len(paths) == 4
    entries = {entry: entry.stat().st_ino for entry in (tmp_path / "cache/media").glob("*[!k]")}
    assert levels() == [1, 2, 3, 2] and all(entry.stat().st_ino == inode for entry, inode in entries.items())
    stamp = (tmp_path / "2.png").stat()
    Image.new("L", (3, 2), 9).save(tmp_path / "2.png")
    os.utime(tmp_path / "2.png", ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert levels() == [1, 9, 3, 9]
    for entry in (tmp_path / "cache/media").iterdir():
        entry.write_bytes(entry.read_bytes()[1:])
    assert levels() == [1, 9, 3, 9]


def test_the_cache_follows_an_edit_of_the_reading_function(tmp_path, monkeypatch):
    monkeypatch.setenv("SEQJAX_CACHE", str(tmp_path / "cache"))
    rows = prepared(Brightness, tmp_path, train=greys(tmp_path, range(40))).splits["train"].rows
    levels, calls = np.array([int(path.stem) for path in rows["image"]]), []

    def helper(path):
        calls.append(path)
        return np.full(1, int(path.stem) * gain, np.float32)

    def found(read=helper):
        calls.clear()
        return rows.read_files("image", read, "same").stacked()[np.arange(len(rows))][:, 0].tolist()

    for gain, count in [(1, len(rows)), (1, 8), (1 + 2e-7, 8)]:  # noqa: B007
        assert found() == [*levels] and len(calls) == count
    gain = 2
    assert found() == found() == [*2 * levels] and len(calls) == 8
    assert found(lambda path: helper(path) * (path.stem != "none")) == [*2 * levels]
    assert found(lambda path: helper(path) * (path.stem != "2")) == [*2 * levels * (levels != 2)]


@pytest.mark.slow
def test_a_model_without_a_cell_refuses_one_and_is_reported_without(tmp_path, cli):
    train = greys(tmp_path, range(20))
    with pytest.raises(UsageError, match="--cell=mamba does nothing"):
        seqjax.train(Brightness(), tmp_path / "run", train=train, cell="mamba")
    seqjax.train(Brightness(), tmp_path / "run", train=train, steps=2)
    assert "\nnone," in cli("report", tmp_path / "run", "--by=cell", "--output_format=csv")[1]


@pytest.mark.slow
def test_memory_does_not_hold_the_pictures(tmp_path):
    train = media.pictures(tmp_path, 200)
    prepared(captioner.Task, tmp_path, train=train)  # Its imports.
    tracemalloc.start()
    task = prepared(captioner.Task, tmp_path, train=train, image_size=512)
    for row in range(len(task.splits["train"])):
        task.splits["train"].batch(np.array([row]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    with open("/proc/self/maps") as maps:  # noqa: PTH123
        assert peak < 200 * 512**2 * 3 / 10 and "/media/" not in maps.read()


@pytest.mark.slow
def test_a_resume_follows_the_files_content_and_not_their_place(tmp_path):
    (first := tmp_path / "first").mkdir()
    options = media.TINY | {"steps": 2, "workdir": tmp_path / "run"}
    result = seqjax.train(transcriber.Task(), train=media.recordings(first, 12), **options)
    moved = first.rename(tmp_path / "moved") / "speech.csv"
    assert seqjax.train(transcriber.Task(), train=moved, **options) == result
    soundfile.write(moved.parent / "speech/4.flac", media.tones(["do"] * 4), 16_000)
    with pytest.raises(UsageError, match="differs from what the run was given"):
        seqjax.train(transcriber.Task(), train=moved, **options)


def test_copies_in_training_do_not_hide_a_leak(tmp_path):
    train, test = media.pictures(tmp_path, 60), media.pictures(tmp_path, 30, 1, "test")
    for number in range(15):
        shutil.copy(tmp_path / f"pictures/{number}.png", tmp_path / f"pictures/{number + 15}.png")
        shutil.copy(tmp_path / f"pictures/{30 + number % 3}.png", tmp_path / f"test/{number % 3}.png")
    found = prepared(captioner.Task, tmp_path, train=train, test=test)
    assert not contents(found, "train") & contents(found, "test")


def test_one_object_may_be_both_splits(tmp_path, caplog):
    frame = pd.read_csv(media.pictures(tmp_path, 20))
    frame["image"] = [tmp_path / name for name in frame["image"]]
    found = prepared(captioner.Task, tmp_path, {"train": frame, "valid": frame})
    assert list(map(len, found.splits.values())) == [40, 40] and "100% of the valid rows" in caplog.text


@pytest.mark.slow
def test_fine_tuning_knows_the_sources_pictures_and_its_own_answers(tmp_path, caplog):
    frame, options = pd.read_csv(media.pictures(tmp_path, 60)), {"init_from": tmp_path / "source"}
    first, valid = media.table(tmp_path / "first.csv", frame[:80:2]), media.pictures(tmp_path, 5, 1, "valid")
    seqjax.train(
        answerer.Task(), tmp_path / "source", train=first, valid=valid, steps=1, hops=1, hidden_size=4
    )
    frame["answer"] = ["red", "blue", "blue", "mauve"] * 30
    frame = frame.assign(question="And now?")
    found = prepared(answerer.Task, tmp_path, train=media.table(tmp_path / "later.csv", frame), **options)
    assert min(int(path.stem) for path in found.splits["valid"].rows["image"]) >= 40
    assert found.facts == {"commonest": "blue"} and "of its answers are not in the model's" in caplog.text
    with pytest.raises(UsageError, match=r"100\.0% of its answers"):
        prepared(
            answerer.Task,
            tmp_path,
            train=media.table(tmp_path / "a.csv", frame.assign(answer="x")),
            **options,
        )


class AcrossRows(Brightness):
    def batch_loss(self, params, batch, key, weights):
        return 100 + weights @ self.loss(params, batch, key)[0], {"rows": float(len(weights))}


class Counting(Brightness):
    def init_state(self, key):
        return jnp.zeros(())

    def loss(self, params, batch, key, state):
        return super().loss(params, batch, key)[0], {"count": state}, state + 1

    def answer(self, params, split, state):
        return [{"level": str(state)}] * len(split)


@pytest.mark.slow
def test_it_is_scored_by_the_objective_that_trains_it(tmp_path):
    train, test = greys(tmp_path, range(0, 250, 5)), greys(tmp_path, [51, 204, 102], "test.csv")
    settings = {"train": train, "test": test, "steps": 3, "learning_rate": 0.1, "batch_size": 2}
    scores = seqjax.train(AcrossRows(), tmp_path / "across", **settings)["test"]
    errors = (float(seqjax.load(tmp_path / "across")[1]["gain"]) - 1) * np.array([0.2, 0.8, 0.4])
    assert scores == pytest.approx({"loss": 100 + np.mean(errors**2), "rows": (2 * 2 + 1) / 3}, 1e-6)

    result = seqjax.train(Counting(), tmp_path / "counting", **settings)
    assert result["test"]["count"] == result["step"] == 3
    assert seqjax.load(tmp_path / "counting")[0].trained.predict(test) == ["3.0"] * 3
