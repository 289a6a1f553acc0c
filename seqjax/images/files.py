"""Reading pictures, through Pillow."""

import contextlib
import os
import struct
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from seqjax.data.media import FileKind
from seqjax.errors import UsageError

MAX_PIXELS = 80_000_000

# Some of Pillow's other formats start programs.
_FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF")
_TURNS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE"}
_TURNS |= {6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"}
_OVERSHOOT = 0.25  # as resampling leaves
_TOO_LARGE = f"over the limit of {MAX_PIXELS:,} pixels. Scale it down"


def read_picture(path: str | os.PathLike[str], size: int, *, keep_shape: bool = False) -> np.ndarray:
    """`[size, size, 3]` bytes of RGB, turned as its EXIF says, with white behind what is transparent.

    It is stretched to the square. With `keep_shape`, only its longer side has that size.
    """
    from PIL import ExifTags, Image

    with _opened(path) as image:
        image.draft(None, (4 * size, 4 * size))  # A large JPEG is decoded at a fraction of its size.
        image.load()  # This turns a TIFF, and drops its tag.
        # Pillow's `exif_transpose` also writes the EXIF again, and fails on any tag of the wrong type.
        if turn := _TURNS.get(image.getexif().get(ExifTags.Base.Orientation)):
            image = image.transpose(Image.Transpose[turn])
        if image.mode.startswith(("I", "F")):
            image = Image.fromarray(_as_bytes(np.asarray(image), image.mode))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        sides = [max(1, size * side // max(image.size)) if keep_shape else size for side in image.size]
        return np.asarray(image.convert("RGB").resize(sides, Image.Resampling.BICUBIC))


def _check(path: os.PathLike[str]) -> None:
    with _opened(path):
        pass


PICTURE = FileKind("picture", (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".webp", ".bmp", ".gif"), _check)


def _as_bytes(grey: np.ndarray, mode: str) -> np.ndarray:
    """Pillow would clip at 255. Floats and signed integers have no set white, so take the first that fits."""
    whites = {"F": (1, 255, 65535), "I": (255, 65535)}.get(mode, (65535,))
    fitting = (w for w in whites if -_OVERSHOOT <= grey.min() / w <= grey.max() / w <= 1 + _OVERSHOOT)
    if (white := next(fitting, None)) is None:
        raise UsageError(
            f"its values run from {grey.min():g} to {grey.max():g}, so black and white are unknown. "
            "Save it with 8 or 16 unsigned bits"
        )
    return np.round(grey * np.float32(255 / white)).clip(0, 255).astype(np.uint8)


@contextlib.contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[Any]:
    from PIL import Image

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # The limit here is lower.
            image = Image.open(path, formats=_FORMATS)
        with image:
            if image.width * image.height > MAX_PIXELS:
                raise UsageError(f"it is {image.width:,} by {image.height:,}, {_TOO_LARGE}")
            yield image
    except Image.DecompressionBombError as error:
        raise UsageError(f"it is {_TOO_LARGE}") from error
    except Image.UnidentifiedImageError as error:
        raise UsageError("it is not a JPEG, PNG or TIFF file that Pillow can read") from error
    except UsageError:
        raise
    except (OSError, SyntaxError, ValueError, EOFError, struct.error) as error:
        raise UsageError(f"it cannot be decoded ({error})") from error
