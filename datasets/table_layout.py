"""Classify each line of a table as a sample, a blank, a comment, a title or the header, or raise an error."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from warpfeed.datasets.csv_reader import WHITESPACE, CsvReader, Record
from warpfeed.datasets.files import EXTENSIONS, is_image
from warpfeed.datasets.labels import folded, is_missing_value, looks_numeric
from warpfeed.datasets.paths import PathResolver
from warpfeed.datasets.table_columns import Row, detect_format, names_image

LABEL_NAME = re.compile(r"labels?|class|target|category")
_PATH_NAME = re.compile(r"(?:(?:path|file|image|img|photo|picture|name|id)s?[ _./-]?)+")
_PATH_SYNTAX = re.compile(r"\A[^\s/\\]*+[/\\]\S*+\Z|\.[a-z]\w{1,4}\Z", re.IGNORECASE)
_IMAGE_NAME = re.compile(rf"[^\s*](?:{'|'.join(map(re.escape, EXTENSIONS))})\b", re.IGNORECASE)
_MARKUP = re.compile(r"```\w*|:?[-=]{3}[-=:+| ]*")  # a code fence, or a rule below a header


class TableLayout:
    """Where the samples of a table are.

    Attributes:
        header: The row of column names, or None.
        head_samples: The samples among the first rows.
        column_count: Without empty columns at the end.
    """

    def __init__(self, reader: CsvReader, resolver: PathResolver, path: str | int | None) -> None:
        self._reader, self._resolver = reader, resolver
        self._format, rows = detect_format(reader, resolver, path)
        self.path_column = self._format.path_column
        self._has_extensions = not resolver.suffix and any(is_image(self._get_path(row)) for row in rows)

        named_rows = [
            row for row in rows if isinstance(path, str) and self.path_column in row.find_columns(path)
        ]
        samples = [row for row in rows if row not in named_rows and self._names_image(row)]
        self.head_samples = samples = samples or rows[rows.index(named_rows[0]) + 1 :] or named_rows
        [(field_count, _)] = Counter(row.field_count for row in samples).most_common(1)
        self.column_count = max(len(row.cells) for row in samples if row.field_count == field_count)

        preamble = [row for row in rows if row.line < samples[0].line and not _is_markup(row)]
        if isinstance(path, str):
            header: Row | None = next((row for row in reversed(named_rows) if row in preamble), named_rows[0])
            if header and len(header.find_columns(path)) > 1:
                raise reader.create_error(
                    header.line, f"several columns are called {path!r}. Pass an index as path=."
                )
        else:
            header = next(filter(self._is_known_header, reversed(preamble)), None)
        self._first_line = samples[0].line
        if header:
            self._first_line = min(header.line, self._first_line)
        else:
            header = self._classify_preamble(preamble)
        self._header_cells = header.cells if header else None
        self.header = header and self._remove_comment_marker(header)

        self._declared_field_count = self.header.field_count if self.header else field_count
        self.column_count = len(self.header.cells) if self.header else self.column_count
        # Where the last column may be empty, a surplus delimiter shifts cells without exceeding column_count.
        self._min_cell_count = min(self.column_count, *(len(row.cells) for row in samples))
        self._max_field_count = max(field_count, self._declared_field_count)

    def iterate_samples(self) -> Iterator[Row]:
        for record in self._reader.iterate_records(self._format.dialect):
            row = self._format.create_row(record)
            if record.last_line > record.line:
                self._check_multiline_record(record, row)
            if row.line < self._first_line or not row.cells or row.cells == self._header_cells:
                continue
            if row.cells[0][:1] in "#`-=:" and (_is_markup(row) or self._is_comment(row)):
                continue
            if not len(row.cells) == row.field_count == self.column_count:
                self._check_cell_count(row)
            yield row

    def _get_path(self, row: Row) -> str:
        return row.get_cell(self.path_column)

    def _names_image(self, row: Row) -> bool:
        return names_image(self._get_path(row), self._resolver)

    def _is_comment(self, row: Row) -> bool:
        first_cell, path = row.cells[0], self._get_path(row)
        if not first_cell.startswith("#") or is_missing_value(first_cell) or self._resolver.is_file(path):
            return False
        if first_cell.lstrip("#")[:1] in ("", " "):
            return self.path_column == 0 or not is_image(path)
        # With a suffix, "#1" in a single column is the name of a missing image.
        min_cell_count = self.column_count if self._resolver.suffix else max(self.column_count, 2)
        return len(row.cells) < min_cell_count and not is_image(path)

    def _remove_comment_marker(self, row: Row) -> Row:
        """Undo the "# " that numpy.savetxt puts before a header."""
        if self._format.dialect == WHITESPACE and row.cells[0] == "#" and len(row.cells) > self.column_count:
            return Row(row.line, row.cells[1:], row.field_count - 1)
        return replace(row, cells=[row.cells[0].removeprefix("#").strip(), *row.cells[1:]])

    def _has_header_shape(self, row: Row) -> bool:
        if self._format.dialect == WHITESPACE:  # A title has several words too.
            return len(row.cells) == self.column_count
        return len(row.cells) >= min(self.column_count, 2)

    def _is_known_header(self, row: Row) -> bool:
        """Return whether the names in `row` identify it as the header."""
        row = self._remove_comment_marker(row)
        if not self._has_header_shape(row):
            return False
        path_name, names = folded(self._get_path(row)), [folded(cell) for cell in row.cells if cell]
        is_numbered = self._has_extensions and names == list(map(str, range(len(names))))  # by pandas
        if is_numbered or _PATH_NAME.fullmatch(path_name):
            return True
        has_label_name = any(map(LABEL_NAME.fullmatch, names))
        has_path_word = self._has_extensions and _PATH_NAME.search(path_name)
        return not self._contains_path(row) and bool(
            has_label_name or (has_path_word and not self._has_sample_values(row))
        )

    def _contains_path(self, row: Row) -> bool:
        """Return whether `row` names an image, even with a wrong delimiter or extension, or with none."""
        path = self._get_path(row)
        cells = row.cells if self._format.dialect == WHITESPACE else [path]
        if " " in path and not self._has_header_shape(row):  # a title, which may end in "labels.xlsx"
            cells = []
        extensions = {os.path.splitext(self._get_path(sample))[1] for sample in self.head_samples}
        return (
            any(map(_PATH_SYNTAX.search, cells))
            or any(map(_IMAGE_NAME.search, row.cells))
            or any(self._resolver.is_file(path + extension) for extension in extensions)
        )

    def _has_sample_values(self, row: Row) -> bool:
        """Return whether `row` has an id, a number in a column of numbers, or a value that recurs below."""
        if not self._has_header_shape(row):
            return False
        # "IMG_0042" is an id. Above names with an extension, "Column1" is not.
        path = self._get_path(row)
        if " " not in path and sum(map(str.isdigit, path)) >= (2 if self._has_extensions else 1):
            return True
        return any(
            cell == sample.get_cell(column)
            or (looks_numeric(cell) and looks_numeric(sample.get_cell(column)))
            for column, cell in enumerate(row.cells)
            for sample in self.head_samples
            if cell
        )

    def _classify_preamble(self, preamble: list[Row]) -> Row | None:
        """Move the first line up to include the rows that resemble samples, and return the header above."""
        rows = [row for row in preamble if not self._is_comment(row)]
        start = next((index for index, row in enumerate(rows) if self._contains_path(row)), len(rows))
        while start and self._has_sample_values(rows[start - 1]):
            start -= 1
        if start < len(rows):
            self._first_line = rows[start].line
        candidates = list(filter(self._has_header_shape, rows[:start]))
        if not candidates:
            return None
        header = candidates[-1]
        follows_candidate = self.column_count > 1 and any(row.line == header.line - 1 for row in candidates)
        if follows_candidate or not self._has_extensions:
            raise self._reader.create_error(
                header.line,
                "it is unclear whether this is the header, or a row whose image is missing. "
                f"If it is the header, pass path={self._get_path(header)!r:.80}. Otherwise remove the line.",
            )
        return header

    def _check_multiline_record(self, record: Record, row: Row) -> None:
        """Raise an error if a stray quote has joined several rows into one."""
        if self._reader.has_bad_quotes(record, self._format.dialect):
            cause = "its quotes do not pair up."
        else:
            lines = map(self._format.create_row, self._reader.split_lines(record, self._format.dialect))
            image_count = sum(names_image(self._get_path(line).strip('"'), self._resolver) for line in lines)
            if image_count <= self._names_image(row):
                return
            cause = f"a quoted cell continues to line {record.last_line}, and contains other images' rows."
        advice = 'Put a cell that contains a quote in quotes, and double the inner quote: "12"" pipe".'
        raise self._reader.create_error(record.line, f"{cause} {advice}")

    def _check_cell_count(self, row: Row) -> None:
        dialect = self._format.dialect
        # A spreadsheet writes the same number of fields in each line, also for columns without a name.
        has_surplus = len(row.cells) > self.column_count and row.field_count != self._declared_field_count
        is_shifted = row.field_count > self._max_field_count and len(row.cells) > self._min_cell_count
        if dialect.merges_delimiters or has_surplus or is_shifted:
            raise self._reader.create_error(
                row.line,
                f"there are {row.field_count} cells, but {self.column_count} columns. Each row must use the "
                f"delimiter {dialect.delimiter!r}, and a cell that contains it needs quotes.",
            )


def _is_markup(row: Row) -> bool:
    return all(_MARKUP.fullmatch(cell) for cell in row.cells if cell)
