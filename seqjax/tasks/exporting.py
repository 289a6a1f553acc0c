"""A run's best checkpoint as files that need no seqjax: the model, its vocabularies and a description."""

import dataclasses
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from seqjax import __version__
from seqjax.cells.precision import mixed_precision
from seqjax.cells.shapes import is_key
from seqjax.commands import is_built_in
from seqjax.errors import UsageError
from seqjax.interop.exporting import as_onnx, as_stablehlo
from seqjax.interop.signature import named
from seqjax.interop.tracing import Traced, printable
from seqjax.strict_json import to_json
from seqjax.training import task_settings
from seqjax.training.run_directory import as_archive
from seqjax.training.trained import TrainedModel

_DESCRIPTION, _CARRY, _WRITER = "export.json", "initial_carry.npz", "seqjax export"

Written = tuple[bytes, dict[str, Any], Mapping[str, str | bytes]]  # a model, facts, and further files


def _program(serialise: Callable[..., tuple[bytes, Traced]]) -> Callable[[TrainedModel], Written]:
    def write(trained: TrainedModel) -> Written:
        signature = trained.signature()
        function = mixed_precision(trained.config.dtype)(signature.function)
        is_the_users = not is_built_in(type(trained.task))
        content, traced = serialise(dataclasses.replace(signature, function=function), compares=is_the_users)
        arrays = {"inputs": _described(traced.inputs), "outputs": _described(traced.outputs)}
        files = {
            name: each for name, each in trained.files().items() if name not in trained.files_in_signature
        }
        files |= {_CARRY: as_archive(carry)} if (carry := signature.initial_carry) else {}
        return content, {**arrays, "min_sizes": traced.min_sizes, **signature.facts}, files

    return write


def _weights(trained: TrainedModel) -> Written:
    import safetensors.numpy

    # An Equinox module has options among its leaves.
    leaves = named(trained.params) | named(trained.state, "_state")
    arrays = {name: _plain(x) for name, x in leaves.items() if isinstance(x, jax.Array | np.ndarray)}
    return safetensors.numpy.save(arrays), {"weights": _described(arrays)}, trained.files()


FORMATS = {"onnx": _program(as_onnx), "stablehlo": _program(as_stablehlo), "safetensors": _weights}


def export(trained: TrainedModel, format: str, output: str | os.PathLike[str] | None) -> dict[str, Any]:
    """Returns the description, and the "folder" that holds the files."""
    if format not in FORMATS:
        raise UsageError(f"format is {format!r}; expected one of {', '.join(FORMATS)}")
    run, task = trained.run.path, trained.task
    if not task.takes_steps:
        name = f"--model={task.config.model}" if hasattr(task.config, "model") else type(task).__name__
        raise UsageError(f"{run} holds a fit of {name}, which is no neural network and cannot be exported")
    path = Path(output or f"exports/{run.resolve().name}-{format}")
    if (suffix := path.suffix.lower().removeprefix(".")) in FORMATS.keys() - {format}:
        raise UsageError(f"{path} ends in .{suffix}, and the format is {format}")
    model = path if suffix == format else path / f"model.{format}"
    if (folder := model.parent).resolve() == run.resolve():
        raise UsageError(f"{folder} is the run's own directory. Give another --output")

    content, facts, further = FORMATS[format](trained)
    files: dict[str, str | bytes] = {**further, model.name: content}
    description = {
        "written_by": _WRITER,
        "seqjax_version": __version__,
        "format": format,
        "model": model.name,
        "files": sorted(files),
        "command": task.command,
        "step": trained.step,
        **facts,
        "settings": _settings(task),
    }
    _write(folder, files | {_DESCRIPTION: to_json(description, indent=2)}, _earlier_files(model))
    return {"folder": str(folder), **description}


def _described(arrays: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: {"shape": printable(x.shape), "dtype": np.dtype(x.dtype).name} for name, x in arrays.items()
    }


def _plain(x: Any) -> np.ndarray:
    return np.array(jax.random.key_data(x) if is_key(x) else x, order="C")


def _settings(task: Any) -> dict[str, Any]:
    """Without paths, which would tell whoever gets the model about this machine."""
    paths = {item.name for item in task_settings.declarations(type(task)) if item.spec.is_path}
    return {
        name: value
        for name, value in task_settings.as_dict(task).items()
        if name not in paths and not (isinstance(value, str) and Path(value).is_absolute())
    }


def _earlier_files(model: Path) -> set[str]:
    """Those of an earlier export to the same file. Another model's vocabulary must stay beside it."""
    try:
        earlier = json.loads((model.parent / _DESCRIPTION).read_bytes())
        is_ours = (earlier["written_by"], earlier["model"]) == (_WRITER, model.name)
        return {_DESCRIPTION, *earlier["files"]} if is_ours else set()
    except (OSError, ValueError, KeyError, TypeError):
        return set()


def _write(folder: Path, files: Mapping[str, str | bytes], earlier: set[str]) -> None:
    for name in sorted(files.keys() - earlier):
        if (folder / name).exists():
            raise UsageError(
                f"{folder / name} exists, and is no part of an earlier export to the same file. "
                "Give each export a folder of its own, with --output"
            )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path in (path for path in folder.iterdir() if path.name in earlier):
            path.unlink()
        # The description comes first, so that an interrupted export can be repeated.
        for name, content in reversed([*files.items()]):
            (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    except OSError as error:
        raise UsageError(f"cannot write {error.filename or folder}: {error.strerror}") from error
