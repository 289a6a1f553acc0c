"""Each problem's defaults, sized for two cores."""

from typing import NamedTuple


class Defaults(NamedTuple):
    length: int
    hidden_size: int
    batch_size: int
    steps: int
    learning_rate: float
    weight_decay: float
    vocab_size: int | None = None
    test_length: int | None = None


DEFAULTS = {
    "adding": Defaults(100, 32, 32, 4000, 0.01, 0.0),
    "copying": Defaults(100, 32, 32, 4000, 0.01, 0.0),
    "mqar": Defaults(64, 32, 32, 3000, 0.003, 0.1, vocab_size=32),
    "selective_copying": Defaults(64, 32, 32, 3000, 0.01, 0.0, vocab_size=16),
    "parity": Defaults(40, 32, 64, 3000, 0.01, 0.0, test_length=256),
    "modular_arithmetic": Defaults(40, 32, 64, 3000, 0.01, 0.0, test_length=256),
}
