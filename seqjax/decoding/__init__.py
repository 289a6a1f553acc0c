"""Writing text: a tokeniser, a recurrent decoder with attention, beam search, and BLEU."""

from seqjax.data.text.bleu import bleu_and_chrf
from seqjax.data.text.tokenizer import Tokenizer
from seqjax.decoding.decoder import AttentionDecoder, Memory, decode
from seqjax.decoding.search import SearchConfig, SearchResult, beam_search

__all__ = [
    "AttentionDecoder",
    "Memory",
    "SearchConfig",
    "SearchResult",
    "Tokenizer",
    "beam_search",
    "bleu_and_chrf",
    "decode",
]
