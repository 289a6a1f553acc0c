"""A translator's attention, and its picture."""

from typing import Any, NamedTuple

import numpy as np

from seqjax.pictures import as_label

_MAX_LABELS = 60


class Alignment(NamedTuple):
    source: list[str]  # tokens, or the numbers of the frames
    target: list[str]
    weights: np.ndarray  # [target, source]; each row sums to 1

    def draw(self) -> Any:
        """A Matplotlib figure."""
        from matplotlib.figure import Figure

        width, height = (0.24 * min(len(tokens), _MAX_LABELS) for tokens in (self.source, self.target))
        figure = Figure(figsize=(3 + width, 2 + height), layout="constrained")
        axes = figure.subplots()
        image = axes.imshow(
            self.weights, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="nearest"
        )
        for axis, tokens, angle in ((axes.xaxis, self.source, 90), (axes.yaxis, self.target, 0)):
            places = range(0, len(tokens), -(-len(tokens) // _MAX_LABELS))
            labels = [as_label(tokens[place].strip() or "␣", 16) for place in places]
            axis.set_ticks(places, labels, rotation=angle, parse_math=False)
        axes.set(xlabel="source", ylabel="translation")
        figure.colorbar(image, label="attention")
        return figure
