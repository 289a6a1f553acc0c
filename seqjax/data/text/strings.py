"""Text that is given from Python: as strings, or by its files."""

import dataclasses
import glob
import os
import re
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np
import pandas as pd

from seqjax.data.text.corpus import Text, read_text, text_in_memory, with_lf_line_ends
from seqjax.errors import UsageError, described, listed, shortened

_FILE_NAME = re.compile(r"\S*\.(txt|text|md|csv|tsv|jsonl?|gz|bz2|xz)", re.IGNORECASE)
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def read_strings(name: str, data: Any, encoding: str = "utf-8") -> Text:
    """From a string, from any sequence or column of them, or from the files of `Path`s.

    A string is the text of a file. Each item of a sequence ends in a line break, and starts as a file does.
    """
    items = _items(name, data)
    if items and all(isinstance(item, os.PathLike) for item in items):
        return read_text(items, encoding)
    items = strings_of(name, data if isinstance(data, str) else items)
    if items and isinstance(data, str | list | tuple) and all(map(_is_file_name, items)):
        raise UsageError(
            f"{name} takes text, and {shortened(items[0])} is the name of a file. Give it as a pathlib.Path"
        )
    items = [with_lf_line_ends(item).removeprefix("\ufeff") for item in items]
    if not isinstance(data, str):
        items = [item if item.endswith("\n") else f"{item}\n" for item in items]
    starts = np.cumsum([0, *map(len, items[:-1])], dtype=np.int64)
    return dataclasses.replace(text_in_memory(name, "".join(items)), starts=starts)


def read_files_or_strings(name: str, data: Any, encoding: str) -> Text:
    """As `read_strings`, but a string or a list of them names files, unless it is plainly text."""
    names = _items(name, data) if isinstance(data, str | list | tuple) else []
    if not any(isinstance(each, str) for each in names):
        return read_strings(name, data, encoding)
    # Of many lines of text, some may well look like a file's name.
    if 2 * sum(isinstance(each, os.PathLike) or _is_file_name(str(each)) for each in names) < len(names):
        words = [each for each in strings_of(name, data) if re.search(r"\s", each)]
        if words and (names[1:] or "\n" in words[0]):
            return read_strings(name, data)
        if words and not glob.glob(words[0]):  # noqa: PTH207
            raise UsageError(
                f"there is no file {shortened(words[0])}. If it is text, end it with a line break"
            )
    return read_text(names, encoding)


def strings_of(name: str, data: Any) -> list[str]:
    """Of a string, or of any sequence or column of them."""
    items = _items(name, data)
    for index, item in enumerate(items):
        if not isinstance(item, str) or _NOT_TEXT.search(item):
            raise UsageError(f"{name}{'' if item is data else f', item {index:,},'} {_fault(item)}")
    return items


def _items(name: str, data: Any) -> list[Any]:
    if isinstance(data, str | os.PathLike):
        return [data]
    if isinstance(data, pd.DataFrame):
        if len(data.columns) != 1:
            columns = listed(map(str, data.columns))
            raise UsageError(f"{name} has the columns {columns}; expected one. Select that of the text")
        data = data.iloc[:, 0]
    if hasattr(data, "__array__"):
        array = np.asarray(data)
        return (array.ravel() if array.shape[1:] in ((), (1,)) else array).tolist()
    if not isinstance(data, Iterable) or isinstance(data, bytes | bytearray | Mapping | Set):
        raise UsageError(f"{name} is {described(data)}; expected a string, or a list or column of strings")
    return list(data)


def _fault(item: Any) -> str:
    if isinstance(item, str):
        return f"holds the character {_NOT_TEXT.findall(item)[0]!r}, which is not text"
    if isinstance(item, int | np.integer | list | tuple) or np.ndim(item):
        return (
            f"is {described(item, 0)}; expected a string. A run makes its own tokens from text, and takes no "
            'tokens or ids. Join each row with " ".join(map(str, row)), and give tokenizer="word"'
        )
    return f"is {'missing' if pd.isna(item) else described(item)}; expected a string"


def _is_file_name(text: str) -> bool:
    # Unlike pathlib's, this is false for a text that is too long to be a name.
    return bool(_FILE_NAME.fullmatch(text)) or os.path.exists(text)  # noqa: PTH110
