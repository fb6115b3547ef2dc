"""Unsupported GPUs, read-only caches, refused pinning, graph capture and forks."""

import gc
import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from forking import run_in_child
from samples import AUGMENT, CROP, contents, pairs

import warpfeed as wf
from warpfeed import engine
from warpfeed.ops.cuda import gpu as gpu_module
from warpfeed.ops.cuda import support
from warpfeed.ops.cuda.pinned import PinnedMemory
from warpfeed.ops.sums import SOURCE

NVRTC_ARCHITECTURES = {
    (12, 4): (50, 60, 70, 75, 80, 86, 89, 90),
    (12, 8): (50, 60, 70, 75, 80, 86, 89, 90, 100, 101, 120),
    (13, 0): (75, 80, 86, 89, 90, 100, 103, 110, 120, 121),
}
GLOBAL_CAPTURE_MODE, RELAXED_CAPTURE_MODE = 0, 2


def simulate_gpu(monkeypatch, capability, nvrtc_version):
    nvrtc = support.import_cupy().cuda.nvrtc
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Some GPU")
    monkeypatch.setattr(nvrtc, "getVersion", lambda: nvrtc_version)
    monkeypatch.setattr(nvrtc, "getSupportedArchs", lambda: NVRTC_ARCHITECTURES[nvrtc_version])


@pytest.mark.parametrize(
    ("capability", "nvrtc_version", "rocm_version", "message"),
    [
        ((6, 1), (12, 4), None, r"7\.0 or newer, but cuda:0 is Some GPU \(compute capability 6\.1"),
        ((7, 0), (13, 0), None, r"CUDA 13\.0, cannot compile for Some GPU .*sm_70.*cupy-cuda12x"),
        ((10, 0), (12, 4), None, r"CUDA 12\.4, cannot compile .*sm_100.*a newer CUDA"),
        ((10, 3), (12, 8), None, r"CUDA 12\.8, cannot compile .*sm_103.*a newer CUDA"),
        ((9, 4), (12, 4), "6.2", r"NVIDIA GPU.*ROCm 6\.2"),
    ],
)
def test_unsupported_gpu_gets_a_clear_error(monkeypatch, capability, nvrtc_version, rocm_version, message):
    simulate_gpu(monkeypatch, capability, nvrtc_version)
    monkeypatch.setattr(torch.version, "hip", rocm_version)
    with pytest.raises(RuntimeError, match=f"{message}.*device='cpu'"):
        gpu_module.Gpu(torch.device("cuda", 0))


@pytest.mark.parametrize(("capability", "nvrtc_version"), [((7, 0), (12, 4)), ((12, 1), (12, 8))])
def test_supported_gpu_is_accepted(monkeypatch, capability, nvrtc_version):
    simulate_gpu(monkeypatch, capability, nvrtc_version)
    assert support.load_cupy(torch.device("cuda", 0)) is sys.modules["cupy"]


@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")
def test_torch_provides_raw_stream_handles():
    assert callable(torch._C._cuda_getCurrentRawStream)


def test_warpfeed_and_cupy_import_without_a_writable_home():
    program = "import warpfeed.ops.cuda.support as support; support.import_cupy()"
    environment = {name: value for name, value in os.environ.items() if "CACHE" not in name}
    subprocess.run([sys.executable, "-P", "-c", program], env=environment | {"HOME": os.devnull}, check=True)


def test_kernels_compile_in_memory_if_cupy_cannot_write(monkeypatch):
    def create_module(**_):
        if os.environ["CUPY_CACHE_IN_MEMORY"] != "1":
            raise OSError("No space left on device")
        return SimpleNamespace(get_function=lambda name: SimpleNamespace(kernel=name))

    monkeypatch.setenv("CUPY_CACHE_IN_MEMORY", "0")
    functions = gpu_module.compile_kernels(
        SimpleNamespace(RawModule=create_module), SOURCE, list(SOURCE.kernels)
    )
    assert list(functions) == list(SOURCE.kernels)


def test_loader_runs_if_pinning_fails(kernels, monkeypatch):
    def refuse_pinning(size):
        raise RuntimeError("cudaErrorMemoryAllocation")

    gpu = engine.find_gpu(kernels)
    monkeypatch.setattr(gpu, "_pin", refuse_pinning)
    monkeypatch.setattr(gpu, "pinned_memory", PinnedMemory(refuse_pinning))
    cpu_loader, loader = (
        wf.Loader(pairs(range(12)), CROP, batch_size=4, device=device, cache="host")
        for device in ("cpu", kernels)
    )
    with pytest.warns(RuntimeWarning, match=r"cannot pin more host memory \(cudaErrorMemoryAllocation\)"):
        assert [contents(loader), contents(loader)] == [contents(cpu_loader)] * 2


def test_threads_use_relaxed_capture_mode_and_callers_get_theirs_back(kernels):
    gpu = engine.find_gpu(kernels)
    with ThreadPoolExecutor(1, initializer=gpu.adopt_thread) as pool:
        assert pool.submit(gpu._exchange_capture_mode, GLOBAL_CAPTURE_MODE).result() == RELAXED_CAPTURE_MODE
    with gpu.borrow_thread():
        assert gpu._exchange_capture_mode(RELAXED_CAPTURE_MODE) == RELAXED_CAPTURE_MODE
    assert gpu._exchange_capture_mode(GLOBAL_CAPTURE_MODE) == GLOBAL_CAPTURE_MODE


@pytest.mark.gpu
def test_graphs_are_captured_while_a_loader_runs():
    """Each of torch's 32 streams captures. Meanwhile the loader's threads pin, allocate, launch and wait."""
    dataset = pairs(range(24))
    expected = contents(wf.Loader(dataset, CROP, batch_size=4, device="cpu"))
    counter = torch.zeros(1, device="cuda")

    def load_batches():
        return list(wf.Loader(dataset, CROP, batch_size=4, device="cuda", cache="host"))

    with ThreadPoolExecutor(1) as consumer:
        for _ in range(33):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
                counter += 1
                batches = consumer.submit(load_batches).result()
                counter += 1
            graph.replay()
            assert contents(batches) == expected
    assert counter.item() == 66


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_raises_at_once_and_leaves_its_parent_intact(kernels):
    gpu, dataset = engine.find_gpu(kernels), pairs(range(40))
    cpu_loader, loader = (
        wf.Loader(dataset, AUGMENT, batch_size=4, seed=0, device=device, cache="host")
        for device in ("cpu", kernels)
    )
    assert contents(loader) == contents(cpu_loader)
    iterator = iter(loader)
    first_batch = next(iterator)

    def use_and_finalize():
        nonlocal loader, iterator
        for use_gpu in (
            lambda: list(iterator),
            lambda: list(loader),
            lambda: list(wf.Loader(dataset, CROP, device=kernels)),
            lambda: wf.decode([dataset[0][0]], device=kernels),
            lambda: gpu.pinned(1),
            lambda: gpu.load(SOURCE),
        ):
            with pytest.raises(RuntimeError, match="was forked"):
                use_gpu()
        engines = [value for value in gc.get_objects() if type(value) is engine.Engine]
        engines = [weakref.ref(value) for value in engines if value.gpu]
        loader = iterator = None
        gc.collect()
        assert engines
        assert all(reference() for reference in engines)

    gc.collect()
    with gpu._compiling, gpu.pinned_memory._lock:
        run_in_child(use_and_finalize)
    assert contents([first_batch, *iterator]) == contents(cpu_loader)
    assert contents(loader) == contents(cpu_loader)
