"""Which runs a metric can rank."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from seqjax.models.cell_outputs import agree
from seqjax.studies.summaries import FINISHED, Summary
from seqjax.training.migration.text import charges_for_unknown

# What gives a run's figure its meaning, by name. Figures compare only if all of it is equal.
Basis: TypeAlias = dict[str, Any]

_SPLIT_NAMES = {"valid": "validation", "test": "test"}
_CELL_SETTINGS = ("cell", "cell_options", "hidden_size", "implementation")
_ROW_SETTINGS = ("label_column", "label_delimiter", "header", "format", "encoding", "decimal", "time_column")


def bases(runs: Sequence[Summary], metric: str, split: str = "valid") -> list[Basis]:
    """The basis of each run's figure. These compare only with each other."""
    scored, trained = _same_data(runs, split), _same_data(runs, "train")
    return [
        {"command": run.command, f"{_SPLIT_NAMES[split]} data": data}
        | _BY_COMMAND[run.command](run, metric, split, training)
        for run, data, training in zip(runs, scored, trained, strict=True)
    ]


def grouped(found: Sequence[Basis]) -> list[list[int]]:
    """The places of equal bases."""
    groups: dict[str, list[int]] = {}
    for place, basis in enumerate(found):
        groups.setdefault(repr(basis), []).append(place)
    return list(groups.values())


def differences(found: Sequence[Basis]) -> list[str]:
    """The names of what keeps these bases apart."""
    names = ["command"] * (len({basis["command"] for basis in found}) > 1)
    first: dict[str, Basis] = {}
    for basis in found:
        other = first.setdefault(basis["command"], basis)
        names += [name for name in other | basis if other.get(name) != basis.get(name)]
    return list(dict.fromkeys(names))


def changed_input(first: Summary, second: Summary) -> str | None:
    """What both runs call by one name, although it differed between them."""

    def both_recorded(name: str, settings: Sequence[str]) -> bool:
        is_alike = all(first.settings.get(each) == second.settings.get(each) for each in settings)
        return bool(is_alike and first.record.get(name) and second.record.get(name))

    ours, theirs = first.record, second.record
    if both_recorded("source", ["init_from"]) and ours["source"]["checksum"] != theirs["source"]["checksum"]:
        return f"--init_from={first.settings['init_from']}"
    if both_recorded("cell_outputs", _CELL_SETTINGS) and not agree(
        ours["cell_outputs"], theirs["cell_outputs"]
    ):
        return f"the code of --cell={first.settings['cell']}"
    return None


def _same_data(runs: Sequence[Summary], split: str) -> list[int]:
    """A number for each run, which is shared by those that any of their checksums show to have one split."""
    from scipy.cluster.hierarchy import DisjointSet

    same, first = DisjointSet(range(len(runs))), dict[str, int]()
    for place, run in enumerate(runs):
        for checksum in _checksums(run, split):
            same.merge(first.setdefault(repr((run.command, checksum)), place), place)
    return [same[place] for place in range(len(runs))]


def _checksums(run: Summary, split: str) -> list[Any]:
    record, stored = run.record, run.record["settings"]
    given, files = record["data_sha256"], record["data_files"]
    found: list[Any] = [record[name] for name in [f"{split}_sha256"] if name in record]
    if split in given:
        source, rule = split, "whole"
    else:
        # A run that starts from another holds out nothing that the other trained on.
        *inherited, ending = record.get("training_endings") or [None]
        found += [(given["train"], ending)] if ending else []
        source, rule = "train", "permuted" if record["pinned"].get("permuted_split") else "last part"
        if inherited or (f"{split}_sha256" in record and rule != "permuted"):
            return found
    found.append((rule, given.get(source)))
    # The columns that a model reads are part of the content's checksum, but leave the rows as they are.
    paths = stored.get(source, [])
    if paths and files.keys() >= {*paths} and (rule == "whole" or "windows" in record):
        found.append((rule, [files[path] for path in paths], [stored.get(name) for name in _ROW_SETTINGS]))
    return found


def _language_model(run: Summary, metric: str, split: str, training: int) -> Basis:
    basis = {"objective": run.settings["objective"]}
    basis["repeated text"] = run.record["pinned"].get("repeats_text", False)
    # A masked model's figures are no code lengths, so spelling does not put them on one scale.
    masked = _vocabulary(run) if run.settings["objective"] == "masked" else {}
    return basis | _likelihood(run, metric, split) | masked


def _translator(run: Summary, metric: str, split: str, training: int) -> Basis:
    if metric in ("bleu", "chrf"):
        signature = run.result.get(split, {}).get(f"{metric}_signature")
        tokenizer = run.settings["bleu_tokenizer"] if metric == "bleu" else None
        # Until a run has finished, its figure is of a greedy search.
        return {f"definition of {metric}": signature or (tokenizer, run.status == FINISHED)}
    return _likelihood(run, metric, split)


def _likelihood(run: Summary, metric: str, split: str) -> Basis:
    if metric != "bits_per_character":
        return _vocabulary(run)
    # bpe has no unknown tokens.
    spells = charges_for_unknown(run.result.get(split, {})) or run.settings["tokenizer"] == "bpe"
    return {"charge for unknown tokens": spells} | ({} if spells else _vocabulary(run))


def _vocabulary(run: Summary) -> Basis:
    return {"vocabulary": (run.settings["tokenizer"], run.vocabulary or run.settings["vocab_size"])}


def _tagger(run: Summary, metric: str, split: str, training: int) -> Basis:
    # The loss leaves out the tags that training lacks.
    return {"training data": training} if metric == "loss" else {}


def _forecaster(run: Summary, metric: str, split: str, training: int) -> Basis:
    settings, rows = run.settings, run.record["examples"]
    basis = {"horizon": settings["horizon"], "targets": run.targets}
    basis["windows"] = run.record["windows"].get(split)
    if split not in run.record["data_sha256"] or not metric.endswith("_original"):
        # These place a split in the training file, and set the scale of the errors.
        basis |= {"training data": training, "split": (rows["train"], split == "test" and rows["valid"])}
    if metric in ("coverage", "interval_width"):
        basis["coverage"] = settings["coverage"]
    return basis | ({"season": settings["season"]} if metric.startswith("seasonal") else {})


def _memory(run: Summary, metric: str, split: str, training: int) -> Basis:
    return {name: run.settings.get(name) for name in ("dataset", "length")}


_BY_COMMAND: dict[str, Callable[[Summary, str, str, int], Basis]] = {
    "train_lm": _language_model,
    "train_classifier": lambda *_: {},
    "train_tagger": _tagger,
    "train_forecaster": _forecaster,
    "train_translator": _translator,
    "train_memory": _memory,
}
