"""Readers, tokenisers, batching and named data sets."""
