"""The files of a model on the Hugging Face hub, or in a folder."""

from pathlib import Path

from seqjax.errors import UsageError
from seqjax.errors import require as require_library

# It is read, with JSON, in place of any pickle, which could run code.
WEIGHTS = "model.safetensors"


def located(model: str | None) -> str | None:
    """A folder's absolute path, so that a flagfile works from any directory, or else the name as it is."""
    return str(folder.absolute()) if model and (folder := Path(model).expanduser()).is_dir() else model


def require(model: str, name: str) -> Path:
    if (path := fetch(model, name)) is None:
        raise UsageError(f"--hub_model={model} has no {name}")
    return path


def fetch(model: str, name: str) -> Path | None:
    if (folder := Path(model).expanduser()).is_dir():
        return folder / name if (folder / name).is_file() else None
    require_library("huggingface_hub", "--hub_model")
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(model, name))
    except errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:  # The client passes on its HTTP library's errors, among others.
        cause = " ".join(str(error).split())[:300]
        raise UsageError(
            f"--hub_model={model} is not a folder, and fetching it failed ({cause}). "
            f"Check the name, or give a folder that holds {name} and {WEIGHTS}"
        ) from error
