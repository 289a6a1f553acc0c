"""Where a model attends in a picture."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from seqjax.images.files import read_picture
from seqjax.pictures import as_label

_COLUMNS, _MAX_PANELS = 6, 60
_SHOWN_PIXELS = 256
_INCHES = 1.7
_DARKEST = 0.8


def draw_attention(
    path: str | os.PathLike[str],
    labels: Sequence[str],
    weights: ArrayLike,
    title: str = "",
    image_size: int | None = None,
) -> Any:
    """A Matplotlib figure: the picture, and then for each label a copy that is lit by its `weights`.

    Those are `[labels, rows, columns]`. Each panel's largest weight is fully lit, and is printed.
    Regions are a power of two wide, so at some `image_size` the last ones reach past the picture.
    """
    from matplotlib.figure import Figure

    pixels, grids = read_picture(path, _SHOWN_PIXELS, keep_shape=True), np.asarray(weights)[: _MAX_PANELS - 1]
    columns = min(_COLUMNS, len(grids) + 1)
    rows, height = -(-(len(grids) + 1) // columns), _INCHES * min(1, len(pixels) / pixels.shape[1]) + 0.5
    # How many times the picture's side the grid covers.
    cell = image_size / grids.shape[-1] if image_size else 1
    reach = 2 ** np.ceil(np.log2(cell)) / cell
    figure = Figure(figsize=(columns * _INCHES, rows * height + 0.3), layout="constrained")
    for index, axes in enumerate(figure.subplots(rows, columns, squeeze=False).flat):
        axes.set(xticks=[], yticks=[], visible=index <= len(grids))
        left, right, bottom, top = axes.imshow(pixels).get_extent()
        axes.set_autoscale_on(False)
        if 0 < index <= len(grids):
            shade = np.zeros((*(grid := grids[index - 1]).shape, 4))
            shade[..., 3] = _DARKEST * (1 - grid / grid.max())
            extent = left, left + reach * (right - left), top + reach * (bottom - top), top
            axes.imshow(shade, extent=extent, interpolation="bilinear")
            axes.set_title(as_label(labels[index - 1].strip() or "␣", 16), parse_math=False)
            axes.set_xlabel(f"peak {grid.max():.2f}", fontsize="small")
    figure.suptitle(as_label(title, 18 * columns), parse_math=False)
    return figure
