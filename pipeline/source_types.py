"""Detect the type of the source that a command line names. What is ambiguous is an error."""

import os
import warnings
from pathlib import Path
from typing import Literal

from warpfeed.datasets.file_types import describe_file
from warpfeed.datasets.image_scanner import ImageScanner
from warpfeed.datasets.prepared import MANIFEST
from warpfeed.datasets.shards import TAR_EXTENSIONS
from warpfeed.datasets.tree import Tree
from warpfeed.datasets.urls import split_query

SourceType = Literal["images", "tar", "parquet", "table", "npy", "python"]

_EXTENSIONS: dict[SourceType, tuple[str, ...]] = {
    "tar": TAR_EXTENSIONS,
    "parquet": (".parquet",),
    "table": (".csv", ".tsv", ".txt"),
    "npy": (".npy",),
}
_SUPPORTED = "a folder, a CSV, tar, Parquet or .npy file, a pattern or URL of shards, or module:name"


def detect_source_type(source: str) -> SourceType:
    if "://" in source:
        return "parquet" if _match_extension(source, split_query(source)[0]) == "parquet" else "tar"
    if os.path.isdir(source):
        return _detect_directory_type(os.path.abspath(source))
    if source_type := _match_extension(source):
        return source_type
    if os.path.isfile(source):
        file_type = describe_file(source) or "a file of an unknown type"
        raise ValueError(
            f"{source} is {file_type}, and its extension is not that of a source. SRC is {_SUPPORTED}. "
            "If it is one of those, name its type with --source-type."
        )
    if ":" in source:
        return "python"
    raise FileNotFoundError(
        f"{source} is not {_SUPPORTED}. A pattern needs the shards' extension, or --source-type."
    )


def _match_extension(*names: str) -> SourceType | None:
    matches = (
        key for key, extensions in _EXTENSIONS.items() for name in names if name.lower().endswith(extensions)
    )
    return next(matches, None)


def _detect_directory_type(directory: str) -> SourceType:
    if os.path.lexists(os.path.join(directory, MANIFEST)):
        return "tar"
    with warnings.catch_warnings(action="ignore"):  # the dataset repeats them when it opens
        examples = _find_examples(directory)
        if len(examples) < 2:
            return next(iter(examples), "images")
        is_class_tree = "images" in examples and _is_class_tree(directory)
    found = " and ".join(f"{key} ({os.path.relpath(path, directory)})" for key, path in examples.items())
    if not is_class_tree:
        raise ValueError(
            f"{directory} holds several types of source: {found}. Choose one with --source-type."
        )
    warnings.warn(
        f"{directory} holds {found}. Only the images are read, unless --source-type says otherwise.",
        stacklevel=1,
    )
    return "images"


def _find_examples(directory: str) -> dict[SourceType, str]:
    """Return one path for each type of source under `directory`."""
    shards = os.fsdecode(Tree(directory, (*TAR_EXTENSIONS, ".parquet")).paths(directory)).split("\0")[:-1]
    shard_set, examples = set(shards), dict[SourceType, str]()
    for path in shards:
        if (source_type := _match_extension(path)) and not (
            source_type == "parquet" and _is_metadata(path, shard_set)
        ):
            examples.setdefault(source_type, path)
    if shards and (images := ImageScanner(directory).paths(directory)):
        examples["images"] = os.fsdecode(images.partition(b"\0")[0])
    elif shards and not examples:
        examples["parquet"] = shards[0]
    return examples


def _is_metadata(parquet_path: str, shards: set[str]) -> bool:
    """Return whether the file describes the images beside it, as img2dataset's and Hugging Face's do."""
    base = Path(parquet_path).with_suffix("")
    return (
        base.name == "metadata"
        or base.is_dir()
        or any(f"{base}{extension}" in shards for extension in TAR_EXTENSIONS)
    )


def _is_class_tree(directory: str) -> bool:
    """Return whether `directory` has no images itself, and several subdirectories that all have some."""
    scanner = ImageScanner(directory)
    subdirectories, images = scanner.entries(directory)
    paths = [os.path.join(directory, name) for name in subdirectories]
    return not images and len(paths) > 1 and all(map(scanner.contains_files, paths))
