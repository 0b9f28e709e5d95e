"""Delimited text as a sheet. The first lines show the dialect and the layout, and Arrow reads the rest."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import IO

import pyarrow as pa
import pyarrow.csv

from kronos_rt.data.messages import plural
from kronos_rt.errors import DataError
from kronos_rt.io.readers.dates import is_timestamp
from kronos_rt.io.readers.layout import HEAD_ROWS, Layout, Row, count_filled, find_layout, is_bar, is_comment
from kronos_rt.io.readers.limits import limited_lines
from kronos_rt.io.readers.names import NUMERIC_ROLES, count_known, match_columns
from kronos_rt.io.readers.numbers import decimal_shown, is_number
from kronos_rt.io.readers.sheet import ReadOptions, Sheet

Opener = Callable[[], IO[bytes]]  # This opens a file's bytes from the start, as often as it is called.
_DELIMITERS = ",;\t|"
# These are the cells that Arrow can convert while it reads.
_PLAIN_NUMBER = re.compile(r" *([-+.\deE]*|null|NaN|nan) *")
_EPOCH = re.compile(r"[1-9]\d{9,18}")
_NAIVE_ISO = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d)?)?")


def open_text(opener: Opener, encoding: str) -> io.TextIOWrapper:
    """Open the bytes of `opener` as text in `encoding`. UTF-8 may start with a byte order mark."""
    return io.TextIOWrapper(opener(), "utf-8-sig" if encoding == "utf-8" else encoding, newline="")


def read_delimited(opener: Opener, options: ReadOptions) -> Sheet:
    """Return the delimited text of `opener` as a sheet, read as `options` direct.

    Raises:
        DataError: if there is no table of bars, a row has too many or too few cells, or a line is too long.
        UnicodeError: if the text is in another encoding.
    """
    with open_text(opener, options.encoding) as text:
        lines = list(islice(limited_lines(text), HEAD_ROWS))
    delimiter, rows, layout = _find_dialect(lines, options)
    body_rows = [row for row in rows[layout.start :] if count_filled(row)]
    widths = Counter(len(row) for row in body_rows if not is_comment(row))
    width = widths.most_common(1)[0][0] if widths else len(layout.names)
    sample = [row for row in body_rows if len(row) == width]
    layout = _fit_header(layout, width, sample, rows, options)

    shown = decimal_shown(cell for row in sample[:40] for cell in row[:32])
    # Semicolons are usual where the comma is the decimal mark, so there 1.234 may be a whole number.
    default_decimal = None if delimiter == ";" else "."
    types = _column_types(layout, sample, options, options.decimal or shown, default_decimal)
    if not body_rows and len(lines) < HEAD_ROWS:
        raise DataError("there are no bars below the header")

    body = _TextBody(opener, options.encoding, delimiter, layout.start, width)
    table, skipped = body.read(types, quoted=any('"' in line for line in lines))
    return Sheet(
        names=layout.names,
        column=lambda i: table[str(i)],
        locate=body.locate,
        has_header=layout.has_header,
        symbols=layout.symbols,
        decimal=shown,
        default_decimal=default_decimal,
        skipped=skipped,
    )


@dataclass(frozen=True)
class _TextBody:
    """The lines of a file from `start` on, whose rows have `width` cells."""

    opener: Opener
    encoding: str
    delimiter: str
    start: int
    width: int

    def read(self, types: dict[int, pa.DataType], quoted: bool) -> tuple[pa.Table, int]:
        """Return the columns in `types`, named by position, and the number of comment lines that were skipped."""
        # The strictest way is the fastest, so it is tried first. A footer needs the second way, and a cell that is
        # unlike those of the first lines needs the third.
        attempts = (
            lambda: self._read_csv(types, quoted, skip_comments=False),
            lambda: self._read_csv(types, quoted, skip_comments=True),
            lambda: self._read_csv(dict.fromkeys(types, pa.string()), quoted=True, skip_comments=True),
        )
        for attempt in attempts:
            try:
                return attempt()
            except pa.ArrowInvalid as error:
                failure = str(error)
        for line, cells in self._numbered_rows():
            if len(cells) != self.width and not is_comment(cells):
                raise DataError(f"line {line} has {plural(len(cells), 'cell')}, but the others have {self.width}")
        raise DataError(f"it can't be read as a table: {failure[:200]}")

    def locate(self, row: int) -> str:
        """Return the line of a row. Arrow keeps no line numbers, so this reads the file again."""
        lines = (line for line, cells in self._numbered_rows() if len(cells) == self.width)
        return f"line {next(islice(lines, row, None), '?')}"

    def _numbered_rows(self) -> Iterator[tuple[int, Row]]:
        with open_text(self.opener, self.encoding) as text:
            reader = csv.reader(islice(limited_lines(text), self.start, None), delimiter=self.delimiter)
            line = self.start + 1
            for row in reader:
                yield line, row
                line = self.start + reader.line_num + 1  # A quoted cell may span lines.

    def _read_csv(self, types: dict[int, pa.DataType], quoted: bool, skip_comments: bool) -> tuple[pa.Table, int]:
        skipped = []  # Arrow calls the handler from several threads, and appending to a list is safe there.

        def on_wrong_width(row: pyarrow.csv.InvalidRow) -> str:
            cells = _cells(row.text, self.delimiter)
            if not is_comment(cells):
                return "error"
            if count_filled(cells):
                skipped.append(row.number)
            return "skip"

        names = [str(i) for i in range(self.width)]
        table = pyarrow.csv.read_csv(
            self.opener(),
            pyarrow.csv.ReadOptions(skip_rows=self.start, column_names=names, encoding=self.encoding),
            pyarrow.csv.ParseOptions(
                delimiter=self.delimiter,
                quote_char='"' if quoted else False,
                newlines_in_values=quoted,
                invalid_row_handler=on_wrong_width if skip_comments else None,
            ),
            pyarrow.csv.ConvertOptions(
                column_types={str(i): dtype for i, dtype in types.items()}, include_columns=[str(i) for i in types]
            ),
        )
        return table, len(skipped)


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line.rstrip("\r\n")], delimiter=delimiter), [])
    except csv.Error:  # With the wrong delimiter, a wide row is one cell that is too long for the csv module.
        return [line]


def _find_dialect(lines: list[str], options: ReadOptions) -> tuple[str, list[list[str]], Layout]:
    """Return the delimiter with which the first lines hold a table, their cells, and the table's layout."""

    def count_bars(delimiter: str) -> int:
        return sum(is_bar(_cells(line, delimiter)) for line in lines[-20:])

    present = [delimiter for delimiter in _DELIMITERS if any(delimiter in line for line in lines)]
    if len(present) > 1:
        present.sort(key=count_bars, reverse=True)
    for delimiter in [*present, " "]:
        rows = [_cells(line, delimiter) for line in lines]
        if layout := find_layout(rows, options):
            return delimiter, rows, _with_header_above(layout, lines, options)
    first = next((line.strip() for line in lines if line.strip()), None)
    if first is None:
        raise DataError("it is empty")
    if "\0" in first:  # UTF-16 can decode as UTF-8 with no error, but it is then full of zeros.
        raise UnicodeError
    raise DataError(f"found no table with a time, open, high, low and close; the first line is {first[:80]!r}")


def _with_header_above(layout: Layout, lines: list[str], options: ReadOptions) -> Layout:
    """Give a layout with no header the names in the line above it, if that line only has another delimiter."""
    if layout.has_header:
        return layout
    above = next((line for line in reversed(lines[: layout.start]) if line.strip()), "")
    for cells in (*(_cells(above, delimiter) for delimiter in _DELIMITERS), above.split()):
        names = [cell.strip() for cell in cells]
        if len(names) == len(layout.names) and count_known(names, options.columns) >= 4:
            return layout._replace(names=names, has_header=True)
    return layout


def _fit_header(
    layout: Layout, width: int, sample: list[list[str]], rows: list[list[str]], options: ReadOptions
) -> Layout:
    """Return the layout with exactly one name for each of the `width` cells that the `sample` of `rows` have."""
    if not layout.has_header:
        return layout._replace(names=[str(i) for i in range(width)])
    names = layout.names
    if width == len(names) + 1 and _starts_with_row_name(sample[0], names, options):
        names = ["", *names]
    # The header or the rows may end in a delimiter. Any other difference in width would shift the columns.
    if count_filled(names[width:]) or any(count_filled(row[len(names) :]) for row in sample):
        raise DataError(f"line {rows.index(sample[0]) + 1} has {width} cells, but the header has {len(names)}")
    return layout._replace(names=(names + [""] * width)[:width])


def _starts_with_row_name(row: Row, names: list[str], options: ReadOptions) -> bool:
    """Return whether a row that is one cell wider than the header starts with a date that has no heading, as in R."""
    if not row[-1].strip() or match_columns(names, options.columns).first("timestamp") is not None:
        return False
    return is_timestamp(row[0]) and is_number(row[1])


def _column_types(
    layout: Layout, sample: list[list[str]], options: ReadOptions, decimal: str | None, default_decimal: str | None
) -> dict[int, pa.DataType]:
    """Return the Arrow type of each column that may be needed, by position.

    A column whose `sample` holds only plain numbers or times is converted while Arrow reads, on all cores. The others
    stay text. `decimal` is the decimal mark, if it is known, and `default_decimal` the one to assume.
    """

    def all_match(pattern: re.Pattern[str], position: int) -> bool:
        return all(pattern.fullmatch(row[position]) for row in sample)

    match = match_columns(layout.names, options.columns)
    timestamp = match.first("timestamp")
    types = dict.fromkeys(range(len(layout.names)), pa.string())
    if layout.has_header:
        numeric = {i for role in NUMERIC_ROLES for i in match.candidates[role]}
        if timestamp is not None and not layout.symbols:
            types = dict.fromkeys(sorted(match.taken() | set(match.other_times)), pa.string())
    else:
        # Whole numbers in the first three columns may be a stock's code or a time of day, whose leading zeros matter.
        numeric = {i for i in types if i > 2 or (i > 0 and any("." in row[i] for row in sample))}
        numeric -= {match.first("symbol"), timestamp, match.first("time")}
        if all_match(_EPOCH, 0):
            types[0] = pa.int64()

    plain = {i for i in numeric if all_match(_PLAIN_NUMBER, i)}
    if decimal is None and plain == numeric:
        decimal = default_decimal
    if decimal == ".":
        types |= dict.fromkeys(plain, pa.float64())
    if timestamp is not None and sample:
        if all_match(_NAIVE_ISO, timestamp):
            types[timestamp] = pa.timestamp("ns")
        elif all_match(_EPOCH, timestamp):
            types[timestamp] = pa.int64()
    return types
