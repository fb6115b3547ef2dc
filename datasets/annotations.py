"""Targets that lie in their image, so that a loader moves them with it."""

from abc import abstractmethod
from typing import Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from warpfeed.datasets.files import Files
from warpfeed.datasets.source import Fetched, Ints, Sample, Source
from warpfeed.datasets.texts import Texts

# The pixels that an annotation refers to: those in the file, or those after the EXIF transposition.
Frame = Literal["stored", "displayed"]


def validate_frame(annotation_frame: Frame | None) -> Frame | None:
    if annotation_frame not in (None, *get_args(Frame)):
        raise ValueError(f"annotation_frame must be 'stored', 'displayed' or None, not {annotation_frame!r}.")
    return annotation_frame


class Mask(NamedTuple):
    path: str
    remap: Ints  # what the values below its length become
    ignore_index: int | None = None  # the value of padding. None pads with 255, if no value exceeds it.
    frame: Frame | None = None


class Objects(NamedTuple):
    boxes: NDArray[np.float64]  # rows of left, top, right and bottom
    labels: Ints
    size: tuple[int, int]  # the height and the width that the image should have, or zeros
    frame: Frame | None = None


class AnnotationError(OSError):
    """A sample's annotation is invalid. It is one of FILE_ERRORS, so it makes a bad sample."""


class Annotated(Source):
    """Image files with such targets. `errors` maps the index of each bad sample to the cause."""

    def __init__(self, paths: Texts, errors: dict[int, str] | None = None) -> None:
        self._files = Files(paths, np.arange(len(paths)))
        self._errors = errors or {}

    @abstractmethod
    def _target(self, index: int) -> Mask | Objects: ...

    @abstractmethod
    def _hash_annotations(self) -> bytes: ...

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: int) -> tuple[str, Mask | Objects]:
        path, index = self._files[index]
        return path, self._get_valid_target(index)

    def name(self, index: int) -> str:
        return self._files.name(index)

    def fetch(self, indices: Ints, threads: int) -> Fetched:
        fetched, index_list = self._files.fetch(indices, threads), indices.tolist()
        if self._errors:  # A length of 0 makes the loader call `sample`, which raises the error.
            fetched.spans["length"][[index in self._errors for index in index_list]] = 0
        return fetched._replace(targets=list(map(self._target, index_list)))

    def compute_identity(self) -> bytes:
        return self._files.compute_identity() + self._hash_annotations()

    def sample(self, index: int) -> Sample:
        return self._files.sample(index)[0], self._get_valid_target(index)

    def _get_valid_target(self, index: int) -> Mask | Objects:
        if index in self._errors:
            raise AnnotationError(self._errors[index])
        return self._target(index)
