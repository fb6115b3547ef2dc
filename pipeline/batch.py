"""What an engine is asked for each batch, and what it answers."""

from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray

from warpfeed.ops.ragged import Bools, Ints

Targets = torch.Tensor | list[Any]


class ImageError(ValueError):
    """An image could not be read or decoded."""

    def __init__(self, name: str, cause: str) -> None:
        super().__init__(name, cause)
        self.name, self.cause = name, cause

    def __str__(self) -> str:
        return f"Cannot load {self.name}: {self.cause}"


class Skipped(NamedTuple):
    index: int  # type: ignore[assignment]  # hides tuple.index
    name: str
    cause: str


class Request(NamedTuple):
    """Which samples a batch holds, and the key of their random draws."""

    indices: Ints
    places: Ints  # in the epoch's order
    seed: int = 0
    epoch: int = 0
    spares: Ints | None = None  # samples that may stand in for a skipped one; without any, its row is dropped
    holds: object = None  # from `Source.hold`


class Originals(NamedTuple):
    """A batch's samples as their source has them."""

    sizes: Ints  # a row of heights and one of widths, upright
    targets: NDArray[Any] | list[Any]
    pillow_reasons: list[str]  # empty where Pillow read no file
    has_valid_scan: Bools  # whether it is a JPEG file that the kernels parsed without finding an error
    spans: NDArray[Any]
    owners: object  # of all that the spans point to


class Result(NamedTuple):
    """One batch. If all its rows were dropped, its tensors have length 0."""

    images: Any  # with Views, a list of what each gives; with a digest, its rows
    targets: Targets
    indices: Ints
    skipped: list[Skipped]
    pillow_reasons: list[str]
    tensors: list[torch.Tensor]  # that hold all memory which the loader allocated for it
    originals: Originals | None = None  # if the recipe is `offline`
    cached: int = 0  # how many images came from a cache
    ready: torch.cuda.Event | None = None  # if the device may still be writing
