"""`torch.nn.LSTM`, `GRU` and `RNN` as a runner."""

import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from seqjax.benchmark import runner, torch_loop
from seqjax.benchmark.cases import Case
from seqjax.benchmark.runner import Runner, Unavailable
from seqjax.cells import GRU, Elman
from seqjax.interop import to_torch
from seqjax.training.optimizers import ADAM_BETA2


def build(case: Case, platform: str, matmul_precision: str) -> Runner:
    # The profiler, which measures memory, would otherwise log its every start and stop.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    try:
        import torch
    except ImportError as error:
        raise Unavailable("PyTorch is not installed") from error
    if case.resets:
        raise Unavailable("PyTorch's layers take no resets")
    if platform != "cpu" and not (platform == "gpu" and torch.cuda.is_available()):
        raise Unavailable(f"this PyTorch cannot use a {platform}")
    if platform == "gpu":
        # JAX rounds float32 products to TF32 unless the precision is "highest".
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = (
            matmul_precision != "highest"
        )
    device = torch.device("cuda" if platform == "gpu" else "cpu")
    run, results = (_whole_step if case.kind == "step" else _layers)(torch, case, device)
    # Autocast may give cuDNN float16 when it was asked for bfloat16.
    dtype = str(run()[0].dtype).removeprefix("torch.")
    note = None if dtype == case.dtype else f"its recurrent layers run in {dtype}"

    def call() -> Any:
        outputs = run()
        if platform == "gpu":
            torch.cuda.synchronize()
        return outputs

    return Runner(call, results, None, _peak_bytes(torch, call, device), note=note)


def _layers(torch: Any, case: Case, device: Any) -> tuple[Callable[[], Any], dict[str, np.ndarray]]:
    data, dtype, packing = case.sequences(), getattr(torch, case.dtype), torch.nn.utils.rnn
    module = _module(torch, case, case.params()).to(device, dtype)
    xs, d_ys = (torch.tensor(x, device=device, dtype=dtype) for x in (data.xs, data.d_ys))
    xs.requires_grad_(case.kind == "training")
    batch_first = not case.time_major

    def forward() -> Any:
        # Going forward, padding on the right needs no packing, which would turn oneDNN's fast path off.
        if data.lengths is None or not case.bidirectional:
            return module(xs)[0]
        ys, _ = module(
            packing.pack_padded_sequence(xs, data.lengths.tolist(), batch_first, enforce_sorted=False)
        )
        return packing.pad_packed_sequence(ys, batch_first, total_length=case.shape.steps)[0]

    def run() -> list[Any]:
        if case.kind == "forward":
            with torch.inference_mode():
                return [forward()]
        ys = forward()
        return [ys, *torch.autograd.grad(ys, [xs, *module.parameters()], d_ys)]

    ys, *grads = (tensor.detach().float().cpu().numpy() for tensor in run())
    return run, runner.layer_results(case, ys, grads[0] if grads else None, grads[1:])


def _whole_step(torch: Any, case: Case, device: Any) -> tuple[Callable[[], Any], dict[str, np.ndarray]]:
    ours, update, functional = case.params(), case.update(), torch.nn.functional
    module = _module(torch, case, case.layer_weights(ours)).to(device)
    table, kernel, bias = (
        torch.nn.Parameter(torch.tensor(ours[name], device=device))
        for name in ("embedding", "output_table", "output_bias")
    )
    for name, parameter in module.named_parameters():
        if name.startswith("bias_hh"):
            # Where two biases are added, training both would move their sum twice as far.
            learned = torch.tensor(_inside_reset(case), device=device)
            parameter.register_hook(learned.mul)
    parameters = [table, kernel, bias, *module.parameters()]
    groups = [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": update.weight_decay},
        {"params": [p for p in parameters if p.ndim == 1], "weight_decay": 0.0},
    ]
    if update.optimizer == "sgd":
        optimizer = torch.optim.SGD(groups, update.learning_rate, fused=True)
    else:
        betas = update.momentum, ADAM_BETA2
        optimizer = torch.optim.AdamW(groups, update.learning_rate, betas, fused=True)
    inputs, targets = (torch.tensor(tokens, device=device).long() for tokens in case.tokens())
    carry = None

    def run() -> list[Any]:
        nonlocal carry
        with torch.autocast(device.type, torch.bfloat16, enabled=case.dtype == "bfloat16"):
            ys, final = module(functional.embedding(inputs, table), carry)
        loss = functional.cross_entropy(
            functional.linear(ys.float(), kernel, bias).flatten(0, 1), targets.flatten()
        )
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, update.clip_norm)
        optimizer.step()
        optimizer.zero_grad()
        carry = jax.tree.map(torch.Tensor.detach, final)
        return [ys.detach(), loss.detach()]

    return run, runner.step_results([float(run()[1]) for _ in range(runner.CHECKED_STEPS)])


def _module(torch: Any, case: Case, layers: Any) -> Any:
    if not case.is_standard:
        return torch_loop.module(torch, case, layers)
    module = to_torch(case.unrounded().stack, layers, batch_first=not case.time_major)
    # In training mode cuDNN saves what a backward pass needs, even where there is none.
    return module.train(case.kind != "forward")


def _inside_reset(case: Case) -> np.ndarray:
    """One for the part of PyTorch's second bias that a GRU's reset multiplies, and otherwise zero."""
    size = case.shape.hidden
    if isinstance(case.cell, GRU):
        return np.pad(np.ones(size, np.float32), (2 * size, 0))
    return np.zeros(size if isinstance(case.cell, Elman) else 4 * size, np.float32)


def _peak_bytes(torch: Any, call: Callable[[], Any], device: Any) -> int:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before, outputs = torch.cuda.memory_allocated(), call()
        peak = torch.cuda.max_memory_allocated() - before
    else:
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            outputs = call()
        events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
        peak = np.cumsum([0, *(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns()))]).max()
    return max(0, int(peak) - sum(tensor.nbytes for tensor in outputs))
