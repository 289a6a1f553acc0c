"""Tasks: each joins data, a model, a loss and metrics for the one training loop."""
