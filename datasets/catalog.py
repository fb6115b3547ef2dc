"""Opening the outputs of `preprocess` by their manifests and indexes, however their shards are named."""

import hashlib
import math
import os
from collections import defaultdict
from concurrent.futures import Executor
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warpfeed.datasets.arrays import CHANNELS, FLOAT_CHANNELS, check_dtype
from warpfeed.datasets.checksums import compute_sampled_checksum
from warpfeed.datasets.file_types import describe_file
from warpfeed.datasets.index import Index
from warpfeed.datasets.prepared import (
    MANIFEST,
    Manifest,
    ShardIndex,
    index_name,
    parse_shard_name,
    shard_name,
)
from warpfeed.datasets.prepared_tars import find_mismatched_row
from warpfeed.datasets.source import EXTENT, NO_LABEL, StoreError, StrPath
from warpfeed.datasets.store import File, Store

# The samples that are compared with their index on opening: in all tars together, and at least in each.
_VERIFIED_ROW_COUNT, _MIN_VERIFIED_ROW_COUNT = 2048, 16

# The settings that determine the pixels' meaning, with their values for the format "copy", which omits them.
_PIXEL_SETTINGS = {"ops": [], "mode": "RGB", "exif": True, "dtype": None, "shape": None}
_OPTIONAL_PIXEL_SETTINGS = {"background", "function_dtype"}  # compared only if both manifests have them
_FINISH_COPYING = "Finish the upload or the copy."


class Planes(NamedTuple):
    """Of a shard that holds CHW arrays, and not image files."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class _Output(NamedTuple):
    directory: File
    manifest: Manifest
    shards: dict[str, dict[str, Any]]  # the manifest's entries that have samples, by file name


class _PreparedShard(NamedTuple):
    output: _Output
    file: File  # in the output's directory, even if the user named a link to it

    @property
    def shard_index(self) -> int:
        return parse_shard_name(self.file.name) or 0


class Catalog:
    """An index has the stored images and targets. Other parts of a sample are found by scanning its tar."""

    def __init__(self, store: Store, image: str | None, target: str | None, reads_outputs: bool) -> None:
        self._store, self._has_targets, self.reads_outputs = store, target is not None, reads_outputs
        self._uses_indexes = image is None and target in ("cls", None)
        self._outputs: dict[tuple[Any, str], _Output | None] = {}
        self._shards: dict[str, _PreparedShard] = {}  # by URL
        self._plain_directories: set[str] = set()
        self._checksums: dict[str, str] = {}  # by URL, as the indexes store them

    def list_output(self, directory: File) -> list[File]:
        """Return the shards in the manifest of `directory`, or none if it has no manifest."""
        output = self._read_output(directory)
        return [directory.child(name) for name in output.shards] if output else []

    def describe_shards(self, files: list[File], pool: Executor) -> list[File]:
        """Describe `files`, and check that every output that was found is complete.

        Shards that a manifest lists without samples are omitted.
        """
        self._shards = {file.url: shard for file in files if (shard := self._find_prepared_shard(file))}
        outputs = sorted(filter(None, self._outputs.values()), key=lambda output: output.directory.url)
        _check_same_settings(outputs)
        named = {(id(shard.output), shard.file.name): shard for shard in self._shards.values()}
        listed = [
            named.get((id(output), name)) or _PreparedShard(output, output.directory.child(name))
            for output in outputs
            for name in output.shards
        ]
        described = {file.url: file for file in pool.map(self._describe_listed_shard, listed)}
        empty_urls = {
            url for url, shard in self._shards.items() if shard.file.name not in shard.output.shards
        }
        if not (files := [file for file in files if file.url not in empty_urls]):
            raise FileNotFoundError("The shards hold no images, since all were skipped as bad.")
        return list(pool.map(lambda file: described.get(file.url) or self._store.describe(file), files))

    def check_not_mixed(self, location: File, files: list[File]) -> None:
        """Raise ValueError if one directory or glob matched both an output and other shards."""
        examples = {file.url in self._shards: file for file in files}
        if len(examples) > 1:
            raise ValueError(
                f"{location} includes both {self._shards[examples[True].url].output.directory}, which "
                f"preprocess wrote, and other shards such as {examples[False]}, which may hold the same "
                "samples. Choose with a narrower glob, or pass a list of the directories or globs to join."
            )

    def check_target_types(self, files: list[File], indexes: list[Index]) -> None:
        """Raise ValueError if the dtype of a batch's targets would depend on the outputs of its samples."""
        dtypes: defaultdict[str, set[str]] = defaultdict(set)
        for file, index in zip(files, indexes, strict=True):
            if file in self and isinstance(index.targets, np.ndarray):
                dtypes[str(self._shards[file.url].output.directory)].add(index.targets.dtype.name)
        examples = {
            any(name.startswith("float") for name in names): f"{directory} has {', '.join(sorted(names))}"
            for directory, names in dtypes.items()
        }
        if len(examples) > 1:
            raise ValueError(
                f"Outputs can be joined only with targets of one type, but {examples[False]} and "
                f"{examples[True]}. Convert the source's targets and run preprocess again."
            )

    def get_planes(self, files: list[File]) -> Planes | None:
        if len(kinds := set(map(self._get_shard_planes, files))) > 1:
            raise ValueError("Folders of arrays can be joined only with others of the same shape and dtype.")
        return kinds.pop()

    def __contains__(self, file: File) -> bool:
        return self._uses_indexes and file.url in self._shards

    def load_index(self, file: File, verifies_all_rows: bool = False) -> Index:
        """Load the stored index of `file`. A local shard is verified against it."""
        shard = self._shards[file.url]
        index_file = shard.file.parent.child(index_name(shard.shard_index))
        try:
            data = self._store.read(index_file)
        except FileNotFoundError:
            raise FileNotFoundError(f"The index {index_file} does not exist. {_FINISH_COPYING}") from None
        stored = ShardIndex.parse(data, index_file)
        stored.check_size(file.size, file)
        planes = self._get_shard_planes(file)
        if planes and (stored.lengths != math.prod(planes.shape) * planes.dtype.itemsize).any():
            raise ValueError(f"{index_file} does not agree with the shape in {MANIFEST}.")
        extents: NDArray[Any] = np.zeros(len(stored.starts), EXTENT)
        extents["start"], extents["length"] = stored.starts, stored.lengths
        targets = stored.targets if self._has_targets else np.full(len(extents), NO_LABEL)
        index = Index(extents, stored.origins, targets, {}, stored.size, False, shard.output.manifest.classes)
        self._checksums.setdefault(file.url, stored.checksum)
        if file.is_local:
            return index._replace(checksum=self.verify_shard(file, file.path, index, verifies_all_rows))
        return index._replace(checksum=hashlib.sha256(data).hexdigest())

    def verify_shard(self, file: File, path: StrPath, index: Index, verifies_all_rows: bool = False) -> str:
        """Raise StoreError unless `path` is the shard that `index` describes. Return its sampled checksum."""
        checksum = compute_sampled_checksum(path)
        has_other_checksum = self._checksums[file.url] not in ("", checksum)
        if self._get_shard_planes(file):
            difference = "its checksum differs" if has_other_checksum else ""
        else:  # by its members, since a corrupt image is only a bad sample
            row_count = max(_VERIFIED_ROW_COUNT // len(self._shards), _MIN_VERIFIED_ROW_COUNT)
            row_count = len(index.names) if verifies_all_rows or has_other_checksum else row_count
            row = find_mismatched_row(path, index, row_count, self._has_targets)
            difference = "" if row is None else f"the sample {index.names[row]} differs"
        if difference:
            raise StoreError(
                f"{file} has changed since preprocess wrote its index: {difference}. Restore the shard, "
                "or delete it and run the same preprocess command again."
            )
        return checksum

    def _read_output(self, directory: File) -> _Output | None:
        key = directory.system, directory.bare_path.rstrip("/")
        if self.reads_outputs and key not in self._outputs:
            data = self._read_optional(directory.child(MANIFEST))
            self._outputs.setdefault(key, None if data is None else _parse_output(directory, data))
        return self._outputs.get(key)

    def _read_optional(self, file: File) -> bytes | None:
        """Return the contents of `file`, or None if it does not exist.

        A store denies access to a missing file if the credentials do not permit listing, as in a signed URL.
        """
        with suppress(FileNotFoundError, NotADirectoryError, *(() if file.is_local else [PermissionError])):
            return self._store.read(file)
        return None

    def _find_prepared_shard(self, file: File) -> _PreparedShard | None:
        shard_index = parse_shard_name(file.name) if self.reads_outputs else None
        if shard_index is not None and (output := self._read_output(file.parent)):
            if file.name not in output.shards and not _is_empty_shard(output.manifest, shard_index):
                raise ValueError(f"{file} is not listed in {file.parent.child(MANIFEST)}. Remove it.")
            return _PreparedShard(output, file)
        if file.is_local and os.path.islink(file.path) and os.path.exists(file.path):
            return self._find_prepared_shard(File(file.system, os.path.realpath(file.path)))
        if shard_index is not None:
            self._check_no_index(file, shard_index)
        return None

    def _check_no_index(self, file: File, shard_index: int) -> None:
        """Raise FileNotFoundError if only the manifest is missing. Ask a store once for each directory."""
        if file.is_local or file.parent.bare_path not in self._plain_directories:
            if self._read_optional(file.parent.child(index_name(shard_index))) is not None:
                raise FileNotFoundError(
                    f"{file} has an index from preprocess, but {file.parent.child(MANIFEST)} does not exist. "
                    f"{_FINISH_COPYING} To read only the tars that are present, delete the index files."
                )
            self._plain_directories.add(file.parent.bare_path)

    def _describe_listed_shard(self, shard: _PreparedShard) -> File:
        incomplete = f"{shard.output.directory} is incomplete, or differs from its {MANIFEST}"
        try:
            file = self._store.describe(shard.file)
        except FileNotFoundError:
            raise FileNotFoundError(f"{incomplete}: {shard.file} does not exist. {_FINISH_COPYING}") from None
        if file.size != (size := shard.output.shards[file.name]["bytes"]):
            description = describe_file(file.path) if file.is_local else None
            raise ValueError(
                f"{incomplete}: {file} has {file.size:,} bytes, but was written with {size:,}. "
                f"{f'It begins like {description}. ' if description else ''}{_FINISH_COPYING}"
            )
        return file

    def _get_shard_planes(self, file: File) -> Planes | None:
        shard = self._shards.get(file.url)
        if not shard or (settings := shard.output.manifest.settings)["format"] != "npy":
            return None
        planes, directory = (
            Planes(np.dtype(settings["dtype"]), tuple(settings["shape"])),
            shard.output.directory,
        )
        if not self._uses_indexes:
            raise ValueError(f"{directory} holds arrays, whose samples have no other parts to choose.")
        channels = CHANNELS if planes.dtype == np.uint8 else FLOAT_CHANNELS
        if len(planes.shape) != 3 or planes.shape[0] not in channels:
            raise ValueError(
                f"{directory} holds arrays of the shape {planes.shape}, not images. Use numpy.load."
            )
        check_dtype(planes.dtype, str(directory))
        return planes


def _parse_output(directory: File, data: bytes) -> _Output:
    directory = directory._replace(is_verified=True)
    manifest = Manifest.parse(data, directory.child(MANIFEST))
    if manifest.shards is None:
        raise ValueError(f"The job that writes {directory} is not finished. Run the same command again.")
    shards = {
        shard_name(shard_index, manifest.settings["format"]): entry
        for shard_index, entry in enumerate(manifest.shards)
        if entry["samples"]
    }
    if not shards:
        raise FileNotFoundError(f"{directory} holds no images, since all were skipped as bad.")
    return _Output(directory, manifest, shards)


def _is_empty_shard(manifest: Manifest, shard_index: int) -> bool:
    return any(not entry["samples"] for entry in (manifest.shards or [])[shard_index : shard_index + 1])


def _check_same_settings(outputs: list[_Output]) -> None:
    """Raise ValueError if `outputs` were written with settings that give different pixels."""
    for output in outputs[1:]:
        settings = outputs[0].manifest.settings, output.manifest.settings
        names = _PIXEL_SETTINGS | dict.fromkeys(sorted(_OPTIONAL_PIXEL_SETTINGS.intersection(*settings)))
        for name, default in names.items():
            expected, actual = (values.get(name, default) for values in settings)
            if expected != actual:
                raise ValueError(
                    f"Outputs can be joined only with others of the same {name}, but {outputs[0].directory} "
                    f"was written with {name}={expected} and {output.directory} with {name}={actual}. "
                    "Open one of them, or run preprocess with the same settings for both."
                )
