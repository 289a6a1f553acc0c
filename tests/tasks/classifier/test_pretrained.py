import json

import jax.numpy as jnp
import numpy as np
import pytest
import tokenizers
from safetensors.numpy import save_file

from seqjax.data.io.vectors import read_vectors
from seqjax.data.text.token_table import read_token_table
from seqjax.errors import UsageError
from seqjax.tasks import classifier
from tests.labelled import as_csv, config
from tests.texts import write

VECTORS = {"good": [1, 0], "bad": [-1, 0], "superb": [1, 0.1], "awful": [-1, 0.1], "film": [0, 1]}
GLOVE = "".join(f"{word} {x} {y}\n" for word, (x, y) in VECTORS.items())


@pytest.fixture
def reviews(tmp_path):
    path = write(tmp_path / "reviews.csv", as_csv([("Good film", "pos"), ("bad film, yes", "neg")] * 20))
    return {"train": path, "valid": path}


@pytest.fixture
def hub_folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: i for i, w in enumerate([*VECTORS, "?"])}, "?")
    )
    tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.enable_padding(length=9)
    tokenizer.enable_truncation(1)
    tokenizer.save(str(folder / "tokenizer.json"))
    table = np.array([*VECTORS.values(), [0, 0.5], [9, 9]]).astype(jnp.bfloat16)
    others = {"position_embeddings.weight": np.ones((7, 2), np.float32)}
    save_file({"bert.embeddings.word_embeddings.weight": table, **others}, folder / "model.safetensors")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize("flag", ["vectors", "hub_model"])
def test_words_unseen_in_training_keep_their_vectors(tmp_path, reviews, hub_folder, flag, frozen):
    source = write(tmp_path / "glove.txt", GLOVE) if flag == "vectors" else hub_folder
    settings = config(**reviews, model="linear", freeze_embeddings=frozen, **{flag: source})
    classifier.train(settings, tmp_path / "run")
    source.rename(tmp_path / "gone")
    model = classifier.load(tmp_path / "run")
    assert model.predict(["film superb", "film awful"]).labels == ["pos", "neg"]
    vectors = dict(zip(*model.token_vectors(), strict=True))
    unit = vectors["superb"][0]
    np.testing.assert_allclose(vectors["awful"] / unit, VECTORS["awful"], atol=1e-3)
    assert np.allclose(vectors["good"] / unit, VECTORS["good"], atol=1e-3) == frozen


@pytest.mark.slow
@pytest.mark.parametrize(("flag", "frozen"), [("vectors", True), ("hub_model", False)])
def test_a_run_that_starts_from_another_takes_its_vectors(tmp_path, reviews, hub_folder, flag, frozen):
    source = write(tmp_path / "glove.txt", GLOVE) if flag == "vectors" else hub_folder
    shared = reviews | {"model": "linear", "freeze_embeddings": frozen}
    classifier.train(config(**shared, **{flag: source}), tmp_path / "first")
    source.rename(tmp_path / "gone")
    settings = config(**shared, init_from=tmp_path / "first", steps=1)
    result = classifier.train(settings, tmp_path / "second")
    assert classifier.load(tmp_path / "second").predict(["superb", "awful"]).labels == ["pos", "neg"]
    assert classifier.train(settings, tmp_path / "second") == result


@pytest.mark.slow
def test_a_resume_compares_the_vectors(tmp_path, reviews):
    settings = config(**reviews, model="linear", steps=1, vectors=write(tmp_path / "v.txt", GLOVE))
    classifier.train(settings, tmp_path / "run")
    write(tmp_path / "v.txt", GLOVE.replace("superb 1 0.1", "superb 1 0.2"))
    with pytest.raises(UsageError, match=r"--vectors data.*differs"):
        classifier.train(settings, tmp_path / "run")


@pytest.mark.parametrize(
    "content",
    [
        GLOVE,
        "5 2\n" + GLOVE.replace("\n", " \n"),
        ("\n" + GLOVE.replace(" ", "\t")).replace("\n", "\r\n").encode("utf-8-sig"),
    ],
    ids=["glove", "word2vec", "resaved"],
)
def test_vector_files(tmp_path, content):
    path = str(write(tmp_path / "v.txt", content))
    words, vectors = read_vectors(path)
    assert words == list(VECTORS) and vectors == pytest.approx(np.array(list(VECTORS.values())))
    assert read_vectors(path, limit=1, wanted={"film"})[0] == ["good", "film"]


def test_a_word_may_hold_spaces_or_be_one(tmp_path):
    path = write(tmp_path / "v.txt", GLOVE + ". . . 3 4\n\u00a0 5 6\n")
    assert read_vectors(str(path))[0] == [*VECTORS, ". . ."]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (GLOVE + "cut 1\n", "line 6: expected a word and 2 finite"),
        (GLOVE + "wide 1.5 2 3\n", "line 6: expected a word and 2 finite"),
        (GLOVE + "odd 1 nan\n", "line 6"),
        ("9 2\n" + GLOVE, "holds 5 vectors, and its first line says 9"),
        ("\n", "holds no vectors"),
    ],
    ids=range(5),
)
def test_a_faulty_vector_file_gets_a_message(tmp_path, content, message):
    with pytest.raises(UsageError, match=message):
        read_vectors(str(write(tmp_path / "v.txt", content)))


def test_a_folder_may_hold_shards_but_must_hold_safetensors(hub_folder):
    (hub_folder / "model.safetensors").rename(hub_folder / "part.safetensors")
    with pytest.raises(UsageError, match=r"has no model\.safetensors"):
        read_token_table(str(hub_folder), 9)
    shards = {"other": "absent", "bert.embeddings.word_embeddings.weight": "part.safetensors"}
    write(hub_folder / "model.safetensors.index.json", json.dumps({"weight_map": shards}))
    assert read_token_table(str(hub_folder), 9)[1].shape == (6, 2)


def test_a_real_model_by_name():
    try:
        tokenizer, table = read_token_table("sentence-transformers/all-MiniLM-L6-v2", 512)
    except UsageError as error:
        if "fetching it failed" not in str(error):
            raise
        pytest.skip(str(error))
    assert table.shape == (30522, 384)
    ids, _ = tokenizer.encode(["King queen carburettor", "word " * 300])
    king, queen, other = (row / np.linalg.norm(row) for row in table[ids.values[:3]])
    assert ids.lengths[1] == 300 and king @ queen > king @ other + 0.2
