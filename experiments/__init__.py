"""One script a command: flags, then frozen settings, then a library call."""
