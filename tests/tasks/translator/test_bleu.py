import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import sacrebleu

from seqjax.data.text.bleu import bleu_and_chrf, references_by_source
from seqjax.data.text.pairs import Pairs
from seqjax.tasks import translator
from seqjax.tasks.translator.preprocessor import Preprocessor
from tests.sequences import NUMBERS, as_tsv
from tests.texts import write

STORED = Path(__file__).parents[2] / "formats/1/translator"


@pytest.mark.parametrize(
    ("text", "tokenizer"),
    [
        ("我今天很高兴见到你。", "zh"),
        ("我在Microsoft用Python写程序", "zh"),
        ("今日はとても良い天気です。", "char"),
        ("만나서 반갑습니다", "char"),
        ("วันนี้อากาศดีมาก", "char"),
        ("The capital is written 北京 in Chinese.", "13a"),
        ("Сегодня очень хорошая погода.", "13a"),
        ("1 2 3 4", "13a"),
    ],
)
def test_a_perfect_translation_scores_100_in_any_script(text, tokenizer):
    scores = bleu_and_chrf([text], [[text]], None)
    assert scores["bleu"] == pytest.approx(100) and f"|tok:{tokenizer}|" in scores["bleu_signature"]
    assert "|tok:none|" in bleu_and_chrf([text], [[text]], "none")["bleu_signature"]


def test_references_are_grouped_by_source():
    def grouped(sources, targets):
        return references_by_source(Pairs("", sources, list(targets), {}, np.zeros(len(sources))))

    assert grouped(["a", "b", "a", "a", "", ""], "xyzxpq") == {0: ["x", "z"], 1: ["y"], 4: ["p"], 5: ["q"]}
    assert grouped([np.eye(2), np.ones((2, 2)), np.eye(2)], "xyz") == {0: ["x", "z"], 1: ["y"]}
    assert grouped(["a", "b", "a"], "xyx") == {0: ["x"], 1: ["y"], 2: ["x"]}


@pytest.mark.slow
def test_an_unknown_word_is_charged_for_its_spelling(tmp_path):
    model = translator.load(STORED)
    short, long = (
        model.evaluate(write(tmp_path / "a.tsv", as_tsv([("eins", "one " + "q" * n)]))) for n in (1, 9)
    )
    assert short["loss"] == long["loss"] and long["unknown_share"] == 1 / 3
    # The vocabulary has no q, which so has one count among its letters, its words' ends and the 257 added.
    symbols = 257 + sum(len(word) + 1 for word in NUMBERS.values())
    bits = long["bits_per_character"] * 14 - short["bits_per_character"] * 6
    assert bits == pytest.approx(8 * np.log2(symbols))


@pytest.mark.slow
def test_a_stored_run_is_scored_by_the_script_of_its_references(tmp_path, monkeypatch):
    run = shutil.copytree(STORED, tmp_path / "run")
    assert json.loads((run / "run.json").read_text())["settings"]["bleu_tokenizer"] == "13a"
    monkeypatch.setattr(Preprocessor, "decode", lambda *_: "我今天很高兴")
    scores = translator.load(run).evaluate(
        write(tmp_path / "a.tsv", as_tsv([("eins", "我今天很高兴见到你")]))
    )
    assert (
        scores["bleu"]
        == sacrebleu.corpus_bleu(["我今天很高兴"], [["我今天很高兴见到你"]], tokenize="zh").score
        > 50
    )


def test_latin_names_do_not_hide_the_script():
    lines = ["我爱iPhone和MacBook Pro", "Microsoft Windows很好用"]
    assert bleu_and_chrf(lines, [[line] for line in lines], None)["bleu"] == pytest.approx(100)
    english = ["The word for water is 水 in most of the texts that we have read"]
    assert "tok:13a" in bleu_and_chrf(english, [english], None)["bleu_signature"]
