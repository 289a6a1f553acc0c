"""Task models, as Flax Linen modules."""
