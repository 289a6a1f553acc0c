"""Neighbours, analogies and plots of word vectors, from a run or a vector file."""

from seqjax.analysis.space import VectorSpace

__all__ = ["VectorSpace"]
