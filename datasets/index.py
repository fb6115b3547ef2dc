"""What is learnt from reading a shard once. Its file is a cache, and is made again if it does not load."""

import hashlib
import json
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from warpfeed.datasets.npz import parse_npz
from warpfeed.datasets.source import to_json
from warpfeed.datasets.texts import Texts

VERSION = 2  # part of each index's name

MAX_IMAGE_BYTES = 1 << 30

_NUMBER_DTYPES = {int: np.int64, float: np.float64, bool: np.bool_}


class Entry(NamedTuple):
    name: str
    target: Any
    fault: str = ""  # why the sample cannot be used


class Index(NamedTuple):
    extents: NDArray[Any]
    names: Texts
    targets: NDArray[Any] | Texts  # numbers, or the JSON of anything else
    faults: dict[int, str]
    size: int  # of the file that the extents are in
    unpacks: bool  # whether that is a copy that `Format.unpack` makes, and not the shard as it is
    classes: list[str]
    target_type: str = ""  # as the shard declares it; empty if no sample has a target
    warning: str = ""  # about contents that are not loaded
    checksum: str = ""  # identifies the shard's contents
    end_checksums: Sequence[str] = ()  # of `read_ends`, for a remote shard without a version

    @classmethod
    def of(
        cls,
        entries: Sequence[Entry],
        extents: NDArray[Any],
        size: int,
        unpacks: bool,
        classes: Sequence[str] = (),
        target_type: str = "",
        warning: str = "",
    ) -> Self:
        faults = {row: entry.fault for row, entry in enumerate(entries) if entry.fault}
        for row in np.flatnonzero(extents["length"] > MAX_IMAGE_BYTES).tolist():
            faults[row] = f"it has {extents['length'][row]:,} bytes, and the limit is {MAX_IMAGE_BYTES:,}"
        extents["length"][list(faults)] = 0
        names = Texts.of([entry.name.replace("\0", "") for entry in entries])
        targets = _pack_targets(entries)
        return cls(extents, names, targets, faults, size, unpacks, list(classes), target_type, warning)

    @classmethod
    def load(cls, path: Path) -> Self | None:
        with suppress(OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile):
            arrays = parse_npz(path.read_bytes())
            faults, *facts = json.loads(arrays["facts"].tobytes())
            targets = Texts(arrays["texts"]) if "texts" in arrays else arrays["numbers"]
            return cls(arrays["extents"], Texts(arrays["names"]), targets, dict(faults), *facts)
        return None

    def save(self, path: Path) -> None:
        facts = json.dumps([list(self.faults.items()), *self[self._fields.index("size") :]])
        arrays: dict[str, Any] = {"extents": self.extents, "names": self.names.data}
        if isinstance(self.targets, Texts):
            arrays["texts"] = self.targets.data
        else:
            arrays["numbers"] = self.targets
        with path.open("wb") as file:
            np.savez(file, facts=np.frombuffer(facts.encode(), np.uint8), **arrays)

    def target(self, row: int) -> Any:
        return (
            json.loads(self.targets[row]) if isinstance(self.targets, Texts) else self.targets[row].tolist()
        )

    def compute_digest(self) -> bytes:
        """Return a hash of the samples' names, extents and targets, and of the classes."""
        targets = self.targets.data if isinstance(self.targets, Texts) else self.targets
        digest = hashlib.sha256(json.dumps([self.classes, list(self.faults)]).encode())
        for array in self.names.data, self.extents, targets:
            digest.update(array.tobytes())
        return digest.digest()


def _pack_targets(entries: Sequence[Entry]) -> NDArray[Any] | Texts:
    """Return an array if one dtype preserves the type and the value of every valid target, or else JSON."""
    values = [entry.target for entry in entries if not entry.fault]
    value_type, *other_types = set(map(type, values)) or {int}
    if value_type in _NUMBER_DTYPES and not other_types:
        with suppress(OverflowError):
            targets: NDArray[Any] = np.zeros(len(entries), _NUMBER_DTYPES[value_type])
            targets[[not entry.fault for entry in entries]] = np.array(values, targets.dtype)
            return targets
    return Texts.of([to_json(entry.target) for entry in entries])
