"""Which runs a metric can rank."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from seqjax.models.cell_outputs import agree
from seqjax.studies.summaries import Summary
from seqjax.training.config import TrainingConfig
from seqjax.training.task import Task

# What gives a run's figure its meaning, by name. Figures compare only if all of it is equal.
Basis: TypeAlias = dict[str, Any]

_OF_TRAINING = frozenset(TrainingConfig().as_dict())
_ROUNDING = 2e-6  # of a stored output, which has seven digits
_CELL_SETTINGS = ("cell", "cell_options", "hidden_size", "implementation")
_ROW_SETTINGS = ("label_column", "label_delimiter", "header", "format", "encoding", "decimal", "time_column")


def bases(runs: Sequence[Summary], metric: str, split: str = "valid") -> list[Basis]:
    """The basis of each run's figure. These compare only with each other."""
    scored, trained = _same_data(runs, split), _same_data(runs, "train")
    terms = _loss_terms(runs) if metric == "loss" else [{}] * len(runs)
    return [
        {"command": run.command, f"{'validation' if split == 'valid' else split} data": data}
        | {f"meaning of {metric}": _definition(run, metric)}
        | own
        | run.basis(metric, split, training)
        for run, data, training, own in zip(runs, scored, trained, terms, strict=True)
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
    # A sweep has checked the seeds of a trial, which share its name, against the code itself.
    is_twin = first.name != second.name and (first.settings, first.data) == (second.settings, second.data)
    if is_twin and both_recorded("task_outputs", []):
        old, new = ours["task_outputs"], theirs["task_outputs"]
        if old["batch"] == new["batch"] and not agree(old["outputs"], new["outputs"]):
            return f"the code of {first.task}"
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
    given, files = run.data, record["data_files"]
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
    if (
        isinstance(paths, list)
        and paths
        and files.keys() >= {*paths}
        and (rule == "whole" or "windows" in record)
    ):
        found.append((rule, [files[path] for path in paths], [stored.get(name) for name in _ROW_SETTINGS]))
    return found


def _definition(run: Summary, metric: str) -> tuple[str | None, bool]:
    """Tasks of the user's own are taken to mean the same by one name, unless that is "loss"."""
    is_by_name = run.command == Task.command and metric != "loss"
    return None if is_by_name else run.entry.get("scored_by"), run.is_maximized(metric)


def _loss_terms(runs: Sequence[Summary]) -> list[Basis]:
    """For each run, the settings or code that change the validation loss of the very same predictions.

    Such is the weight of a penalty. It shows in what the runs' tasks computed for fixed inputs.
    """
    found, first = [Basis() for _ in runs], dict[str, tuple[Summary, float]]()
    causes: dict[str | None, list[set[str]]] = {}
    for run, basis in zip(runs, found, strict=True):
        outputs, owner = run.record.get("task_outputs", {}).get("outputs", {}), run.entry.get("scored_by")
        predicts = any(norm for norm, *_ in outputs.get("predictions", ()))
        if run.command != Task.command or not predicts or "loss" not in outputs:
            continue
        loss = outputs["loss"][-1][0] or 0  # as it is reported, which may leave terms out
        other, theirs = first.setdefault(repr((owner, outputs["predictions"])), (run, loss))
        if math.isclose(loss, theirs, rel_tol=_ROUNDING):
            continue
        differing = {name for name, _ in run.settings.items() ^ other.settings.items()}
        if names := differing - _OF_TRAINING:
            causes.setdefault(owner, []).append(names)
        elif run.record["data_sha256"] == other.record["data_sha256"]:
            basis["loss function"] = loss
    for owner, sets in causes.items():
        # What differed only beside a proven cause, as dropout may, is none.
        proven = {name for each in sets if len(each) == 1 for name in each}
        names = proven.union(*(each for each in sets if not each & proven))
        for run, basis in zip(runs, found, strict=True):
            if run.entry.get("scored_by") == owner:
                basis |= {name: run.settings.get(name) for name in sorted(names)}
    return found
