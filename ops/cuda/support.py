"""Preparing CuPy and NVRTC, and checking that they can compile the kernels for a GPU."""

import ctypes
import importlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

MIN_ARCHITECTURE = 70  # the kernels need independent thread scheduling and __nanosleep

_NO_CUPY = "warpfeed needs CuPy to use the GPU. Run `pip install cupy-cuda{major}x`, or pass device='cpu'."


def load_cupy(device: torch.device) -> Any:
    """Return CuPy, or raise an error that says why it cannot compile the kernels for `device`."""
    if torch.version.hip:
        raise RuntimeError(
            f"warpfeed's kernels need an NVIDIA GPU, but this torch is built for ROCm {torch.version.hip}. "
            "Pass device='cpu'."
        )
    cupy = import_cupy()
    major, minor = torch.cuda.get_device_capability(device)
    architecture = 10 * major + minor
    description = (
        f"{torch.cuda.get_device_name(device)} (compute capability {major}.{minor}, sm_{architecture})"
    )
    if architecture < MIN_ARCHITECTURE:
        raise RuntimeError(
            f"warpfeed's kernels need a GPU of compute capability {MIN_ARCHITECTURE / 10} or newer, "
            f"but {device} is {description}. Pass device='cpu'."
        )
    nvrtc = cupy.cuda.nvrtc
    supported = nvrtc.getSupportedArchs()
    if not _can_target(architecture, supported):
        version = ".".join(map(str, nvrtc.getVersion()))
        required = "CUDA 12 (cupy-cuda12x)" if architecture < min(supported) else "a newer CUDA"
        raise RuntimeError(
            f"The installed NVRTC, of CUDA {version}, cannot compile for {description}. "
            f"Install builds of torch and CuPy for {required}, or pass device='cpu'."
        )
    return cupy


def _can_target(architecture: int, supported: Sequence[int]) -> bool:
    """CuPy compiles for a newer GPU as for NVRTC's newest. That binary loads within one major version."""
    target = min(architecture, max(supported))
    return target in supported and target // 10 == architecture // 10


def import_cupy() -> Any:
    """Import CuPy even if it cannot create the directory of its kernel cache, which it does on import."""
    try:
        os.makedirs(
            os.environ.get("CUPY_CACHE_DIR", os.path.expanduser("~/.cupy/kernel_cache")), exist_ok=True
        )
    except OSError:
        os.environ["CUPY_CACHE_DIR"] = os.sep  # exists, and is never written
        disable_disk_cache()
    return import_for_cuda("cupy", _NO_CUPY)


def disable_disk_cache() -> None:
    """Make CuPy compile without writing any file. The environment is its only interface for that."""
    os.environ["CUPY_CACHE_IN_MEMORY"] = "1"


@contextmanager
def preserve_locale() -> Iterator[None]:
    """Restore this thread's locale, which NVRTC 12 leaves as "C". `open` would then default to ASCII."""
    use_locale = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(("uselocale", ctypes.CDLL(None)))
    previous_locale = use_locale(None)
    try:
        yield
    finally:
        use_locale(previous_locale)


def import_for_cuda(module: str, advice: str) -> Any:
    """Import a package that has a build for each CUDA. `{major}` in `advice` is torch's CUDA version."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(advice.format(major=str(torch.version.cuda).partition(".")[0])) from error
