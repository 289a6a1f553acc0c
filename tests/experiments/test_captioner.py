import json
import shutil

import numpy as np
import pandas as pd
import pytest
import sacrebleu

import seqjax
from seqjax import decoding
from seqjax.experiments import captioner
from tests import media
from tests.tasks.test_table import prepared
from tests.test_images import write_resnet

pytestmark = pytest.mark.slow
SMALL = media.TINY | {"embedding_size": 16, "image_size": 16}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("captions")
    tables = {"train": media.pictures(folder, 100), "test": media.pictures(folder, 20, 1, "test")}
    # So few subwords that some words have several.
    captioner.train(captioner.Config(**tables, **SMALL, steps=300, vocab_size=270, dropout=0), folder / "run")
    return folder


def test_it_describes_new_pictures(folder):
    found = captioner.load(folder / "run").predict(folder / "test.csv")
    wanted = pd.read_csv(folder / "test.csv")["caption"]
    assert [text.replace(" is", "") for text in found] == [text.replace(" is", "") for text in wanted]
    scores = json.loads((folder / "run/result.json").read_text())["test"]
    assert scores["bleu"] == pytest.approx(100) and scores["shuffled_bleu"] < 70


def test_bleu_is_of_each_picture_against_all_its_captions(folder, cli):
    frame = pd.read_csv(folder / "test.csv").sample(frac=0.8, random_state=0)
    frame["caption"] = frame["caption"].mask(frame.index % 3 > 0, frame["caption"].str.replace("a ", "one "))
    path, flags = media.table(folder / "uneven.csv", frame), (f"--workdir={folder}/run", "--beam_size=1")
    frame["found"] = cli("predict", *flags, f"--input={path}")[1].splitlines()
    pictures = frame.groupby("image").agg({"found": "first", "caption": list})
    references = [[[*each, None][index] for each in pictures["caption"]] for index in (0, 1)]
    expected = sacrebleu.corpus_bleu(pictures["found"].tolist(), references).score
    assert 20 < expected < 99 and json.loads(cli("evaluate", *flags, f"--test={path}")[1])[
        "bleu"
    ] == pytest.approx(expected)


def test_the_loss_and_greedy_search_follow_the_logits(folder):
    function, params = seqjax.load(folder / "run")
    model, frame = function.trained, pd.read_csv(folder / "test.csv")
    frame["image"] = [folder / name for name in frame["image"]]

    def log_p(frame):
        batch = function.encode(frame)
        logits = np.asarray(function(params, batch), float)
        real = np.arange(logits.shape[1]) < batch["caption_lengths"][:, None]
        return (logits - np.log(np.exp(logits).sum(-1, keepdims=True)))[real], batch["caption"][real]

    found, tokens = log_p(frame)
    assert model.evaluate(frame)["loss"] == pytest.approx(-found[range(len(tokens)), tokens].mean(), 1e-4)
    losses, batch = model.task.loss(params, function.encode(frame), None)[0], function.encode(frame)
    smoothed = -0.9 * found[range(len(tokens)), tokens].mean() - 0.1 * found.mean()
    assert np.average(losses, weights=batch["caption_lengths"]) == pytest.approx(smoothed, 1e-4)
    found, tokens = log_p(frame.assign(caption=model.predict(frame, decoding.SearchConfig(beam_size=1))))
    np.testing.assert_array_equal(found.argmax(1), tokens)


def test_the_plot_has_a_panel_for_each_word(folder, tmp_path, cli):
    flags = f"--workdir={folder}/run", f"--input={folder}/test/0.png", f"--plot={tmp_path}/a.png"
    status, output, _ = cli("predict", *flags)
    assert status == 0 and (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    model = captioner.load(folder / "run")
    figure = model.draw(model.task.split_of(model.task.read_rows(folder / "test/0.png", labelled=False)))
    assert [axes.get_title() for axes in figure.axes[1:] if axes.get_visible()] == output.split()
    assert len(model.task.tokenizer.encode_lines([output.strip()])[0]) > len(output.split()) + 1


def test_fine_tuning_keeps_the_model_and_the_held_out_pictures(folder, tmp_path):
    frame = pd.read_csv(folder / "pictures.csv").rename(columns={"caption": "text"})
    trained_on = (
        prepared(captioner.Task, tmp_path, train=folder / "pictures.csv")
        .splits["train"]
        .rows.cells("image")[0]
    )
    frame.loc[frame["image"] == trained_on, "text"] = " ".join(["a"] * 40)  # Longer than any of the source's.
    options = {"init_from": folder / "run", "caption_column": "text", "steps": 1, "learning_rate": 1e-9}
    result = seqjax.train(
        captioner.Task(), tmp_path, train=media.table(folder / "renamed.csv", frame), **options
    )
    source = json.loads((folder / "run/result.json").read_text())
    assert result["valid"]["loss"] == pytest.approx(source["valid"]["loss"], 1e-4)
    task = captioner.load(tmp_path).task
    assert task.columns == {"image": "image", "caption": "text"} and task.facts["longest"] == 41


def test_a_run_keeps_its_resnet_and_its_features_are_cached(folder, tmp_path, torch, monkeypatch):
    write_resnet(torch, tmp_path / "resnet", width=8)
    options = SMALL | {
        "train": folder / "pictures.csv",
        "hub_model": tmp_path / "resnet",
        "image_size": 64,
        "steps": 2,
    }
    result = captioner.train(captioner.Config(**options, test=folder / "test.csv"), tmp_path / "run")
    shutil.rmtree(tmp_path / "resnet")
    model = captioner.load(tmp_path / "run")
    assert len(model.predict(folder / "test/0.png")) == 1
    monkeypatch.setattr("seqjax.images.resnet._features", None)
    assert model.encode(folder / "test.csv")["image"].shape == (40, 2, 2, 64)
    assert model.evaluate(folder / "test.csv") == result["test"] | {"examples": 40}
