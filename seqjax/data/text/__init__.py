"""Tokenisers, vocabularies and corpora."""
