"""What XLA makes of mixed precision and of the softmax, for an H100."""

import re

import jax
import numpy as np
import pytest

import seqjax
from seqjax.benchmark import offline
from seqjax.models import softmax
from tests.marks import needs_gpu_compiler
from tests.test_precision import ROUNDED
from tests.training.test_precision import NAMES, training_step

pytestmark = [needs_gpu_compiler, pytest.mark.slow]


def gemm_types(compiled):
    """Of each GEMM, Triton's or cuBLAS's: the types of its two operands and its result."""
    text = compiled.as_text()
    types = dict(re.findall(r"(%[\w.-]+) = \(?(\w+)\[", text))
    gemms = re.findall(r"(%[\w.-]+) = .* (?:dot|custom-call(?=.*__cublas))\((%[\w.-]+), (%[\w.-]+)", text)
    return {(types[a], types[b], types[result]) for result, a, b in gemms}


@pytest.mark.parametrize("name", NAMES)
def test_every_gemm_of_a_training_step_takes_bfloat16_and_gives_float32(name, tmp_path, short_turns):
    step, arguments, _ = training_step(name, tmp_path, **{"crf": False} if name == "tagger" else {})
    assert gemm_types(offline.compile_for(step.__wrapped__, *arguments)) == ROUNDED


def test_a_large_softmax_holds_only_a_few_chunks_of_logits():
    tokens, words = 2**16, 2**16
    floats = [jax.ShapeDtypeStruct(shape, np.float32) for shape in ((words, 256), (words,), (tokens, 256))]
    gradient = jax.grad(lambda *arrays: softmax.mean_loss(*arrays, "auto"), (0, 1))
    arguments = softmax.Output(*floats[:2]), floats[2], jax.ShapeDtypeStruct((tokens,), np.int32)
    compiled = offline.compile_for(seqjax.mixed_precision()(gradient), *arguments)
    assert gemm_types(compiled) == ROUNDED
    assert 2**29 <= compiled.memory_analysis().temp_size_in_bytes <= 3 * 2**29
