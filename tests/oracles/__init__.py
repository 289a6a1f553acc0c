"""What the publishers' own modules gave. `launch/store_oracles.py` writes and describes the files."""

from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parent


def stored(name, group=""):
    """A file's arrays, or those in its `group` "params/" or "grads/"."""
    with np.load(FOLDER / f"{name}.npz") as file:
        return {key.removeprefix(group): file[key] for key in file if key.startswith(group)}
