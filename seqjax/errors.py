"""Errors that a command reports as a message, without a traceback."""


class UsageError(ValueError):
    """A setting, file or directory that the user can put right. The message names it, and the cause."""


class Diverged(ArithmeticError):
    """Training produced a value that is not finite."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped training, after the state was saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number
