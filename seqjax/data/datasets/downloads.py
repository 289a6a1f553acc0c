"""Fetching the files of named data sets."""

import dataclasses
import os
from pathlib import Path

from seqjax.errors import UsageError


def github_url(repository: str, revision: str, path: str) -> str:
    """The address of a file. Give a commit as the revision: on a branch, the file can change or move."""
    return f"https://raw.githubusercontent.com/{repository}/{revision}/{path}"


@dataclasses.dataclass(frozen=True)
class RemoteFile:
    path: str  # below the data directory
    url: str
    sha256: str

    def fetch(self) -> Path:
        """The local copy, downloaded first if there is none. An existing copy needs no write access."""
        import pooch

        local = (
            Path(os.environ.get("SEQJAX_DATA") or pooch.os_cache("seqjax") / "data").expanduser() / self.path
        )
        if not local.exists():
            try:
                downloader = pooch.HTTPDownloader(timeout=30)
                pooch.retrieve(
                    self.url, f"sha256:{self.sha256}", local.name, local.parent, downloader=downloader
                )
            except (OSError, ValueError) as error:
                raise UsageError(
                    f"the download failed: {error}\nFetch {self.url} yourself and save it as {local}, "
                    f"or set SEQJAX_DATA to a directory that holds {self.path}"
                ) from error
        # Left to pooch, a file that differs would be overwritten, and it may be someone's own work.
        elif pooch.file_hash(str(local)) != self.sha256:
            raise UsageError(
                f"{local} does not have the expected sha256, {self.sha256}. "
                f"Move it away, or replace it with {self.url}"
            )
        return local.absolute()


@dataclasses.dataclass(frozen=True)
class NamedSet:
    files: dict[str, list[RemoteFile]]
    settings: dict[str, object] = dataclasses.field(default_factory=dict)  # that are customary with it

    def fetch(self) -> dict[str, list[str]]:
        """The local paths, by split."""
        return {split: [str(file.fetch()) for file in files] for split, files in self.files.items()}
