"""Writes a data set, from its publisher's layout, as the tables train.csv, test.csv and any valid.csv.

python launch/make_table.py an4 path/to/an4 tables/an4
python launch/make_table.py rsicd path/to/rsicd tables/rsicd
python launch/make_table.py babi path/to/en-10k/qa2 tables/babi2
python launch/make_table.py easy_vqa path/to/easy_vqa tables/easy_vqa
"""

import json
import re
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

_Rows = Iterator[tuple[str, dict[str, object]]]


def an4(source: Path, target: Path) -> _Rows:
    """Every tenth training speaker is for validation, since the test speakers are new ones too."""
    for split in ("train", "test"):
        names = (source / f"etc/an4_{split}.fileids").read_text().split()
        lines = (source / f"etc/an4_{split}.transcription").read_text().splitlines()
        held_out = sorted({Path(name).parent for name in names})[5::10] if split == "train" else []
        for name, line in zip(names, lines, strict=True):
            audio = next((source / "wav").glob(f"{name}.*"))
            text = re.sub(r"</?s>|\(.*\)", "", line).strip()
            yield "valid" if Path(name).parent in held_out else split, {"audio": audio, "text": text}


def rsicd(source: Path, target: Path) -> _Rows:
    """Karpathy's layout. A caption is its tokens, which lack the full stop; three captions have no token."""
    if not (folder := source / "RSICD_images").is_dir():
        zipfile.ZipFile(source / "RSICD_images.zip").extractall(target)
        folder = Path("RSICD_images")
    for image in json.loads((source / "dataset_rsicd.json").read_bytes())["images"]:
        split = "valid" if image["split"] == "val" else image["split"]
        for words in filter(None, (sentence["tokens"] for sentence in image["sentences"])):
            yield split, {"image": folder / image["filename"], "caption": " ".join(words)}


def babi(source: Path, target: Path) -> _Rows:
    """The last tenth of the training questions is for validation, as is customary."""
    for split in ("train", "test"):
        (path,) = source.parent.glob(f"{source.name}_*_{split}.txt")
        rows, story = list[dict[str, object]](), list[str]()
        for number, line in (line.split(" ", 1) for line in path.read_text().splitlines()):
            story, (sentence, *rest) = [] if number == "1" else story, line.split("\t")
            if rest:
                rows.append({"context": " ".join(story), "question": sentence.strip(), "answer": rest[0]})
            else:
                story.append(sentence)
        for index, row in enumerate(rows):
            yield "valid" if split == "train" and index >= 0.9 * len(rows) else split, row


def easy_vqa(source: Path, target: Path) -> _Rows:
    for split in ("train", "test"):
        for question, answer, image in json.loads((source / split / "questions.json").read_bytes()):
            yield (
                split,
                {"image": source / split / f"images/{image}.png", "question": question, "answer": answer},
            )


def main(name: str, source: str, target: str) -> None:
    rows = list(globals()[name](Path(source).absolute(), Path(target)))
    Path(target).mkdir(parents=True, exist_ok=True)
    for split in dict(rows):
        table = pd.DataFrame([row for own, row in rows if own == split])
        table.to_csv(Path(target, f"{split}.csv"), index=False)


if __name__ == "__main__":
    if len(sys.argv) != 4 or sys.argv[1] not in ("an4", "rsicd", "babi", "easy_vqa"):
        sys.exit(__doc__)
    main(*sys.argv[1:])
