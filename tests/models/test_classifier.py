import jax
import numpy as np
import pytest
from scipy.special import softmax

from seqjax import GRU, LSTM, Bidirectional, Stack, unroll
from seqjax.cells.lookup import Lookup
from seqjax.models.classifier import Classifier, Inputs

LENGTHS = np.array([5, 0, 1, 3], np.int32)
TOKENS = np.random.default_rng(0).integers(1, 7, (4, 5)).astype(np.int32)
BOTH_WAYS = Stack([Bidirectional(LSTM(3))] * 2)


def random_params(model, inputs):
    rng, shapes = np.random.default_rng(1), jax.eval_shape(model.init, jax.random.key(0), inputs)["params"]
    return jax.tree.map(lambda leaf: rng.normal(size=leaf.shape).astype(np.float32), shapes)


def logits(model, params, inputs):
    return np.asarray(jax.jit(model.apply)({"params": params}, inputs))


def pooled_by_hand(model, params, xs):
    """One row, with no padding."""
    if model.stack and len(xs):
        carry, xs = jax.tree.map(np.asarray, unroll(model.stack, params["recurrent"]["weights"], xs))
    if not len(xs):
        return np.zeros(len(params["network"]["output"]["kernel"]))
    if model.pooling == "last":
        return (
            np.concatenate([carry[-1].forward.h, carry[-1].backward.h])
            if model.stack == BOTH_WAYS
            else carry[0]
        )
    if model.pooling == "attention":
        keys = np.tanh(xs @ params["attention_keys"]["kernel"] + params["attention_keys"]["bias"])
        return softmax((keys @ params["attention_query"]["kernel"])[:, 0]) @ xs
    return {"mean": xs.mean(0), "max": xs.max(0), "concat": np.pad(xs, ((0, 5 - len(xs)), (0, 0))).ravel()}[
        model.pooling
    ]


@pytest.mark.parametrize(
    ("stack", "pooling"),
    [
        *((BOTH_WAYS, pooling) for pooling in ("last", "mean", "max", "attention")),
        (Stack([GRU(3)]), "last"),
        *((None, pooling) for pooling in ("mean", "max", "concat")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.slow
def test_a_padded_row_gives_what_it_gives_alone(stack, pooling):
    model = Classifier(3, pooling, stack, table_size=7, embedding_size=4, dropout=0.5, word_dropout=0.5)
    inputs = Inputs(LENGTHS, TOKENS)
    params = random_params(model, inputs)
    rows = [params["embedding"][row[:length]] for row, length in zip(TOKENS, LENGTHS, strict=True)]
    output = params["network"]["output"]
    expected = (
        np.stack([pooled_by_hand(model, params, xs) for xs in rows]) @ output["kernel"] + output["bias"]
    )
    np.testing.assert_allclose(logits(model, params, inputs)[:, 0], expected, atol=2e-5)
    grads = jax.jit(jax.grad(lambda p: model.apply({"params": p}, inputs).sum()))(params)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(grads))


@pytest.mark.parametrize(
    ("recurrent", "pooling"), [(True, "max"), (False, "mean"), (False, "max"), (False, "concat")]
)
def test_one_hot_inputs_equal_an_identity_embedding(recurrent, pooling):
    plain, looked_up = (
        Stack([Bidirectional(cell)]) if recurrent else None for cell in (GRU(3), Lookup(GRU(3), 7))
    )
    one_hot, inputs = Classifier(3, pooling, looked_up, table_size=7), Inputs(LENGTHS, TOKENS)
    embedded, params = one_hot.clone(stack=plain, embedding_size=7), random_params(one_hot, inputs)
    expected = logits(embedded, params | {"embedding": np.eye(7, dtype=np.float32)}, inputs)
    np.testing.assert_allclose(logits(one_hot, params, inputs), expected, atol=2e-5)


def test_word_dropout_hides_its_share_of_the_tokens():
    model = Classifier(2, "mean", table_size=2, word_dropout=0.25)
    inputs = Inputs(np.array([4000]), np.ones((1, 4000), np.int32))
    params = random_params(model, inputs) | {
        "network": {"output": {"kernel": np.eye(2), "bias": np.zeros(2)}}
    }
    shares = model.apply({"params": params}, inputs, deterministic=False, rngs={"dropout": jax.random.key(0)})
    np.testing.assert_allclose(shares[0, 0], [0.25, 0.75], atol=0.03)
