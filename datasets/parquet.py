"""Parquet files in Hugging Face's layout: images in a column of `{bytes, path}`, or of bytes alone."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray

from warpfeed.datasets import pages
from warpfeed.datasets.archive import Archive, Options
from warpfeed.datasets.file_types import describe_file
from warpfeed.datasets.index import Entry, Index
from warpfeed.datasets.shelf import Format, MissingTargetError
from warpfeed.datasets.source import EXTENT, NO_LABEL, StrPath
from warpfeed.datasets.threads import check_stop

_ROWS_AT_ONCE = 64
_MAGIC = b"PAR1"

# What may follow a column's name in the path of its image bytes: one list level, and the struct field.
_IMAGE_PATH_SUFFIX = re.compile(r"(?P<list>\.(?:list|bag)\.\w+|\.array)?(?:\.bytes)?")


class Parquet(Archive):
    """Parquet files, local or remote. `Archive` describes the other arguments.

    `image` and `target` name columns. `image=None` takes the only one of bytes, and `target=None` gives -1.
    `classes` has the labels' names, if Hugging Face's library stored them.
    """

    def __init__(
        self,
        files: StrPath | Iterable[StrPath],
        *,
        target: str | None = "label",
        image: str | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(files, _Columns(image, target), **options)


class _Columns(Format):
    extensions = (".parquet",)

    def scan(self, path: StrPath) -> Index:
        _check_magic(path)
        try:
            with _open(path) as table:
                column = self._image_column(table)
                (targets, target_type), classes = self._read_targets(table), self._read_classes(table)
                faults: dict[int, str] = {}
                extents, size = _locate(table, column, path, faults), os.path.getsize(path)
                if unpacks := extents is None:
                    extents = _end_to_end([len(image) for image in _images(table, column, faults)])
                    size = int(extents["length"].sum())
        except (OSError, NotImplementedError) as error:  # Arrow's errors besides ValueError
            raise ValueError(str(error)) from error
        assert extents is not None
        entries = [
            Entry(
                f"row {row}", target, faults.get(row, f"its {self.target} is null" if target is None else "")
            )
            for row, target in enumerate(targets)
        ]
        return Index.of(entries, extents, size, unpacks, classes, target_type)

    def unpack(self, path: StrPath, copy: Path) -> None:
        with _open(path) as table, copy.open("wb") as file:
            file.writelines(_images(table, self._image_column(table), {}))

    def _image_column(self, table: Any) -> str:
        """Its path in the file's schema."""
        binary = [
            c.path
            for c in _list_leaf_columns(table)
            if c.physical_type == "BYTE_ARRAY" and c.logical_type.type == "NONE"
        ]
        matches = [
            (name, path, match["list"])
            for path in binary
            for name in table.schema_arrow.names
            if path.startswith(name) and (match := _IMAGE_PATH_SUFFIX.fullmatch(path, len(name)))
        ]
        found = {name: path for name, path, _ in matches}
        defaults = [name for name, _, is_list in matches if not is_list] or list(found)
        name = self.image or (defaults[0] if len(defaults) == 1 else "image")
        if name not in found:
            columns = ", ".join(f"{field.name}: {field.type}" for field in table.schema_arrow)
            advice = (
                f"Choose with image= among {', '.join(found)}"
                if found
                else f"No column holds bytes, {{bytes, path}} or lists of those. The columns are {columns}"
            )
            raise ValueError(f"it has no column of images called {name!r}. {advice}.")
        return str(found[name])

    def _read_targets(self, table: Any) -> tuple[list[Any], str]:
        """Return the targets, and the name of their Python type."""
        if self.target is None:
            return [NO_LABEL] * int(table.metadata.num_rows), ""
        if self.target not in (names := table.schema_arrow.names):
            raise MissingTargetError(
                f"it has no column {self.target!r}. Choose with target= among {', '.join(names)}, or None."
            )
        if names.count(self.target) > 1:
            raise ValueError(f"it has {names.count(self.target)} columns called {self.target!r}. Rename one.")
        arrow_type = table.schema_arrow.field(self.target).type
        if not (target_type := _get_target_type(arrow_type)):
            raise ValueError(
                f"its column {self.target!r} has the type {arrow_type}, but a target must consist of "
                "booleans, integers, floats, strings, lists and structs. Cast the column, or choose another "
                "with target=."
            )
        return list(table.read([self.target]).column(self.target).to_pylist()), target_type

    def _read_classes(self, table: Any) -> list[str]:
        feature = json.loads((table.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
        for key in "info", "features", self.target:
            feature = feature.get(key) if isinstance(feature, dict) else None
        if isinstance(feature, list) and feature:  # a list of labels, in either of the library's notations
            feature = feature[0]
        feature = feature.get("feature", feature) if isinstance(feature, dict) else None
        names = feature.get("names") if isinstance(feature, dict) else None
        return list(map(str, names)) if isinstance(names, list) else []


def _check_magic(path: StrPath) -> None:
    with open(path, "rb") as file:
        if file.read(len(_MAGIC)) != _MAGIC and (description := describe_file(path)):
            raise ValueError(f"it is {description}, not a Parquet file")


def _get_target_type(arrow_type: Any) -> str | None:
    """Return the name of the Python type of `arrow_type`, or None if an index cannot preserve its values."""
    from pyarrow import types

    if hasattr(arrow_type, "storage_type"):
        return _get_target_type(arrow_type.storage_type)
    if types.is_dictionary(arrow_type):
        return _get_target_type(arrow_type.value_type)
    if types.is_struct(arrow_type):
        return "dict" if all(_get_target_type(field.type) for field in arrow_type) else None
    if hasattr(arrow_type, "value_type") and not types.is_map(arrow_type):  # any layout of list
        return _get_target_type(arrow_type.value_type) and "list"
    predicates = {
        "None": [types.is_null],
        "bool": [types.is_boolean],
        "int": [types.is_integer],
        "float": [types.is_floating],
        "str": [types.is_string, types.is_large_string, types.is_string_view],
    }
    return next((name for name, tests in predicates.items() if any(test(arrow_type) for test in tests)), None)


def _open(path: StrPath) -> Any:
    try:
        from pyarrow import parquet
    except ImportError as error:
        raise ImportError("datasets.Parquet needs Arrow. Run `pip install pyarrow`.") from error
    return parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)


def _list_leaf_columns(table: Any) -> list[Any]:
    """List `table.schema`, without the reference cycle by which that keeps each file's metadata in memory."""
    from pyarrow import parquet

    return list(parquet.ParquetSchema(table.metadata))


def _images(
    table: Any, column: str, faults: dict[int, str], groups: list[int] | None = None, first_row: int = 0
) -> Iterator[bytes]:
    """Yield each row's image. A row without exactly one yields no bytes, and gets an entry in `faults`."""
    batches = table.iter_batches(_ROWS_AT_ONCE, groups, [column], use_threads=False)
    for row, cell in enumerate(
        (cell for batch in batches for cell in batch.column(0).to_pylist()), first_row
    ):
        check_stop()
        images = cell if isinstance(cell, list) else [cell]
        if len(images) != 1:
            faults[row] = f"the row holds a list of {len(images)} images, but a sample has exactly one"
        elif not (image := images[0]["bytes"] if isinstance(images[0], dict) else images[0]):
            faults[row] = "the row holds no image bytes"
        yield b"" if row in faults else image


def _locate(table: Any, column: str, path: StrPath, faults: dict[int, str]) -> NDArray[Any] | None:
    number, parts = [c.path for c in _list_leaf_columns(table)].index(column), [np.empty(0, EXTENT)]
    first_row = 0
    with open(path, "rb") as file:
        for group in range(table.num_row_groups):
            chunk = table.metadata.row_group(group).column(number)
            if (
                extents := pages.locate(file, chunk, _images(table, column, faults, [group], first_row))
            ) is None:
                return None
            parts.append(extents)
            first_row += len(extents)
    return np.concatenate(parts)


def _end_to_end(lengths: list[int]) -> NDArray[Any]:
    extents = np.zeros(len(lengths), EXTENT)
    extents["length"], extents["start"] = lengths, np.cumsum(lengths) - lengths
    return extents
