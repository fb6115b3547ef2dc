"""Detect a table's delimiter and path column from the image files that its first rows name."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

from warpfeed.datasets.csv_reader import DIALECTS, WHITESPACE, WHOLE_LINES, CsvReader, Dialect, Record
from warpfeed.datasets.files import is_image
from warpfeed.datasets.labels import folded
from warpfeed.datasets.paths import PathResolver

HEAD_ROW_COUNT = 100  # The table must begin within these.
_MAX_HEAD_LENGTH = 1 << 22  # in characters: fewer rows are examined if they are large
_MAX_HEAD_FIELD_COUNT = 1 << 16
_MAX_PROBED_COLUMNS = 16  # in which paths without an image extension are looked for
_MAX_PATH_WORDS = 64
_MAX_COLUMN_NAME_LENGTH = 1024


@dataclass(slots=True)
class Row:
    line: int
    cells: list[str]  # stripped, and without empty ones at the end
    field_count: int  # with those

    def get_cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    def find_columns(self, name: str) -> list[int]:
        """Return the columns called `name`, or else those that differ only in case, spacing or "#"."""
        key, cells = folded(name.lstrip("#")), list(enumerate(self.cells))
        return [column for column, cell in cells if cell == name] or [
            column
            for column, cell in cells
            if len(cell) <= _MAX_COLUMN_NAME_LENGTH and folded(cell.lstrip("#")) == key
        ]


class TableFormat(NamedTuple):
    dialect: Dialect
    path_column: int

    def create_row(self, record: Record) -> Row:
        fields = (
            _join_path_words(record.fields, self.path_column) if self.dialect == WHITESPACE else record.fields
        )
        cells = list(map(str.strip, fields))
        if self.dialect.merges_delimiters:
            cells = list(filter(None, cells))
        field_count = len(cells)
        while cells and not cells[-1]:
            cells.pop()
        return Row(record.line, cells, field_count)


class _Candidate(NamedTuple):
    score: tuple[int, int, bool]  # existing files, image names, whether rows are equally long
    table_format: TableFormat
    rows: list[Row]


def names_image(cell: str, resolver: PathResolver) -> bool:
    return is_image(cell) or resolver.is_file(cell)


def detect_format(
    reader: CsvReader, resolver: PathResolver, path: str | int | None
) -> tuple[TableFormat, list[Row]]:
    """Return the format under which the most rows name an image, and the first non-blank rows."""
    candidates: list[_Candidate] = []
    errors = []
    for dialect in DIALECTS:
        records: list[Record] = []
        try:
            records.extend(islice(_iterate_head(reader, dialect), HEAD_ROW_COUNT))
        except ValueError as error:  # It may be the wrong dialect.
            errors.append(error)
        if dialect in (WHOLE_LINES, WHITESPACE) or any(len(record.fields) > 1 for record in records):
            candidates.extend(_iterate_candidates(records, dialect, resolver, path))
    if not candidates:
        raise errors[0] if errors else reader.create_error(None, _describe_missing_column(path, resolver))
    _, table_format, rows = max(candidates, key=lambda candidate: candidate.score)
    if path is None:
        _check_unique_path_column(reader, resolver, table_format.path_column, rows)
    return table_format, rows


def _iterate_head(reader: CsvReader, dialect: Dialect) -> Iterator[Record]:
    length = 0
    for record in reader.iterate_records(dialect):
        if text := "".join(record.fields).strip():
            yield replace(record, fields=record.fields[:_MAX_HEAD_FIELD_COUNT])
        if (length := length + len(text)) > _MAX_HEAD_LENGTH:
            return


def _iterate_candidates(
    records: list[Record], dialect: Dialect, resolver: PathResolver, path: str | int | None
) -> Iterator[_Candidate]:
    """Yield a candidate for each column that may hold the paths."""
    if dialect == WHITESPACE:  # This dialect splits long text into many fields, and tries many columns.
        records = [replace(record, fields=record.fields[: 8 * _MAX_PATH_WORDS]) for record in records]
    rows = list(map(TableFormat(dialect, _MAX_HEAD_FIELD_COUNT).create_row, records))
    columns: Iterable[int]
    if isinstance(path, str):
        columns = sorted({column for row in rows for column in row.find_columns(path)})
    elif path is not None:
        columns = [path]
    else:
        columns = range(_MAX_PROBED_COLUMNS) if dialect == WHITESPACE else _find_possible_columns(rows)
    for column in columns:
        table_format = TableFormat(dialect, column)
        if dialect == WHITESPACE:
            rows = list(map(table_format.create_row, records))
        samples = [row for row in rows if names_image(row.get_cell(column), resolver)]
        if samples or isinstance(path, str):
            file_count = sum(resolver.is_file(row.get_cell(column)) for row in samples)
            is_rectangular = dialect != WHITESPACE and len({row.field_count for row in samples}) <= 1
            yield _Candidate((file_count, len(samples), is_rectangular), table_format, rows)


def _find_possible_columns(rows: list[Row]) -> list[int]:
    columns = {column for row in rows for column, cell in enumerate(row.cells) if is_image(cell)}
    return sorted(columns.union(range(_MAX_PROBED_COLUMNS)))


def _check_unique_path_column(
    reader: CsvReader, resolver: PathResolver, path_column: int, rows: list[Row]
) -> None:
    samples = [row for row in rows if names_image(row.get_cell(path_column), resolver)]
    for column in _find_possible_columns(samples):
        cells = [row.get_cell(column) for row in samples]
        image_count = sum("://" not in cell and names_image(cell, resolver) for cell in cells)
        if column != path_column and 2 * image_count > len(samples):
            raise reader.create_error(
                samples[0].line,
                f"several columns could be the images': {path_column} and {column}, counted from 0. "
                "Pass the name or the index of one as path=.",
            )


def _describe_missing_column(path: str | int | None, resolver: PathResolver) -> str:
    prefix = f"no row among the first {HEAD_ROW_COUNT} has"
    if isinstance(path, str):
        return f"{prefix} a column called {path!r}. If there is no header, pass the column's index as path=."
    column = "" if path is None else f" in column {path}"
    return (
        f"it lists no images: {prefix} the name of an image, or of a file in {resolver.root}{column}. "
        "Pass root= if the images are elsewhere, and suffix= if the names lack their extension."
    )


def _join_path_words(fields: list[str], column: int) -> list[str]:
    """Join the words from `column` to the first image extension, which are a path that contains spaces."""
    if column < len(fields) and is_image(fields[column]) and all(fields[:column]):  # the common case
        return fields
    indices = list(
        islice((index for index, field in enumerate(fields) if field), column, column + _MAX_PATH_WORDS)
    )
    end = next((index + 1 for index in indices if is_image(fields[index])), None)
    return (
        fields if end is None else [*fields[: indices[0]], " ".join(fields[indices[0] : end]), *fields[end:]]
    )
