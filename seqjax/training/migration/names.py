"""Keys that format 1 spelled differently, in checkpoints, assets and benchmark files."""

import re
from typing import Any

import numpy as np

# A parameter's name also ends the names of its optimiser state and of its unaveraged copy.
_ARRAY_NAMES = (
    (r"^tally\.", "train_metrics."),
    (r"^iterate\.", "raw_params."),
    (r"^shares_(?=\d+$)", "discounted_"),
    (r"\bblank$", "embedded_mask_token"),
    (r"\bwidths$", "interval_widths"),
)
_CALIBRATION = ("blend", "interval_widths")  # These were among the parameters.
_BENCHMARK_KEYS = {"contender": "method", "evaluator": "implementation"}


def migrated_progress(metadata: dict[str, Any]) -> dict[str, Any]:
    """The fields of `Progress` in a checkpoint's metadata."""
    if not _is_format_1(metadata):
        return metadata["progress"]
    return _renamed(metadata["position"], {"best_badness": "best_metric"})


def migrated_arrays(arrays: dict[str, np.ndarray], metadata: dict[str, Any]) -> dict[str, np.ndarray]:
    """A checkpoint's arrays under today's names. Its checksums are of the stored ones."""
    if not _is_format_1(metadata):
        return arrays
    arrays = {_array_name(name): array for name, array in arrays.items()}
    return _renamed(arrays, {name: f"_buffers.state.{name}" for name in _CALIBRATION})


def migrated_translator_facts(facts: dict[str, Any]) -> dict[str, Any]:
    """The contents of a translator's encoder.json."""
    return _renamed(facts, {"stretch": "length_ratio"})


def migrated_benchmark(results: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had one dtype, and told its code by the commit alone."""
    if "code" in results:
        return results
    rows = [
        {"dtype": results["settings"]["dtype"]} | _renamed(row, _BENCHMARK_KEYS) for row in results["rows"]
    ]
    return results | {"rows": rows, "code": {"seqjax": results.get("git_commit")}, "environment": {}}


def _is_format_1(metadata: dict[str, Any]) -> bool:
    """The run's own version cannot tell, since a resumed run has checkpoints of both formats."""
    return "position" in metadata


def _array_name(name: str) -> str:
    """Names within a carry or a cell's weights are left alone: they may be the user's."""
    if name.startswith("carry."):
        return name
    path, separator, in_cell = name.partition(".weights.")
    for old, new in _ARRAY_NAMES:
        path = re.sub(old, new, path)
    return path + separator + in_cell


def _renamed(values: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    return {names.get(name, name): value for name, value in values.items()}
