import json
import shutil

import numpy as np
import pytest

import seqjax
from seqjax.errors import UsageError
from seqjax.tasks import classifier, lm
from tests import texts
from tests.arrays import assert_close


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "bidirectional"),
    [
        ({"tokenizer": "word", "num_layers": 2, "last_hidden_size": 8, "cell": "gru"}, True),
        ({"tokenizer": "bpe", "objective": "masked"}, True),
        ({"tokenizer": "char"}, False),
    ],
    ids=str,
)
def test_a_classifier_starts_with_the_language_models_states(settings, bidirectional, table_file, tmp_path):
    lm.train(texts.config(train=table_file, steps=1, **settings), tmp_path / "lm")
    options = {"steps": 1, "learning_rate": 1e-9, "adversarial": 0, "bidirectional": bidirectional}
    config = classifier.Config(train=table_file, init_from=tmp_path / "lm", **options)
    result = classifier.train(config, tmp_path / "run")
    source, trained = lm.load(tmp_path / "lm"), classifier.load(tmp_path / "run")

    line = table_file.read_text().splitlines()[1]
    ids = trained.preprocessor.tokenizer.encode([line])[0].values
    assert ids.tolist() == source.tokenizer.encode(line).tolist()
    _, ours = seqjax.unroll(
        trained.model.stack, trained.params["recurrent"]["weights"], trained.preprocessor.pretrained[ids]
    )
    _, theirs = source.model.bind({"params": source.params}).hidden_states(ids)
    assert np.abs(theirs).max() > 0.01
    assert_close(ours[:, : theirs.shape[1]], theirs)

    shutil.rmtree(tmp_path / "lm")
    (tmp_path / "run/result.json").unlink()
    assert classifier.train(config, tmp_path / "run") == result


@pytest.mark.slow
def test_a_model_without_recurrent_layers_takes_the_embedding(finished_run, table_file, cli, tmp_path):
    flags = f"--train={table_file}", f"--init_from={finished_run}", "--model=mlp", "--freeze_embeddings"
    assert cli("train_classifier", *flags, "--steps=1", f"--workdir={tmp_path}")[0] == 0
    ours, theirs = (
        json.loads(cli("analyze", f"--workdir={run}", "--neighbours=e")[1])["neighbours"]["e"]
        for run in (tmp_path, finished_run)
    )
    assert ours == pytest.approx(theirs, abs=1e-4)


def test_sizes_that_the_language_model_lacks_are_refused(finished_run, table_file, tmp_path):
    with pytest.raises(UsageError, match="To match it, give --hidden_size=16"):
        classifier.train(classifier.Config(train=table_file, init_from=finished_run, hidden_size=5), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "bidirectional"),
    [
        ({"cell": "lru", "num_layers": 2}, False),
        ({"cell": "gru", "block": True, "num_layers": 2, "hidden_size": 8, "last_hidden_size": 16}, False),
        ({"cell": "lru", "documents": "lines"}, True),
    ],
    ids=str,
)
def test_the_default_is_one_direction_if_the_layers_take_no_second(
    settings, bidirectional, table_file, tmp_path
):
    lm.train(texts.config(train=table_file, steps=1, **settings), tmp_path / "lm")
    config = classifier.Config(train=table_file, init_from=tmp_path / "lm", steps=1, adversarial=0)
    assert classifier.train(config, tmp_path / "run") == classifier.train(config, tmp_path / "run")
    assert classifier.load(tmp_path / "run").config.bidirectional == bidirectional
