import json
import shutil

import jax
import numpy as np
import pytest

import seqjax
from seqjax.tasks import lm, tagger
from tests import texts
from tests.sequences import as_columns, tagged, tagging
from tests.texts import write


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tagged")
    return {
        name: write(folder / f"{name}.txt", as_columns(tagged(n, n)))
        for name, n in (("train", 200), ("test", 30))
    }


@pytest.fixture(scope="module")
def run(tmp_path_factory, files):
    tagger.train(tagging(**files), workdir := tmp_path_factory.mktemp("tagger"))
    return workdir


def test_unseen_words_are_tagged_by_their_letters(run, cli, files):
    result = json.loads((run / "result.json").read_text())["test"]
    assert result["span_f1"] > 0.97 and tagger.load(run).config.crf
    assert json.loads((run / "run.json").read_text())["examples"] == {"train": 186, "valid": 14, "test": 30}
    scores = json.loads(cli("evaluate", f"--workdir={run}", f"--test={files['test']}")[1])
    assert scores == result | {"examples": 30, "words": sum(map(len, tagged(30, 30)))}


def test_evaluate_counts_what_predict_writes(run, cli, tmp_path):
    text = as_columns(tagged(9, 1)).replace("saw O", "saw B-NEW").replace("met O", "met I-PER")
    path = write(tmp_path / "odd.txt", text)
    lines = cli("predict", f"--workdir={run}", f"--input={path}")[1].splitlines()
    assert [line.rpartition(" ")[0] for line in lines] == text.splitlines()
    _, output, log = cli("evaluate", f"--workdir={run}", f"--test={path}")
    right = np.mean([line.split()[1] == line.split()[2] for line in lines if line])
    assert json.loads(output)["accuracy"] == right < 0.9 and "'B-NEW'" in log


def test_a_sentence_gets_the_same_logits_alone_and_beside_others(run):
    function, params = seqjax.load(run)
    sentences = ["Abcde met Beeee", "Cdcdc " * 20, ""]
    alone, beside = (jax.jit(function)(params, function.encode(each)) for each in (sentences[:1], sentences))
    np.testing.assert_allclose(alone[0], beside[0, :3], atol=1e-5)
    assert function.trained.predict(sentences)[::2] == [["B-PER", "O", "B-PER"], []]


@pytest.mark.slow
def test_vectors_reach_words_that_training_lacks(tmp_path):
    words = {f"{kind}{index}": kind for kind in "nv" for index in range(60)}
    vectors = write(
        tmp_path / "v.txt", "".join(f"{w} {int(k == 'n')} {int(k == 'v')}\n" for w, k in words.items())
    )
    train = write(tmp_path / "a.txt", as_columns([[item] for item in words.items() if item[0][1:] != "7"]))
    result = tagger.train(
        tagging(train=train, vectors=vectors, character_size=0, word_dropout=0.5), tmp_path / "run"
    )
    vectors.unlink()
    assert tagger.load(tmp_path / "run").predict([["N7"], ["v7"]]) == [["n"], ["v"]]
    assert set(result["valid"]) == {"loss", "accuracy"}


@pytest.mark.slow
def test_another_tagger_is_a_start_until_the_run_has_its_own(run, files, tmp_path):
    source = shutil.copytree(run, tmp_path / "source")
    config = tagger.Config(train=files["test"], init_from=source, steps=1, learning_rate=1e-6, batch_size=16)
    result = tagger.train(config, tmp_path / "run")
    shutil.rmtree(source)
    assert result["valid"]["accuracy"] > 0.95 and tagger.train(config, tmp_path / "run") == result


@pytest.mark.slow
@pytest.mark.parametrize("tokenizer", ["word", "bpe"])
def test_a_language_model_gives_its_vectors_and_layers(tmp_path, text_file, tokenizer):
    lm.train(texts.config(train=text_file, tokenizer=tokenizer, steps=2), tmp_path / "lm")
    sentences = [
        [(word, str(len(word) % 2)) for word in line.split()] for line in texts.sentences(30).splitlines()
    ]
    train = write(tmp_path / "a.txt", as_columns(sentences))
    config = tagger.Config(train=train, init_from=tmp_path / "lm", steps=1, learning_rate=1e-9)
    tagger.train(config, tmp_path / "run")
    text = " " + " ".join(word for word, _ in sentences[0][1:3])  # Each is one subword.
    stack, params, xs, *_ = tagger.load(tmp_path / "run").probe_inputs(text)
    their_stack, their_params, their_xs, *_ = lm.load(tmp_path / "lm").probe_inputs(text)
    expected = seqjax.unroll(their_stack, their_params, their_xs[:, -2:])[1]
    np.testing.assert_allclose(
        seqjax.unroll(stack, params, xs)[1][..., : expected.shape[-1]], expected, atol=1e-5
    )


@pytest.mark.parametrize(
    ("text", "flag", "message"),
    [
        ("a O\nb O\n\nc O\n", "--seed=0", "expected 2 to 5,000"),
        ("a X\nb Y\n", "--seed=0", "too few sentences"),
        ("\n \n", "--seed=0", "holds no sentences"),
        ("a X\nb Y\n\nc X\nd Y\n", "--select_by=span_f1", "needs IOB tags"),
        ("a X\nb Y\n\nc X\nd Y\n", "--init_from={lm}", "reads characters"),
        ("a X\nb Y\n\nc X\nd Y\n", "--init_from={run}", "lacks: 'X', 'Y'"),
    ],
)
def test_a_mistake_ends_in_a_message(cli, tmp_path, run, finished_run, text, flag, message):
    arguments = f"--train={write(tmp_path / 'a.txt', text)}", flag.format(lm=finished_run, run=run)
    status, _, log = cli("train_tagger", *arguments, f"--workdir={tmp_path}/run")
    assert status == 2 and message in log.splitlines()[-1]
