"""A GPU: torch owns its memory and streams, and CuPy compiles its kernels."""

import ctypes
import mmap
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from typing import Any, TypeVar

import llvmlite.binding
import numpy as np
import torch
from numpy.typing import NDArray

from warpfeed.ops.cuda import driver, fork, support
from warpfeed.ops.cuda.pinned import PinnedMemory, try_pinning
from warpfeed.ops.cuda.source import Kernel, Source

Value = TypeVar("Value")

# Fused multiply-adds would round resize weights differently from Pillow's.
# Generic lambdas need -default-device, but CuPy adds it, and NVRTC before 12.9 rejects a repeated option.
NVRTC_OPTIONS = ("-std=c++17", "--fmad=false")

LANES = 3
LANE_BYTES = 768 << 20  # unless one image needs more

_DRIVER_LIBRARY = "libcuda.so.1"
_RELAXED_CAPTURE_MODE = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


class Lane:
    """A side stream, with the memory that one chain of launches after another uses on it."""

    def __init__(self, gpu: "Gpu", stream: int, event: int, owner: object) -> None:
        self._gpu, self.stream, self.event, self._owner = gpu, stream, event, owner
        self.memory: torch.Tensor | None = None
        self.staging = np.empty(0, np.uint8)

    def staging_address(self, size: int) -> int:
        """The address of `staging`, grown to at least so many pinned bytes."""
        if len(self.staging) < size:
            self.staging = self._gpu.pinned(2 * size)
        return self.staging.ctypes.data


class Gpu:
    """All loaders of a process share one for each device.

    Torch caches freed memory per stream, so everything is allocated on one stream, the pool, and used on
    a lane. That is safe because lanes start behind the pool and are waited for.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._functions: dict[tuple[Source, str], int] = {}
        self._compiling = threading.Lock()
        self._kept: list[object] = []  # the owners of raw handles
        self.pinned_memory = PinnedMemory(self._pin)
        self.pool = self._connect()
        fork.register_resource(self)

    def check_process(self) -> None:
        """Raise in a forked child, before it reaches the driver or a lock that it may have inherited held."""
        if fork.is_inherited(self):
            raise RuntimeError(
                "This process was forked after its parent had used the GPU, so it cannot use CUDA. Start it "
                "with multiprocessing's 'spawn' or 'forkserver' method, or pass device='cpu'."
            )

    def adopt_thread(self) -> None:
        """From now on, this thread's torch calls run on the pool, and cannot fail a CUDA graph's capture."""
        self._exchange_capture_mode(_RELAXED_CAPTURE_MODE)
        self._select_pool()

    @contextmanager
    def borrow_thread(self) -> Iterator[None]:
        """As `adopt_thread`, for a while."""
        with self._relax_capture_mode(), self._use_pool():
            yield

    def new_lanes(self) -> list[Lane]:
        return list(map(self._new_lane, self._streams))

    def new_pool_lane(self) -> Lane:
        """For launches that belong among torch's own on the pool."""
        return self._new_lane(self._pool)

    def pinned(self, size: int) -> NDArray[np.uint8]:
        """Host bytes that the device can fetch by itself, as far as their ceiling allows."""
        self.check_process()
        return self.pinned_memory.take(size)

    def reserve(self, size: int, on_host: bool) -> tuple[int, object] | None:
        """The address and the owner of new memory that kernels can reach, or None if there is no more."""
        with suppress(torch.OutOfMemoryError, OSError, self._cupy.cuda.runtime.CUDARuntimeError):
            if on_host:
                if (memory := try_pinning(self._pin, size)) is None:
                    return None
                address = self._cupy.cuda.runtime.pointerGetAttributes(memory.ctypes.data).devicePointer
                return (address, memory) if address else None
            tensor = torch.empty(size, dtype=torch.uint8, device=self.device)
            return tensor.data_ptr(), tensor
        return None

    def allocate(self, lane: Lane, spans: Sequence[tuple[int, int]]) -> list[int]:
        """The addresses of (offset, size) buffers in the lane's memory. They replace its earlier ones."""
        total = max(map(sum, spans))
        if lane.memory is None or lane.memory.nbytes < total:
            lane.memory = None
            lane.memory = torch.empty(_size_class(total), dtype=torch.uint8, device=self.device)
        address = lane.memory.data_ptr()
        return [address + offset for offset, _ in spans]

    def function(self, kernel: Kernel) -> int:
        """The driver's handle of a kernel, compiled on first use."""
        self.check_process()
        key = kernel.source, kernel.name
        if key not in self._functions:
            with self._compiling:
                if key not in self._functions:
                    handles = self._compile(kernel.source, kernel.companions)
                    self._functions |= {(kernel.source, name): handle for name, handle in handles.items()}
        return self._functions[key]

    def load(self, *sources: Source) -> None:
        """Compile their kernels now."""
        for source in sources:
            self.function(next(iter(source.kernels.values())))

    def run(self, kernel: Kernel, blocks: int, *arguments: float | bytes) -> None:
        """Launch one kernel on this thread's current stream."""
        function, stream = self.function(kernel), self.current_stream()
        self.check(
            driver.launch(function, self.pool, stream, blocks, kernel.threads, *kernel.pack(*arguments))
        )

    def current_stream(self) -> int:
        return current_stream(self.device.index)

    @cached_property
    def multiprocessors(self) -> int:
        return int(torch.cuda.get_device_properties(self.device).multi_processor_count)

    @property
    def total_memory(self) -> int:
        return int(torch.cuda.get_device_properties(self.device).total_memory)

    def free_memory(self) -> int:
        return int(torch.cuda.mem_get_info(self.device)[0])

    def mark_pool(self) -> torch.cuda.Event | None:
        """An event for `hand_over`, behind what the pool has been given so far."""
        event: torch.cuda.Event = self._pool.record_event()
        return event

    def hand_over(self, tensors: Sequence[torch.Tensor], ready: torch.cuda.Event | None) -> None:
        """Make this thread's stream wait for `ready`, and keep `tensors` from reuse while it reads them."""
        stream = torch.accelerator.current_stream(self.device.index)
        if ready:
            ready.wait(torch.cuda.current_stream(self.device.index))
        for tensor in tensors:
            if tensor.is_cuda:  # a Lambda may return others
                tensor.record_stream(stream)

    def check(self, error: int) -> None:
        if error:
            raise self._cupy.cuda.driver.CUDADriverError(error)

    def _select_pool(self) -> None:
        torch.cuda.set_device(self.device)
        torch.cuda.set_stream(self._pool)

    @contextmanager
    def _use_pool(self) -> Iterator[None]:
        with torch.cuda.device(self.device.index), torch.cuda.stream(self._pool):
            yield

    def _pin(self, size: int) -> NDArray[np.uint8]:
        """Huge pages are pinned three times as fast as torch's, which it would also never give back."""
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        for advice in mmap.MADV_DONTFORK, mmap.MADV_HUGEPAGE:
            with suppress(OSError):
                pages.madvise(advice)
        memory, runtime = np.frombuffer(pages, np.uint8), self._cupy.cuda.runtime
        self._on_device(runtime.hostRegister, memory.ctypes.data, size, 0)
        weakref.finalize(memory, self._on_device, runtime.hostUnregister, memory.ctypes.data).atexit = False
        return fork.register_resource(memory)

    def _on_device(self, function: Callable[..., Value], *arguments: object) -> Value:
        """Call `function` from any thread: finalizers also run on one that is capturing a graph."""
        # CuPy's guard alone would create a context on the thread's previous device when it restores that.
        index = self.device.index
        with self._relax_capture_mode(), torch.cuda.device(index), self._cupy.cuda.Device(index):
            return function(*arguments)

    @contextmanager
    def _relax_capture_mode(self) -> Iterator[None]:
        previous_mode = self._exchange_capture_mode(_RELAXED_CAPTURE_MODE)
        try:
            yield
        finally:
            self._exchange_capture_mode(previous_mode)

    def _exchange_capture_mode(self, mode: int) -> int:
        """Set this thread's stream-capture mode, and return the previous one.

        In the default mode, allocating or synchronizing invalidates another thread's `torch.cuda.graph`.
        """
        value = ctypes.c_int(mode)
        self.check(self._driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(value)))
        return value.value

    def _new_lane(self, stream: torch.cuda.Stream) -> Lane:
        """Waiting for a blocking event sleeps, where waiting for a stream would spin a core."""
        event = stream.record_event(torch.cuda.Event(blocking=True))
        return Lane(self, stream.cuda_stream, event.cuda_event, event)

    def _connect(self) -> int:
        """Returns the pool's handle."""
        self._cupy = support.load_cupy(self.device)
        self._load_driver(_DRIVER_LIBRARY)
        self._pool = self._create_stream()
        self._streams = [self._create_stream() for _ in range(LANES)]
        return int(self._pool.cuda_stream)

    def _load_driver(self, library: str) -> None:
        llvmlite.binding.load_library_permanently(library)  # for driver.py
        self._driver = ctypes.PyDLL(library)

    def _create_stream(self) -> torch.cuda.Stream:
        """`torch.cuda.Stream()` cycles through 32 streams, so a graph could be captured on one of those."""
        runtime = self._cupy.cuda.runtime
        handle = self._on_device(runtime.streamCreateWithFlags, runtime.streamNonBlocking)
        return torch.cuda.ExternalStream(handle, self.device)

    def _compile(self, source: Source, names: Sequence[str]) -> dict[str, int]:
        functions = self._on_device(compile_kernels, self._cupy, source, names)
        self._kept.append(functions)
        return {name: function.ptr for name, function in functions.items()}


def compile_kernels(cupy: Any, source: Source, names: Sequence[str]) -> dict[str, Any]:
    """Compile `source` for the current device. Returns CuPy's functions, which own their module."""

    @support.preserve_locale()
    def load_functions() -> dict[str, Any]:
        instances = [name for name in names if name not in source.kernels] or None
        module = cupy.RawModule(code=source.text, options=NVRTC_OPTIONS, name_expressions=instances)
        return {name: module.get_function(name).kernel for name in names}

    try:
        return load_functions()
    except OSError:  # CuPy's cache or the temporary directory is read-only or full
        support.disable_disk_cache()
        return load_functions()


def _size_class(size: int) -> int:
    """Every block that a lane outgrows stays in torch's cache, so lanes grow in few, large steps."""
    if size > 512 << 20:
        return -(-size // (256 << 20)) * (256 << 20)
    return min(mib << 20 for mib in (2, 16, 128, 512) if size <= mib << 20)


def find_gpu(device: torch.device | str | int | None) -> Gpu | None:
    """The GPU that `device` names, or None for the CPU. No name means the current GPU, if there is one."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(device)
    if device.type == "cpu":
        return None
    if device.type != "cuda":
        raise ValueError(f"warpfeed runs on 'cuda' or 'cpu', not on '{device}'.")
    if not torch.cuda.is_available():
        raise RuntimeError(f"device='{device}' was asked for, but torch finds no GPU. Pass device='cpu'.")
    return _open(torch.cuda.current_device() if device.index is None else device.index)


def current_stream(device: int) -> int:
    """Return the handle as Triton's launcher gets it, without the cost of a `torch.cuda.Stream`."""
    return torch._C._cuda_getCurrentRawStream(device)


def gpu_of(tensor: torch.Tensor) -> Gpu | None:
    return _open(tensor.get_device()) if tensor.is_cuda else None


@cache
def _open(index: int) -> Gpu:
    return Gpu(torch.device("cuda", index))
