"""Making CuPy compile with another version of NVRTC than the one that it was built for."""

import ctypes
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from warpfeed.ops.cuda import support
from warpfeed.ops.cuda.gpu import Gpu


class NvrtcLibrary:
    """Stands in for `cupy.cuda.nvrtc`, with the `libnvrtc.so.*` that is somewhere under `directory`."""

    class NVRTCError(RuntimeError):
        pass

    def __init__(self, directory):
        # NVRTC opens its builtins by name, which finds a library that is already loaded.
        [self._builtins] = map(ctypes.CDLL, Path(directory).resolve().rglob("libnvrtc-builtins.so.*"))
        [self._library] = map(ctypes.CDLL, Path(directory).resolve().rglob("libnvrtc.so.*"))

    @contextmanager
    def patch_cupy(self):
        compiler = support.import_cupy().cuda.compiler
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(compiler, "nvrtc", self)
            patch.setattr(compiler, "_get_nvrtc_version", self.getVersion)
            patch.setattr(compiler, "_get_max_compute_capability", lambda: str(max(self.getSupportedArchs())))
            yield

    def getVersion(self):
        major, minor = ctypes.c_int(), ctypes.c_int()
        self._call_nvrtc("Version", ctypes.byref(major), ctypes.byref(minor))
        return major.value, minor.value

    def getSupportedArchs(self):
        count = ctypes.c_int()
        self._call_nvrtc("GetNumSupportedArchs", ctypes.byref(count))
        self._call_nvrtc("GetSupportedArchs", architectures := (ctypes.c_int * count.value)())
        return tuple(architectures)

    def createProgram(self, source, name, headers, include_names):
        assert not headers
        program = ctypes.c_void_p()
        self._call_nvrtc(
            "CreateProgram", ctypes.byref(program), source.encode(), name.encode(), 0, None, None
        )
        return program

    def destroyProgram(self, program):
        self._call_nvrtc("DestroyProgram", ctypes.byref(program))

    def addNameExpression(self, program, name):
        self._call_nvrtc("AddNameExpression", program, name.encode())

    def compileProgram(self, program, options):
        array = (ctypes.c_char_p * len(options))(*map(str.encode, options))
        self._call_nvrtc("CompileProgram", program, len(options), array)

    def getLoweredName(self, program, name):
        lowered_name = ctypes.c_char_p()
        self._call_nvrtc("GetLoweredName", program, name.encode(), ctypes.byref(lowered_name))
        return lowered_name.value.decode()

    def getProgramLog(self, program):
        return self._get_output("ProgramLog", program).rstrip(b"\0").decode()

    def getPTX(self, program):
        return self._get_output("PTX", program).rstrip(b"\0")

    def getCUBIN(self, program):
        return self._get_output("CUBIN", program)

    def _get_output(self, kind, program):
        size = ctypes.c_size_t()
        self._call_nvrtc(f"Get{kind}Size", program, ctypes.byref(size))
        self._call_nvrtc(f"Get{kind}", program, buffer := ctypes.create_string_buffer(size.value))
        return buffer.raw

    def _call_nvrtc(self, name, *arguments):
        if error := getattr(self._library, f"nvrtc{name}")(*arguments):
            raise self.NVRTCError(f"nvrtc{name} returned {error}.")


@contextmanager
def record_cubins(load=True):
    """Yield a list of the binaries that CuPy loads. With `load=False`, they do not reach the driver."""
    function, cubins = support.import_cupy().cuda.function, []

    class RecordingModule(function.Module):
        def load(self, cubin):
            cubins.append(cubin)
            if load:
                super().load(cubin)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            support.import_cupy().cuda.compiler, "function", SimpleNamespace(Module=RecordingModule)
        )
        yield cubins


def assert_built_by(cubin, version):
    """The assembler's release is in ELF's `e_version` field, or in a note in the newer cubin format."""
    major, minor = version
    assert cubin[20] == 10 * major + minor or f"release {major}.{minor},".encode() in cubin


class NvrtcPlugin:
    """Makes the process's `Gpu` compile with the NVRTC under `directory`, and checks each binary it loads."""

    def __init__(self, directory):
        self._library, self._cubin_count, self._unreported_count = NvrtcLibrary(directory), 0, 0
        compile_source = Gpu._compile
        Gpu._compile = lambda *arguments: self._compile_and_check(compile_source, *arguments)

    def _compile_and_check(self, compile_source, *arguments):
        with self._library.patch_cupy(), record_cubins() as cubins:
            functions = compile_source(*arguments)
        for cubin in cubins:
            assert_built_by(cubin, self._library.getVersion())
        self._unreported_count += len(cubins)
        return functions

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self):
        """Reports carry the count, so that it also arrives from pytest-xdist's workers."""
        report = yield
        report.cubin_count, self._unreported_count = self._unreported_count, 0
        return report

    def pytest_runtest_logreport(self, report):
        self._cubin_count += getattr(report, "cubin_count", 0)

    def pytest_sessionfinish(self, session):
        if not self._cubin_count:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        major, minor = self._library.getVersion()
        terminalreporter.write_line(
            f"The GPU loaded {self._cubin_count} cubins built by NVRTC {major}.{minor}."
        )
