"""Delimited text. The first lines settle the dialect, and Arrow reads the rest."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice
from typing import IO

import pyarrow as pa
import pyarrow.csv

from kronos_rt.errors import DataError
from kronos_rt.io.readers.dates import is_timestamp
from kronos_rt.io.readers.layout import HEAD_ROWS, Layout, Row, filled, find_layout, is_bar, is_remark
from kronos_rt.io.readers.names import NUMERIC_ROLES, match_columns
from kronos_rt.io.readers.numbers import decimal_shown, is_number
from kronos_rt.io.readers.sheet import ReadOptions, Sheet

Opener = Callable[[], IO[bytes]]
_DELIMITERS = ",;\t|"
_PLAIN = re.compile(r" *([-+.\deE]*|null|NaN|nan) *")
_EPOCH = re.compile(r"[1-9]\d{9,18}")
_NAIVE_ISO = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d)?)?")


def open_text(opener: Opener, encoding: str) -> io.TextIOWrapper:
    return io.TextIOWrapper(opener(), "utf-8-sig" if encoding == "utf-8" else encoding, newline="")


def read_delimited(opener: Opener, options: ReadOptions) -> Sheet:
    with open_text(opener, options.encoding) as text:
        lines = list(islice(text, HEAD_ROWS))
    delimiter, rows, layout = _find_dialect(lines, options)
    body = [row for row in rows[layout.start :] if filled(row)]
    widths = Counter(len(row) for row in body if not is_remark(row))
    width = widths.most_common(1)[0][0] if widths else len(layout.names)
    sample = [row for row in body if len(row) == width]
    if width == len(layout.names) + 1 and filled(sample[0][-1:]) and _lacks_time(layout, sample[0], options):
        layout = layout._replace(names=["", *layout.names])  # R gives its row names no heading
    # One of the header and the rows may end in a delimiter. Any other difference would shift the columns.
    if layout.headed and (filled(layout.names[width:]) or any(filled(row[len(layout.names) :]) for row in sample)):
        line = rows.index(sample[0]) + 1
        raise DataError(f"line {line} has {width} cells, but the header has {len(layout.names)}")
    names = (layout.names + [""] * width)[:width] if layout.headed else [str(i) for i in range(width)]

    def numbered_rows() -> Iterator[tuple[int, Row]]:
        with open_text(opener, options.encoding) as text:
            reader = csv.reader(islice(text, layout.start, None), delimiter=delimiter)
            line = layout.start + 1
            for row in reader:
                yield line, row
                line = layout.start + reader.line_num + 1  # a quoted cell may span lines

    def locate(row: int) -> str:
        lines = (line for line, cells in numbered_rows() if len(cells) == width)
        return f"line {next(islice(lines, row, None), '?')}"

    remarks = []

    def on_other_width(row: pyarrow.csv.InvalidRow) -> str:
        cells = _cells(row.text, delimiter)
        remarks.append(bool(filled(cells)))
        return "skip" if is_remark(cells) else "error"

    def read(types: dict[int, pa.DataType], quotes: bool, handler: Callable[..., str] | None) -> pa.Table:
        remarks.clear()
        return pyarrow.csv.read_csv(
            opener(),
            pyarrow.csv.ReadOptions(
                skip_rows=layout.start, column_names=[str(i) for i in range(width)], encoding=options.encoding
            ),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter, quote_char=quotes and '"', newlines_in_values=quotes, invalid_row_handler=handler
            ),
            pyarrow.csv.ConvertOptions(
                column_types={str(i): kind for i, kind in types.items()}, include_columns=list(map(str, types))
            ),
        )

    quoted = any('"' in line for line in lines)
    shown = decimal_shown(cell for row in sample[:40] for cell in row[:32])
    sheet = Sheet(names, lambda i: table[str(i)], locate, layout.headed, layout.symbols, shown)
    sheet.usual_decimal = None if delimiter == ";" else "."
    types = _column_types(sheet, sample, options)
    if not body and len(lines) < HEAD_ROWS:
        raise DataError("there are no bars below the header")
    # The plainest reading is the fastest. A footer needs the second, and a cell unlike the first ones the third.
    texts = dict.fromkeys(types, pa.string())
    for attempt in ((types, quoted, None), (types, quoted, on_other_width), (texts, True, on_other_width)):
        try:
            table = read(*attempt)
        except pa.ArrowInvalid as error:
            failure = str(error)
        else:
            sheet.skipped = sum(remarks)
            return sheet
    for line, cells in numbered_rows():
        if len(cells) != width and not is_remark(cells):
            raise DataError(f"line {line} has {len(cells)} cell{'s' * (len(cells) > 1)}, but the others have {width}")
    raise DataError(f"it can't be read as a table: {failure[:200]}")


def _lacks_time(layout: Layout, row: Row, options: ReadOptions) -> bool:
    named = match_columns(layout.names, options.columns).first("timestamp") is not None
    return layout.headed and not named and is_timestamp(row[0]) and is_number(row[1])


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line.rstrip("\r\n")], delimiter=delimiter), [])


def _find_dialect(lines: list[str], options: ReadOptions) -> tuple[str, list[list[str]], Layout]:
    def grid(delimiter: str, lines: list[str]) -> list[list[str]]:
        return [_cells(line, delimiter) for line in lines]

    present = [delimiter for delimiter in _DELIMITERS if any(delimiter in line for line in lines)]
    if len(present) > 1:
        present.sort(key=lambda delimiter: -sum(map(is_bar, grid(delimiter, lines[-20:]))))
    for delimiter in [*present, " "]:
        rows = grid(delimiter, lines)
        if layout := find_layout(rows, options):
            return delimiter, rows, layout
    first = next((line.strip() for line in lines if line.strip()), None)
    if first is None:
        raise DataError("it is empty")
    if "\0" in first:
        raise UnicodeError
    raise DataError(f"found no table with a time, open, high, low and close; the first line is {first[:80]!r}")


def _column_types(sheet: Sheet, sample: list[list[str]], options: ReadOptions) -> dict[int, pa.DataType]:
    """The columns worth reading. Those that start out plain are converted as they are read, on all cores."""
    types = dict.fromkeys(range(len(sheet.names)), pa.string())
    match = match_columns(sheet.names, options.columns)
    time = match.first("timestamp")
    if sheet.headed:
        numeric = {i for role in NUMERIC_ROLES for i in match.candidates[role]}
        if time is not None and not sheet.symbols:
            types = {i: pa.string() for positions in match.candidates.values() for i in positions}
    else:
        # Digits in the first columns may be a code or a time of day, whose zeros matter.
        numeric = {i for i in types if i > 2 or (i and any("." in row[i] for row in sample))} - {
            match.first("symbol"),
            time,
            match.first("time"),
        }
        types |= {0: pa.int64()} if all(_EPOCH.fullmatch(row[0]) for row in sample) else {}
    plain = {i for i in numeric if all(_PLAIN.fullmatch(row[i]) for row in sample)}
    if (options.decimal or sheet.decimal or (plain == numeric and sheet.usual_decimal)) == ".":
        types |= dict.fromkeys(plain, pa.float64())
    if time is not None and sample and all(_NAIVE_ISO.fullmatch(row[time]) for row in sample):
        types[time] = pa.timestamp("ns")
    elif time is not None and sample and all(_EPOCH.fullmatch(row[time]) for row in sample):
        types[time] = pa.int64()
    return types
