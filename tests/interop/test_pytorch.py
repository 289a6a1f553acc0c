import copy

import jax
import numpy as np
import pytest

import seqjax
from tests.arrays import assert_close, inner, random_like

KINDS = [("RNN", {}), ("RNN", {"nonlinearity": "relu"}), ("GRU", {}), ("LSTM", {})]
LAYOUTS = [{}, {"num_layers": 2, "bidirectional": True}]


@pytest.mark.parametrize("implementation", ["scan", "auto"])
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize(("name", "options"), KINDS, ids=str)
def test_values_and_gradients_equal_pytorchs_on_packed_sequences(
    torch, name, options, layout, implementation
):
    torch.manual_seed(0)
    module = getattr(torch.nn, name)(3, 5, batch_first=True, **options, **layout)
    layer, params = seqjax.interop.from_torch(module)
    xs, lengths = random_like(np.zeros((4, 6, 3)), 0, 1.0), np.array([3, 6, 1, 4])

    inputs = torch.tensor(xs, requires_grad=True)
    packed, final = module(
        torch.nn.utils.rnn.pack_padded_sequence(inputs, lengths, True, enforce_sorted=False)
    )
    outputs, _ = torch.nn.utils.rnn.pad_packed_sequence(packed, batch_first=True)
    finals = torch.stack(final if name == "LSTM" else [final], dim=1).flatten(0, 1)
    ((outputs**2).sum() + (finals**2).sum()).backward()

    def loss(params, xs):
        result = seqjax.unroll(layer, params, xs, lengths=lengths, implementation=implementation)
        return inner(result, result), result

    (d_params, d_xs), (carry, ys) = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(params, xs)
    assert_close((np.stack(jax.tree.leaves(carry)), ys), (finals.detach().numpy(), outputs.detach().numpy()))
    assert_close(d_xs, inputs.grad.numpy())

    # A module whose weights are the gradients converts to our layout. Two biases that add share one gradient.
    gradients = copy.deepcopy(module)
    for (label, target), source in zip(gradients.named_parameters(), module.parameters(), strict=True):
        target.data = source.grad
        if label.startswith("bias_hh"):
            target.data[: 10 if name == "GRU" else None] = 0
    assert_close(d_params, seqjax.interop.from_torch(gradients)[1])


def test_a_module_without_biases(torch):
    module = torch.nn.GRU(3, 5, bias=False)
    xs = random_like(np.zeros((6, 2, 3)), 0)
    _, ys = seqjax.unroll(*seqjax.interop.from_torch(module), xs, time_major=True)
    assert_close(ys, module(torch.tensor(xs))[0].detach().numpy())


def test_what_cannot_be_converted_is_refused(torch):
    with pytest.raises(ValueError, match="proj_size=2"):
        seqjax.interop.from_torch(torch.nn.LSTM(3, 5, proj_size=2))
    with pytest.raises(TypeError, match="is a Linear"):
        seqjax.interop.from_torch(torch.nn.Linear(3, 5))
