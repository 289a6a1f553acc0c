"""What every picture shares."""

import io
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from seqjax import outputs
from seqjax.errors import UsageError

PICTURE_FILE = "this .png, .pdf or .svg file"

# Without a date, the same figure gives the same bytes.
_METADATA: dict[str, Any] = {".png": {}, ".pdf": {"CreationDate": None}, ".svg": {"Date": None}}
# Publishers refuse Type 3 fonts, which are Matplotlib's default.
_STYLE: Any = {"pdf.fonttype": 42, "svg.hashsalt": "seqjax"}
# Okabe and Ito's colours, which colour-blind readers can tell apart. The markers serve in grey print.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS, _DASHES = "os^Dv<>", ("-", "--", "-.")
LINE_STYLES = tuple(
    {"color": colour, "marker": marker, "linestyle": dashes, "markersize": 3.5, "linewidth": 1.3}
    for dashes in _DASHES
    for colour, marker in zip(COLOURS, _MARKERS, strict=True)
)


def as_label(text: str, longest: int = 30) -> str:
    """A user's text on one short line. Draw it with `parse_math=False`, or dollar signs start a formula."""
    text = "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
    return text if len(text) <= longest else f"{text[: longest - 1]}…"


def add_legend(holder: Any, handles: Sequence[Any], names: Sequence[str], **options: Any) -> None:
    """A legend of users' names, on axes or a figure. Matplotlib would hide one that starts with "_"."""
    legend = holder.legend(handles, [" " + as_label(name, 90) for name in names], **options)
    for text in [*legend.get_texts(), legend.get_title()]:
        text.set_parse_math(False)


def is_a_picture(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() in _METADATA


def check_picture(path: str | os.PathLike[str], writer: str) -> None:
    """Call it before the work. `writer` is the command and flag that may replace the file. See `outputs`."""
    if not is_a_picture(path):
        raise UsageError(f"{path}: its name should end in .png, .pdf or .svg")
    outputs.check_output(path, writer)


def save_picture(path: str | os.PathLike[str], figure: Any, writer: str) -> None:
    check_picture(path, writer)
    outputs.save(path, to_bytes(figure, Path(path).suffix.lower(), writer), writer)


def to_png(figure: Any) -> bytes:
    return to_bytes(figure, ".png", None)


def to_bytes(figure: Any, suffix: str, writer: str | None) -> bytes:
    import matplotlib

    image, metadata = io.BytesIO(), _METADATA[suffix] | {"Creator" if suffix == ".pdf" else "Source": writer}
    with warnings.catch_warnings(), matplotlib.rc_context(_STYLE):
        # The font lacks some scripts, and draws a box for each such letter.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(image, format=suffix[1:], dpi=150, metadata=metadata)
    return image.getvalue()
