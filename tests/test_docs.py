"""Runs the examples in the README and the docs, each page in a directory of its own.

tests/released holds the examples of the latest release, which must still run.
"""

import collections
import contextlib
import gzip
import importlib
import re
import shlex
import sys
import types
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from seqjax.kernels.fused import gpu
from tests import labelled, media, sequences, texts

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
RELEASED = sorted(ROOT.glob("tests/released/*.md"))
# Added to each command, where they override its own flags.
SMALL = {
    "train": ["--steps=2"],
    "train_lm": ["--steps=2", "--hidden_size=8", "--batch_size=2"],
    "train_classifier": ["--steps=2", "--model=linear"],
    "train_forecaster": ["--steps=2", "--hidden_size=4"],
    "train_tagger": ["--steps=2", "--hidden_size=4", "--character_size=0"],
    "train_translator": ["--steps=2", "--hidden_size=4", "--embedding_size=4"],
    "train_transcriber": ["--steps=2", "--hidden_size=4"],
    "train_captioner": ["--steps=2", "--hidden_size=4", "--embedding_size=4"],
    "train_answerer": ["--steps=2", "--hidden_size=4", "--hops=1"],
    "train_memory": ["--steps=2", "--hidden_size=4"],
    "sweep": ["--steps=2", "--batch_size=2", "--trials=1", "--seeds=0"],
    "generate": ["--length=5"],
    "benchmark": ["--shapes=3x2x4", "--cell=elman", "--repeats=1", "--peers=", "--implementation=auto"],
}

# The steps in the changelog that a released example needs.
UPGRADES = {'return_carries=True) == "scan"': 'return_carries=True, implementation="scan") == "scan"'}

# By a word that shows an example to need them.
OPTIONAL = {"import torch": "torch", "nnx": "seqjax.interop.nnx"}


def can_import(module):
    with contextlib.suppress(ImportError):
        return importlib.import_module(module)


def examples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def pages_with(language):
    """A released page is left out while today's has the same examples."""
    distinct = {tuple(examples(page, language)): page for page in [*RELEASED, *PAGES]}
    return [pytest.param(page, id=str(page.relative_to(ROOT))) for found, page in distinct.items() if found]


@pytest.fixture
def users_files(tmp_path, monkeypatch, page):
    monkeypatch.chdir(tmp_path)
    texts.write(tmp_path / "book.txt", texts.sentences(100))
    texts.write(tmp_path / "other.txt", texts.sentences(20, seed=1))
    texts.write(tmp_path / "blanks.txt", "the <mask> sees rain\n")
    (tmp_path / "books").mkdir()
    texts.write(tmp_path / "books/a.txt.gz", gzip.compress(texts.sentences(20, seed=2).encode()))
    own_cell = (page.parent if page in RELEASED else ROOT / "docs") / "own-cell.md"
    texts.write(tmp_path / "my_cell.py", examples(own_cell, "python")[0])
    texts.write(tmp_path / "my_task.py", examples(ROOT / "docs/own-task.md", "python")[0])
    np.savez(tmp_path / "new.npz", x=np.ones((3, 40, 1)), y=np.ones(3))
    (tmp_path / "launch").symlink_to(ROOT / "launch")
    for name, count in (("reviews.csv", 60), ("more_reviews.csv", 9)):
        texts.write(tmp_path / name, labelled.as_csv(labelled.rows(count, count), ("review", "mood")))
    texts.write(tmp_path / "glove.txt", "man 1 0 0\nwoman 0 1 0\nking 1 0 1\nqueen 0 1 1\nfog 1 1 -1\n")
    texts.write(tmp_path / "questions-words.txt", ": family\nman king woman queen\n")
    for seed, (series, tagged) in enumerate([("sales.csv", "tagged.txt"), ("later.csv", "more_tagged.txt")]):
        texts.write(tmp_path / series, sequences.series(100, seed).to_csv(index=False))
        texts.write(tmp_path / tagged, sequences.as_columns(sequences.tagged(20, seed)))
    shops = pd.concat(
        sequences.series(100 + 9 * n, n).assign(shop=n, holiday=lambda t: t.index % 9 == 0) for n in (0, 1)
    )
    shops.loc[shops.groupby("shop").cumcount(ascending=False) < 7, ["wave", "drift"]] = None
    texts.write(tmp_path / "shops.csv", shops.to_csv(index=False))
    texts.write(tmp_path / "words.txt", "Ada met Bea .\n")
    texts.write(tmp_path / "pairs.tsv", sequences.as_tsv(pairs := sequences.pairs(30)))
    for name, side in zip(("train.de", "train.en"), zip(*pairs, strict=True), strict=True):
        texts.write(tmp_path / name, "\n".join(side))
    media.write_all(tmp_path, 30)
    colours = pd.read_csv(tmp_path / "pictures.csv")[::2].rename(columns={"answer": "colour"})
    media.table(tmp_path / "colours.csv", colours)
    yield
    sys.modules.pop("my_cell", None)
    sys.modules.pop("my_task", None)


@pytest.mark.slow
@pytest.mark.parametrize("page", pages_with("python"))
def test_python_examples(page, users_files, monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", notebook := types.ModuleType("__main__"))
    namespace = vars(notebook)
    for example in examples(page, "python"):
        needed = [module for word, module in OPTIONAL.items() if word in example]
        if not all(map(can_import, needed)) or ("mosaic_gpu" in example and gpu.build_error()):
            continue
        for before, after in UPGRADES.items() if page in RELEASED else ():
            example = example.replace(before, after)
        exec(compile(example, page.name, "exec"), namespace)


@pytest.mark.slow
@pytest.mark.parametrize("page", pages_with("bash"))
def test_commands(page, users_files, cli):
    for line in filter(None, "".join(examples(page, "bash")).replace("\\\n", "").splitlines()):
        program, *arguments = shlex.split(line, comments=True)
        if program != "seqjax":
            if program == "sbatch":
                program = next(argument for argument in arguments if not argument.startswith("--"))
            assert (ROOT / program).is_file()
            continue
        small = SMALL.get(arguments[0], [])
        small = [flag for flag in small if not ("--parameters=" in line and "--hidden_size" in flag)]
        status, output, log = cli(*arguments, *small)
        assert status == 0 and output, f"{line}\n{log}"


def test_examples_that_share_a_run_directory_share_its_settings():
    """So that every page can be followed in one folder."""
    makers = collections.defaultdict(set)
    for page in PAGES:
        for line in re.findall(r"^seqjax (?:train|sweep).*", "".join(examples(page, "bash")), re.M):
            words = shlex.split(
                re.sub(r"(?<=--schedule=wsd) --steps=\d+", "", line), comments=True
            )  # It extends.
            makers[re.search(r"--workdir=(\S+)|$", line)[1]].add(frozenset(words))
        for name in re.findall(r'"(runs/.*?)"', "".join(examples(page, "python"))):
            makers[name].add(page.name)
    assert [name for name, each in makers.items() if name and len(each) > 1] == []


def test_the_api_page_lists_every_public_name():
    modules = [
        "",
        ".layers",
        ".interop",
        ".interop.linen",
        ".interop.nnx",
        ".testing",
        ".audio",
        ".images",
        ".decoding",
        ".benchmark",
        ".analysis",
        ".studies",
    ]
    sections = dict(
        re.findall(r"^## `(.*?)`\n(.*?)(?=^## |\Z)", (ROOT / "docs/api.md").read_text(), re.M | re.S)
    )
    shared = (ROOT / "docs/api.md").read_text().partition("## The built-in tasks")[2].partition("\n## ")[0]
    modules += [f".tasks.{path.parent.name}" for path in ROOT.glob("seqjax/tasks/*/__init__.py")]
    for module in (f"seqjax{name}" for name in modules):
        if module in OPTIONAL.values() and not can_import(module):
            continue
        names = importlib.import_module(module).__all__
        rows = (line for line in shared.splitlines() if "| [`seqjax." not in line or f"`{module}`" in line)
        text = sections.get(module) or "\n".join(rows)
        assert [name for name in names if not re.search(rf"`{name}[`(]", text)] == []


def test_the_index_lists_every_page():
    index = (ROOT / "docs/README.md").read_text(encoding="utf-8")
    assert {page.name for page in ROOT.glob("docs/*.md") if f"({page.name})" not in index} == {"README.md"}


@pytest.mark.parametrize("page", PAGES, ids=lambda p: str(p.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = (page.parent / path).read_bytes()
        headings = re.findall(r"^#+ (.*)", target.decode(), re.M) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
