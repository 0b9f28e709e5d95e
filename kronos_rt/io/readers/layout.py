"""Finding the table in a grid of cells. Titles may come before it, and its header has from none to three rows."""

import re
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from kronos_rt.io.readers.dates import has_date_shape, is_timestamp
from kronos_rt.io.readers.names import count_known
from kronos_rt.io.readers.numbers import is_number
from kronos_rt.io.readers.sheet import ReadOptions

HEAD_ROWS = 200  # The table must start within this many rows.
Row = Sequence[str]


class Layout(NamedTuple):
    """Where a table starts, and what its columns are called.

    Attributes:
        names: the name of each column, or its position as text if there is no header.
        start: the first row after the header.
        has_header: False if the names are only positions.
        symbols: the symbol of each column, if a row of the header gives them.
    """

    names: list[str]
    start: int
    has_header: bool
    symbols: list[str] | None = None


def count_filled(row: Row) -> int:
    """Return how many cells of `row` are not blank."""
    return sum(bool(cell.strip()) for cell in row)


def is_bar(row: Row) -> bool:
    """Return whether `row` has a timestamp and at least four numbers."""
    return sum(map(is_number, row[:32])) >= 4 and any(is_timestamp(cell) or has_date_shape(cell) for cell in row[:32])


def is_comment(row: Row) -> bool:
    """Return whether `row` is blank, a title, a comment or a footer, and so can be skipped with no loss of a bar."""
    # The cells are split further. Otherwise a bar with another delimiter would pass for one cell of text, and so
    # would the many lines that a stray quote joins together.
    text = ";".join(row)
    if "\n" in text:
        text = text.replace(",", ";")
    pieces = re.split(r"[;\t|\n]", text)
    if [piece for piece in pieces if piece] == [str(i) for i in range(count_filled(row))]:
        return True  # The row is blank, or holds the positions that pandas writes for columns with no names.
    return sum(map(is_number, pieces)) < 2 or row[0].lstrip().startswith("#")


def find_layout(rows: Sequence[Row], options: ReadOptions) -> Layout | None:
    """Return the layout of a table that starts within `rows`, or None. Names in `options.columns` count as known."""
    first_bars = list(islice((i for i, row in enumerate(rows) if is_bar(row)), 3))
    header = _find_known_header(rows, first_bars, options)
    if header is not None:
        return _read_header(rows, header)
    if not first_bars:
        return None

    # A damaged first bar must be reported, so it is counted into the table and not skipped as a title.
    start = first_bars[0]
    while start and not is_comment(rows[start - 1]):
        start -= 1
    above = next((i for i in reversed(range(start)) if count_filled(rows[i])), None)
    if above is not None and count_filled(rows[above]) >= 5 and _has_only_words(rows[above]):
        return _read_header(rows, above)
    return Layout([str(i) for i in range(len(rows[first_bars[0]]))], start, has_header=False)


def _find_known_header(rows: Sequence[Row], first_bars: list[int], options: ReadOptions) -> int | None:
    """Return the row that is the header by its names, if any row names three roles.

    A summary above the table may name prices and have a bar or two, so the last such row before the third bar wins.
    """
    above_bars = rows[: first_bars[2]] if len(first_bars) == 3 else rows
    scores = [0 if i in first_bars else min(count_known(row, options.columns), 4) for i, row in enumerate(above_bars)]
    if max(scores, default=0) < 3:
        return None
    best = max(reversed(range(len(scores))), key=lambda i: scores[i])
    return rows.index(rows[best])  # If the same header is repeated, the table starts at its first copy.


def _has_only_words(row: Row) -> bool:
    return not any(is_number(cell) or is_timestamp(cell) for cell in row)


def _read_header(rows: Sequence[Row], header: int) -> Layout:
    """Return the layout whose names are in row `header`, with the rows next to it that belong to the header."""
    names = [cell.strip() for cell in rows[header]]
    start = header + 1
    symbols = None
    # pandas writes a row for each level of the columns, so the symbols may be just above or below the names.
    for i in (header - 1, header + 1):
        row = rows[i] if 0 <= i < len(rows) else ()
        if len(row) != len(names) or not count_filled(row[1:2]) or is_timestamp(row[0]):
            continue
        row_names, row_symbols = _forward_fill(names[1:]), _forward_fill(row[1:])
        labelled = row[0].strip().lower() in ("ticker", "tickers", "symbol", "symbols")
        if labelled or _are_side_by_side(row_names, row_symbols):
            names = ["timestamp", *row_names]
            symbols = ["", *row_symbols]
            start = max(start, i + 1)
    # pandas writes one more row for the name of the index. Other files have a row of units, or of names in another
    # language. Such rows only supply the names that are still blank.
    while start < min(header + 3, len(rows)) and _has_only_words(rows[start]):
        if len(rows[start]) == len(names):
            names = [name or below.strip() for name, below in zip(names, rows[start], strict=True)]
        start += 1
    return Layout(names, start, has_header=True, symbols=symbols)


def _are_side_by_side(names: Row, symbols: Row) -> bool:
    """Return whether there are several symbols, and each has a column of every name."""
    pairs = set(zip(names, symbols, strict=True))
    return len(set(symbols)) > 1 and len(pairs) == len(set(symbols)) * len(set(names))


def _forward_fill(cells: Row) -> list[str]:
    """Fill each blank heading with the one before it. A workbook has a merged heading only in its first column."""
    headings = [cell.strip() for cell in cells]
    for i in range(1, len(headings)):
        headings[i] = headings[i] or headings[i - 1]
    return headings
