"""The layer-normalised LSTM as a PyTorch user has to write it: a Python loop over the steps."""

from typing import Any

import jax

from seqjax.benchmark.cases import Case
from seqjax.benchmark.runner import Unavailable
from seqjax.cells import LayerNormLSTM


def module(torch: Any, case: Case, layers: Any) -> Any:
    """A module that is called as `torch.nn.LSTM` is. Its input products are taken out of the loop."""
    cell: Any = case.cell
    if type(cell) is not LayerNormLSTM:
        raise Unavailable(f"PyTorch has no {type(cell).__name__}")
    if case.bidirectional:
        raise Unavailable("the PyTorch loop runs in one direction")
    weights = jax.tree.map(lambda array: torch.nn.Parameter(torch.tensor(array)), layers)
    time_axis = 0 if case.time_major else 1

    def normalize(x: Any, gain: Any, bias: Any = None) -> Any:
        return torch.nn.functional.layer_norm(x, gain.shape, gain, bias, cell.epsilon)

    def forward(xs: Any, carries: Any = None) -> tuple[Any, list[Any]]:
        zeros, finals = xs.new_zeros(case.shape.batch, cell.hidden_size), []
        for p, (h, c) in zip(weights, carries or [(zeros, zeros)] * len(weights), strict=True):
            ys = []
            for projected in normalize(xs @ p.w_input, p.input_gain, p.bias).unbind(time_axis):
                i, f, g, o = (projected + normalize(h @ p.w_hidden, p.hidden_gain)).chunk(4, -1)
                c = f.sigmoid() * c + i.sigmoid() * g.tanh()
                h = o.sigmoid() * normalize(c, p.cell_gain, p.cell_bias).tanh()
                ys.append(h)
            xs = torch.stack(ys, time_axis)
            finals.append((h, c))
        return xs, finals

    holder = torch.nn.Module()
    holder.weights, holder.forward = torch.nn.ParameterList(jax.tree.leaves(weights)), forward
    return holder
