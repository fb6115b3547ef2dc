"""What the operators ask of their tensors, and where they run."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from warpfeed.ops.arguments import convert_dtype
from warpfeed.ops.cuda.gpu import Gpu, gpu_of

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
ALL_FLOATS = (*FLOATS, torch.float64)
VECTOR_BYTES = 16  # the most that a thread moves in one access
MAX_SIDE = 1 << 30  # elements in a row or a column, which kernels count in 32 bits


def check_input(x: Tensor, dtypes: Sequence[torch.dtype], ranks: Sequence[int] = (4,)) -> None:
    if x.dtype not in dtypes:
        raise TypeError(f"x must be {' or '.join(map(str, dtypes))}, not {x.dtype}.")
    if x.ndim not in ranks:
        raise ValueError(
            f"x must have {' or '.join(map(str, ranks))} axes, but its shape is {tuple(x.shape)}."
        )


def check_operand(name: str, operand: Any, x: Tensor, dtype: torch.dtype, *shapes: Sequence[int]) -> Tensor:
    """Return `operand` as `dtype`. It needs that dtype or `x`'s, `x`'s device, and one of any `shapes`."""
    if not isinstance(operand, Tensor):
        raise TypeError(f"{name} must be an array of the same kind as x, not a {type(operand).__name__}.")
    if operand.dtype not in (dtype, x.dtype):
        expected = " or ".join(map(str, dict.fromkeys((dtype, x.dtype))))
        raise TypeError(f"{name} must be {expected} where x is {x.dtype}, not {operand.dtype}.")
    if operand.device != x.device:
        raise ValueError(f"{name} is on {operand.device}, but x is on {x.device}.")
    if shapes and operand.shape not in shapes:
        expected = " or ".join(str(tuple(shape)) for shape in shapes)
        raise ValueError(f"{name} must have the shape {expected}, not {tuple(operand.shape)}.")
    return operand if operand.dtype == dtype else operand.to(dtype)


def channel_values(name: str, operand: Any, x: Tensor, dtype: torch.dtype, channels: int) -> Tensor | None:
    return None if operand is None else check_operand(name, operand, x, dtype, (channels,)).contiguous()


def result_dtype(dtype: Any, choices: Sequence[torch.dtype]) -> torch.dtype:
    """Torch's name for any library's `dtype`. None takes the first choice."""
    if dtype is None:
        return choices[0]
    named = convert_dtype(dtype)
    if named not in choices:
        raise TypeError(f"dtype must be {' or '.join(map(str, dict.fromkeys(choices)))}, not {dtype}.")
    return choices[choices.index(named)]


def get_accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def get_autocast_device(x: Tensor) -> str | None:
    """Return the device type of `x` if autocast is enabled for it."""
    device_type = "cuda" if x.is_cuda else "cpu"
    return device_type if torch.is_autocast_enabled(device_type) else None


def unify_dtypes(x: Tensor, weight: Any, operand: Any) -> tuple[Any, ...]:
    """Under autocast, cast a convolution's tensors to the autocast dtype if their dtypes differ.

    As in torch, float64 is never cast.
    """
    values, dtype = (x, weight, operand), x.dtype
    if getattr(weight, "dtype", dtype) is dtype and getattr(operand, "dtype", dtype) is dtype:
        return values
    device_type = get_autocast_device(x)
    if not device_type or any(value.dtype not in FLOATS for value in values if isinstance(value, Tensor)):
        return values
    dtype = torch.get_autocast_dtype(device_type)
    return tuple(value.to(dtype) if isinstance(value, Tensor) else value for value in values)


def check_epsilon(eps: float) -> float:
    if not 0 <= eps <= 3e38:
        raise ValueError(f"eps must be finite and at least 0, not {eps}.")
    return float(eps)


def tracks_gradients(*tensors: Tensor | None) -> bool:
    for tensor in tensors:
        if tensor is not None and tensor.requires_grad:
            return torch.is_grad_enabled()
    return False


def kernel_gpu(x: Tensor) -> Gpu | None:
    """The GPU whose kernels can read `x`. None leaves the work to torch."""
    return gpu_of(x) if x.numel() else None


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def widest_vector(tensor: Tensor) -> int:
    """How many elements one access can move, as far as the tensor's start is concerned."""
    return math.gcd(tensor.data_ptr(), VECTOR_BYTES) // tensor.itemsize
