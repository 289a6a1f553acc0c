"""The benchmark's settings, and the cases that they stand for."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable
from typing import Any, Self

from seqjax.benchmark.cases import Case
from seqjax.benchmark.offline import TARGETS
from seqjax.benchmark.sizes import SIZES, check_count, parse_shapes, parse_sizes
from seqjax.errors import UsageError
from seqjax.kernels.dispatch import IMPLEMENTATIONS
from seqjax.layers import BY_NAME, Block, Layer
from seqjax.models.config import RecurrentConfig
from seqjax.settings import Section, setting
from seqjax.training.devices import DeviceConfig

PEERS = ("flax", "torch", "cudnn")

_LAYERS = {
    "cell": ("elman", "gru", "lstm"),
    "passes": ("forward", "training"),
    "dtype": ("float32",),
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
# A run has its own.
_OF_THE_MODEL = (
    *("preset", "shapes", "cell", "cell_options", "block", "num_layers", "bidirectional", "time_major"),
    *("padding", "resets", "vocab_size", "optimizer", "compile_for"),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(DeviceConfig):
    preset: str = setting(
        "standard",
        "Gives the cells, shapes and passes that are not set.",
        choices=tuple(PRESETS),
        section=Section.BENCHMARK,
    )
    shapes: tuple[str, ...] = setting(
        (),
        "Shapes as TxBxH or TxBxHxD: steps, batch, hidden units, and input features if they are not H. "
        "Any of them may be a range, as in 128x1..64x256.",
    )
    batch_size: tuple[str, ...] = setting(
        (), "Batch sizes in place of the shapes' B: a,b,c, or a range LOW..HIGH, which doubles."
    )
    sequence_length: tuple[str, ...] = setting((), "Lengths in place of the shapes' T, given likewise.")
    hidden_size: tuple[str, ...] = setting((), "Widths in place of the shapes' H, given likewise.")
    workdir: str | None = setting(
        None, "A run to time: its training step, its forward pass and its recurrent layers.", is_path=True
    )
    cell: tuple[str, ...] = setting(
        (),
        f"Cells or layers to time, each by itself: {', '.join(BY_NAME)} or module:Class. gru is both of its "
        "forms.",
    )
    cell_options: tuple[str, ...] = setting(
        (),
        "Options as name=value,... Each goes to all listed cells that have it; attention.window=64 "
        "names one kind.",
    )
    block: bool = setting(False, "Wrap each layer in a pre-norm residual block with a gated MLP.")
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
    dtype: tuple[str, ...] = setting(
        (),
        "The dtypes of the matmuls' operands. Default: float32, or that of --workdir.",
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

    def __post_init__(self) -> None:
        """From Python, sizes may be numbers."""
        for name in SIZES:
            given = getattr(self, name)
            each = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
            object.__setattr__(self, name, [*map(str, each)])
        super().__post_init__()
        for item in self.declarations():
            value = getattr(self, item.name)
            if item.is_list and item.name != "cell_options":
                object.__setattr__(self, item.name, tuple(dict.fromkeys(value)))
            if self.workdir and item.name in _OF_THE_MODEL and value != item.default:
                raise UsageError(f"--workdir times a run as it is, so it takes no --{item.name}")
        check_count(math.prod(map(len, self.sizes().values())))

    def sizes(self) -> dict[str, list[int]]:
        """Those that are given, by their flags."""
        return {name: parse_sizes(name, getattr(self, name)) for name in SIZES if getattr(self, name)}

    def with_preset(self) -> Self:
        if self.workdir:
            return self
        unset = {name: value for name, value in PRESETS[self.preset].items() if not getattr(self, name)}
        if "shapes" in unset and self.sizes():  # A curve holds the other sizes fixed.
            unset["shapes"] = [unset["shapes"][len(unset["shapes"]) // 2]]
        return dataclasses.replace(self, **unset)

    def cases(self) -> list[Case]:
        """Those that differ only in their dtype are neighbours. A run's are known only once it is read."""
        config = self.with_preset()
        if "step" in config.passes and (self.bidirectional or self.time_major or self.padding or self.resets):
            raise UsageError(
                "--passes=step takes none of --bidirectional, --time_major, --padding and --resets"
            )
        if self.compile_for and self.profile:
            raise UsageError("--compile_for runs nothing, so it takes no --profile")
        names = ("num_layers", "bidirectional", "time_major", "padding", "resets", "vocab_size", "optimizer")
        shared = {name: getattr(config, name) for name in names}
        shapes, layers = parse_shapes(config.shapes, self.sizes()), functools.cache(config._layers)
        labels = layers(shapes[0].hidden, config.dtype[0])
        check_count(len(labels) * len(config.passes) * len(shapes) * len(config.dtype))
        return [
            Case(label, layers(shape.hidden, dtype)[label], shape, kind, dtype, **shared)
            for label, kind, shape, dtype in itertools.product(labels, config.passes, shapes, config.dtype)
        ]

    def _layers(self, hidden_size: int, dtype: str) -> dict[str, Layer]:
        """By their labels."""
        model = RecurrentConfig(
            cell=self.cell, cell_options=self.cell_options, hidden_size=hidden_size, dtype=dtype
        )
        found = {}
        for name, cell in zip(self.cell, model.make_pattern(), strict=True):
            own = [option for option in self.cell_options if _is_for(option, name, cell)]
            found[" ".join([name, *own])] = cell
            if name == "gru" and not own:
                found["gru reset_after=true"] = dataclasses.replace(cell, reset_after=True)
        return {f"{label} block": Block(cell) for label, cell in found.items()} if self.block else found


def _is_for(option: str, name: str, cell: Any) -> bool:
    owner, _, field = option.partition("=")[0].strip().rpartition(".")
    return owner in ("", name, name.rpartition(":")[2]) and field in cell.__dataclass_fields__
