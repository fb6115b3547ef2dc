"""One suite for all devices: `kernels` is the GPU if there is one, and the same kernels on the CPU if not."""

import os
import signal
from pathlib import Path

import pytest
import torch
from emulator import EmulatedGpu, allocate_apart
from hypothesis import HealthCheck, settings
from nvrtc_library import NvrtcPlugin

from warpfeed import engine
from warpfeed.datasets import native
from warpfeed.ops import pillow
from warpfeed.ops.cuda import pinned
from warpfeed.ops.cuda.gpu import Gpu
from warpfeed.ops.cuda.work import Work
from warpfeed.ops.functional import tensors

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("WARPFEED_TEST_EXAMPLES", 60)),
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

# A background job ignores Ctrl-C, and the programs that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

KERNELS = "cuda" if torch.cuda.is_available() else "emulated"


def pytest_configure(config):
    if (path := os.environ.get("WARPFEED_TEST_NVRTC")) and KERNELS == "cuda":
        config.pluginmanager.register(NvrtcPlugin(path))


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and KERNELS != "cuda":
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(scope="session")
def emulated_gpu(pytestconfig):
    """None beside a real GPU, because the emulator replaces the process's CUDA driver."""
    return None if KERNELS == "cuda" else EmulatedGpu(pytestconfig.cache.mkdir("emulator"))


if os.environ.get("WARPFEED_TEST_SANITIZE"):
    Gpu.allocate = allocate_apart
    pinned.MAX_BYTES = 0


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    """Where indexes and copies of shards go by default."""
    home = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(home))
    return home / "warpfeed"


@pytest.fixture
def kernels(monkeypatch, emulated_gpu):
    find_gpu = engine.find_gpu
    monkeypatch.setattr(
        engine, "find_gpu", lambda name: emulated_gpu if name == "emulated" else find_gpu(name)
    )
    return KERNELS


@pytest.fixture(params=["cpu", KERNELS])
def device(request, kernels):
    return request.param


@pytest.fixture
def place(device, emulated_gpu, monkeypatch):
    """The torch device on which `functional` takes the path of `device`. Fresh tensors hold NaN."""
    if device == "emulated":
        monkeypatch.setattr(tensors, "gpu_of", lambda tensor: emulated_gpu)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield "cuda" if device == "cuda" else "cpu"
    torch.use_deterministic_algorithms(False)


def _recorded(monkeypatch, owner, name, describe):
    """A list that gets what `describe` makes of the arguments, before each call of a function."""
    records, function = [], getattr(owner, name)

    def record(*arguments):
        records.append(describe(*arguments))
        return function(*arguments)

    monkeypatch.setattr(owner, name, record)
    return records


@pytest.fixture
def launches(monkeypatch):
    """Gets each kernel that an operator launches, so that a test can tell who did the work."""
    return _recorded(monkeypatch, Gpu, "run", lambda gpu, kernel, *_: kernel)


@pytest.fixture
def chained(monkeypatch):
    """Gets the name of each kernel in a chain of launches."""
    return _recorded(monkeypatch, Work, "launch", lambda work, kernel, *_: kernel.name)


@pytest.fixture
def chain_bytes(monkeypatch):
    """Gets the device memory that each chain of launches takes."""
    return _recorded(monkeypatch, Work, "start", lambda work, _: work.device_bytes)


@pytest.fixture
def bytes_read(monkeypatch):
    """Gets the bytes that each read takes from files."""
    return _recorded(
        monkeypatch, native, "read", lambda spans, *_: int(spans["length"][spans["path"] != 0].sum())
    )


@pytest.fixture
def fallbacks(monkeypatch):
    """Gets an entry for each file that goes to Pillow, so that a test can tell who decoded."""
    return _recorded(monkeypatch, pillow, "decode_file", lambda file, *_: getattr(file, "name", "bytes"))


@pytest.fixture(scope="session")
def corpus():
    """Every file in the folders that WARPFEED_TEST_IMAGES names."""
    folders = [folder for folder in os.environ.get("WARPFEED_TEST_IMAGES", "").split(os.pathsep) if folder]
    if not folders:
        pytest.skip("WARPFEED_TEST_IMAGES is not set")
    return sorted(path for folder in folders for path in Path(folder).rglob("*") if path.is_file())
