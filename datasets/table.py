"""A CSV file of paths and labels."""

import os
import re
from collections.abc import Iterable, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warpfeed.datasets.csv_reader import CsvReader
from warpfeed.datasets.files import Files, is_image
from warpfeed.datasets.labels import BadLabel, Classes, folded, parse_numbers, read_labels
from warpfeed.datasets.paths import PathResolver, select_probes
from warpfeed.datasets.source import NO_LABEL, StrPath
from warpfeed.datasets.table_columns import Row
from warpfeed.datasets.table_layout import LABEL_NAME, TableLayout
from warpfeed.datasets.texts import Texts
from warpfeed.datasets.urls import redact_urls_in_text

_ROW_NUMBER_NAME = re.compile(r"|id|index|unnamed: 0|no\.|nr\.?")
_NOTES_NAME = re.compile(r"(note|remark|comment)s?")
_TOTALS_NAME = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)


class Table(Files):
    """The images that a CSV file lists, in its order.

    Labels that are all numbers are the targets. Others are names: they are sorted into `classes`.

    Args:
        root: The folder that relative paths start from. None takes the file's own.
        path: The name or the index of the paths' column. None takes the column that names image files.
        label: The same for the labels. None takes label, class, target or category, or the only other one.
            A list of numeric columns gives each image a vector.
        labels: False reads none, and gives each image the target -1.
        label_type: `int`, `float` or `str`, where the labels leave doubt.
        decimal: The decimal separator of the labels, "." or ",".
        classes: The names in the order of their labels, such as `train.classes`.
        suffix: Added to each path, such as ".jpg".
        encoding: None reads UTF-8, UTF-16 and UTF-32.
    """

    def __init__(
        self,
        file: StrPath,
        *,
        root: StrPath | None = None,
        path: str | int | None = None,
        label: str | int | Sequence[str | int] | None = None,
        labels: bool = True,
        label_type: type | None = None,
        decimal: str = ".",
        classes: Iterable[str] | None = None,
        suffix: str = "",
        encoding: str | None = None,
    ) -> None:
        if label_type not in (None, int, float, str):
            raise ValueError(f"label_type must be int, float or str, not {label_type!r}.")
        if decimal not in (".", ","):
            raise ValueError(f"decimal must be '.' or ',', not {decimal!r}.")
        known = Classes(() if classes is None else classes)
        is_vector = isinstance(label, Iterable) and not isinstance(label, str)
        label_keys = [_validate_column("label", key) for key in (label if is_vector else [label])]  # type: ignore[union-attr]
        if is_vector and (not label_keys or known.names or label_type is str):
            raise ValueError(
                f"label={label!r} must list numeric columns, without classes= or label_type=str."
            )

        self.file = Path(file).expanduser().absolute()
        resolver = PathResolver(self.file.parent if root is None else root, suffix)
        self.root = resolver.root
        reader = CsvReader(self.file, encoding)
        layout = TableLayout(reader, resolver, _validate_column("path", path))
        paths, lines, label_cells = _read_samples(reader, layout, resolver, label_keys if labels else [])

        columns: list[NDArray[Any]] = []
        for cells in label_cells:
            texts = list(dict.fromkeys(cells))
            try:
                if is_vector:
                    values = parse_numbers(
                        texts, label_type, decimal, "A list for label= takes numeric columns."
                    )
                else:
                    values, known = read_labels(texts, label_type, known, decimal)
            except BadLabel as error:
                raise reader.create_error(lines[cells.index(error.text)], str(error)) from None
            indices = {text: index for index, text in enumerate(texts)}
            columns.append(values[list(map(indices.__getitem__, cells))])
        if not labels:
            targets = np.full(len(paths), NO_LABEL)
        else:
            targets = np.stack(columns, axis=1) if is_vector else columns[0]
        self.classes, self.class_to_idx = known.names, known.labels
        super().__init__(Texts.of(paths), targets)

    def __repr__(self) -> str:
        return f"<Table {self.file}: {len(self):,} images, {len(self.classes):,} classes>"


def _validate_column(parameter: str, key: Any) -> str | int | None:
    if key is None or isinstance(key, str):
        return key
    if isinstance(key, bool) or not isinstance(key, Integral) or int(key) < 0:
        raise TypeError(f"{parameter} must be the name of a column or its index from 0, not {key!r}.")
    return int(key)


def _read_samples(
    reader: CsvReader, layout: TableLayout, resolver: PathResolver, label_keys: list[str | int | None]
) -> tuple[list[str], list[int], list[list[str]]]:
    """Return the samples' paths, their line numbers, and their cells for each of `label_keys`."""
    label_columns = [_find_label_column(reader, layout, key) for key in label_keys]
    paths, lines, label_cells = [], [], [list[str]() for _ in label_columns]
    outputs = list(zip(label_columns, label_cells, strict=True))
    for row in layout.iterate_samples():
        name = row.get_cell(layout.path_column)
        if cause := _find_path_error(name, resolver):
            raise reader.create_error(row.line, cause)
        paths.append(resolver.resolve_path(name))
        lines.append(row.line)
        for column, cells in outputs:
            cells.append(row.get_cell(column))
    if not paths:
        raise reader.create_error(None, "it lists no images.")
    if not any(map(os.path.exists, select_probes(paths))):
        raise FileNotFoundError(
            f"The images in {reader.file}, such as {paths[0]}, do not exist. Pass their folder as root=."
        )
    return paths, lines, label_cells


def _find_path_error(name: str, resolver: PathResolver) -> str | None:
    """Return why `name` cannot be an image's. A missing image is left for the loader to report or skip."""
    if not name:
        return "the row has no path. If it holds units or totals, remove it."
    if "\0" in name or "://" in name:
        return f"the path {redact_urls_in_text(name)!r:.200} is not that of a local file."
    if not is_image(name + resolver.suffix) and not resolver.is_file(name):
        return (
            f"{name + resolver.suffix!r:.200} has no image extension, and is no file in {resolver.root}. "
            "Correct or remove the line. If it is the header, pass the column's name as path=."
        )
    if resolver.suffix and _TOTALS_NAME.fullmatch(name) and not resolver.is_file(name):
        return f"{name!r} starts a row of totals. Remove the line."
    return None


def _find_label_column(reader: CsvReader, layout: TableLayout, key: str | int | None) -> int:
    header, samples = layout.header, layout.head_samples
    # A column that every sample fills counts even if the header ends before it.
    column_count = max(layout.column_count, min(len(row.cells) for row in samples))
    columns = [column for column in range(column_count) if column != layout.path_column]
    if isinstance(key, str) and header:
        columns = [column for column in header.find_columns(key) if column != layout.path_column]
    elif key is not None:
        columns = [column for column in columns if str(column) == str(key)]  # The commands pass text.
    elif header:
        names = {column: folded(header.get_cell(column)) for column in columns}
        columns = [column for column, name in names.items() if LABEL_NAME.fullmatch(name)] or [
            column
            for column, name in names.items()
            if column >= layout.column_count or not _ROW_NUMBER_NAME.fullmatch(name)
        ]
        columns = [column for column in columns if not _NOTES_NAME.fullmatch(names[column])] or columns
    else:
        columns = [column for column in columns if any(row.get_cell(column) for row in samples)]
        if len(columns) > 1 and columns[0] == 0 and _starts_with_row_numbers(samples):
            del columns[0]
    if len(columns) != 1:
        row = header or samples[0]
        cells = redact_urls_in_text(", ".join(f"{cell!r:.40}" for cell in row.cells[:50]))
        raise reader.create_error(
            row.line,
            f"there {'are several columns' if columns else 'is no column'} for "
            f"{'the labels' if key is None else f'label={key!r}'}. "
            f"{'The columns are' if header else 'There is no header, and this row has'} {cells}. "
            "Pass a column's name, or its index from 0, as label=, or pass labels=False.",
        )
    return columns[0]


def _starts_with_row_numbers(rows: list[Row]) -> bool:
    cells = [row.cells[0] for row in rows]
    return len(cells) > 1 and any(
        cells == list(map(str, range(start, start + len(cells)))) for start in (0, 1)
    )
