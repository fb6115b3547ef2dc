"""Putting a batch's samples into a tar's blocks. `tarfile` would take longer for each than decoding does."""

import json
import tarfile
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warpfeed.chunk import split
from warpfeed.datasets import native
from warpfeed.datasets.source import SPAN, Bytes, Ints, Targets, to_json
from warpfeed.ops.jit import jit_without_gil
from warpfeed.ops.ragged import pack

BLOCK = tarfile.BLOCKSIZE
END = bytes(2 * BLOCK)

_MEMBERS = 3  # of a sample: its image, its target and its origin
_BUFFER_BYTES = 16 << 20

# A header without a name or a size, and where its fields are. It has no time and no owner.
_HEADER = np.frombuffer(tarfile.TarInfo("").tobuf(tarfile.USTAR_FORMAT), np.uint8)
_NAME_BYTES, _SIZE_END, _CHECKSUM, _CHECKSUM_END = 100, 135, 148, 154


class Unread(Exception):
    """The image of the sample with this index is not what it was a moment ago."""


class Members:
    """`owners` keep the memory of the images' spans."""

    def __init__(
        self,
        indices: Ints,
        images: NDArray[Any],
        extensions: Sequence[str],
        targets: Targets,
        origins: Sequence[str],
        owners: object,
    ) -> None:
        values = targets.tolist() if isinstance(targets, np.ndarray) else targets
        kinds, texts = zip(*map(_target_member, values), strict=True)
        notes = [b'{"origin": %b}' % json.dumps(origin).encode() for origin in origins]
        small, kept = spans_of([*texts, *notes])
        self._spans = np.concatenate([images, small], dtype=SPAN).reshape(_MEMBERS, -1).T.ravel()
        self._indices, self._owners = indices, (owners, kept)
        self._extensions = np.array([extensions, kinds, ["json"] * len(indices)], "S").T
        self._sizes = BLOCK + -(-self._spans["length"] // BLOCK) * BLOCK
        self.lengths = images["length"].copy()
        starts, self.size = pack(self._sizes)
        self.starts = starts[::_MEMBERS] + BLOCK

    def buffers(self) -> Iterator[Bytes]:
        keys = np.strings.zfill(self._indices.astype("S"), 9)[:, None]
        names = (keys + b"." + self._extensions).astype(f"S{_NAME_BYTES}", order="C").view(np.uint8)
        for run in split(self._sizes, _BUFFER_BYTES):
            spans, (starts, size) = self._spans[run], pack(self._sizes[run])
            buffer, lengths = np.empty(size + 1, np.uint8), spans["length"].copy()
            native.read(spans, buffer, starts + BLOCK, 1)
            if (unread := spans["length"] != lengths).any():
                raise Unread(int(self._indices[(run.start + unread.argmax()) // _MEMBERS]))
            _frame(buffer, starts, lengths, names.reshape(-1, _NAME_BYTES)[run], _HEADER)
            yield buffer[:size]


def spans_at(addresses: Ints, lengths: Ints) -> NDArray[Any]:
    spans = np.zeros(len(addresses), SPAN)
    spans["start"], spans["length"] = addresses, lengths
    return spans


def spans_of(parts: Sequence[bytes]) -> tuple[NDArray[Any], Bytes]:
    """And the memory that they point to."""
    data, lengths = np.frombuffer(b"".join(parts), np.uint8), np.fromiter(map(len, parts), np.int64)
    return spans_at(data.ctypes.data + lengths.cumsum() - lengths, lengths), data


def _target_member(target: Any) -> tuple[str, bytes]:
    if type(target) is int:
        return "cls", b"%d" % target
    if isinstance(target, str):
        return "txt", target.encode(errors="backslashreplace")
    return "target.json", to_json(target).encode()


@jit_without_gil
def _frame(buffer: Bytes, starts: Ints, lengths: Ints, names: Bytes, template: Bytes) -> None:
    """Write each member's header, and the zeros after its bytes."""
    for member, start in enumerate(starts):
        header, length = buffer[start : start + BLOCK], lengths[member]
        header[:], header[:_NAME_BYTES] = template, names[member]
        header[_CHECKSUM : _CHECKSUM + 8] = ord(" ")
        for digit in range(11):
            header[_SIZE_END - 1 - digit] = ord("0") + (length >> 3 * digit & 7)
        checksum = np.int64(header.sum())
        for digit in range(6):
            header[_CHECKSUM_END - 1 - digit] = ord("0") + (checksum >> 3 * digit & 7)
        header[_CHECKSUM_END] = 0
        buffer[start + BLOCK + length : start + BLOCK + length + -length % BLOCK] = 0
