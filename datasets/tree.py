"""Listing the files with some extensions under a folder."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from warpfeed.datasets.texts import terminated

# Files and directories that operating systems and tools create, which never contain samples.
_SYSTEM_NAME = re.compile(
    r"__MACOSX|@eaDir|\.(_.*|DS_Store|AppleDouble|Spotlight-V100|fseventsd|TemporaryItems|Trash(es|-\d+)?"
    r"|@__thumb|thumbnails|snapshots?|zfs|ipynb_checkpoints|cache|huggingface|git|hg|svn|dvc|datalad"
    r"|venv|idea|vscode)",
    re.DOTALL,
)


class Tree:
    """Follows links, and skips hidden names. `omitted` maps skipped paths that may be data to the reason."""

    def __init__(self, root: str, extensions: Iterable[str]) -> None:
        names = [extensions] if isinstance(extensions, str) else extensions
        self.extensions = tuple("." + name.lower().lstrip(".") for name in names if name)
        self.omitted: dict[str, str] = {}
        self.broken_links: set[str] = set()  # whose targets may be directories of samples
        self._root = root

    def paths(self, top: str) -> bytes:
        """Of the files under `top`, as `terminated` gives them."""
        return b"".join(paths for _, paths in sorted(self._walk_directories(top)))

    def contains_files(self, directory: str) -> bool:
        """Return whether `paths(directory)` lists any file. An unreadable directory lists none."""
        return os.access(directory, os.R_OK | os.X_OK) and any(
            paths for _, paths in self._walk_directories(directory)
        )

    def entries(
        self, directory: str, include_hidden_directory: Callable[[str], bool] = lambda name: False
    ) -> tuple[list[str], list[str]]:
        """Return the sorted names of the subdirectories and of the selected files in `directory`."""
        directories, files = [], []
        with os.scandir(directory) as iterator:
            for entry in iterator:
                name = entry.name
                if name[0] in "._@" and _SYSTEM_NAME.fullmatch(name):
                    continue
                has_extension = name.lower().endswith(self.extensions)
                # Unlike os.path.isdir, DirEntry.is_dir raises for a link to itself.
                if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
                    if entry.is_symlink() and self._is_cycle(entry.path):
                        continue
                    if name[0] != "." or include_hidden_directory(name):
                        directories.append(name)
                    elif self.contains_files(entry.path):
                        self.omitted[entry.path] = "its name starts with a dot"
                elif name[0] == ".":
                    if has_extension:
                        self.omitted[entry.path] = "its name starts with a dot"
                elif has_extension:
                    files.append(name)
                elif entry.is_symlink() and not os.path.exists(entry):
                    self.omitted[entry.path] = "it is a broken link"
                    self.broken_links.add(entry.path)
                elif self._select_other_file(entry):
                    files.append(name)
        return sorted(directories), sorted(files)

    def _select_other_file(self, entry: os.DirEntry[str]) -> bool:
        """Return whether to list a file that has none of `extensions`."""
        return False

    def _is_cycle(self, link: str) -> bool:
        """Return whether `link` points to a directory that contains it."""
        target = Path(link).resolve()
        ancestors = [parent.resolve() for parent in Path(link).parents if parent.is_relative_to(self._root)]
        is_cycle = any(ancestor.is_relative_to(target) for ancestor in ancestors)
        if is_cycle and target not in ancestors:  # The target has files that are not listed otherwise.
            self.omitted[link] = "it is a link to a directory that contains it"
        return is_cycle

    def _walk_directories(self, directory: str) -> Iterator[tuple[str, bytes]]:
        """Yield `directory` and each directory below it, with the paths of its files."""
        directories, files = self.entries(directory)
        yield directory, terminated(f"{directory}/{name}" for name in files)
        for name in directories:
            yield from self._walk_directories(os.path.join(directory, name))
