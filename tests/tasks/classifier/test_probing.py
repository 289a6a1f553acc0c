import numpy as np
import pytest

from seqjax.errors import UsageError
from seqjax.tasks import classifier
from tests.labelled import as_csv, config, rows
from tests.texts import write


def untrained(tmp_path, **settings):
    classifier.train(config(steps=1, eval_every=1, adversarial=0, **settings), tmp_path / "run")
    return classifier.load(tmp_path / "run")


@pytest.mark.slow
def test_numeric_layers_get_the_standardised_rows_of_a_file(tmp_path, cli):
    x, lengths = np.random.default_rng(0).normal(50, 9, (20, 6, 2)), np.array([5, 3, 6, 5] * 5)
    np.savez(path := tmp_path / "a.npz", x=x, y=np.arange(20) % 2, lengths=lengths, age=np.arange(20))
    model = untrained(tmp_path, train=path, valid=path, numeric_columns="age")
    steps = x[np.arange(6) < lengths[:, None]]
    expected = (x[lengths >= 5, :5] - steps.mean(0)) / steps.std(0)
    np.testing.assert_allclose(model.probe_inputs(None, str(path)).xs, expected, atol=1e-5)
    with pytest.raises(UsageError, match="--text holds text, and the model takes numeric sequences"):
        model.probe_inputs("words")
    pictures = f"--gates={tmp_path}/g.png", f"--gradient_flow={tmp_path}/f.png"
    status, _, log = cli("analyze", f"--workdir={model.run.path}", *pictures)
    assert status == 0 and "white noise" in log and (tmp_path / "g.png").exists()


@pytest.mark.slow
@pytest.mark.parametrize("one_hot", [False, True])
def test_layers_that_read_text_need_no_further_columns(tmp_path, cli, one_hot):
    made = [(text, label, len(text), "shop") for text, label in rows(40)]
    path = write(tmp_path / "a.csv", as_csv(made, ("text", "label", "price", "shop")))
    model = untrained(tmp_path, train=path, numeric_columns="price", category_columns="shop", one_hot=one_hot)
    probe = model.probe_inputs("the old spy")
    table = np.eye(model.model.table_size) if one_hot else model.params["embedding"]
    ids = model.preprocessor.table_rows[model.preprocessor.tokenizer.encode(["the old spy"])[0].values]
    assert probe.labels == ["the", "old", "spy"] and (probe.xs == table[ids][None]).all()
    assert model.probe_inputs(path.read_text(), str(path)).labels == made[0][0].replace(",", " ,").split()
    pictures = f"--gates={tmp_path}/g.png", f"--gradient_flow={tmp_path}/f.png"
    assert cli("analyze", f"--workdir={model.run.path}", "--text=the old spy", *pictures)[0] == 0
