import copy

import jax
import numpy as np
import pytest

import seqjax
from tests.arrays import assert_close, inner, problem, random_like

KINDS = [("RNN", {}), ("RNN", {"nonlinearity": "relu"}), ("GRU", {}), ("LSTM", {})]
LAYOUTS = [{}, {"num_layers": 2, "bidirectional": True}]


@pytest.mark.parametrize("implementation", ["scan", "auto"])
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize(("name", "options"), KINDS, ids=str)
@pytest.mark.slow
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


@pytest.mark.parametrize("layout", [*LAYOUTS, {"bias": False}], ids=str)
@pytest.mark.parametrize(("name", "options"), KINDS, ids=str)
def test_a_round_trip_keeps_the_function(torch, name, options, layout):
    module = getattr(torch.nn, name)(3, 5, batch_first=True, **options, **layout)
    state = {f"rnn.{label}": value.numpy() for label, value in module.state_dict().items()} | {"out.bias": 0}
    activation = options.get("nonlinearity", "tanh") if name == "RNN" else None
    layer, params = seqjax.interop.from_torch(state, prefix="rnn", activation=activation)
    back, xs = seqjax.interop.to_torch(layer, params, bias=module.bias), torch.randn(2, 6, 3)
    assert back.state_dict().keys() == module.state_dict().keys()
    assert_close(*(jax.tree.map(lambda x: x.detach().numpy(), each(xs)) for each in (back, module)))


def test_a_lone_cell_in_half_precision(torch):
    module, xs = torch.nn.GRUCell(3, 5).bfloat16(), torch.randn(2, 3)
    cell, params = seqjax.interop.from_torch(module)
    _, y = cell(params, np.zeros((2, 5), np.float32), xs.numpy())
    assert_close(y, module.float()(xs).detach().numpy())


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (seqjax.GRU(2), "before the recurrent product.*reset_after=True"),
        (seqjax.MinGRU(2), "no cell like MinGRU"),
        (seqjax.Stack([seqjax.LSTM(2), seqjax.LSTM(3)]), "layers differ"),
        (seqjax.Stack([seqjax.Elman(2), seqjax.Elman(2, "relu")]), "layers differ"),
        (seqjax.Stack([seqjax.LSTM(2)] * 2, residual=True), "residual"),
        (seqjax.Bidirectional(seqjax.Stack([seqjax.LSTM(2)] * 2)), "no cell like Stack"),
        (seqjax.LSTM(2), "would drop biases"),
    ],
)
def test_what_pytorch_cannot_compute_is_refused(layer, message):
    with pytest.raises(ValueError, match=message):
        seqjax.interop.to_torch_state_dict(layer, problem(layer).params, bias=False)


def test_a_state_dict_that_is_ambiguous_or_incomplete_is_refused():
    layer = seqjax.Stack([seqjax.Elman(2)] * 2)
    state = seqjax.interop.to_torch_state_dict(layer, problem(layer).params)
    for wrong, message in (
        (state, "does not hold its activation"),
        ({f"a.{name}": value for name, value in state.items()}, "expected one of 'a.'"),
        ({name: value for name, value in state.items() if name != "bias_hh_l1"}, "lacks bias_hh_l1"),
        (state | {"weight_hh_l0_raw": 0}, "weight_hh_l0_raw is not part"),
    ):
        with pytest.raises(ValueError, match=message):
            seqjax.interop.from_torch(wrong)
