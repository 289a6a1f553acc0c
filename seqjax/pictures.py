"""What every picture shares."""

import io
import os
import warnings
from collections.abc import Sequence
from typing import Any

from seqjax import outputs


def as_label(text: str, longest: int = 30) -> str:
    """A user's text on one short line. Draw it with `parse_math=False`, or dollar signs start a formula."""
    text = "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
    return text if len(text) <= longest else f"{text[: longest - 1]}…"


def add_legend(holder: Any, handles: Sequence[Any], names: Sequence[str], **options: Any) -> None:
    """A legend of users' names, on axes or a figure. Matplotlib would hide one that starts with "_"."""
    legend = holder.legend(handles, [" " + as_label(name, 90) for name in names], **options)
    for text in legend.get_texts():
        text.set_parse_math(False)


def to_png(figure: Any, writer: str | None = None) -> bytes:
    """`writer` is the command and flag that save this picture, and may replace it. See `outputs`."""
    image = io.BytesIO()
    with warnings.catch_warnings():
        # The font lacks some scripts, and draws a box for each such letter.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(image, format="png", dpi=110, metadata={"Source": writer})
    return image.getvalue()


def save_png(path: str | os.PathLike[str], image: bytes) -> None:
    outputs.save(path, image, outputs.writer_of_png(io.BytesIO(image)), ".png")
