"""The scripts behind the results on speech and pictures, on made-up data in each publisher's layout."""

import itertools
import json
import runpy
import zipfile
from pathlib import Path

import pandas as pd
import pytest
import sacrebleu

LAUNCH = Path(__file__).parents[1] / "launch"


def tables(name, source, files):
    for path, content in files.items():
        (source.parent / path).parent.mkdir(parents=True, exist_ok=True)
        (source.parent / path).write_text(content)
    runpy.run_path(LAUNCH / "make_table.py")["main"](name, source, target := source.parent / "tables")
    return {path.stem: pd.read_csv(path).to_numpy().tolist() for path in target.glob("*.csv")}


def test_an4_holds_out_whole_speakers(tmp_path):
    names = {"train": [f"train/s{n // 2}/r{n}" for n in range(16)], "test": ["test/t/r"]}
    files = {f"an4/wav/{name}.flac": "" for each in names.values() for name in each}
    for split, each in names.items():
        files[f"an4/etc/an4_{split}.fileids"] = "\n".join(each)
        line = "<s> GO ON </s> (r)\n" if split == "train" else "STOP (r)\n"
        files[f"an4/etc/an4_{split}.transcription"] = line * len(each)
    found = tables("an4", tmp_path / "an4", files)
    assert found["valid"] == [[f"{tmp_path}/an4/wav/train/s5/r{n}.flac", "GO ON"] for n in (10, 11)]
    assert found["test"] == [[f"{tmp_path}/an4/wav/test/t/r.flac", "STOP"]] and len(found["train"]) == 14


def test_rsicd_keeps_its_splits_and_unpacks_its_pictures(tmp_path):
    (source := tmp_path / "rsicd").mkdir()
    with zipfile.ZipFile(source / "RSICD_images.zip", "w") as archive:
        archive.writestr("RSICD_images/val.jpg", "")
    sentences = [{"tokens": ["a", "pond"]}, {"tokens": []}]
    pictures = [{"filename": f"{x}.jpg", "split": x, "sentences": sentences} for x in ("train", "val")]
    assert tables("rsicd", source, {"rsicd/dataset_rsicd.json": json.dumps({"images": pictures})}) == {
        "train": [["RSICD_images/train.jpg", "a pond"]],
        "valid": [["RSICD_images/val.jpg", "a pond"]],
    }
    assert (tmp_path / "tables/RSICD_images/val.jpg").exists()


def test_a_babi_context_is_its_story_so_far_without_the_questions(tmp_path):
    story = "1 Ada left.\n2 Who left? \tAda\t1\n3 Bo came.\n4 Who came? \tBo\t3\n"
    files = {"qa1_one_train.txt": story * 5, "qa1_one_test.txt": story, "qa10_ten_test.txt": ""}
    rows = [["Ada left.", "Who left?", "Ada"], ["Ada left. Bo came.", "Who came?", "Bo"]]
    assert tables("babi", tmp_path / "qa1", files) == {
        "train": (rows * 5)[:9],
        "valid": rows[1:],
        "test": rows,
    }


def test_easy_vqa_names_each_splits_own_pictures(tmp_path):
    files = {f"vqa/{split}/questions.json": '[["is it red?", "no", 7]]' for split in ("train", "test")}
    assert tables("easy_vqa", tmp_path / "vqa", files) == {
        split: [[f"{tmp_path}/vqa/{split}/images/7.png", "is it red?", "no"]] for split in ("train", "test")
    }


@pytest.mark.slow
def test_no_constant_caption_beats_the_best(tmp_path, capsys):
    references = [["a b c a b", "b a b c", "c c a b b"], ["b c a b c", "a a b c a", "c a b c"]]
    rows = [(image, text) for each in references for image, text in enumerate(each)]
    pd.DataFrame(rows, columns=["image", "caption"]).to_csv(tmp_path / "a.csv")
    runpy.run_path(LAUNCH / "best_constant_caption.py")["main"](tmp_path / "a.csv")
    scorer = sacrebleu.BLEU(references=references)
    every = (" ".join(words) for n in range(4, 8) for words in itertools.product("abc", repeat=n))
    best = max(scorer.corpus_score([caption] * 3, None).score for caption in every)
    assert capsys.readouterr().out.split()[0] == f"{best:.2f}"
