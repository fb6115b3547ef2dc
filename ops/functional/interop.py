"""Opening functions of torch tensors to CuPy, DALI and compiled code."""

import inspect
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from warpfeed.ops.cuda.gpu import current_stream
from warpfeed.ops.dense import move_channels

Array = Any  # a torch tensor, a CuPy array, or DALI's tensor or batch
Function = TypeVar("Function", bound=Callable[..., Any])

# The axis names that each layout covers, in DALI's letters: F is frames and D is depth.
_AXIS_PATTERNS = {"NCHW": re.compile("[NF]CF?D?H?W?"), "NHWC": re.compile("[NF]F?D?H?W?C")}


def takes_arrays(**fixed_layouts: str) -> Callable[[Function], Function]:
    """Decorate a function of torch tensors so that it also takes CuPy's and DALI's arrays, without a copy.

    If `x` is a CuPy array, so are the results. If it is DALI's, they are torch's, which DALI takes as inputs.
    `fixed_layouts` has the layout of each array parameter that does not follow the function's `layout`.
    """

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)

        def convert_and_call(x: Array, *arguments: Any, **options: Any) -> Any:
            cupy = sys.modules.get("cupy")
            if cupy and isinstance(x, cupy.ndarray):
                return _call_with_cupy(cupy, function, x, *arguments, **options)
            if not (isinstance(x, Tensor) or _is_dalis(x)):
                raise TypeError(
                    f"x must be a torch tensor, a CuPy array or DALI's tensor, not a {type(x).__name__}."
                )
            return function(**_convert_arguments(signature.bind(x, *arguments, **options), fixed_layouts))

        @wraps(function)
        def call(x: Array, *arguments: Any, **options: Any) -> Any:
            if torch.compiler.is_compiling():  # as a decorator, this would import the compiler for everyone
                return torch.compiler.disable(convert_and_call)(x, *arguments, **options)
            if type(x) is Tensor and not any(getattr(x, "names", ())):
                return function(x, *arguments, **options)
            return convert_and_call(x, *arguments, **options)

        return cast(Function, call)

    return decorate


def import_array(value: Any) -> Any:
    """Share a DALI or CuPy array with torch, behind its producer's work. Return other values unchanged."""
    if _is_dali_batch(value):
        return from_dlpack(value.as_tensor())
    cupy = sys.modules.get("cupy")
    return from_dlpack(value) if _is_dalis(value) or (cupy and isinstance(value, cupy.ndarray)) else value


def _is_dalis(value: Any) -> bool:
    return type(value).__module__.startswith("nvidia.dali") and (
        hasattr(value, "__dlpack__") or hasattr(value, "as_tensor")
    )


def _is_dali_batch(value: Any) -> bool:
    return _is_dalis(value) and hasattr(value, "as_tensor")


def _convert_arguments(call: inspect.BoundArguments, fixed_layouts: Mapping[str, str]) -> dict[str, Any]:
    """Convert arrays to tensors in their parameters' layouts. `layout` defaults to the one `x` states."""
    values = dict(call.arguments)
    stated = None if "x" in fixed_layouts else _get_stated_layout("x", values["x"])
    layout = values.setdefault("layout", stated or "NCHW")
    if stated and layout != stated:
        raise ValueError(
            f"x states the layout {stated!r}, but layout={layout!r}. Omit layout, or transpose x."
        )
    for name, value in values.items():
        if call.signature.parameters[name].kind is inspect.Parameter.KEYWORD_ONLY:
            # A batch has a value for each sample. As a tensor, it could be read as one for each channel.
            values[name] = value if _is_dali_batch(value) else import_array(value)
            continue
        stated, tensor = _get_stated_layout(name, value), import_array(value)
        if isinstance(tensor, Tensor) and any(getattr(tensor, "names", ())):
            tensor = tensor.rename(None)  # type: ignore[attr-defined]  # torch 2.14 has no named tensors
        if stated and stated != fixed_layouts.get(name, layout):
            tensor = move_channels(tensor, last=stated == "NHWC")
        values[name] = tensor
    return values


def _get_stated_layout(name: str, value: Any) -> str | None:
    """Return "NCHW" or "NHWC" if `value` names its axes and they fit only that layout."""
    axes = _get_axis_names(value)
    if len(axes) < 2:
        return None
    layouts = [layout for layout, pattern in _AXIS_PATTERNS.items() if pattern.fullmatch(axes)]
    if not layouts:
        raise ValueError(
            f"{name} states the layout {axes!r}, but must have the batch axis first and the channel axis "
            "second or last, as in 'NCHW' or 'NHWC'. Add the missing axis, or transpose it."
        )
    return layouts[0] if len(layouts) == 1 else None


def _get_axis_names(value: Any) -> str:
    """Return the axis letters of a DALI array, a torchvision Image or Video, or a named tensor, else ""."""
    if _is_dalis(value):
        axes = (value.layout() if callable(value.layout) else value.layout) or ""
        return f"N{axes}" if axes and _is_dali_batch(value) else axes
    if not isinstance(value, Tensor):
        return ""
    tv_tensors = sys.modules.get("torchvision.tv_tensors")
    if tv_tensors and isinstance(value, tv_tensors.Image | tv_tensors.Video):
        return "NF"[: value.ndim - 3] + "CHW"
    names = getattr(value, "names", ())  # recent versions of torch have no named tensors
    return "".join(names).upper() if all(name and len(name) == 1 for name in names) else ""


def _call_with_cupy(cupy: Any, function: Callable[..., Any], x: Any, *arguments: Any, **options: Any) -> Any:
    with x.device, _on_stream(cupy.cuda.get_current_stream().ptr, x.device.id):
        options = {name: _to_torch(cupy, value) for name, value in options.items()}
        result = function(*(_to_torch(cupy, value) for value in (x, *arguments)), **options)
    if isinstance(result, tuple):
        return tuple(None if part is None else _to_cupy(cupy, part) for part in result)
    return _to_cupy(cupy, result)


def _on_stream(handle: int, device: int) -> AbstractContextManager[Any]:
    """Have torch use CuPy's stream, so that neither needs to wait for the other."""
    if handle == current_stream(device):
        return nullcontext()
    return torch.cuda.stream(
        torch.cuda.ExternalStream(handle, device) if handle else torch.cuda.default_stream(device)
    )


def _to_torch(cupy: Any, value: Any) -> Any:
    if not isinstance(value, cupy.ndarray):
        return value
    forwards = value.copy() if min(value.strides, default=0) < 0 else value  # torch has no reversed views
    return from_dlpack(forwards.__dlpack__(stream=-1))


def _to_cupy(cupy: Any, tensor: torch.Tensor) -> Any:
    """For a tensor without gaps. DLPack takes as long as a small operator in this direction."""
    memory = cupy.cuda.UnownedMemory(tensor.data_ptr(), tensor.nbytes, tensor, tensor.get_device())
    dtype = str(tensor.dtype).removeprefix("torch.")
    strides = [step * tensor.itemsize for step in tensor.stride()]
    return cupy.ndarray(tensor.shape, dtype, cupy.cuda.MemoryPointer(memory, 0), strides)
