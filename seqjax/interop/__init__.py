"""Bridges to other libraries. `seqjax.interop.linen` and `.nnx` import Flax, so they are imported by name."""

from seqjax.interop.exporting import to_onnx, to_stablehlo
from seqjax.interop.files import load_safetensors, save_safetensors
from seqjax.interop.flax_cells import from_flax, to_linen, to_nnx
from seqjax.interop.pytorch import from_torch, to_torch, to_torch_state_dict
from seqjax.interop.signature import Signature

__all__ = [
    "Signature",
    "from_flax",
    "from_torch",
    "load_safetensors",
    "save_safetensors",
    "to_linen",
    "to_nnx",
    "to_onnx",
    "to_stablehlo",
    "to_torch",
    "to_torch_state_dict",
]
