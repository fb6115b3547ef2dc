"""Checksums that detect the replacement of a shard by another file of equal size."""

import hashlib
import os
from collections.abc import Iterable

from warpfeed.datasets.source import StrPath
from warpfeed.datasets.threads import check_stop

# Prepared indexes store sampled checksums, so these two values are part of their format.
_SAMPLED_BLOCK_COUNT, _SAMPLED_BLOCK_BYTES = 32, 4096
_READ_BYTES = 1 << 20

END_BYTES = 64 << 10


def compute_sampled_checksum(path: StrPath) -> str:
    """Return the SHA-256 of evenly spaced blocks of `path`, from its first byte to its last."""
    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:
        last_offset = max(os.fstat(file.fileno()).st_size - _SAMPLED_BLOCK_BYTES, 0)
        for block_index in range(_SAMPLED_BLOCK_COUNT):
            offset = last_offset * block_index // (_SAMPLED_BLOCK_COUNT - 1)
            digest.update(os.pread(file.fileno(), _SAMPLED_BLOCK_BYTES, offset))
    return digest.hexdigest()


def compute_full_checksum(path: StrPath) -> str:
    """Return the SHA-256 of `path`. Unlike `hashlib.file_digest`, this can be cancelled."""
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(_READ_BYTES):
            check_stop()
            digest.update(block)
    return digest.hexdigest()


def read_ends(path: StrPath) -> list[bytes]:
    """Return the first and the last `END_BYTES` of `path`."""
    with open(path, "rb", buffering=0) as file:
        last_offset = max(os.fstat(file.fileno()).st_size - END_BYTES, 0)
        return [os.pread(file.fileno(), END_BYTES, offset) for offset in (0, last_offset)]


def hash_blocks(blocks: Iterable[bytes]) -> list[str]:
    return [hashlib.sha256(block).hexdigest() for block in blocks]
