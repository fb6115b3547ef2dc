"""Read a delimited text file as rows of fields, with their line numbers."""

import importlib.util
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from warpfeed.datasets.file_types import HEADER_BYTES, describe_file_type

MAX_LINE_LENGTH = 1 << 24  # in characters; also the limit for a cell that spans lines


class Dialect(NamedTuple):
    delimiter: str
    merges_delimiters: bool = False  # whether a run of delimiters counts as one


WHOLE_LINES = Dialect("\x1f")  # a control character, so that each line is one field
WHITESPACE = Dialect(" ", merges_delimiters=True)
DIALECTS = (*map(Dialect, ",;\t|"), Dialect("\t", merges_delimiters=True), WHOLE_LINES, WHITESPACE)


@dataclass(slots=True)
class Record:
    line: int
    last_line: int
    fields: list[str]


class CsvReader:
    def __init__(self, file: Path, encoding: str | None) -> None:
        self.file = file
        self._lines: list[str] = []
        with open(file, "rb") as binary_stream:
            _check_header(file, header := binary_stream.peek(HEADER_BYTES))
            encoding = encoding or json.detect_encoding(header)  # UTF-8, 16 or 32, for any text
            stream = io.TextIOWrapper(binary_stream, encoding)
            try:
                for line in iter(partial(stream.readline, MAX_LINE_LENGTH + 2), ""):
                    if len(line) - line.endswith("\n") > MAX_LINE_LENGTH:
                        cause = f"it exceeds the limit of {MAX_LINE_LENGTH:,} characters. Shorten its cells."
                        raise self.create_error(len(self._lines) + 1, cause)
                    self._lines.append(line.removeprefix("\ufeff"))  # Concatenated files have several.
            except UnicodeError as error:
                raise self.create_error(
                    None,
                    f"it is not {encoding} text ({error}). Save it as CSV UTF-8, or pass its encoding=, "
                    "such as 'cp1252'.",
                ) from None
        self._lines.append("\n")  # With this, an unclosed quote always makes a record span lines.

    def create_error(self, line: int | None, cause: str) -> ValueError:
        return ValueError(f"{self.file}, line {line}: {cause}" if line else f"{self.file}: {cause}")

    def iterate_records(self, dialect: Dialect) -> Iterator[Record]:
        reader, line = _create_reader(self._lines, dialect), 1
        try:
            for fields in reader:
                record = Record(line, reader.line_num, fields)
                line = record.last_line + 1
                # Tab-separated files are often written without quoting, so a quote may be part of the text.
                if (
                    record.last_line > record.line
                    and dialect.delimiter == "\t"
                    and self.has_bad_quotes(record, dialect)
                ):
                    yield from self.split_lines(record, dialect)
                else:
                    yield record
        except _load_csv_module().Error:
            cause = f"a quote is not closed within the limit of {MAX_LINE_LENGTH:,} characters for a cell."
            raise self.create_error(line, cause) from None

    def has_bad_quotes(self, record: Record, dialect: Dialect) -> bool:
        try:
            list(_create_reader(self._lines[record.line - 1 : record.last_line], dialect, strict=True))
        except _load_csv_module().Error:
            return True
        return False

    def split_lines(self, record: Record, dialect: Dialect) -> Iterator[Record]:
        """Yield each line of `record` as a record, with quotes as ordinary characters."""
        lines = self._lines[record.line - 1 : record.last_line]
        for line, fields in enumerate(_create_reader(lines, dialect, quotechar=None), record.line):
            yield Record(line, line, fields)


def _check_header(file: Path, header: bytes) -> None:
    if not header:
        raise ValueError(f"{file} is empty.")
    if file_type := describe_file_type(header):
        raise ValueError(
            f"{file} is {file_type}, not a CSV file. Table reads only uncompressed, delimited text, "
            "such as a workbook (.xlsx, .ods) that is exported as CSV UTF-8."
        )


def _create_reader(lines: list[str], dialect: Dialect, **options: object) -> Any:
    is_whitespace = dialect == WHITESPACE
    return _load_csv_module().reader(
        (line.replace("\t", " ") for line in lines) if is_whitespace else lines,
        delimiter=dialect.delimiter,
        skipinitialspace=not is_whitespace,
        **options,
    )


@cache
def _load_csv_module() -> Any:
    """Create a separate instance of the csv parser, whose field size limit does not affect other code."""
    spec: Any = importlib.util.find_spec("_csv")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(MAX_LINE_LENGTH)
    return module
