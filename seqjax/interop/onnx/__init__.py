"""From a traced function to an ONNX model. It needs the `onnx` extra."""

import re

import onnx

from seqjax import __version__
from seqjax.errors import UsageError
from seqjax.interop.onnx import indexing, loops, rules
from seqjax.interop.onnx.graph import OPSET, Graph
from seqjax.interop.tracing import Traced

_IR_VERSION = 8  # The oldest that has the operator set, so that old runtimes open the file.


def serialise(traced: Traced) -> bytes:
    graph = Graph(traced.inputs, rules.RULES | indexing.RULES | loops.RULES)
    outputs = graph.run(traced.jaxpr, *graph.inputs)
    # Layers run in scopes that have their classes' names. The innermost is the one to name.
    if found := [(what, re.findall(r"\b[A-Z]\w*", scopes)) for what, scopes in graph.unsupported]:
        what, layers = max(found, key=lambda each: len(each[1]))
        raise UsageError(
            f"{layers[-1] if layers else 'the model'} needs {what}, which seqjax cannot write in ONNX. "
            "Export it as StableHLO"
        )
    model = onnx.helper.make_model(
        graph.finish(dict(zip(traced.outputs, outputs, strict=True))),
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        ir_version=_IR_VERSION,
        producer_name="seqjax",
        producer_version=__version__,
    )
    onnx.checker.check_model(content := model.SerializeToString(), full_check=True)
    return content
