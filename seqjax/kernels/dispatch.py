"""The table of implementations, and which of them a cell gets."""

import functools
import logging
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from seqjax.cells.base import Params
from seqjax.cells.lookup import Lookup
from seqjax.cells.matrix import MatrixCell, MatrixForm
from seqjax.cells.overriding import keeps_its_linear_form
from seqjax.errors import UsageError
from seqjax.kernels import fused, loading, tuning
from seqjax.kernels.fused import gpu
from seqjax.kernels.interface import Request, Run

_log = logging.getLogger(__name__)
# True while a layer is traced for "reference", which uses no kernel even outside its cells.
plain_jax = jax.make_user_context(False)


class Implementation(NamedTuple):
    module: str | None  # in this package, with a function `run`. The reference is in `seqjax.scan`
    unsupported_reason: Callable[[Request], str | None] = lambda request: None
    # Whether "auto" takes it, in preference to those below it in the table.
    is_preferred: Callable[[Request], bool] = lambda request: True
    build_error: Callable[[], str | None] = lambda: None
    uses_unstable_jax: bool = False
    takes_chunk_size: bool = False
    platform: str = "cpu"  # one that it can be lowered for


def _lacks_a_linear_form(request: Request) -> str | None:
    name = type(request.cell).__name__
    if not hasattr(request.cell, "linear_form"):
        return f"{name} has no method linear_form"
    if request.noise is not None:
        return f"{name} draws noise, which linear_form does not take"
    if not keeps_its_linear_form(request.cell, request.params, request.xs):
        return f"{name} inherits linear_form, but its step finds the carry otherwise; define both together"
    return None


def _lacks_a_chunkwise_form(request: Request) -> str | None:
    kind = type(request.cell)
    if not issubclass(kind, MatrixCell):
        reason = _lacks_a_linear_form(request)
        return reason and f"{reason}, and it is no MatrixCell"
    return None if kind.step is MatrixCell.step else f"{kind.__name__} has a step of its own"


def _prefers_chunkwise(request: Request) -> bool:
    cell = request.cell
    if not isinstance(cell, MatrixCell) or request.return_carries:
        return False
    if not uses_the_cpus_kernel():
        return tuning.prefers_chunkwise(cell, request.shape)

    def arrays(params: Params, xs: Any) -> tuple[Any, MatrixForm]:
        carry = cell.initial_carry(params)
        return carry, cell.checked_form(params, carry, cell.project(params, xs))

    can_run = runs_matrix_state(*jax.eval_shape(arrays, request.params, request.xs))
    return can_run and tuning.should_chunk(request.shape[0])


def _cannot_fuse(request: Request) -> str | None:
    if (reason := fused.unsupported_reason(request)) or load_error("fused"):
        return reason
    return _unsupported_step(request)


def _unsupported_step(request: Request) -> str | None:
    return loading.module(table()["fused"].module).unsupported_step(request)


TABLE = {
    "chunkwise": Implementation("chunkwise", _lacks_a_chunkwise_form, _prefers_chunkwise),
    "associative": Implementation(
        "associative", _lacks_a_linear_form, lambda r: tuning.prefers_associative(r.cell, r.shape)
    ),
    "fused": Implementation(
        "fused.recurrence",
        _cannot_fuse,
        lambda r: tuning.should_fuse(r.cell, r.params, r.shape[0], math.prod(r.shape[1:-1])),
        fused.build_error,
        uses_unstable_jax=True,
        takes_chunk_size=True,
    ),
    "scan": Implementation("hoisted_scan", uses_unstable_jax=True),
    "reference": Implementation(None),
}
IMPLEMENTATIONS = ("auto", *reversed(TABLE))
_FUSED_ON_A_GPU = Implementation(
    "fused.gpu.recurrence",
    _cannot_fuse,
    lambda r: bool(gpu.interpreter()) or tuning.prefers_fused(r.cell, r.shape),
    gpu.build_error,
    uses_unstable_jax=True,
    platform="cuda",
)


def table() -> dict[str, Implementation]:
    """For the default device."""
    return TABLE if uses_the_cpus_kernel() else TABLE | {"fused": _FUSED_ON_A_GPU}


def uses_the_cpus_kernel() -> bool:
    return tuning.default_platform() == "cpu" and not gpu.interpreter()


def choose(request: Request, implementation: str) -> tuple[str, str | None]:
    """The implementation that "auto" takes, and a note if the fused kernel cannot run the cell.

    Any other name is given back, or is an error if it cannot run.
    """
    if implementation != "auto":
        if reason := table()[implementation].unsupported_reason(request) or load_error(implementation):
            raise UsageError(f'implementation "{implementation}" cannot run this call: {reason}')
        return implementation, None
    # Asking whether one can run may compile it. The CPU's kernel is always asked, for the note.
    always = "fused" if tuning.default_platform() == "cpu" else None
    candidates = {
        name: each for name, each in table().items() if name == always or each.is_preferred(request)
    }
    reasons = {name: each.unsupported_reason(request) for name, each in candidates.items()}
    chosen = next(
        name
        for name, each in candidates.items()
        if not reasons[name] and each.is_preferred(request) and _loads(name)
    )
    if not reasons.get("fused"):
        return chosen, None
    cell = request.cell.cell if isinstance(request.cell, Lookup) else request.cell
    return chosen, f'"fused" cannot run {type(cell).__name__}: {reasons["fused"]}'


def fallback() -> str:
    """The fastest implementation that runs any cell, on any platform and under any transformation."""
    return "scan" if _loads("scan") else "reference"


def fuses_whole(request: Request, has_state: bool) -> bool:
    """Whether the CPU's kernel runs all of a layer, which the request has as a cell."""
    if not uses_the_cpus_kernel() or fused.unsupported_reason(request) or load_error("fused"):
        return False
    steps, rows = request.shape[0], math.prod(request.shape[1:-1])
    is_faster = (
        TABLE["fused"].is_preferred(request) if has_state else tuning.should_fuse_pointwise(steps, rows)
    )
    return is_faster and not _unsupported_step(request)


def runs_by_rows(arrays: Any) -> bool:
    """Whether the CPU's kernels for attention and for a matrix state can take these arrays."""
    leaves = jax.tree.leaves(arrays)
    is_plain = all(
        x.dtype == np.float32 and not any(map(jax.export.is_symbolic_dim, x.shape)) for x in leaves
    )
    return is_plain and uses_the_cpus_kernel() and not plain_jax.value and not load_error("fused")


def runs_matrix_state(carry: Any, form: MatrixForm) -> bool:
    return form.log_decay.shape[-1] == 1 and runs_by_rows((carry, form))


def load_row_kernels() -> Callable[..., Any]:
    return loading.module("fused.by_rows").run


def fuses_softmax(states: jax.Array, table: jax.Array, bias: jax.Array, implementation: str) -> bool:
    """Whether the cross-entropy of these tokens' `states` runs in the fused kernel."""
    return (
        implementation in ("auto", "fused")
        and tuning.default_platform() == "cpu"
        and states.dtype == table.dtype == bias.dtype == np.float32
        and tuning.should_fuse_softmax(len(states), len(table))
        and not fused.build_error()
    )


def split_off_weights(
    function: Callable[[Params, Any], Any], params: Params, inputs: Any, batch_shape: tuple[int, ...]
) -> tuple[Callable[[Params], Any], Callable[[Any, Any], Any]]:
    """`prepare` and `apply`, where `apply(prepare(params), inputs)` is `function(params, inputs)`.

    `function` treats each row by itself. All its inputs and results start with `batch_shape`.
    """
    found = None
    is_faster = uses_the_cpus_kernel() and tuning.should_fuse_stream(params, math.prod(batch_shape))
    if is_faster and _loads("fused"):
        found = loading.module("fused.prepared").split(function, params, inputs, batch_shape)
    return found or ((lambda params: params), function)


def load(name: str) -> Run:
    return loading.module(table()[name].module).run


def load_lean_scan() -> Run | None:
    """What "scan" is on an accelerator. On a CPU, start-up cannot spare the time to try lowering it."""
    has_accelerator = tuning.default_platform() != "cpu"
    if not (error := loading.incompatibility("lean_scan", "cpu" if has_accelerator else None)):
        return loading.module("lean_scan").run
    if has_accelerator:
        _warn_once("scan", error)
    return None


def load_gpu_kernel() -> Run:
    """What "fused" is in a program that is compiled for a GPU. It checks a call when that is lowered."""
    return loading.module(_FUSED_ON_A_GPU.module).run


def load_error(name: str) -> str | None:
    """Why the implementation cannot run anything on this installation."""
    entry = table()[name]
    return entry.build_error() or (
        loading.incompatibility(entry.module, entry.platform) if entry.uses_unstable_jax else None
    )


def _loads(name: str) -> bool:
    if error := load_error(name):
        _warn_once(name, error)
    return not error


@functools.cache
def _warn_once(name: str, error: str) -> None:
    _log.warning('seqjax is slower without its "%s" implementation: %s.', name, error)
