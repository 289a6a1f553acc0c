"""Faster implementations of what `seqjax.scan` defines, and the choice among them."""
