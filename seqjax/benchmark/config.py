"""The benchmark's settings, and the cases that they stand for."""

import dataclasses
import itertools
import re
from typing import Any, Self

from seqjax.benchmark.cases import Case, Shape
from seqjax.benchmark.offline import TARGETS
from seqjax.cells import BY_NAME, Cell
from seqjax.errors import UsageError
from seqjax.kernels.dispatch import IMPLEMENTATIONS
from seqjax.models.config import MAX_WIDTH, RecurrentConfig
from seqjax.settings import Section, setting
from seqjax.training.devices import DeviceConfig

PEERS = ("flax", "torch", "cudnn")

_LAYERS = {
    "cell": ("elman", "gru", "lstm"),
    "passes": ("forward", "training"),
    "num_layers": 1,
    "vocab_size": 65,
    "optimizer": "adamw",
}
_STEPS = _LAYERS | {"cell": ("lstm",), "passes": ("step",)}
_STANDARD_SHAPES = "256x1x128 128x32x64 35x20x192 128x32x256 35x20x640 64x64x512 1024x8x128"
PRESETS: dict[str, dict[str, Any]] = {
    "standard": _LAYERS | {"shapes": _STANDARD_SHAPES.split()},
    "quick": _LAYERS | {"shapes": ["35x20x192"]},
    "accelerator": _LAYERS | {"shapes": ["1024x16x768", "128x64x256", "128x256x1024"]},
    "char_lm": _STEPS | {"shapes": ["64x32x256x64"]},
    "word_lm": _STEPS | {"shapes": ["20x20x200"], "num_layers": 2, "vocab_size": 10_000, "optimizer": "sgd"},
}
_MAX_ELEMENTS = 2**32


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(DeviceConfig):
    preset: str = setting(
        "standard",
        "Gives the cells, shapes and passes that are not set.",
        choices=tuple(PRESETS),
        section=Section.BENCHMARK,
    )
    shapes: tuple[str, ...] = setting(
        (), "Shapes as TxBxH or TxBxHxD: steps, batch, hidden units, and input features if they are not H."
    )
    cell: tuple[str, ...] = setting(
        (), f"Cells to time: {', '.join(BY_NAME)} or module:Class. gru is both of its forms."
    )
    cell_options: tuple[str, ...] = setting((), "The cells' options, as name=value,...")
    passes: tuple[str, ...] = setting(
        (),
        "training is forward and backward through the layers; step is a language model's whole update.",
        choices=("forward", "training", "step"),
    )
    implementation: tuple[str, ...] = setting(
        ("auto", "scan"), "seqjax's implementations to time.", choices=IMPLEMENTATIONS, required=True
    )
    peers: tuple[str, ...] = setting(
        PEERS, "Baselines to compare with; cudnn is tried on NVIDIA devices only.", choices=PEERS
    )
    dtype: str = setting(
        "float32",
        "The dtype of the matmuls' operands.",
        choices=("float32", "bfloat16"),
        section=Section.MODEL,
    )
    num_layers: int | None = setting(None, "Recurrent layers.", at_least=1, at_most=64)
    bidirectional: bool = setting(False, "Run each layer in both directions.")
    time_major: bool = setting(False, "Put time before the batch axis.")
    padding: float = setting(0.0, "The fraction of steps that are padding.", at_least=0, below=1)
    resets: float = setting(0.0, "The fraction of steps that start a new sequence.", at_least=0, at_most=1)
    vocab_size: int | None = setting(None, "Vocabulary size for --passes=step.", at_least=2, at_most=10**7)
    optimizer: str | None = setting(None, "The optimiser for --passes=step.", choices=("adamw", "sgd"))
    repeats: int = setting(
        9,
        "Rounds, in each of which every method is timed once.",
        at_least=1,
        at_most=10_000,
        section=Section.BENCHMARK,
    )
    profile: str | None = setting(None, "A directory for a profiler trace of seqjax's calls.", is_path=True)
    compile_for: str | None = setting(
        None,
        "Time nothing. Compile for this GPU, which need not be present, and count kernel launches.",
        choices=tuple(TARGETS),
    )

    def with_preset(self) -> Self:
        unset = {name: value for name, value in PRESETS[self.preset].items() if not getattr(self, name)}
        return dataclasses.replace(self, **unset)

    def cases(self) -> list[Case]:
        config = self.with_preset()
        if "step" in config.passes and (self.bidirectional or self.time_major or self.padding or self.resets):
            raise UsageError(
                "--passes=step takes none of --bidirectional, --time_major, --padding and --resets"
            )
        if self.compile_for and self.profile:
            raise UsageError("--compile_for runs nothing, so it takes no --profile")
        names = (
            "dtype",
            "num_layers",
            "bidirectional",
            "time_major",
            "padding",
            "resets",
            "vocab_size",
            "optimizer",
        )
        shared = {name: getattr(config, name) for name in names}
        return [
            Case(label, self._cell(name, options, shape.hidden), shape, kind, **shared)
            for name in config.cell
            for label, options in self._forms(name)
            for kind, shape in itertools.product(config.passes, map(_parse_shape, config.shapes))
        ]

    def _forms(self, name: str) -> list[tuple[str, tuple[str, ...]]]:
        if name == "gru" and not self.cell_options:
            return [(name, ()), ("gru reset_after=true", ("reset_after=true",))]
        return [(" ".join([name, *self.cell_options]), self.cell_options)]

    def _cell(self, name: str, options: tuple[str, ...], hidden_size: int) -> Cell:
        return RecurrentConfig(
            cell=name, cell_options=options, hidden_size=hidden_size, dtype=self.dtype
        ).make_cell()


def _parse_shape(text: str) -> Shape:
    if not re.fullmatch(r"[1-9]\d{0,9}(x[1-9]\d{0,9}){2,3}", text.lower()):
        raise UsageError(
            f"--shapes={text}: expected TxBxH or TxBxHxD in positive numbers, such as 128x32x256"
        )
    sizes = [int(size) for size in text.lower().split("x")]
    shape = Shape(sizes[0], sizes[1], sizes[2], sizes[-1])
    if max(sizes[2:]) > MAX_WIDTH or shape.steps * shape.batch * max(sizes[2:]) > _MAX_ELEMENTS:
        raise UsageError(f"--shapes={text}: the limits are {MAX_WIDTH:,} for H and D, and 2^32 for T x B x H")
    return shape
