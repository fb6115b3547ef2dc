"""The table of activations. `pointwise.cuh` has their kernels' forms, under the same names."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

FLOAT32_MAX = torch.finfo(torch.float32).max

_PARAMETER_NAMES = "alpha", "beta", "gamma"
_LEAST_BASE = 2.0**-52


def _power(z: Tensor, alpha: float, beta: float, gamma: float) -> Tensor:
    base = alpha + beta * z
    return torch.where(base <= _LEAST_BASE, 0, base.clamp(min=_LEAST_BASE) ** gamma)


class _Kind(NamedTuple):
    formula: Callable[..., Tensor]
    defaults: tuple[float, ...] = ()  # of as many of alpha, beta and gamma as the formula takes
    commutes_with_rounding: bool = False  # whether its input may be rounded in place of its result


KINDS = {
    "passthru": _Kind(lambda z: z, commutes_with_rounding=True),
    "logistic": _Kind(torch.sigmoid),
    "tanh": _Kind(lambda z, alpha, beta: beta * torch.tanh(alpha * z), (1, 1)),
    "relu": _Kind(torch.relu, commutes_with_rounding=True),
    "softrelu": _Kind(F.softplus),
    "abs": _Kind(torch.abs, commutes_with_rounding=True),
    "power": _Kind(_power, (0, 1, 1)),
    "clipped_relu": _Kind(lambda z, alpha: z.clamp(0, alpha), (6,)),
    "leaky_relu": _Kind(F.leaky_relu, (0.02,)),
    "elu": _Kind(F.elu, (1,)),
    "swish": _Kind(lambda z, alpha: z * torch.sigmoid(alpha * z), (1,)),
}
_SPELLINGS = {name.replace("_", ""): name for name in KINDS} | {
    "": "passthru",
    "pasthru": "passthru",
    "relu6": "clipped_relu",
    "sigmoid": "logistic",
    "silu": "swish",
    "softplus": "softrelu",
}


@dataclass(frozen=True, init=False, repr=False)
class Activation:
    """An activation by its name, in any letter case. A parameter that its formula lacks is an error."""

    name: str
    parameters: tuple[float, ...]

    def __init__(
        self, name: str, alpha: float | None = None, beta: float | None = None, gamma: float | None = None
    ) -> None:
        kind = _SPELLINGS.get(str(name).lower().replace("_", ""))
        if kind is None:
            raise ValueError(f"activation must be one of relu6, {', '.join(KINDS)}, not {name!r}.")
        given, defaults = (alpha, beta, gamma), KINDS[kind].defaults
        for index in range(len(defaults), len(given)):
            if given[index] is not None:
                parameter = _PARAMETER_NAMES[index]
                alternatives = ", ".join(other for other in KINDS if len(KINDS[other].defaults) > index)
                raise ValueError(
                    f"Activation {name!r} has no parameter {parameter}, but got {parameter}={given[index]}. "
                    f"Omit it, or choose an activation that has it: {alternatives}."
                )
        parameters = tuple(
            float(default if value is None else value)
            for value, default in zip(given, defaults, strict=False)
        )
        if not all(abs(value) <= FLOAT32_MAX for value in parameters):
            raise ValueError(f"The parameters of {name} must be finite in float32, not {parameters}.")
        object.__setattr__(self, "name", kind)
        object.__setattr__(self, "parameters", parameters)

    def __call__(self, values: Tensor) -> Tensor:
        return KINDS[self.name].formula(values, *self.parameters)

    def __repr__(self) -> str:
        keywords = (
            f", {name}={value}" for name, value in zip(_PARAMETER_NAMES, self.parameters, strict=False)
        )
        return f"Activation({self.name!r}{''.join(keywords)})"


ActivationLike = Activation | str | None
PASSTHRU = Activation("passthru")


_parse_activation = lru_cache(maxsize=64)(Activation)


def as_activation(activation: ActivationLike) -> Activation:
    if activation is None:
        return PASSTHRU
    return activation if isinstance(activation, Activation) else _parse_activation(str(activation))
