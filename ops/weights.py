"""The arrays that ops hold."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch


class Weights:
    """A float32 copy of a tensor, an array or nested lists, so later changes to those leave the op alone."""

    def __init__(self, name: str, values: Any) -> None:
        if isinstance(values, np.ndarray):
            values = values.copy()  # torch takes no flipped or read-only view
        self.name = name
        self.values = torch.as_tensor(values, dtype=torch.float32).detach().to("cpu", copy=True)
        self.shape = tuple(self.values.shape)
        if not self.values.isfinite().all():
            raise ValueError(f"{name} must hold finite numbers.")

    @staticmethod
    def optional(name: str, values: Any) -> "Weights | None":
        return None if values is None else Weights(name, values)

    def check_shape(self, *shapes: Sequence[int]) -> None:
        if self.shape not in shapes:
            raise ValueError(
                f"{self.name} must have the shape {' or '.join(map(str, shapes))}, not {self.shape}."
            )

    def __repr__(self) -> str:
        return f"<{' x '.join(map(str, self.shape))} values>"


@lru_cache(maxsize=256)
def on_device(
    weights: Weights | None, device: torch.device, order: torch.memory_format = torch.contiguous_format
) -> Any:
    """Loaders share one stream, so an entry may be dropped while it is in use."""
    return weights and weights.values.contiguous(memory_format=order).to(device)
