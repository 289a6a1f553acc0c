import json
import shutil
import signal

import jax
import numpy as np
import pytest
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

from seqjax.data.batching import MAX_BUCKETS
from seqjax.errors import Diverged, Interrupted, UsageError
from seqjax.models.heads import fit_blend
from seqjax.tasks import classifier
from seqjax.tasks.classifier import scoring
from seqjax.training.checkpoints import Checkpoints
from tests.labelled import as_csv, config, rows
from tests.texts import logged, write

LINEAR = {"model": "linear", "dropout": 0, "word_dropout": 0, "learning_rate": 0.1}


def outcome(workdir):
    weights = [leaf.tobytes() for leaf in jax.tree.leaves(classifier.load(workdir).params)]
    return (workdir / "result.json").read_text(), logged(workdir), weights


def read_json(path):
    return json.loads(path.read_text())


@pytest.mark.slow
def test_a_moved_run_predicts_and_reports(classifier_run, tmp_path):
    moved = shutil.copytree(classifier_run, tmp_path / "moved")
    model, (texts, labels) = classifier.load(moved), zip(*rows(30, seed=1), strict=True)
    assert model.labels == ("007", "=sum", "NA") and model.predict(texts).labels == list(labels)
    assert read_json(moved / "run.json")["examples"] == {"train": 106, "valid": 14}
    assert read_json(moved / "result.json")["valid"]["accuracy"] == 1
    assert (moved / "classes_valid.txt").read_text().split()[-4:] == ["accuracy", "14", "1.0000", "0.2143"]
    assert (moved / "confusion_valid.png").read_bytes().startswith(b"\x89PNG")


def test_a_rows_prediction_does_not_depend_on_its_batch(classifier_run):
    model, texts = (
        classifier.load(classifier_run),
        ["", "unheard of", *(t for t, _ in rows(300, 1, longest=30))],
    )
    together = model.predict(texts).probabilities
    np.testing.assert_allclose(together.sum(axis=1), 1)
    np.testing.assert_allclose(model.predict(texts[::-1]).probabilities[::-1], together, atol=1e-6)
    alone = np.concatenate([model.predict([text]).probabilities for text in texts[:12]])
    np.testing.assert_allclose(alone, together[:12], atol=1e-6)


def test_metrics_are_scikit_learns(classifier_run, tmp_path):
    texts = [text for text, _ in rows(2500, seed=1)]
    truth = np.random.default_rng(0).choice(["007", "NA"], 2500, p=[0.8, 0.2])
    model = classifier.load(classifier_run)
    labels, probabilities, _ = model.predict(texts)
    assert model.evaluate(
        write(tmp_path / "test.csv", as_csv(zip(texts, truth, strict=True)))
    ) == pytest.approx(
        {
            "loss": metrics.log_loss(truth, probabilities, labels=model.labels),
            "accuracy": metrics.accuracy_score(truth, labels),
            "macro_f1": metrics.f1_score(truth, labels, average="macro"),
            "majority_accuracy": np.mean(truth == "007"),
            "examples": 2500,
            "cut_examples": 0,
        }
    )


def test_the_loss_is_the_same_to_the_last_bit_in_any_order_and_batches():
    rng = np.random.default_rng(0)
    probabilities, labels = rng.dirichlet(np.ones(3), 1000), rng.integers(3, size=1000)
    weights, losses = np.float32([0.3, 1, 2]), set()
    for batches in range(1, 21):
        scores = scoring.Scores(("a", "b", "c"), np.ones(3))
        for batch in np.array_split(rng.permutation(1000), batches):
            scores.add(np.log(probabilities)[batch], labels[batch])
        losses.add(scores.loss(weights))
    assert list(losses) == [
        pytest.approx(metrics.log_loss(labels, probabilities, sample_weight=weights[labels]))
    ]


def test_the_blend_is_a_logistic_regression_on_the_heads():
    rng = np.random.default_rng(0)
    margins = rng.normal(size=(20_000, 2))
    labels = (rng.logistic(size=20_000) < margins @ [2, 0.3]).astype(int)
    blend = fit_blend(np.stack([0 * margins, margins], axis=-1), labels, np.ones(20_000))
    oracle = LogisticRegression(C=1e6, fit_intercept=False).fit(margins, labels)
    np.testing.assert_allclose(blend, oracle.coef_[0], atol=0.01)


def interrupt_at(monkeypatch, step):
    batch = classifier.Task.batch
    monkeypatch.setattr(
        classifier.Task,
        "batch",
        lambda *args: (args[1] == step and signal.raise_signal(signal.SIGTERM)) or batch(*args),
    )


@pytest.mark.slow
def test_a_resumed_run_equals_an_uninterrupted_one(classifier_run, table_file, tmp_path, monkeypatch):
    interrupt_at(monkeypatch, 22)
    with pytest.raises(Interrupted, match="Saved step 23"):
        classifier.train(config(train=table_file), tmp_path / "run")
    resaved = write(tmp_path / "a.csv", "Title\n" + as_csv(rows(120), ("Words", "Class"), delimiter=";"))
    classifier.train(config(train=resaved, text_column="words"), tmp_path / "run")
    assert outcome(tmp_path / "run") == outcome(classifier_run)
    with pytest.raises(UsageError, match=r"--train data.*differs"):
        classifier.train(config(train=write(tmp_path / "b.csv", as_csv(rows(120, seed=1)))), tmp_path / "run")


@pytest.mark.slow
def test_early_stopping_survives_a_resume(table_file, tmp_path, monkeypatch):
    # The labels contradict training's, so validation soon stops improving.
    contrary = write(tmp_path / "valid.csv", as_csv([("spy", "NA"), ("tea", "007"), ("null", "=sum")]))
    settings = config(
        train=table_file, valid=contrary, patience=3, eval_every=5, checkpoint_every=50, **LINEAR
    )
    best = classifier.train(settings, tmp_path / "whole")["step"]
    assert (
        logged(tmp_path / "whole")[-1]["step"]
        == Checkpoints(tmp_path / "whole").latest().step
        == best + 15
        < 60
    )
    interrupt_at(monkeypatch, best + 6)
    with pytest.raises(Interrupted):
        classifier.train(settings, tmp_path / "parts")
    classifier.train(settings, tmp_path / "parts")
    (tmp_path / "parts/result.json").unlink()  # As after a kill during the final scoring.
    classifier.train(settings, tmp_path / "parts")
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")


@pytest.mark.slow
def test_rows_of_every_length_cost_few_compiles_and_long_ones_are_cut(tmp_path, caplog):
    made = rows(1500, longest=120)
    settings = config(train=write(tmp_path / "a.csv", as_csv(made)), max_length=100, steps=80, **LINEAR)
    with jax.log_compiles():
        classifier.train(settings, tmp_path / "run")
    assert 2 <= caplog.text.count("Compiling jit(train_step)") <= MAX_BUCKETS
    assert 1 <= caplog.text.count("Compiling jit(_apply)") <= 4
    longer = sum(len(text.replace(",", " ,").split()) > 100 for text, _ in made)
    assert sum(read_json(tmp_path / "run/run.json")["cut_examples"].values()) == longer > 0


@pytest.mark.slow
def test_class_weights_move_the_answer_to_an_even_case(tmp_path):
    table = write(tmp_path / "a.csv", as_csv([("same words", "common")] * 90 + [("same words", "rare")] * 10))
    for weights, expected in (((), 0.1), (("balanced",), 0.5), (("balanced", "rare=4"), 0.8)):
        run = tmp_path / f"run{len(weights)}"
        settings = {"class_weights": weights, "label_smoothing": 0, "batch_size": 100, "eval_every": 60}
        classifier.train(config(train=table, valid=table, **LINEAR | settings), run)
        assert classifier.load(run).predict(["same words"]).probabilities[0, 1] == pytest.approx(
            expected, abs=0.05
        )


@pytest.mark.slow
def test_a_recurrent_model_learns_order_from_numeric_sequences(tmp_path):
    rng = np.random.default_rng(0)
    x, lengths = rng.normal(1000, 50, (400, 6, 2)), rng.integers(2, 7, 400)
    rises = x[np.arange(400), lengths - 1, 0] > x[:, 0, 0]
    x[np.arange(6) >= lengths[:, None]] = np.nan
    np.savez(tmp_path / "a.npz", x=x, lengths=lengths, y=np.where(rises, "up", "down"))
    settings = config(train=tmp_path / "a.npz", cell="gru", pooling="last", steps=300, batch_size=32)
    assert classifier.train(settings, tmp_path / "run")["valid"]["accuracy"] > 0.9
    model = classifier.load(tmp_path / "run")
    assert model.predict([[[950, 1000], [1050, 1000]], [[1050, 1000], [950, 1000]]]).labels == ["up", "down"]
    with pytest.raises(UsageError, match=r"holds text, and the model takes numeric sequences \[N, T, 2\]"):
        model.predict(["text"])


@pytest.mark.slow
def test_further_columns_are_used_and_scaled_on_the_training_split(tmp_path):
    def table(name, made):
        return write(tmp_path / name, as_csv(made, ("text", "price", "shop", "label")))

    cases = [(price, shop) for price in (1e6, 3e6) for shop in ("007", "7")]
    made = [("", price, shop, "xor" if (price > 2e6) != (shop == "7") else "not") for price, shop in cases]
    columns = {
        "numeric_columns": "price",
        "category_columns": "shop",
        "model": "mlp",
        "dropout": 0,
        "steps": 150,
    }
    odd = [("new words", "", "unheard of", "xor"), ("", 9e9, "7", "not")]
    settings = config(
        train=table("a.csv", made * 4), valid=table("b.csv", made), test=table("c.csv", odd), **columns
    )
    result = classifier.train(settings, tmp_path / "run")
    assert result["valid"]["accuracy"] == 1 and np.isfinite(result["test"]["loss"])
    scale = classifier.load(tmp_path / "run").preprocessor.number_scale
    assert (scale.mean, scale.std) == (2e6, 1e6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"tokenizer": "char", "one_hot": True, "cell": "elman", "num_layers": 2, "bidirectional": False},
        {"tokenizer": "bpe", "model": "mlp", "pooling": "concat", "activation": "tanh"},
        {"tokenizer": "kmer", "model": "linear", "one_hot": True, "pooling": "max", "select_by": "macro_f1"},
    ],
    ids=lambda settings: settings["tokenizer"],
)
def test_other_inputs_and_models_learn_and_load(table_file, tmp_path, settings):
    test = write(tmp_path / "test.csv", as_csv(rows(30, seed=1)))
    more = {"train": table_file, "test": test, "steps": 200, "ngrams": 0, "dropout": 0, "batch_size": 64}
    result = classifier.train(config(**more | settings), tmp_path / "run")
    assert result["test"]["accuracy"] > 0.75
    assert result["test"].items() <= classifier.load(tmp_path / "run").evaluate(test).items()


@pytest.mark.slow
def test_a_run_can_start_from_another(classifier_run, tmp_path):
    source, other = (
        shutil.copytree(classifier_run, tmp_path / "source"),
        write(tmp_path / "a.csv", as_csv(rows(30, 2))),
    )
    settings = config(train=other, valid=other, init_from=source, learning_rate=1e-9, steps=1, adversarial=0)
    result = classifier.train(settings, tmp_path / "run")
    assert result["valid"]["accuracy"] == 1
    with pytest.raises(UsageError, match="To match it, give --hidden_size=8"):
        classifier.train(config(train=other, init_from=source, hidden_size=4), tmp_path / "second")
    shutil.rmtree(source)
    assert classifier.train(settings, tmp_path / "run") == result


@pytest.mark.slow
def test_divergence_is_reported(table_file, tmp_path):
    settings = config(train=table_file, model="mlp", optimizer="sgd", learning_rate=1e30, clip_norm=0)
    with pytest.raises(Diverged, match="not finite"):
        classifier.train(settings, tmp_path)


def test_only_random_weights_are_validated_on_a_sample(tmp_path, monkeypatch):
    monkeypatch.setattr("seqjax.tasks.classifier.task._MAX_BLEND_ROWS", 10)
    scored, add = [], scoring.Scores.add
    monkeypatch.setattr(scoring.Scores, "add", lambda *given: (scored.extend(given[2]), add(*given)))
    files = {"train": rows(30), "valid": [(f"{text} {i}", y) for i, (text, y) in enumerate(rows(100, 1))]}
    paths = {name: write(tmp_path / f"{name}.csv", as_csv(each)) for name, each in files.items()}
    counts = []
    classifier.train(
        config(**paths, **LINEAR, steps=30), tmp_path / "run", on_log=lambda _: counts.append(len(scored))
    )
    assert [counts[0], counts[-1], len(scored)] == [10, 10 + 100, 10 + 100 + 100]
