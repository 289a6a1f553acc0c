"""Continuing prompts: from their text to the sampler, and from its tokens to text up to any stop sequence."""

import functools
import hashlib
import logging
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from seqjax import memory
from seqjax.data.text.corpus import with_lf_line_ends
from seqjax.data.text.tokenizer import Tokenizer
from seqjax.models.ngram import KneserNey
from seqjax.models.sampling import DocumentEnds, Sample, SamplingConfig, sample, sample_ngram

if TYPE_CHECKING:
    from seqjax.tasks.lm.inference import TrainedModel

_log = logging.getLogger(__name__)


def continuations(
    trained: "TrainedModel", prompts: Sequence[str], config: SamplingConfig
) -> Iterator[dict[str, Any]]:
    tokenizer, stop = trained.tokenizer, config.stop
    # Each token is held as an id and as text.
    each = 4 + len(tokenizer.decode(range(tokenizer.vocab_size))) // tokenizer.vocab_size
    size = config.num_samples * (max(map(len, prompts), default=0) + config.length * each)
    work = f"{config.num_samples:,} samples of {config.length:,} tokens"
    memory.check_fits(size, work, "--num_samples or --length")

    tables = trained.documents and trained.documents.automaton(tokenizer)
    ends = DocumentEnds(*tables, tokenizer.start_id) if tables else None
    samples = _samples(trained, prompts, config, ends)
    if isinstance(trained.model, KneserNey):
        samples = sample_ngram(trained.model, samples, config, tokenizer.unknown_id)
    else:
        samples = sample(trained.model, trained.params, samples, config, tokenizer.unknown_id, ends)
    for index, drawn in enumerate(samples):
        prompt = prompts[index // config.num_samples]
        text = _text_after(tokenizer, prompt, drawn.tokens)
        yield {
            "prompt": prompt,
            "continuation": text.partition(stop)[0] if stop else text,
            "sample": index % config.num_samples,
            "stopped": bool(stop and stop in text),
        }


def _samples(
    trained: "TrainedModel", prompts: Sequence[str], config: SamplingConfig, ends: DocumentEnds | None
) -> Iterator[Sample]:
    tokenizer, unknown, total = trained.tokenizer, 0, 0
    for prompt in map(with_lf_line_ends, prompts):
        parts = trained.document_ids(prompt)
        ids, context = np.concatenate(parts), np.insert(parts[-1], 0, tokenizer.start_id)
        unknown, total = unknown + int(np.count_nonzero(ids == tokenizer.unknown_id)), total + len(ids)
        matched = functools.reduce(ends.following.item, ids.tolist(), 0) if ends else 0
        has_stopped = functools.partial(_has_stopped, tokenizer, prompt, config.stop) if config.stop else None
        # With the same random numbers, the samples of different prompts would soon run into the same text.
        digest = hashlib.sha256(prompt.encode()).digest()
        for index in range(config.num_samples):
            seeds = np.random.SeedSequence([config.seed, index, *np.frombuffer(digest, "<u4")])
            yield Sample(context, seeds.generate_state(2), has_stopped, matched)
    if unknown:
        whose = "prompts'" if prompts[1:] else "prompt's"
        _log.warning("%d of the %s %d tokens are not in the vocabulary.", unknown, whose, total)


def _has_stopped(tokenizer: Tokenizer, prompt: str, stop: str, tokens: list[int], new: int) -> bool:
    """Decodes only the tokens that a new occurrence can touch. None is shorter than a byte."""
    last = tokens[-(new + 4 * len(stop) + 1) :]
    text = _text_after(tokenizer, prompt if len(last) == len(tokens) else "", last)
    return stop in text.strip("\ufffd")  # Either end may be part of a character.


def _text_after(tokenizer: Tokenizer, prompt: str, tokens: list[int]) -> str:
    return tokenizer.continuation(prompt, tokens)[len(prompt) :]
