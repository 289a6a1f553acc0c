"""What older runs of classifiers, taggers and translators used."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from seqjax.data.io.row_settings import RowSettings
from seqjax.data.io.schema import is_id_name
from seqjax.data.splits import SplitKeys
from seqjax.errors import UsageError
from seqjax.settings import Settings

if TYPE_CHECKING:
    from seqjax.training.run_directory import RunDirectory

_Config = TypeVar("_Config", bound=Settings)

# What a command that left them open got, and now would not.
_FORMER_DEFAULTS = {
    "train_classifier": ("ngrams", "max_length"),
    "train_tagger": ("max_length", "word_length", "crf", "select_by"),
    "train_translator": ("max_length",),
}


def from_format_1(record: dict[str, Any]) -> None:
    """Changes `record` in place."""
    if (command := record["command"]) not in _FORMER_DEFAULTS:
        return
    settings = record["settings"] = dict(record["settings"])
    if command == "train_tagger":
        settings["word_length"] = 8
    # The columns that were found went into the settings.
    columns = {name: settings.get(name) for name in ("text_column", "label_column")}
    by_position = (columns["text_column"] or "").isdecimal()
    is_lines = command == "train_classifier" and not columns["text_column"]
    record["schema"] = columns | {
        "format": "labelled_lines" if is_lines else None,
        "header": False if by_position else None,
    }
    if is_id_name(column := columns["text_column"] or ""):
        record["pinned"]["misreading"] = f"an earlier seqjax took the ids in {column!r} for the inputs"
    defaults = {name: settings[name] for name in _FORMER_DEFAULTS[command]}
    record["pinned"] |= {"permuted_split": True, "former_defaults": defaults}
    if command == "train_classifier":
        record["pinned"]["weighs_validation"] = False
    # It was filled in whatever the script, so it stands for no choice.
    if settings.get("bleu_tokenizer") == "13a":
        settings["bleu_tokenizer"], record["pinned"]["open_bleu_tokenizer"] = None, True


def as_started(config: _Config, command: str, record: dict[str, Any] | None) -> _Config:
    """`config` with the defaults that the run of `record`, if there is one, started with."""
    pinned = record["pinned"] if record and record["command"] == command else {}
    if pinned.get("open_bleu_tokenizer") and config.as_dict()["bleu_tokenizer"] == "13a":
        config = dataclasses.replace(config, bleu_tokenizer=None)  # type: ignore[call-arg]
    return config.or_else(**pinned.get("former_defaults", {}))


def chosen_max_length(record: dict[str, Any]) -> int | None:
    """A classifier's --max_length, unless it was only the default."""
    settings = record["settings"]
    reads_text = settings["tokenizer"] or settings["hub_model"]
    was_open = "former_defaults" in record["pinned"] and (settings["max_length"] == 512 or not reads_text)
    return None if was_open else settings["max_length"]


def pinned_split(pinned: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any] | None:
    """The rows by split, if the run is pinned to a rule of its own."""
    if not pinned.get("permuted_split"):
        return None
    rows, train = dict(given), given["train"]
    if "valid" not in rows:
        if not (held := _permuted_tenth(train)).any():
            return None  # These are not the run's rows, which a resume goes on to say.
        rows |= {"train": train.take(~held), "valid": train.take(held, f"a tenth of {train.name}")}
    return {name: rows[name] for name in ("train", "valid", "test") if name in rows}


def recovered_split_keys(
    run: "RunDirectory", at_hand: Any, read: Callable[[dict[str, Any]], Any], later: tuple[Path, ...] = ()
) -> SplitKeys | None:
    """For a run that did not store them: from its rows, if they start or end `at_hand` or its files."""
    record = run.existing_record()
    if not record["pinned"].get("permuted_split"):
        return None
    has_valid, counts = "valid" in record["data_sha256"], record["examples"]
    count, sha256 = counts["train"] + (0 if has_valid else counts["valid"]), record["data_sha256"]["train"]
    ends = (
        rows.take(chosen)
        for rows in _candidates(run, at_hand, read)
        if len(places := np.arange(len(rows.origins))) >= count
        for chosen in (places < count, places[::-1] < count)
    )
    if (rows := next((rows for rows in ends if rows.sha256() == sha256), None)) is None:
        return None
    keys, held = rows.keys(), np.zeros(count, bool) if has_valid else _permuted_tenth(rows)
    split_keys = SplitKeys.of(keys, held)

    # Its weights have also seen the rows of the run that it started from.
    later = (*later, run.path.resolve())
    if (path := record["settings"]["init_from"]) and Path(path, "run.json").exists():
        source = type(run)(path)
        if source.path.resolve() not in later and source.existing_record()["command"] == record["command"]:
            earlier = recovered_split_keys(source, rows, read, later)
            return earlier and earlier | split_keys
    return split_keys


def _candidates(run: "RunDirectory", at_hand: Any, read: Callable[[dict[str, Any]], Any]) -> Iterator[Any]:
    yield at_hand
    settings = run.existing_record()["settings"]
    paths = tuple(settings["train"])
    # No other setting is passed on, since a cell's name would import its code.
    reading = {name: settings[name] for name in ("dataset", *RowSettings().as_dict()) if name in settings}
    # The files may have moved with the run, or with the working directory.
    folders = (*run.path.absolute().parents[:2], Path.cwd())
    moved = [tuple(str(folder / Path(path).name) for path in paths) for folder in folders]
    for files in dict.fromkeys([paths, *moved]):
        if all(Path(file).is_file() for file in files):
            try:
                yield read(reading | {"train": files})
            except UsageError:
                continue


def _permuted_tenth(rows: Any) -> np.ndarray:
    """Of a classifier's rows by class, of a tagger's distinct sentences or of a translator's sources."""
    if hasattr(rows, "frame"):
        return _stratified_tenth(_numbered(rows.frame["label"]))
    if hasattr(rows, "words"):
        groups = _numbered(map(tuple, rows.words))
    else:
        groups = _numbered(each if isinstance(each, str) else each.tobytes() for each in rows.sources)
    return _stratified_tenth(np.zeros(groups.max() + 1, int))[groups]


def _numbered(values: Any) -> np.ndarray:
    ids: dict[Any, int] = {}
    return np.array([ids.setdefault(value, len(ids)) for value in values])


def _stratified_tenth(labels: np.ndarray) -> np.ndarray:
    # This generator's stream is frozen, which the newer ones' is not.
    order = np.random.RandomState(0).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    counts = np.bincount(labels)
    size, rank = counts[labels[order]], np.arange(len(labels)) - (np.cumsum(counts) - counts)[labels[order]]
    claim = np.where(rank < size - 1, (rank + 0.5) / size, np.inf)
    chosen = np.argsort(claim, kind="stable")[: max(1, round(len(labels) / 10))]
    held_out = np.zeros(len(labels), bool)
    held_out[order[chosen[np.isfinite(claim[chosen])]]] = True
    return held_out
