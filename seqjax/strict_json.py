"""JSON that every parser accepts."""

import json
import math
from typing import Any


def to_json(value: Any, indent: int | None = None, ensure_ascii: bool = True) -> str:
    """One line unless `indent` is given. Infinities and NaN, which JSON lacks, become null."""
    return json.dumps(_finite(value), indent=indent, ensure_ascii=ensure_ascii, allow_nan=False) + "\n"


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
