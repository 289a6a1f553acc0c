"""The training loop, and the run directory that it keeps. It knows a task only as a `Task`."""
