"""Numba's machine code is cached, and never reused after a change in what it was compiled from."""

import importlib
import os
import re
import sys
import threading
from pathlib import Path

import numba
import pytest
from forking import run_in_child
from numba.core.compiler_lock import global_compiler_lock

import warpfeed
from warpfeed.ops import jit_cache
from warpfeed.ops.jit import jit

DEPENDENCY = """
from pathlib import Path
from typing import NamedTuple
import numpy as np
from warpfeed.ops.cuda.source import Source
from warpfeed.ops.jit import jit, jit_helper

class Pair(NamedTuple):
    first: int; second: int

SCALE = 2
TABLE = np.arange(2000)
TABLE[1000] = 3
RECORD = Source(Path(__file__).with_name("record.cu")).dtype("Record")

@jit
def get_offset(offset=7):
    return offset + 11

@jit_helper
def scale_value(value):
    return SCALE * value + get_offset()
"""
CALLER = """
import numpy as np
import jit_dependency
from jit_dependency import RECORD, TABLE
from warpfeed.ops.jit import jit

@jit
def compute_value(pair):
    return jit_dependency.scale_value(pair.first) + TABLE[1000] + np.zeros(1, RECORD).itemsize
"""
SOURCES = {
    "jit_dependency.py": DEPENDENCY,
    "jit_caller.py": CALLER,
    "record.cu": "struct Record {\n  int a;\n};",
}


@pytest.fixture
def run_modules(tmp_path, monkeypatch):
    """Import SOURCES anew, after one replacement. Returns the result, and whether its code was cached."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")

    def import_and_call(old="", new=""):
        for name, text in SOURCES.items():
            (tmp_path / name).write_text(text.replace(old, new))
        importlib.invalidate_caches()
        function = importlib.import_module("jit_caller").compute_value
        result = function(sys.modules["jit_dependency"].Pair(100, 200))
        del sys.modules["jit_caller"], sys.modules["jit_dependency"]
        return result, bool(function.stats.cache_hits)

    return import_and_call


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("SCALE * value", "SCALE + value", 127),
        ("SCALE = 2", "SCALE = 3", 325),
        ("offset + 11", "offset + 12", 226),
        ("offset=7", "offset=9", 227),
        ("TABLE[1000] = 3", "TABLE[1000] = 6", 228),
        ("int a;", "i64 a;", 229),
        ("first: int; second: int", "second: int; first: int", 425),
    ],
)
def test_change_in_another_file_recompiles(run_modules, old, new, expected):
    assert run_modules() == (225, False)
    assert run_modules(old, new) == (expected, False)


def test_unrelated_change_reuses_code_and_truncated_file_is_replaced(run_modules, tmp_path):
    run_modules()
    assert run_modules("SCALE = 2", "UNUSED = 1\nSCALE = 2") == (225, True)
    for path in tmp_path.rglob("*.nbc"):
        os.truncate(path, 1000)
    assert [run_modules(), run_modules()] == [(225, False), (225, True)]


def test_read_only_install_uses_user_cache_or_none(run_modules, tmp_path, monkeypatch):
    (tmp_path / "__pycache__").touch()  # unlike permissions, a file also stops root
    assert [run_modules(), run_modules()] == [(225, False), (225, True)]
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    assert run_modules() == (225, False)


def get_package_modules():
    return [module for name, module in list(sys.modules.items()) if name.startswith(warpfeed.__name__)]


def test_cache_keys_contain_no_addresses():
    values = [value for module in get_package_modules() for value in vars(module).values()]
    dispatchers = list(filter(numba.extending.is_jitted, values))
    assert len(dispatchers) > 30
    for dispatcher in dispatchers:
        assert " at 0x" not in repr(jit_cache._describe_value(dispatcher, set())), dispatcher


def test_only_jit_module_calls_numba_compilers():
    pattern = re.compile(r"numba\.(n?jit|cfunc|vectorize)|from numba.* import .*(jit|cfunc|overload)\b")
    paths = [Path(module.__file__) for module in get_package_modules()]
    assert [path.name for path in paths if pattern.search(path.read_text("utf-8"))] == ["jit.py"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_child_compiles_after_fork_during_compilation():
    is_compiling, is_forking = threading.Event(), threading.Event()

    def hold_compiler_lock():
        with global_compiler_lock:
            is_compiling.set()
            is_forking.wait()

    os.register_at_fork(before=is_forking.set)
    threading.Thread(target=hold_compiler_lock).start()
    is_compiling.wait()
    run_in_child(jit(lambda: 7))
