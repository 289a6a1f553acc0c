"""The training loop, and the run directory that it keeps. Nothing here knows a task."""
