import json

import numpy as np
import pytest
from scipy.spatial.distance import cosine
from sklearn.decomposition import PCA

from seqjax.analysis import VectorSpace
from seqjax.analysis.plot import principal_components
from tests.data.test_labelled_sets import local
from tests.texts import write

WORDS = "man 1 0 0\nwoman 0 1 0\nKing 5 0 5\nqueen 0 1 1\n$\\oops$ 1 1 -1\n好 0 0 0\n"


@pytest.fixture
def analyze(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "v.txt", WORDS)
    return lambda *arguments: cli("analyze", "--vectors=v.txt", *arguments)


def test_neighbours_are_the_nearest_by_cosine():
    vectors = np.random.default_rng(0).normal(size=(30, 5))
    cosines = {str(index): 1 - cosine(vectors[0], vectors[index]) for index in range(1, 30)}
    found = VectorSpace(list(map(str, range(30))), vectors).neighbours("0", 4)
    assert list(found) == sorted(cosines, key=cosines.get, reverse=True)[:4]
    assert found == pytest.approx({word: cosines[word] for word in found}, abs=1e-6)


def test_analogies_leave_out_the_words_asked_and_those_without_vectors(analyze, tmp_path):
    write(
        tmp_path / "q.txt",
        ": royal\nMan king woman queen\nman king queen woman\n\n: rare\nman king boy prince\n",
    )
    status, output, _ = analyze("--analogy=man,king,woman", "--analogies=q.txt", "--plot=a.png")
    results = json.loads(output)
    assert status == 0 and list(results["analogy"]) == ["queen", "$\\oops$", "好"]
    assert results["analogies"]["sections"] == {
        "royal": {"accuracy": 1.0, "covered": 2, "questions": 2},
        "rare": {"accuracy": None, "covered": 0, "questions": 1},
    }
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    write(tmp_path / "q.txt", "man king woman queen\nman king woman man\n")
    assert json.loads(analyze("--analogies=q.txt")[1])["analogies"]["accuracy"] == 0.5


def test_the_plane_is_that_of_the_principal_components():
    vectors, oracle = np.random.default_rng(0).normal(3, [1, 2, 3, 4], (20, 4)), PCA(2)
    points, shares = principal_components(vectors)
    np.testing.assert_allclose(np.abs(points), np.abs(oracle.fit_transform(vectors)))
    np.testing.assert_allclose(shares, oracle.explained_variance_ratio_)


@pytest.mark.slow
def test_runs_of_both_tasks_have_neighbours(cli, classifier_run, finished_run):
    output = cli("analyze", f"--workdir={classifier_run}", "--neighbours=spy", "--count=1")[1]
    assert list(json.loads(output)["neighbours"]["spy"]) == ["agent"]
    assert (
        len(json.loads(cli("analyze", f"--workdir={finished_run}", "--neighbours=e")[1])["neighbours"]["e"])
        == 10
    )


@pytest.mark.slow
def test_glove_knows_the_capital_of_china():
    space = VectorSpace.from_file(local("glove/glove.6B.50d.top30k.txt"))
    assert list(space.analogy("australia", "canberra", "china", 1)) == ["beijing"]
    scores = space.score_analogies(local("analogies/questions-words.txt"))
    assert (scores["questions"], scores["covered"], len(scores["sections"])) == (19544, 14877, 14)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give one or more of"),
        (["--neighbours=quen"], "no vector for 'quen'. Similar spellings: 'queen'"),
        (["--analogy=man,king"], "expected three words"),
        (["--analogies=empty.txt"], "holds no questions"),
        (["--analogies=three.txt"], "three.txt, line 1: expected four words"),
        (["--plot=v.txt"], "should end in .png"),
        (["--plot=a.png", "--words=man,MAN"], "a plot takes 2 to"),
    ],
    ids=str,
)
def test_mistakes(analyze, tmp_path, arguments, message):
    write(tmp_path / "empty.txt", "")
    write(tmp_path / "three.txt", "a b c\n")
    status, _, log = analyze(*arguments)
    assert status == 2 and message in log
