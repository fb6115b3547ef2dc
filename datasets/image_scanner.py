"""List the image files under a directory, and report every other file that may be an image."""

import os
import re
import warnings
from collections.abc import Iterable

from warpfeed.datasets.file_types import HEADER_BYTES, describe_file_type
from warpfeed.datasets.files import EXTENSIONS
from warpfeed.datasets.tree import Tree

DEFAULT_EXTENSIONS = (*EXTENSIONS, "")  # "" selects files without an extension, by their signature

# Files that commonly accompany images. Any other file that is not loaded is reported.
_NON_IMAGE_EXTENSIONS = (
    *(".txt", ".caption", ".cls", ".cat", ".pts", ".lst", ".list", ".names", ".log", ".md", ".rst", ".html"),
    *(".json", ".jsonl", ".geojson", ".xml", ".xmp", ".aae", ".yaml", ".yml", ".toml", ".ini", ".cfg"),
    *(".csv", ".tsv", ".xls", ".xlsx", ".docx", ".pdf", ".db", ".cache", ".md5", ".sha256", ".dvc", ".lock"),
    *(".npy", ".npz", ".mat", ".h5", ".pkl", ".pt", ".pth", ".safetensors", ".parquet", ".tfw", ".prj"),
    *(".py", ".pyc", ".ipynb", ".sh", ".zip", ".tar", ".gz", ".tgz", ".mp4", ".mov", ".avi", ".wav", ".mp3"),
    ":zone.identifier",  # which WSL creates beside each downloaded file
)
_IGNORED_EXTENSIONS = (*_NON_IMAGE_EXTENSIONS, *EXTENSIONS)  # the latter, if `extensions` excludes them
_EXTENSION = re.compile(r"\.\d?[a-z]\w{0,11}\Z|~\Z", re.IGNORECASE)  # "scan.001" has none
DECODABLE_TYPE = re.compile(r"an? (JPEG|PNG|GIF|WebP|BMP|TIFF|JPEG 2000|AVIF) image")
NON_TEXT = re.compile(rb"[\0-\x08]|\AP[1-7fF]\s")  # A Netpbm image may consist of printable characters.
_MAX_REPORTED_PATHS = 5


class ImageScanner(Tree):
    def __init__(self, root: str, extensions: Iterable[str] = DEFAULT_EXTENSIONS) -> None:
        extensions = [extensions] if isinstance(extensions, str) else list(extensions)
        super().__init__(root, extensions)
        self._selects_by_signature = "" in extensions

    def warn_about_omitted_files(self) -> None:
        if self.omitted:
            warnings.warn(self._describe_omitted_files(), stacklevel=3)

    def create_empty_error(self, directory: str) -> FileNotFoundError:
        message = f"{directory} holds no images. Looked for {', '.join(self.extensions)}."
        return FileNotFoundError(f"{message} {self._describe_omitted_files()}" if self.omitted else message)

    def find_broken_directory_links(self, directory: str) -> list[str]:
        """Return the broken links that `entries(directory)` found, unless their names are those of files."""
        return sorted(
            link
            for link in self.broken_links
            if os.path.dirname(link) == directory and not link.lower().endswith(_IGNORED_EXTENSIONS)
        )

    def _describe_omitted_files(self) -> str:
        """Name one path for each reason."""
        examples = {reason: path for path, reason in sorted(self.omitted.items(), reverse=True)}
        details = [f"{path!r} ({reason})" for reason, path in reversed(examples.items())]
        return (
            f"Left out {len(self.omitted):,} files or directories that may contain images, such as "
            f"{', '.join(details[:_MAX_REPORTED_PATHS])}. To load one, rename it, or add its extension to "
            "ImageFolder's extensions= if Pillow or a plugin of it reads the format."
        )

    def _select_other_file(self, entry: os.DirEntry[str]) -> bool:
        if entry.name.lower().endswith(_IGNORED_EXTENSIONS) or not entry.is_file():
            return False
        if extension := _EXTENSION.search(entry.name):
            self.omitted[entry.path] = f"its extension is {extension[0].lower()!r}"
            return False
        try:
            with open(entry, "rb", buffering=0) as file:
                header = file.read(HEADER_BYTES)
        except OSError as error:
            self.omitted[entry.path] = f"it has no extension and cannot be read: {error.strerror}"
            return False
        file_type = describe_file_type(header)
        if self._selects_by_signature and file_type and DECODABLE_TYPE.fullmatch(file_type):
            return True
        if file_type or NON_TEXT.search(header):
            self.omitted[entry.path] = f"it has no extension, and is {file_type or 'of an unknown format'}"
        return False
