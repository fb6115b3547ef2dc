"""Lists of strings in two arrays. A million Python strings would burden the garbage collector."""

import os
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np

from warpfeed.datasets.source import Bytes, Ints, StrPath


class Texts:
    """Each string ends in a null, as C wants its paths."""

    def __init__(self, data: Bytes) -> None:
        self.data = data
        self.bounds: Ints = np.concatenate([[0], np.flatnonzero(data == 0) + 1])

    @classmethod
    def of(cls, texts: Sequence[StrPath]) -> Self:
        result = cls.join([terminated(os.fspath(text) for text in texts)])
        if len(result) != len(texts):
            raise ValueError("A path contains a null character. Pass an image's data as bytes, not as str.")
        return result

    @classmethod
    def join(cls, parts: Iterable[bytes]) -> Self:
        """From results of `terminated`."""
        return cls(np.frombuffer(b"".join(parts), np.uint8))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, index: int) -> str:
        index = range(len(self))[index]
        return os.fsdecode(self.data[self.bounds[index] : self.bounds[index + 1] - 1].tobytes())

    def take(self, indices: Ints) -> list[str]:
        data = self.data.data
        bounds = zip(self.bounds[indices].tolist(), self.bounds[indices + 1].tolist(), strict=True)
        return os.fsdecode(b"".join([data[start:end] for start, end in bounds])).split("\0")[:-1]

    def addresses(self, indices: Ints) -> Ints:
        return self.data.ctypes.data + self.bounds[indices]


def terminated(texts: Iterable[str]) -> bytes:
    return os.fsencode("\0".join([*texts, ""]))
