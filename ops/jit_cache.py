"""A disk cache of Numba's machine code, keyed by everything that is compiled into it.

Numba's own cache is keyed by one source file, so it misses a change in a helper, a constant or a dtype that
another file defines. It also raises if no directory is writable, and concurrent processes race on its index.
"""

import dis
import enum
import hashlib
import os
import pickle
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.serialize import dumps
from numba.core.typing.templates import Signature

# Their functions and classes are identified by name and by `_VERSIONS`.
_LIBRARIES = {"llvmlite", "numba", "numpy", *sys.stdlib_module_names}
_VERSIONS = sys.version, llvmlite.__version__, numba.__version__, np.__version__
_CONFIG: Any = numba.config
_CHECKSUM_BYTES = hashlib.sha256().digest_size


class CodeCache(NullCache):
    """Stores one immutable file for each signature of `function`.

    It reads from any of its directories, and writes to the first writable one. If there is none, each process
    compiles the function again.
    """

    def __init__(self, function: Callable[..., object], options: dict[str, Any]) -> None:
        self._function, self._options = function, options

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        target_context.refresh()
        for path in self._get_paths(sig, target_context.codegen()):
            try:
                data = path.read_bytes()
            except OSError:
                continue
            checksum, payload = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
            if hashlib.sha256(payload).digest() == checksum:
                return CompileResult._rebuild(target_context, *pickle.loads(payload))
        return None

    def save_overload(self, sig: Any, cres: Any) -> None:
        if cres.library.has_dynamic_globals:  # addresses that are valid only in this process
            return
        payload = dumps(cres._reduce())
        for path in self._get_paths(sig, cres.codegen):
            with suppress(OSError):
                _write_atomically(path, hashlib.sha256(payload).digest() + payload)
                return

    def _get_paths(self, signature: Any, codegen: Any) -> list[Path]:
        inputs = self._function, signature, self._options, codegen.magic_tuple(), _CONFIG.BOUNDSCHECK
        key = hashlib.sha256(repr(_describe_value((*inputs, _VERSIONS), set())).encode()).hexdigest()
        source_path = Path(self._function.__code__.co_filename)
        user_directory = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        directories = [
            source_path.absolute().with_name("__pycache__"),
            Path(user_directory, "numba", "warpfeed"),
        ]
        if _CONFIG.CACHE_DIR:
            directories.insert(0, Path(_CONFIG.CACHE_DIR, "warpfeed").absolute())
        file_name = f"{source_path.stem}.{self._function.__name__}-{key[:32]}.nbc"
        # `~` stays relative for a user without a home directory.
        return [directory / file_name for directory in directories if directory.is_absolute()]


def _write_atomically(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        temporary_path.write_bytes(data)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _describe_value(value: Any, visited: set[object]) -> object:
    """Return a structure whose `repr` changes with `value`, and with all that it refers to.

    An unknown type contributes its own `repr`. If that contains an address, the effect is a cache miss.
    """
    parts: Any
    match value:
        case tuple() | list():
            parts = type(value), *value
        case dict():
            parts = value.items()
        case frozenset():
            return sorted(map(repr, value))
        case np.ndarray() | np.generic():
            return repr(value.dtype), value.shape, value.tobytes()
        case numba.core.dispatcher.Dispatcher():
            parts = value.py_func, value.targetoptions
        case numba.core.extending._Intrinsic():
            parts = [value._defn]
        case numba.types.Type():
            parts = type(value), value.key
        case Signature():
            parts = value.return_type, value.args
        case CodeType():
            names = value.co_names, value.co_varnames, value.co_argcount
            parts = value.co_code, value.co_exceptiontable, value.co_consts, names
        case FunctionType() if value not in visited and not _is_library(value.__module__):
            visited.add(value)
            parts = value.__module__, value.__qualname__, value.__code__, value.__defaults__
            parts += (_find_references(value),)
        case enum.EnumType():
            parts = value.__module__, value.__qualname__, dict(value.__members__)
        case _ if hasattr(value, "_field_defaults"):  # a NamedTuple class
            parts = value.__module__, value.__qualname__, value._fields, value._field_defaults
        case ModuleType():
            return value.__name__
        case _ if hasattr(value, "__qualname__"):
            return getattr(value, "__module__", None), value.__qualname__
        case _:
            return repr(value)
    return [_describe_value(part, visited) for part in parts]


def _find_references(function: FunctionType) -> dict[str, object]:
    """Return the globals, closure variables and module attributes that `function` names."""
    instructions = list(_get_instructions(function.__code__))
    global_names = [step.argval for step in instructions if step.opname == "LOAD_GLOBAL"]
    attributes = sorted({step.argval for step in instructions if step.opname in ("LOAD_ATTR", "LOAD_METHOD")})
    references = {name: function.__globals__.get(name) for name in global_names}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        references[name] = cell.cell_contents
    modules = [value for value in references.values() if isinstance(value, ModuleType)]
    for module in modules:  # grows with the submodules that are found
        for name in attributes:
            if name in vars(module) and not _is_library(module.__name__):
                value = references[f"{module.__name__}.{name}"] = vars(module)[name]
                if isinstance(value, ModuleType) and value not in modules:
                    modules.append(value)
    return references


def _get_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the bytecode of `code`, and of its nested functions and comprehensions."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _get_instructions(constant)


def _is_library(module_name: str) -> bool:
    return module_name.partition(".")[0] in _LIBRARIES
