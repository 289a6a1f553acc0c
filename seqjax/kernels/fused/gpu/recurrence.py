"""From `unroll`'s arguments to the primitives. The kernel is made only if a call is lowered for it."""

import dataclasses
import functools
from typing import Any

import jax

from seqjax.cells.base import Carry, Cell, Params
from seqjax.cells.inputs import leading_shape
from seqjax.errors import UsageError
from seqjax.kernels.fused import gpu, recurrence
from seqjax.kernels.fused.adapted import Adapted, compile_cell
from seqjax.kernels.fused.call import CellCall, Flags, Inputs
from seqjax.kernels.fused.gpu.program import GpuStep, compile_step
from seqjax.kernels.interface import Options, Outputs, Request, Steps, Types


def unsupported_step(request: Request) -> str | None:
    """With a mask and resets, which take the most registers."""
    if (compiled := compile_cell(request)).reason:
        return compiled.reason
    flag = jax.ShapeDtypeStruct((), bool)
    noise = Types.of(request.noise, len(leading_shape(request.xs))).tree()
    inputs = Types.of((compiled.x.tree(), noise, flag, flag))
    return compile_step(compiled.cell, Types.of(request.params), inputs, False).reason


def run(cell: Cell, params: Params, carry: Carry, steps: Steps, options: Options) -> tuple[Carry, Outputs]:
    compiled = compile_cell(Request(cell, params, steps.xs, steps.noise, options.return_carries))
    call = functools.partial(GpuCall, interpret=gpu.interpreter())
    return recurrence.bind(call, compiled, params, carry, steps, options)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GpuCall(CellCall):
    cell: Adapted = dataclasses.field(kw_only=False)
    interpret: Any  # the interpreter's parameters, if it runs the kernel

    @property
    def platform(self) -> str:
        return "cpu" if self.interpret else "cuda"

    def saved_shape(self, inputs: Inputs) -> tuple[int, ...]:
        steps = self.step_shape(inputs)[self.group_axes + self.time_axis]
        return (*self.row_shape(inputs), steps * self.step.state_width)

    def forward(self, *operands: Any, used_outputs: Flags, mesh: Any) -> list[Any]:
        return self.over_groups(lambda each: self._group(each, mesh).forward(used_outputs))(operands)

    def backward(self, *operands: Any, mesh: Any, **flags: Flags) -> list[Any]:
        return self.over_groups(lambda each: self._group(each, mesh).backward(**flags))(operands)

    def _group(self, operands: Any, mesh: Any) -> Any:
        program = self._program(self.inputs(operands))
        from seqjax.kernels.fused.gpu.lowering import Group  # Pallas takes long to import.

        return Group(dataclasses.replace(self, group_axes=0), program, operands, mesh, self.interpret)

    def _program(self, inputs: Inputs) -> GpuStep:
        """A call that was traced on a CPU has not been checked yet."""
        if not (reason := gpu.build_error()):
            one_row = Types.of(tuple(inputs[2:]), len(self.step_shape(inputs)))
            compiled = compile_step(self.cell, Types.of(inputs.params), one_row, self.reverse)
            if compiled.step:
                return compiled.step
            reason = compiled.reason
        raise UsageError(f'implementation "fused" cannot run this call on a GPU: {reason}')
