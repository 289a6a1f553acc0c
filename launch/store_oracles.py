"""Runs the publishers' own modules with every parameter random, and stores what tests/oracles compares with.

    pip install torch==2.13.0 transformers==5.27.1 xlstm==2.0.6 recurrentgemma==1.0.1 lru-pytorch==0.1.3 \
        fla-core==0.6.2
    python launch/store_oracles.py

A file holds `xs`, `ys`, a random `cotangent` of `ys` and the gradient `d_xs`. It holds each parameter, under
the publisher's name and in its layout, as `params/NAME`, and that parameter's gradient as `grads/NAME`.
Nothing here imports seqjax.
"""

import importlib.metadata
import json
import runpy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers
from LRU_pytorch import LRU
from recurrentgemma.torch.layers import RGLRU
from transformers.models.qwen3_next import modeling_qwen3_next as qwen
from xlstm.blocks.mlstm.layer import mLSTMLayer, mLSTMLayerConfig
from xlstm.blocks.slstm.cell import sLSTMCell, sLSTMCellConfig

FOLDER = Path(__file__).parent.parent / "tests" / "oracles"
PACKAGES = "torch", "transformers", "xlstm", "recurrentgemma", "lru-pytorch", "fla-core"
BATCH, STEPS, WIDTH = 2, 75, 8  # The steps span chunks of 32 or 64, and fill neither.

# A module with random parameters, and its outputs as a function of `xs`.
Oracle = tuple[Any, Callable[[Any], Any]]


def randomised(module: Any) -> Any:
    """A zero bias or a unit gain would hide a fault."""
    for parameter in module.parameters():
        parameter.data = 0.5 * torch.randn_like(parameter)
    return module.eval()


def lru(diagonal: bool) -> Oracle:
    module = randomised(LRU(WIDTH, WIDTH if diagonal else 6, 5))
    module.nu_log.data -= 2.5  # so that its memory outlasts a chunk
    if diagonal:
        module.D.data = module.D.data.diag().diag()
    return module, module


def rglru(gate_bias: float) -> Oracle:
    module = randomised(RGLRU(WIDTH, 2)).double()  # In float32, its 1 - a² is lost where the gate closes.
    module.a_param.data -= 3
    module.a_gate.b.data += gate_bias
    # At position 0 it leaves out the factor √(1 - a²), which the paper's equations have at every step.
    positions = torch.arange(1, STEPS + 1).expand(BATCH, -1)
    return module, lambda xs: module(xs.double(), positions)[0]


def slstm() -> Oracle:
    config = sLSTMCellConfig(WIDTH, num_heads=2, backend="vanilla", dtype="float32", output_shape="BSH")
    parts = {"input": torch.nn.Linear(WIDTH, 4 * WIDTH, bias=False), "cell": sLSTMCell(config)}
    module = randomised(torch.nn.ModuleDict(parts))
    return module, lambda xs: module.cell(module.input(xs))[0]


def mlstm() -> Oracle:
    config = mLSTMLayerConfig(
        embedding_dim=WIDTH, num_heads=2, context_length=STEPS, round_proj_up_to_multiple_of=4
    )
    module = randomised(mLSTMLayer(config))
    module.mlstm_cell.fgate.bias.data += 4
    for gate in (module.mlstm_cell.igate, module.mlstm_cell.fgate):
        gate.weight.data *= 0.3
    return module, module


def mamba(whole: bool) -> Oracle:
    config = transformers.MambaConfig(
        vocab_size=3, hidden_size=WIDTH, state_size=5, time_step_rank=3, num_hidden_layers=2, use_cache=False
    )
    model = randomised(transformers.MambaModel(config))
    for block in model.layers:
        block.mixer.dt_proj.bias.data -= 3
    if whole:
        return model, lambda xs: model(inputs_embeds=xs).last_hidden_state
    return model.layers[0].mixer, model.layers[0].mixer


def gated_deltanet(doubled: bool) -> Oracle:
    config = transformers.Qwen3NextConfig(
        hidden_size=WIDTH,
        linear_num_key_heads=2,
        linear_num_value_heads=2,
        linear_key_head_dim=4,
        linear_value_head_dim=4,
    )
    module = randomised(qwen.Qwen3NextGatedDeltaNet(config, 0))
    module.A_log.data -= 3

    def with_twice_beta(*arguments: Any, beta: Any, **options: Any) -> Any:
        return qwen.torch_recurrent_gated_delta_rule(*arguments, beta=2 * beta, **options)

    patched = mock.patch.object(qwen, "torch_chunk_gated_delta_rule", with_twice_beta)
    return module, patched(module.forward) if doubled else module


def gla() -> Oracle:
    # By its path, since `fla.ops` imports triton.
    path = importlib.metadata.distribution("fla-core").locate_file("fla/ops/gla/naive.py")
    recurrence = runpy.run_path(str(path))["naive_recurrent_gla"]
    module = randomised(torch.nn.Linear(WIDTH, 2 * 16))

    def run(xs: Any) -> Any:
        q, k, gate, v = module(xs).unflatten(-1, (2, 16)).chunk(4, -1)
        return recurrence(q, k, v, torch.nn.functional.logsigmoid(gate) / 16)[0].flatten(-2)

    return module, run


def mistral(whole: bool) -> Oracle:
    config = transformers.MistralConfig(
        vocab_size=3,
        hidden_size=WIDTH,
        intermediate_size=2 * WIDTH,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        sliding_window=20,
        use_cache=False,
        attn_implementation="eager",
    )
    model = randomised(transformers.MistralModel(config))
    if whole:
        return model, lambda xs: model(inputs_embeds=xs).last_hidden_state
    # The model makes the window's mask and the rotations.
    attention = model.layers[0].self_attn
    with mock.patch.object(attention, "forward", wraps=attention.forward) as forward:
        model(inputs_embeds=torch.zeros(BATCH, STEPS, WIDTH))
    return attention, lambda xs: attention(**dict(forward.call_args.kwargs) | {"hidden_states": xs})[0]


ORACLES: dict[str, Callable[[], Oracle]] = {
    "lru": partial(lru, diagonal=True),
    "lru-dense": partial(lru, diagonal=False),
    "rglru": partial(rglru, gate_bias=0),
    "rglru-closed": partial(rglru, gate_bias=-15),  # On either side of where the root's slope is capped.
    "slstm": slstm,
    "mlstm": mlstm,
    "mamba": partial(mamba, whole=False),
    "mamba-model": partial(mamba, whole=True),
    "gated-deltanet": partial(gated_deltanet, doubled=False),
    "gated-deltanet-negative": partial(gated_deltanet, doubled=True),
    "gla": gla,
    "attention": partial(mistral, whole=False),
    "transformer": partial(mistral, whole=True),
}


def main() -> None:
    for name, make in ORACLES.items():
        torch.manual_seed(0)
        module, run = make()
        xs = torch.randn(BATCH, STEPS, WIDTH, requires_grad=True)
        ys = run(xs)
        ys.backward(cotangent := torch.randn(ys.shape).to(ys.dtype))
        tensors = {"xs": xs, "ys": ys, "cotangent": cotangent, "d_xs": xs.grad}
        for key, parameter in module.named_parameters():
            unused = parameter.grad is None  # a table of embeddings
            tensors |= {
                f"params/{key}": parameter,
                f"grads/{key}": 0 * parameter if unused else parameter.grad,
            }
        arrays = {key: (x if x.is_complex() else x.float()).detach().numpy() for key, x in tensors.items()}
        np.savez_compressed(FOLDER / f"{name}.npz", **arrays)
    versions = {package: importlib.metadata.version(package) for package in PACKAGES}
    (FOLDER / "versions.json").write_text(json.dumps(versions, indent=2) + "\n")


if __name__ == "__main__":
    main()
