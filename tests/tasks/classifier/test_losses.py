import jax
import numpy as np
from scipy.special import log_softmax

from seqjax.models.classifier import Classifier, Inputs
from seqjax.tasks.classifier import Config
from seqjax.tasks.classifier.losses import row_losses

MODEL = Classifier(2, "mean", table_size=5, embedding_size=3)
INPUTS, LABELS = Inputs(np.array([3, 1, 0]), np.array([[1, 2, 3], [4, 2, 2], [1, 1, 1]])), np.array([0, 1, 1])


def test_the_adversary_moves_each_row_by_its_share_straight_against_the_label():
    params = jax.tree.map(np.asarray, MODEL.init(jax.random.key(0), INPUTS)["params"])
    kernel, expected = params["network"]["output"]["kernel"], []
    for tokens, length, label in zip(INPUTS.tokens, INPUTS.lengths, LABELS, strict=True):
        xs, against = params["embedding"][tokens[:length]], kernel[:, 1 - label] - kernel[:, label]
        xs = xs + 0.5 * np.linalg.norm(xs) * against / np.linalg.norm(against) / max(length, 1)
        log_p = log_softmax(xs.sum(0) / max(length, 1) @ kernel)
        expected.append(-0.9 * log_p[label] - 0.1 * log_p[1 - label])
    config = Config(adversarial=0.5, label_smoothing=0.2)
    np.testing.assert_allclose(
        row_losses(MODEL, config, params, INPUTS, LABELS, jax.random.key(1)), expected, 1e-5
    )
