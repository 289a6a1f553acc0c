"""The arrays of a format 1 checkpoint whose path holds brackets or a backslash, which Orbax cannot read.

Orbax wrote them whole, but did not find them to index them. After a backslash they are in a stray folder.
"""

import json
from pathlib import Path

import numpy as np

_STORE, _INDEX, _UNFINISHED = "ocdbt.process_0", "manifest.ocdbt", ".orbax-checkpoint-tmp"


def unindexed_arrays(part: Path, plain_path: Path) -> dict[str, np.ndarray] | None:
    """Of `checkpoints/<step>/<part>`, if it has no index. `plain_path` leads there without odd characters."""
    if (part / _INDEX).exists() or (part.parent / "checksums.json").exists():
        return None
    stray = Path(f"{part.parent}{_UNFINISHED}/{part.name}{_UNFINISHED}".replace("\\", "/"))
    stores = [folder / _STORE for folder in (plain_path, stray) if (folder / _STORE / _INDEX).exists()]
    if not stores:
        return None
    import tensorstore

    def read(name: str) -> np.ndarray:
        base = {"driver": "file", "path": f"{stores[0]}/"}
        spec = {"driver": "zarr", "kvstore": {"driver": "ocdbt", "base": base, "path": name}}
        return tensorstore.open(spec, write=False).result().read().result()

    entries = json.loads((part / "_METADATA").read_bytes())["tree_metadata"].values()
    return {name: read(name) for name in (entry["key_metadata"][0]["key"] for entry in entries)}
