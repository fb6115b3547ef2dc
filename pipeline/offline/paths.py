"""Validate the paths of a job's source and output."""

import errno
import os
from pathlib import Path

from warpfeed.datasets.adapters import parts_of
from warpfeed.datasets.items import Dataset
from warpfeed.datasets.source import StrPath


def check_links(path: StrPath) -> None:
    """Raise OSError if `path` or one of its parents is a symbolic link that leads nowhere."""
    for link in filter(os.path.islink, [Path(path), *Path(path).parents]):
        try:
            link.stat()
        except OSError as error:
            cause = "leads back to itself" if error.errno == errno.ELOOP else f"fails: {error.strerror}"
            raise type(error)(
                f"{link} is a symbolic link to {os.readlink(link)}, which {cause}. "
                "Repair or delete the link, or pass another path."
            ) from None


def resolve_output_directory(out: StrPath, dataset: Dataset) -> Path:
    if "://" in os.fspath(out):
        raise ValueError(
            "The output must be a directory on a file system, not a URL. Upload it when it is done."
        )
    directory = Path(out).expanduser().absolute()
    check_links(directory)
    for path in directory, *directory.parents:
        if path.exists() and not path.is_dir():
            raise FileExistsError(f"{path} is a file. Choose a new directory.")
    for root in _list_searched_directories(dataset):
        if directory.resolve().is_relative_to(os.path.realpath(root)):
            raise ValueError(
                f"{directory} is inside the source {root}, and would become a part of it. "
                "Choose a directory outside it."
            )
    return directory


def _list_searched_directories(dataset: Dataset) -> list[StrPath]:
    """Return the directories in which `dataset` would find new files if it were opened again."""
    directories: list[StrPath] = []
    for part in parts_of(dataset):
        directories += getattr(part, "source_directories", ())
        if any(base.__name__ in ("ImageFolder", "DatasetFolder") for base in type(part).__mro__):
            directories += [part.root] if hasattr(part, "root") else []
    return directories
