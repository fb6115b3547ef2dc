"""Resolving paths, URLs, directories, globs and brace ranges to shard files."""

import glob
import os
import re
import warnings
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from warpfeed.datasets.catalog import Catalog
from warpfeed.datasets.prepared import MANIFEST, parse_shard_name
from warpfeed.datasets.source import StrPath
from warpfeed.datasets.store import CONCURRENT_REQUESTS, File, Store
from warpfeed.datasets.threads import thread_pool
from warpfeed.datasets.tree import Tree

MAX_FILES = 1_000_000

_UNSUPPORTED_EXTENSIONS = (".tar.zst", ".tzst", ".tar.lz4")
_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")
# A word that names a split, delimited by non-letters or by camel case.
_SPLIT = re.compile(
    r"(?:(?<![a-zA-Z])|(?<=[a-z])(?=[A-Z]))"
    r"(?i:(?:mini)?(trainval|train|val|test|eval|dev|holdout)(?:ing|id|idation|uation)?(?:set|data|split|images)?)"
    r"(?![a-z])"
)


class Listing(NamedTuple):
    files: list[File]
    source_directories: list[str]  # the local directories that were searched recursively


def find_shards(
    store: Store, patterns: StrPath | Iterable[StrPath], extensions: tuple[str, ...], catalog: Catalog
) -> Listing:
    """List and describe the shards that `patterns` name, and register their manifests in `catalog`."""
    texts = [patterns] if isinstance(patterns, str | os.PathLike) else patterns
    names = list(islice((name for text in texts for name in _expand_braces(os.fspath(text))), MAX_FILES + 1))
    if not 0 < len(names) <= MAX_FILES:
        raise ValueError(f"Name at least one file, and at most {MAX_FILES:,}.")
    locations = list(map(store.parse, names))
    with thread_pool("lister", CONCURRENT_REQUESTS) as pool:
        listings = list(pool.map(partial(_list_location, store, extensions, catalog), locations))
        files = catalog.describe_shards([file for listing in listings for file in listing.files], pool)
    for location, listing in zip(locations, listings, strict=True):
        catalog.check_not_mixed(location, listing.files)
    return Listing(files, [path for listing in listings for path in listing.source_directories])


def _list_location(store: Store, extensions: tuple[str, ...], catalog: Catalog, location: File) -> Listing:
    path = location.bare_path
    exists = location.is_local and os.path.exists(path)
    if not exists and (magic := re.search(r"[*?\[]", path)):
        root, is_recursive = path[: magic.start()].rpartition("/")[0], "**" in path
        files = _select_shards(location, _match_glob(store, location), root, extensions, catalog)
    elif (exists or not path.lower().endswith(extensions)) and store.get_info(location)[
        "type"
    ] == "directory":
        if shards := catalog.list_output(location):
            return Listing(shards, [])
        root, is_recursive = path, True
        files = _select_shards(
            location, _walk_directory(store, location, extensions), root, extensions, catalog
        )
        _check_one_split(location, [file.path.removeprefix(root).lstrip("/") for file in files])
    else:
        return Listing([location], [])
    if not files:
        raise FileNotFoundError(f"{location} has no files that end in {', '.join(extensions)}.")
    return Listing(files, [root] if location.is_local and is_recursive else [])


def _match_glob(store: Store, pattern: File) -> list[str]:
    def glob_remotely(system: Any) -> list[str]:
        system.invalidate_cache()
        return list(system.glob(pattern.path))

    # fsspec would skip local links to directories.
    return (
        glob.glob(pattern.path, recursive=True) if pattern.is_local else store.request(pattern, glob_remotely)
    )


def _walk_directory(store: Store, directory: File, extensions: tuple[str, ...]) -> list[str]:
    if not directory.is_local:
        return list(store.request(directory, lambda system: system.find(directory.path)))
    tree = Tree(directory.path, (*extensions, *_UNSUPPORTED_EXTENSIONS, ".json", ".npy"))
    paths = os.fsdecode(tree.paths(directory.path)).split("\0")
    for path, reason in tree.omitted.items():
        if path.lower().endswith(extensions) or path in tree.broken_links:
            warnings.warn(f"{path} is not loaded, because {reason}.", stacklevel=1)
    return paths


def _select_shards(
    location: File, paths: list[str], root: str, extensions: tuple[str, ...], catalog: Catalog
) -> list[File]:
    """Return the shards among `paths`, sorted, without hidden files below `root`."""
    files = [File(location.system, path) for path in sorted(paths) if "/." not in path.removeprefix(root)]
    if unsupported := [file for file in files if file.name.lower().endswith(_UNSUPPORTED_EXTENSIONS)]:
        warnings.warn(
            f"{len(unsupported):,} files in {location} have an unsupported compression and are not loaded, "
            f"such as {unsupported[0]}. Decompress them.",
            stacklevel=1,
        )
    for file in files:
        if file.name == MANIFEST:  # its shards may all be missing
            catalog.list_output(file.parent)
    return [
        file
        for file in files
        if file.name.lower().endswith(extensions)
        or (catalog.reads_outputs and parse_shard_name(file.name) is not None)
    ]


def _expand_braces(text: str) -> Iterator[str]:
    """Expand `{000..127}` and `{a,b}` in `text`, as a shell does."""
    if not (match := _BRACES.search(text)) or os.path.exists(text):
        yield text
        return
    first, last, choices = match.groups()
    numbers = () if choices else range(int(first), int(last) + 1)
    if not (choices or numbers):
        raise ValueError(f"The range {match[0]} must count upwards.")
    for choice in choices.split(",") if choices else (str(number).zfill(len(first)) for number in numbers):
        yield from _expand_braces(text[: match.start()] + choice + text[match.end() :])


def is_split_name(name: str) -> bool:
    """Return whether all of `name` names a split, as "train", "val2017" and "test_set" do."""
    return bool(_SPLIT.fullmatch(re.sub(r"[-_\d]", "", name)))


def _check_one_split(directory: File, relative_paths: list[str]) -> None:
    """Raise ValueError if `relative_paths` name different splits, as in most datasets on a hub."""
    examples: dict[str, str] = {}
    for path in relative_paths:
        if words := dict.fromkeys(word.lower() for word in _SPLIT.findall(path)):
            examples.setdefault("/".join(words), path)
    if len(examples) > 1:
        splits = sorted(examples)
        example = examples[splits[0]]
        end = max(match.end() for match in _SPLIT.finditer(example))
        pattern = example[:end] + ("*/**/*" if "/" in example[end:] else "*")
        raise ValueError(
            f"{directory} holds files of several splits: {', '.join(splits)} "
            f"({', '.join(examples[split] for split in splits)}). "
            f"Choose with a glob, such as '{directory}/{pattern}'."
        )
