"""The manifest and the indexes of a preprocessed folder. docs/preprocessing.md defines their format.

Users keep these files, so any change that misleads an earlier reader needs a new VERSION,
and the old ones must stay readable.
"""

import io
import json
import re
import zipfile
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from warpfeed.datasets.file_types import describe_file_type
from warpfeed.datasets.npz import parse_npz
from warpfeed.datasets.source import Ints
from warpfeed.datasets.texts import Texts

VERSION = 1

MANIFEST = "warpfeed.json"
REPORT = "skipped.jsonl"
# Version 0.1 also wrote `.index.mcus` files, which are ignored.
SHARD_FILE = re.compile(r"images-\d{6,}\.(tar|npy|index\.npz|index\.mcus)")
_SHARD_NAME = re.compile(r"images-(\d{6,})\.(?:tar|npy)")


def shard_name(number: int, format: str) -> str:
    return f"images-{number:06}.{'npy' if format == 'npy' else 'tar'}"


def parse_shard_name(name: str) -> int | None:
    """Return the shard index in `name`, or None if `shard_name` gives no such name."""
    return int(match[1]) if (match := _SHARD_NAME.fullmatch(name)) else None


def index_name(number: int) -> str:
    return f"images-{number:06}.index.npz"


class Manifest(NamedTuple):
    settings: dict[str, Any]
    source: dict[str, Any]
    classes: list[str]
    shards: list[dict[str, Any]] | None = None  # until the job is finished

    @classmethod
    def parse(cls, data: bytes, name: object) -> Self:
        try:
            fields = json.loads(data)
            if (version := fields["version"]) == VERSION:
                return cls(*(fields[key] for key in cls._fields))
        except (ValueError, KeyError, TypeError) as error:
            description = None if data.startswith(b"{") else describe_file_type(data)
            cause = f"it is {description}" if description else repr(error)
            raise ValueError(f"{name} is damaged, or is no manifest of warpfeed's: {cause}.") from error
        raise ValueError(f"{name} has the format version {version!r}. Upgrade warpfeed to read it.")

    def to_bytes(self) -> bytes:
        return json.dumps({"version": VERSION, **self._asdict()}, indent=1).encode() + b"\n"


class ShardIndex(NamedTuple):
    starts: Ints  # of each image's bytes in the shard
    lengths: Ints
    indices: Ints  # in the source
    origins: Texts
    targets: NDArray[Any] | Texts  # numbers, or the JSON of anything else
    size: int  # of the shard
    skipped: list[tuple[int, str, str]]  # index, origin and cause
    checksum: str = ""  # the shard's sampled checksum; optional

    @classmethod
    def parse(cls, data: bytes, name: object) -> Self:
        try:
            arrays = parse_npz(data)
            starts, lengths, size = arrays["starts"], arrays["lengths"], int(arrays["size"])
            targets = arrays["targets"] if "targets" in arrays else Texts(arrays["json_targets"])
            skipped = json.loads(arrays["skipped"].tobytes())
            origins, checksum = Texts(arrays["origins"]), str(arrays.get("checksum", ""))
            index = cls(starts, lengths, arrays["indices"], origins, targets, size, skipped, checksum)
            if len({len(starts), len(index.origins), len(targets)}) > 1:
                raise ValueError("its columns differ in length")
            if ((starts < 0) | (lengths < 0) | (lengths > size - starts)).any():
                raise ValueError("it points outside its shard")
        except (EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
            description = None if data.startswith(b"PK") else describe_file_type(data)
            raise ValueError(
                f"{name} is damaged: {f'it is {description}' if description else error}"
            ) from error
        return index

    def check_size(self, size: int, shard: object) -> None:
        if size != self.size:
            raise ValueError(f"{shard} has {size:,} bytes, but was written with {self.size:,}")

    def to_bytes(self) -> bytes:
        file, arrays = io.BytesIO(), self._asdict()
        arrays["origins"] = self.origins.data
        arrays["skipped"] = np.frombuffer(json.dumps(self.skipped).encode(), np.uint8)
        if isinstance(self.targets, Texts):
            arrays["json_targets"] = arrays.pop("targets").data
        np.savez(file, **arrays)
        return file.getvalue()
