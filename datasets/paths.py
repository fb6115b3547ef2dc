"""Resolve the image paths that a table or an annotation file lists."""

import os
import unicodedata

from warpfeed.datasets.source import StrPath

_PROBE_COUNT = 32


class PathResolver:
    """Accepts backslashes, "~" and either Unicode normalization form, unless the name exists as written."""

    def __init__(self, root: StrPath, suffix: str = "") -> None:
        self.root, self.suffix = os.path.abspath(os.path.expanduser(root)), suffix

    def resolve_path(self, name: str) -> str:
        """Return the path for `name`, which need not exist. Only an ambiguous name costs a system call."""
        name += self.suffix
        if name.isascii() and "\\" not in name and not name.startswith(("/", "~")):
            return f"{self.root}/{name}"
        posix_name = os.path.expanduser(name.replace("\\", "/"))
        spellings = name, posix_name, *(unicodedata.normalize(form, posix_name) for form in ("NFC", "NFD"))
        # File names are UTF-8, whatever this process's locale.
        names = (os.fsdecode(text.encode(errors="surrogateescape")) for text in dict.fromkeys(spellings))
        paths = [os.path.join(self.root, name) for name in names]
        return next(filter(os.path.isfile, paths), paths[0]) if len(paths) > 1 else paths[0]

    def is_file(self, name: str) -> bool:
        return bool(name) and os.path.isfile(self.resolve_path(name))


def select_probes(names: list[str]) -> list[str]:
    """Return a few evenly spaced `names`, to test a root directory without a system call for each file."""
    return names[:: len(names) // _PROBE_COUNT + 1]
