import csv
import io
import json
import shutil

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn import metrics
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LinearRegression, Ridge

import seqjax
from seqjax.data import classes
from seqjax.data.io.row_settings import RowSettings
from seqjax.data.label_scale import LabelScale
from seqjax.data.labelled import read_labelled
from seqjax.errors import Interrupted, UsageError
from seqjax.models.heads import fit_blend
from seqjax.tasks import classifier, lm
from seqjax.tasks.classifier.scoring import RegressionScores
from seqjax.training.run_directory import RunDirectory
from tests.labelled import as_csv, config, flags
from tests.tasks.classifier.test_training import LINEAR, interrupt_at, outcome
from tests.texts import config as lm_config
from tests.texts import write

WORTH = {"gold": 30, "silver": 10, "rust": -20, "old": 0, "big": 0, "the": 0, "red": 0}


def priced(count, seed=0):
    rng = np.random.default_rng(seed)
    made = [rng.choice(list(WORTH), 5) for _ in range(count)]
    return [(" ".join(words), sum(map(WORTH.get, words)) - 15 + rng.normal()) for words in made]


def labels_of(tmp_path, content, name="a.csv", **settings):
    path = str(write(tmp_path / name, content))
    return read_labelled(path, RowSettings(regression=True, **settings))[0].answers()


def prepared(tmp_path, labels, **settings):
    made = [(f"row {index}", label) for index, label in enumerate(labels)]
    task = classifier.Task(config=config(**settings), in_memory={"train": made})
    return task.prepare(RunDirectory(tmp_path / "unused"))


def scored(predictions, labels, scale):
    (scores := RegressionScores(scale)).add(predictions, labels)
    return scores.metrics() | scores.baseline()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("regression")
    write(folder / "train.csv", as_csv(priced(300)))
    write(folder / "test.csv", as_csv(priced(50, 1)))
    classifier.train(settings_of(folder / "run"), folder / "run")
    return folder / "run"


def settings_of(run):
    files = {name: run.parent / f"{name}.csv" for name in ("train", "test")}
    return config(**files, **LINEAR, regression=True, select_by="r2")


@pytest.mark.parametrize("unit", [1, 1e140, 1e-200])
def test_the_metrics_are_scikit_learns_on_any_scale(unit):
    rng = np.random.default_rng(0)
    trained, labels = rng.normal(5, 3, (2, 200))
    predictions, mean = labels + rng.normal(1, 2, 200), np.full(200, trained.mean())
    expected = {"pearson": stats.pearsonr(labels, predictions)[0]}
    for prefix, answers in (("", predictions), ("baseline_", mean)):
        expected |= {
            f"{prefix}mse": metrics.mean_squared_error(labels, answers) * unit**2,
            f"{prefix}rmse": metrics.root_mean_squared_error(labels, answers) * unit,
            f"{prefix}mae": metrics.mean_absolute_error(labels, answers) * unit,
            f"{prefix}r2": metrics.r2_score(labels, answers),
        }
    expected["loss"] = metrics.mean_squared_error(labels, predictions) / trained.var()
    scale = LabelScale.fit(trained * unit, "")
    found = scored(predictions * unit, labels * unit, scale)
    assert found == pytest.approx(expected, rel=1e-9, abs=0)
    assert found == scored(predictions[::-1] * unit, labels[::-1] * unit, scale)


def test_constant_labels_and_answers_give_finite_metrics():
    scale, same, varied = LabelScale(0, 1, 0, 1), np.full(3, 0.1), np.array([1.0, 2, 4])
    for predictions, labels in ((same, varied), (same + 1, same * 0), (same, same)):
        found = scored(predictions, labels, scale)
        assert found["r2"] == pytest.approx(metrics.r2_score(labels, predictions)) and found["pearson"] == 0


def test_the_blend_is_a_linear_regression_on_the_heads():
    rng = np.random.default_rng(0)
    heads = rng.normal(size=(20_000, 2))
    labels = heads @ [0.9, 0.2] + rng.normal(size=20_000)
    oracle = LinearRegression(fit_intercept=False).fit(heads, labels).coef_
    np.testing.assert_allclose(fit_blend(heads[..., None], labels, np.ones(20_000)), oracle, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "content", "settings"),
    [
        ("a.csv", "text,label\na,3.142\nb,-0.5\nc,1e3\n", {}),
        ("a.csv", "text;label\na;3,142\nb;-0,5\nc;1.000\n", {}),
        ("a.csv", "3.142,a\n-0.5,a\n1000,b\n", {"header": False}),
        ("a.txt", "3.142 a b\n-0.5 c d\n1000 e f\n", {}),
        ("a.jsonl", "".join(f'{{"text": "a", "label": {y}}}\n' for y in (3.142, -0.5, 1000)), {}),
        ("a.ts", "@targetLabel true\n@data\n1,2:3.142\n3,4:-0.5\n5,6:1000\n", {"decimal": ","}),
    ],
    ids=range(6),
)
def test_labels_are_read_as_numbers(tmp_path, name, content, settings):
    assert labels_of(tmp_path, content, name, **settings) == [3.142, -0.5, 1000]


def test_numbers_in_memory_ignore_the_decimal_mark_of_files():
    rows, _ = read_labelled((["a", "b", "c"], [3.142, 998, 1.002]), RowSettings(regression=True, decimal=","))
    assert rows.answers() == [3.142, 998, 1.002]


@pytest.mark.parametrize("cell", ["high", "NA", "", "inf", "1e200", "1,234"])
def test_a_label_that_is_no_number_is_named(tmp_path, cell):
    with pytest.raises(UsageError, match=r"a.csv, line 3: ('label' is|the row has no label)"):
        labels_of(tmp_path, f"text\tlabel\na\t1\nb\t{cell}\n")


@pytest.mark.parametrize(
    ("labels", "settings", "message"),
    [
        (np.arange(30) / 7, {}, "30 different labels in 30 rows, and they are fractional.*--regression"),
        ([f"{n % 20},25" for n in range(30)], {}, "fractional numbers.*--regression"),
        (range(30), {}, "a different label in every row.*--regression"),
        ([f"id{n}" for n in range(30)], {}, "a different label in every row.*--format$"),
        ([0.1] * 30, {"regression": True}, "has the label 0.1, so there is nothing to learn"),
        (range(30), {"regression": True, "select_by": "accuracy"}, "is not for --regression"),
        ([0, 1] * 15, {"select_by": "r2"}, "--select_by=r2 needs --regression"),
    ],
    ids=range(7),
)
def test_labels_that_do_not_suit_are_refused(tmp_path, labels, settings, message):
    with pytest.raises(UsageError, match=message):
        prepared(tmp_path, labels, **settings)


def test_repeated_fractions_are_classes(tmp_path, caplog):
    assert len(prepared(tmp_path, [n % 10 / 2 + 0.5 for n in range(60)]).preprocessor.labels) == 10
    assert "--regression" not in caplog.text
    assert len(prepared(tmp_path, [n % 40 / 8 for n in range(200)]).preprocessor.labels) == 40
    assert "--regression" in caplog.text


def test_flags_for_classes_are_said_to_be_ignored(tmp_path, caplog):
    task = prepared(tmp_path, range(30), regression=True, class_weights="balanced", label_smoothing=0.3)
    assert "Ignored with --regression: --class_weights=balanced --label_smoothing=0.3" in caplog.text
    assert not (task.config.class_weights or task.weighs_validation)


@pytest.mark.slow
def test_a_run_that_took_fractions_for_classes_still_resumes(tmp_path, monkeypatch):
    table = write(tmp_path / "a.csv", as_csv((f"row {n}", n % 20 / 7) for n in range(30)))
    settings = config(train=table, valid=table, **LINEAR)
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(classes, "_FEW_FRACTIONS", 99)
        interrupt_at(patch, 22)
        classifier.train(settings, tmp_path / "run")
    assert "accuracy" in classifier.train(settings, tmp_path / "run")["valid"]
    with pytest.raises(UsageError, match="--regression"):
        classifier.train(settings, tmp_path / "other")


@pytest.mark.slow
def test_every_use_of_a_run_gives_the_labels_units(run, cli, tmp_path):
    (texts, labels), test = zip(*priced(50, 1), strict=True), run.parent / "test.csv"
    predictions = classifier.load(run).predict(texts).labels
    scores = json.loads(cli("evaluate", f"--workdir={run}", f"--test={test}")[1])
    assert scores["mae"] == pytest.approx(metrics.mean_absolute_error(labels, predictions))
    assert scores["r2"] > 0.98 and scores["baseline_r2"] <= 0
    assert json.loads((run / "result.json").read_text())["test"].items() <= scores.items()

    arguments = "predict", f"--workdir={run}", f"--input={test}", "--keep_columns=text"
    header, *written = csv.reader(io.StringIO(cli(*arguments)[1]))
    numbers = [float(row[0]) for row in written]
    assert header == ["label", "text"] and numbers == pytest.approx(predictions, abs=1e-4)
    objects = [json.loads(line) for line in cli(*arguments, "--output_format=jsonl")[1].splitlines()]
    assert [row.pop("label") for row in objects] == pytest.approx(predictions, abs=1e-4)
    assert objects == [{"input": {"text": text}} for text in texts]
    function, params = seqjax.load(run)
    np.testing.assert_allclose(jax.jit(function)(params, function.encode(texts)), predictions, atol=1e-3)
    status, _, log = cli("evaluate", f"--workdir={run}", f"--test={test}", f"--confusion={tmp_path}/a.png")
    assert status == 2 and "--confusion is for classes" in log


@pytest.mark.slow
def test_a_resumed_run_equals_an_uninterrupted_one(run, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        interrupt_at(patch, 22)
        classifier.train(settings_of(run), tmp_path)
    classifier.train(settings_of(run), tmp_path)
    assert outcome(tmp_path) == outcome(run)


@pytest.mark.slow
@pytest.mark.parametrize(("unit", "offset"), [(1e140, 0), (1e-200, 0), (1, 1e12)])
def test_the_labels_units_do_not_change_what_is_learned(run, tmp_path, unit, offset):
    made = [(text, label * unit + offset) for text, label in priced(300)]
    settings = config(**LINEAR, regression=True, select_by="mse")
    classifier.train(settings, tmp_path, data={"train": made})
    texts = [text for text, _ in priced(20, 2)]
    found, expected = (np.array(classifier.load(each).predict(texts).labels) for each in (tmp_path, run))
    np.testing.assert_allclose((found - offset) / unit, expected, atol=0.05)


@pytest.mark.slow
def test_fine_tuning_keeps_the_models_units_unless_the_labels_have_others(run, tmp_path):
    source, texts = (
        shutil.copytree(run, tmp_path / "source"),
        ["gold gold old the red", "rust big old the red"],
    )
    expected = np.array(classifier.load(source).predict(texts).labels)
    settings, dear = (
        config(init_from=source, steps=1, learning_rate=1e-9),
        [r for r in priced(99, 2) if r[1] > 0],
    )
    result = classifier.train(settings, tmp_path / "a", data={"train": dear})
    assert classifier.load(tmp_path / "a").predict(texts).labels == pytest.approx(expected, 1e-4)
    data = {"train": [(text, label * 1e6) for text, label in priced(300)]}
    assert classifier.train(settings, tmp_path / "b", data=data)["valid"]["r2"] > 0.98
    shutil.rmtree(source)
    (tmp_path / "a/result.json").unlink()
    assert classifier.train(settings, tmp_path / "a", data={"train": dear}) == result


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [{"model": "linear", "ngrams": 1}, {"model": "mlp", "one_hot": True}, {"init_from": True}],
    ids=str,
)
def test_texts_are_learned_about_as_well_as_by_ridge_regression(settings, tmp_path):
    (texts, labels), (others, truth) = (zip(*priced(n, n), strict=True) for n in (600, 100))
    if "init_from" in settings:
        book = write(tmp_path / "a.txt", "\n".join(texts))
        lm.train(
            lm_config(train=book, steps=1, tokenizer="word", hidden_size=64, embedding_size=64),
            tmp_path / "lm",
        )
        settings = {"init_from": tmp_path / "lm"}
    given = classifier.Config(**settings, regression=True, steps=400, eval_every=100)
    result = classifier.train(
        given, tmp_path / "run", data={"train": (texts, labels), "test": (others, truth)}
    )
    tfidf = TfidfVectorizer().fit(texts)
    ridge = Ridge().fit(tfidf.transform(texts), labels).score(tfidf.transform(others), truth)
    assert result["test"]["r2"] > ridge - 0.05


@pytest.mark.slow
def test_numeric_sequences_and_further_columns_are_learned_and_inherited(tmp_path):
    rng = np.random.default_rng(0)
    x, size = rng.normal(size=(500, 4, 2)), rng.normal(50, 10, 500)
    frame = pd.DataFrame({"x": list(x), "size": size, "label": 10 * x[:, -1, 0] + size})
    settings = config(regression=True, numeric_columns="size", cell="gru", steps=300, batch_size=32)
    assert classifier.train(settings, tmp_path / "a", data={"train": frame})["valid"]["r2"] > 0.95
    tuned = config(init_from=tmp_path / "a", steps=1, learning_rate=1e-9)
    classifier.train(tuned, tmp_path / "b", data={"train": frame})
    found = classifier.load(tmp_path / "b").predict(frame.drop(columns="label")).labels
    assert metrics.r2_score(frame["label"], found) > 0.95


@pytest.mark.slow
def test_a_linear_model_reaches_a_sum_of_many_steps_by_default(tmp_path):
    x = np.random.default_rng(0).normal(size=(400, 30, 2))
    settings = classifier.Config(regression=True, model="linear")
    assert classifier.train(settings, tmp_path, data={"train": (x, x[..., 0].sum(1))})["valid"]["r2"] > 0.98


@pytest.mark.slow
def test_a_sweep_takes_the_highest_r2_and_is_reported(run, cli, tmp_path):
    given = flags(train=run.parent / "train.csv", model="linear", select_by="r2")
    given = [flag for flag in given if not flag.startswith("--learning_rate")]
    arguments = "--regression", "--vary_learning_rate=0.000001,0.1", f"--workdir={tmp_path}"
    status, _, log = cli("sweep", "train_classifier", *given, *arguments)
    assert status == 0, log
    best, worst = csv.DictReader(io.StringIO(cli("report", str(tmp_path), "--output_format=csv")[1]))
    assert float(best["valid_r2"]) > 0.8 > float(worst["valid_r2"]) and "valid_rmse" in best
