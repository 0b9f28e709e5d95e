"""The limits on what a file may expand to. Each is checked before the memory is spent."""

import re
import zipfile
from collections.abc import Iterator
from typing import IO

from kronos_rt.errors import DataError

MAX_LINE = 1_000_000  # In characters. 5,000 symbols side by side need about half of it.
MAX_CELLS = 50_000_000  # A full sheet of 1,048,576 rows may have 47 columns.
FREE_BYTES = 500_000_000  # A file of any size may expand to this much.
MAX_RATIO = 30  # Real bars expand 3 to 15 times.
JSON_COST = 5  # Parsed JSON takes at least this many times the memory of its text.

_BLOCK = 1 << 22
# This matches a cell of an .xlsx sheet, unless it is closed at once and so has only a format.
_XLSX_CELL = re.compile(rb"""r=["']([A-Z]{1,3})(\d{1,9})["'][^<>]*+(?<!/)>""")
_ODS_TAG = re.compile(rb"<table:(table|table-row|table-cell|covered-table-cell)(?=[\s/>])([^<>]*+)>")
_ODS_REPEATS = re.compile(rb"""-repeated=["'](\d{1,12})""")


def expansion_limit(file_size: int) -> int:
    """Return the bytes that a file of `file_size` bytes may expand to."""
    return FREE_BYTES + MAX_RATIO * file_size


def check_expansion(size: int, limit: int) -> None:
    """Raise DataError if an expanded `size` is past its `limit`, both in bytes."""
    if size > limit:
        raise DataError(
            f"it expands past the limit of {FREE_BYTES // 10**6} MB plus {MAX_RATIO} times the file's size: "
            "if it does hold bars, save them as plain CSV"
        )


def read_limited(stream: IO[bytes], limit: int) -> bytearray:
    """Return the rest of `stream`. Raises DataError as soon as that is more than `limit` bytes."""
    content = bytearray()
    while block := stream.read(_BLOCK):
        content += block
        check_expansion(len(content), limit)
    return content


def limited_lines(text: IO[str]) -> Iterator[str]:
    """Yield the lines of `text`. Raises DataError at one of more than `MAX_LINE` characters."""
    for number, line in enumerate(iter(lambda: text.readline(MAX_LINE + 1), ""), 1):
        if len(line) > MAX_LINE:
            raise DataError(f"line {number} is longer than the limit of {MAX_LINE:,} characters")
        yield line


def check_workbook(data: IO[bytes], limit: int) -> None:
    """Check the size of a workbook before it is opened.

    The workbook library makes a cell for every position up to the last row and column that hold a value, so one note
    in a far corner costs gigabytes. The extent that a sheet declares is of no use: it counts formatted blanks too.

    Args:
        data: an .xlsx or .ods file. An .xls file always passes, since it is not compressed and has only 256 columns.
        limit: the bytes that it may expand to.

    Raises:
        DataError: if it expands past `limit`, or its sheets span more than `MAX_CELLS` cells together.
    """
    if not zipfile.is_zipfile(data):
        return
    archive = zipfile.ZipFile(data)
    check_expansion(sum(member.file_size for member in archive.infolist()), limit)
    extents = []
    for name in archive.namelist():
        if name == "content.xml":
            extents += _ods_extents(archive.open(name))
        elif "worksheets/" in name.lower():
            extents.append(_xlsx_extent(archive.open(name)))
    if sum(rows * columns for rows, columns in extents) > MAX_CELLS:
        rows, columns = max(extents, key=lambda extent: extent[0] * extent[1])
        raise DataError(
            f"a sheet has values as far as row {rows:,} and column {columns:,}, and a workbook may span at most "
            f"{MAX_CELLS:,} cells: clear the cells outside the table, or save it as CSV"
        )


def _xml_blocks(stream: IO[bytes]) -> Iterator[bytes]:
    """Yield XML in blocks that never end inside a tag. An XML parser would take longer than reading the workbook."""
    rest = b""
    while block := stream.read(_BLOCK):
        whole, bracket, rest = (rest[-_BLOCK:] + block).rpartition(b">")
        yield whole + bracket


def _xlsx_extent(stream: IO[bytes]) -> tuple[int, int]:
    """Return the last row and the last column that hold a value, counted from 1."""
    last_row, names = 0, set()
    for block in _xml_blocks(stream):
        cells = _XLSX_CELL.findall(block)
        names |= {name for name, _ in cells}
        last_row = max([last_row, *map(int, {row for _, row in cells})])
    last_column = 0
    for letter in max(names, key=lambda name: (len(name), name), default=b""):
        last_column = 26 * last_column + letter - ord("A") + 1
    return last_row, last_column


def _ods_extents(stream: IO[bytes]) -> list[tuple[int, int]]:
    """Return the extent of each sheet, as `_xlsx_extent` does. Here one tag can stand for many rows or cells."""
    extents = [(0, 0)]
    row = column = 0
    for block in _xml_blocks(stream):
        for tag, attributes in _ODS_TAG.findall(block):
            repeats = _ODS_REPEATS.search(attributes)
            count = int(repeats[1]) if repeats else 1
            if tag == b"table":
                extents.append((0, 0))
                row = 0
            elif tag == b"table-row":
                row, column = row + count, 0
            else:
                column += count
                if b"value" in attributes:
                    extents[-1] = row, max(column, extents[-1][1])
    return extents
