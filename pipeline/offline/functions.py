"""Hash what a user's function computes with, so that the hash is the same in every process.

The hash covers the bytecode, defaults, closure values and referenced globals of the function, and all that
these hold in turn. Installed libraries count by their names, and a tensor's device does not count. An object
that cannot be pickled counts by its type and its attributes.
"""

import copyreg
import hashlib
import sys
import weakref
from collections.abc import Iterator
from contextlib import suppress
from types import CellType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

_SCALAR_TYPES = (type(None), bool, float, complex, str, type(...))
_PICKLE_PROTOCOL = 4


def hash_function(function: object) -> str:
    return _ObjectHasher().compute_hash(function)


class _ObjectHasher:
    def __init__(self) -> None:
        self._visited: dict[int, tuple[int, object]] = {}  # by ID. Holding an object keeps its ID unique.
        self._names: set[str] = set()  # the globals and attributes that the visited code refers to
        self._modules: list[tuple[ModuleType, set[str]]] = []  # the user's, with the names that are hashed

    def compute_hash(self, root: object) -> str:
        digest, stack = hashlib.sha256(), [root]
        while stack or (stack := self._take_module_attributes()):
            value = stack.pop()
            if type(value) in (bytes, memoryview):
                digest.update(b"bytes %d " % len(value))  # type: ignore[arg-type]
                digest.update(value)  # type: ignore[arg-type]
            elif type(value) is int:
                digest.update(b"%x " % value)
            elif type(value) in _SCALAR_TYPES:
                digest.update(f"{value!a} ".encode())
            elif id(value) in self._visited:
                digest.update(b"reference %d " % self._visited[id(value)][0])
            else:
                if type(value) not in (tuple, frozenset):  # whether equal ones are shared is an accident
                    self._visited[id(value)] = len(self._visited), value
                parts = self._list_parts(value)
                digest.update(f"{type(value).__name__} {len(parts)} ".encode())
                stack += reversed(parts)
        return digest.hexdigest()

    def _take_module_attributes(self) -> list[object]:
        """Return the attributes of the user's modules that the visited code may read, each only once."""
        attributes: list[object] = []
        for module, hashed_names in self._modules:
            names = sorted(self._names & vars(module).keys() - hashed_names)
            attributes += [(name, vars(module)[name]) for name in names if not name.startswith("__")]
            hashed_names.update(names)
        return attributes

    def _list_parts(self, value: Any) -> list[Any]:
        """Return the values that define `value`."""
        if type(value) in (list, tuple):
            return list(value)
        if type(value) in (dict, MappingProxyType):
            return list(value.items())
        if isinstance(value, set | frozenset):  # whose order differs between processes
            return sorted(map(hash_function, value))
        if isinstance(value, ModuleType):
            if not _is_library(value.__name__):
                self._modules.append((value, set()))
            return [value.__name__]
        if isinstance(value, CodeType):
            self._names.update(value.co_names)
            parameters = value.co_argcount, value.co_kwonlyargcount, value.co_varnames
            return [value.co_code, value.co_consts, value.co_names, value.co_exceptiontable, parameters]
        if isinstance(value, FunctionType):
            return _list_function_parts(value)
        if isinstance(value, type):
            return _list_class_parts(value)
        if isinstance(value, torch.Tensor | np.ndarray):
            return _list_array_parts(value)
        return _list_object_parts(value)


def _list_function_parts(function: FunctionType) -> list[Any]:
    parts = [function.__code__, function.__defaults__, function.__kwdefaults__]
    if not _is_library(module_name := function.__globals__.get("__name__", "")):
        names = sorted(set(_iterate_names(function.__code__)) & function.__globals__.keys())
        referenced = {name: function.__globals__[name] for name in names if not name.startswith("__")}
        return [*parts, function.__closure__, referenced, vars(function)]
    if hasattr(function, "__wrapped__"):  # a library's decorator may hold caches and counters
        return [module_name, function.__code__.co_qualname, function.__wrapped__]
    return [module_name, function.__qualname__, *parts, function.__closure__]


def _list_class_parts(cls: type) -> list[Any]:
    if _is_library(cls.__module__):
        return [cls.__module__, cls.__qualname__]
    members = [
        (name, member) for name, member in vars(cls).items() if callable(member) or not name.startswith("__")
    ]
    return [cls.__name__, cls.__bases__, *members]


def _list_array_parts(array: Any) -> list[Any]:
    if isinstance(array, torch.Tensor):
        if torch.nn.parameter.is_lazy(array) or array.is_meta:
            return []
        dense = (array.dequantize() if array.is_quantized else array).detach().to_dense().cpu()
        data = dense.resolve_conj().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
        return [str(array.dtype), tuple(array.shape), hashlib.sha256(data.numpy().data).digest()]
    if array.dtype.hasobject:
        return [array.shape, array.tolist()]
    return [str(array.dtype), array.shape, hashlib.sha256(np.ravel(array).view(np.uint8).data).digest()]


def _list_object_parts(value: Any) -> list[Any]:
    if isinstance(value, torch.device):
        return []
    if isinstance(value, CellType):
        with suppress(ValueError):  # an unassigned variable
            return [value.cell_contents]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, weakref.ref):
        return [value()]
    if isinstance(value, torch.jit.ScriptFunction):
        return [value.code]
    if isinstance(value, torch.jit.ScriptModule):
        return [
            [getattr(part, "code", None) for part in value.modules()],
            dict(value.state_dict()),
            value.training,
        ]
    if isinstance(value, torch.nn.Module):
        module = getattr(value, "_orig_mod", value)  # the argument of torch.compile
        # The keys of a dictionary of hooks come from a counter of the process.
        state = {
            name: list(part.values()) if "_hooks" in name and isinstance(part, dict) else part
            for name, part in vars(module).items()
        }
        return [type(module), state]
    if _is_library(type(value).__module__) and (wrapped := getattr(value, "__wrapped__", None)):
        return [wrapped]
    try:
        reducer = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(_PICKLE_PROTOCOL)
    except Exception:  # each class has its own error for "cannot be pickled"
        return [type(value), getattr(value, "__dict__", None)]
    if isinstance(reduced, str):
        return [getattr(value, "__module__", None), reduced]
    return [type(value), *reduced[:3], *(list(items or ()) for items in reduced[3:5])]


def _iterate_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_names(constant)


def _is_library(module_name: str | None) -> bool:
    package = (module_name or "").partition(".")[0]
    directories = str(getattr(sys.modules.get(package), "__file__", "")).split("/")
    is_installed = package != "__main__" and not {"site-packages", "dist-packages"}.isdisjoint(directories)
    return is_installed or package in (*sys.stdlib_module_names, "warpfeed")
