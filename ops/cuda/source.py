"""CUDA source files, and the declarations that the host must agree with.

Struct layouts, constants and kernel signatures are written once, in CUDA, and read from there.
"""

import re
import struct
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

_SCALARS = {"u8": "u1", "u16": "u2", "u32": "u4", "u64": "u8", "int": "i4", "i64": "i8", "float": "f4"}


_SLOTS = {"int": "i4x", "i64": "q", "float": "f4x"}


def template(name: str, *arguments: object) -> str:
    """The C++ name of an instance. Torch's dtypes stand for the types of vector.cuh."""
    texts = (str(a).lower() if isinstance(a, bool) else str(a).removeprefix("torch.") for a in arguments)
    return f"{name}<{', '.join(texts)}>"


@dataclass(frozen=True)
class Kernel:
    source: "Source"
    name: str
    threads: int
    parameters: str

    def instance(self, *arguments: object) -> "Kernel":
        """Of a kernel that is a template."""
        return replace(self, name=template(self.name, *arguments))

    def blocks(self, threads: int) -> int:
        return -(-threads // self.threads)

    @property
    def companions(self) -> list[str]:
        """The kernels that are compiled together: all of a file, or one instance of a template."""
        return list(self.source.kernels) if self.name in self.source.kernels else [self.name]

    @cached_property
    def takes_pointer(self) -> list[bool]:
        return ["*" in parameter for parameter in self.parameters.split(",")]

    def pack(self, *arguments: float | bytes) -> tuple[bytes, NDArray[np.int64]]:
        """The arguments' bytes, and where each starts. Pointers are addresses, and structs are bytes."""
        layout, offsets, open_ended = self._layout
        if open_ended:
            *fixed, last = arguments
            assert isinstance(last, bytes)
            return layout.pack(*fixed) + last, offsets
        return layout.pack(*arguments), offsets

    @cached_property
    def _layout(self) -> tuple[struct.Struct, NDArray[np.int64], bool]:
        """The last parameter may be a struct whose size depends on the template's arguments."""
        kinds = [
            "i64" if "*" in parameter else parameter.split()[0] for parameter in self.parameters.split(",")
        ]
        open_ended = kinds[-1] not in _SLOTS and not self.source.declares(kinds[-1])
        codes = [
            _SLOTS.get(kind) or f"{self.source.dtype(kind).itemsize}s"
            for kind in kinds[: len(kinds) - open_ended]
        ]
        offsets = list(accumulate(map(struct.calcsize, codes), initial=0))[: len(kinds)]
        return struct.Struct("".join(codes)), np.array(offsets), open_ended


class Source:
    """A `.cu` file. Its includes are pasted in, since CuPy's disk cache would miss a change in one."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.text = _paste_includes(path.resolve(), set())
        self._code = re.sub(r"//.*", "", self.text)
        self._dtypes: dict[str, np.dtype[Any]] = {name: np.dtype(kind) for name, kind in _SCALARS.items()}

    def constant(self, expression: str) -> int:
        """The value of an integer expression over the file's `constexpr int` constants."""
        definitions = dict(re.findall(r"constexpr int (\w+) = (.*);", self._code))
        names = {name: self.constant(definitions[name]) for name in re.findall(r"\b[A-Z]\w*", expression)}
        return int(eval(expression.replace("/", "//"), {}, names))

    def declares(self, struct: str) -> bool:
        return f"\nstruct {struct} {{" in self._code

    def dtype(self, name: str) -> np.dtype[Any]:
        """The layout of a scalar type, or of a struct's data members."""
        if name not in self._dtypes:
            [body] = re.findall(rf"^struct (?:alignas\(\d+\) )?{name} {{(.*?)^}};", self._code, re.M | re.S)
            members = re.findall(r"^  (\w+) (\w+)((?:\[\w+\])*);", body, re.M)
            fields = [
                (member, self.dtype(kind), tuple(map(self.constant, re.findall(r"\w+", extents))))
                for kind, member, extents in members
            ]
            self._dtypes[name] = np.dtype(fields, align=True)
        return self._dtypes[name]

    @cached_property
    def kernels(self) -> dict[str, Kernel]:
        declarations = re.findall(
            r"__global__ void __launch_bounds__\((\w+).*?\)\s+(\w+)\((.*?)\)", self._code, re.S
        )
        return {
            name: Kernel(self, name, self.constant(threads), parameters)
            for threads, name, parameters in declarations
        }


def _paste_includes(path: Path, seen: set[Path]) -> str:
    if path in seen:
        return ""
    seen.add(path)
    return re.sub(
        r'^#include "(.*)"$',
        lambda match: _paste_includes((path.parent / match[1]).resolve(), seen),
        path.read_text(encoding="utf-8"),
        flags=re.M,
    )
