"""The kernels compile for real GPUs, and the host's view of them is right."""

import copy
import io
import locale
import os
import re
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from nvrtc_library import NvrtcLibrary, assert_built_by, record_cubins

from warpfeed import engine, ops
from warpfeed.ops import functional
from warpfeed.ops.activation import KINDS, Activation
from warpfeed.ops.cuda import support
from warpfeed.ops.cuda.gpu import Gpu, compile_kernels
from warpfeed.ops.cuda.source import Source
from warpfeed.ops.cuda.work import Work
from warpfeed.ops.dense import Dense
from warpfeed.ops.functional import tensors
from warpfeed.ops.pointwise import Ending, Pointwise
from warpfeed.ops.resample.gpu import SOURCE as RESAMPLE

ARCHITECTURES = os.environ.get("WARPFEED_TEST_ARCHITECTURES", "70 75 90").split()
UNUSED_NAME_WARNING = "-diag-suppress=177"  # some constants are only for the host
DEPRECATED_GPU_WARNING = "nvrtc: warning: Architectures prior to .*\n"

MODULES = [module for name, module in list(sys.modules.items()) if name.startswith("warpfeed")]
SOURCES = {value for module in MODULES for value in vars(module).values() if isinstance(value, Source)}
TEMPLATE_SOURCES = {source for source in SOURCES if re.search(r"template <.*>\s+__global__", source.text)}
PLAIN_SOURCES = {source.path.name: source for source in SOURCES - TEMPLATE_SOURCES if source.kernels}


@pytest.fixture(params=ARCHITECTURES, ids="sm_{}".format)
def compile_source(request, monkeypatch):
    """Compile as the product does, for a GPU that need not exist, and require an empty log.

    Only what needs a device is replaced: `RawModule`'s lookup of it, and the loading of the binary.
    """
    cupy = support.import_cupy()
    compiler = cupy.cuda.compiler
    get_arch_option = compiler._get_arch_for_options_for_nvrtc.__wrapped__
    monkeypatch.setattr(compiler, "_get_arch_for_options_for_nvrtc", get_arch_option)
    monkeypatch.setenv("CUPY_CACHE_IN_MEMORY", "1")

    def create_module(code, options, name_expressions):
        cupy._core.core.compile_with_cache(
            code,
            (*options, UNUSED_NAME_WARNING),
            arch=request.param,
            prepend_cupy_headers=False,
            name_expressions=name_expressions,
            log_stream=(log := io.StringIO()),
        )
        assert not re.sub(DEPRECATED_GPU_WARNING, "", log.getvalue()).strip("\0")
        return SimpleNamespace(get_function=lambda name: SimpleNamespace(kernel=name))

    def compile_and_check(source, names):
        encoding = locale.getencoding()
        with record_cubins(load=False) as cubins:
            compile_kernels(SimpleNamespace(RawModule=create_module), source, names)
        assert locale.getencoding() == encoding
        [cubin] = cubins
        assert_built_by(cubin, compiler.nvrtc.getVersion())
        assert all(name.encode() in cubin for name in source.kernels)

    with ExitStack() as stack:
        if directory := os.environ.get("WARPFEED_TEST_NVRTC"):
            stack.enter_context(NvrtcLibrary(directory).patch_cupy())
        if int(request.param) not in compiler.nvrtc.getSupportedArchs():
            pytest.skip(f"NVRTC {compiler.nvrtc.getVersion()} has no sm_{request.param}")
        yield compile_and_check


def test_every_kernel_file_is_part_of_a_tested_source():
    paths = [path for path in Path(ops.__file__).parent.rglob("*") if path.suffix in (".cu", ".cuh")]
    declarations = {line for path in paths for line in re.findall("__global__.*", path.read_text("utf-8"))}
    assert declarations == {line for source in SOURCES for line in re.findall("__global__.*", source.text)}
    assert all(len(source.kernels) == source.text.count("__global__") for source in SOURCES)


@pytest.mark.parametrize("file_name", sorted(PLAIN_SOURCES))
def test_nvrtc_compiles_every_kernel_and_agrees_on_struct_sizes(compile_source, file_name):
    source = copy.copy(PLAIN_SOURCES[file_name])
    for name, dtype in source._dtypes.items():
        source.text += f"static_assert(sizeof({name}) == {dtype.itemsize});\n"
    compile_source(source, list(source.kernels))


@pytest.mark.parametrize(
    ("dtype", "layout", "side"),
    [(torch.float32, "NCHW", 128), (torch.float16, "NHWC", 128), (torch.bfloat16, "NHWC", 7)],
    ids=str,
)
def test_nvrtc_compiles_every_template(compile_source, kernels, monkeypatch, dtype, layout, side):
    gpu, instances = engine.find_gpu(kernels), {}
    monkeypatch.setattr(tensors, "gpu_of", lambda tensor: gpu)
    monkeypatch.setattr(
        Gpu, "run", lambda _, kernel, *rest: instances.setdefault(kernel.source, []).append(kernel.name)
    )
    x, wide = (
        torch.zeros((1, c, side, side) if layout == "NCHW" else (1, side, side, c), dtype=dtype)
        for c in (2, 24)
    )
    weight = torch.zeros(2, 2, 2, 2, dtype=dtype)
    functional.crop_mirror_normalize(
        torch.zeros(1, side, side, 3, dtype=torch.uint8), layout=layout, dtype=dtype
    )
    for values in x, wide, x.double():
        functional.instance_norm(values, layout=layout)
    functional.conv2d_backward(x, weight, x, padding="same", layout=layout)
    every_step = Ending(dtype, steps=tuple(Pointwise(activation=Activation(name)) for name in KINDS))
    functional.batch.finish(gpu, Dense.of(x, layout), every_step)

    assert set(instances) == TEMPLATE_SOURCES
    for source, names in instances.items():
        compile_source(source, names)


def test_launches_check_their_arguments(kernels):
    work = Work(engine.find_gpu(kernels))
    pointer = work.scratch(8)
    for arguments in [(pointer, pointer, 0), (pointer, 0, 0, 0), (pointer, pointer, pointer, 0)]:
        with pytest.raises(TypeError, match=r"build_taps takes \(const Axis"):
            work.launch(RESAMPLE.kernels["build_taps"], (1, 2), *arguments)


def test_launch_list_addresses_thousands_of_buffers(kernels):
    gpu = engine.find_gpu(kernels)
    work, data = Work(gpu), np.arange(3000).astype(np.uint8)
    pointers = np.array([work.upload(data[index : index + 1]) for index in range(len(data))])
    with gpu.borrow_thread():
        work.start(lane := gpu.new_lanes()[0])
        work.finish(lane)
        assert np.array_equal(work.download(lane, pointers, np.ones_like(pointers)), data)
