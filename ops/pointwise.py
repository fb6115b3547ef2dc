"""Ops that map each value by itself, in a form that any kernel can apply before it writes."""

import struct
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from warpfeed.ops.activation import KINDS, PASSTHRU, Activation
from warpfeed.ops.cuda.source import Source, template

_SOURCE = Source(Path(__file__).with_suffix(".cuh"))
_STEP = _SOURCE.dtype("Step")

PerChannel = tuple[float, ...]  # or one for all


class Pointwise(NamedTuple):
    """`activation((x * unit - mean) * scale / std + bias)` in float32, for x in 0..1 units.

    It has both a scale and a std so that each op rounds as its origin does.
    """

    mean: PerChannel = (0.0,)
    scale: PerChannel = (1.0,)
    std: PerChannel = (1.0,)
    bias: PerChannel = (0.0,)
    activation: Activation = PASSTHRU
    unit: int = 1

    def __call__(self, values: Tensor, white: int = 1) -> Tensor:
        """Channels are the third axis from the end. The values are in 0..`white` units."""
        mean, scale, std, bias = (values.new_tensor(numbers)[:, None, None] for numbers in self[:4])
        return self.activation((values * (self.unit / white) - mean) * scale / std + bias)


Steps = tuple[Pointwise, ...]


def take_steps(steps: Steps, values: Tensor, white: int = 1) -> Tensor:
    """As for one op. The results are in 0..1 units even if there is none."""
    for step in steps:
        values, white = step(values, white), 1
    return values if white == 1 else values * (1 / white)


@lru_cache(maxsize=64)
def step_table(steps: Steps, channels: int) -> NDArray[Any]:
    """The kernels' Step[channels][steps]."""
    table = np.zeros((channels, len(steps)), _STEP)
    for column, step in zip(table.T, steps, strict=True):
        column["mean"], column["bias"] = np.divide(step.mean, step.unit), step.bias
        column["scale"] = np.divide(step.scale, step.std) * step.unit
        column["alpha"], column["beta"], column["gamma"] = _three_parameters(step.activation)
        column["kind"] = _SOURCE.constant(step.activation.name.upper())
    return table


class Ending(NamedTuple):
    """What becomes of an operator's results: its activation, a recipe's later ops, and one rounding."""

    dtype: torch.dtype
    activation: Activation = PASSTHRU
    steps: Steps = ()

    @property
    def only_rounds(self) -> bool:
        return self.activation.name == PASSTHRU.name and not self.steps

    @property
    def commutes_with_rounding(self) -> bool:
        """Whether the result is the same if the input was already rounded to `dtype`."""
        return KINDS[self.activation.name].commutes_with_rounding and not self.steps

    @property
    def template(self) -> str:
        activations = self.activation, *(step.activation for step in self.steps)
        return template("Ending", *(activation.name.upper() for activation in activations))

    def __call__(self, values: Tensor) -> Tensor:
        return take_steps(self.steps, self.activation(values)).to(self.dtype)

    def pack(self, channels: int, device: torch.device) -> bytes:
        """A kernel's argument."""
        table = _upload(self.steps, channels, device).data_ptr() if self.steps else 0
        return struct.pack("Pfff4x", table, *_three_parameters(self.activation))


def _three_parameters(activation: Activation) -> tuple[float, ...]:
    return (*activation.parameters, 0.0, 0.0, 0.0)[:3]


@lru_cache(maxsize=64)
def _upload(steps: Steps, channels: int, device: torch.device) -> Tensor:
    """Only loaders have steps, and they share one stream, so an entry may be dropped while it is in use."""
    return torch.from_numpy(step_table(steps, channels).view(np.uint8)).to(device)
