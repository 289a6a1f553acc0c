"""Faster ways to evaluate what `seqjax.scan` defines."""
