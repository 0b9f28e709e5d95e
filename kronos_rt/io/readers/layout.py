"""Where the table is in a grid of cells: below titles, under a header of up to three rows, or under none."""

import re
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from kronos_rt.io.readers.dates import is_timestamp
from kronos_rt.io.readers.names import count_known
from kronos_rt.io.readers.numbers import is_number
from kronos_rt.io.readers.sheet import ReadOptions

HEAD_ROWS = 200  # the table starts within this many rows
Row = Sequence[str]


class Layout(NamedTuple):
    names: list[str]
    start: int  # the first row after the header
    headed: bool
    symbols: list[str] | None = None  # of each column, where a row of the header gives them


def filled(row: Row) -> int:
    return sum(bool(cell.strip()) for cell in row)


def is_bar(row: Row) -> bool:
    return sum(map(is_number, row[:32])) >= 4 and any(map(is_timestamp, row[:32]))


def is_remark(row: Row) -> bool:
    """Whether a row is a title, a comment or a footer, which holds too few numbers to be part of a bar."""
    # Split further, so that a bar with another delimiter, or many swallowed by a stray quote, are not skipped.
    pieces = re.split(r"[;\t|\n]", ";".join(row).replace(",", ";") if "\n" in "".join(row) else ";".join(row))
    if [piece for piece in pieces if piece] == [str(i) for i in range(filled(row))]:
        return True  # blank, or the positions that pandas writes for columns with no names
    return sum(map(is_number, pieces)) < 2 or row[0].lstrip().startswith("#")


def find_layout(rows: Sequence[Row], options: ReadOptions) -> Layout | None:
    """The layout of a table that starts in these rows, if one does."""
    bars = list(islice((i for i, row in enumerate(rows) if is_bar(row)), 3))
    # The last header before the bars begin in earnest: a summary above the table may name prices too.
    above_bars = rows[: bars[2]] if len(bars) == 3 else rows
    known = [0 if i in bars else min(count_known(row, options.columns), 4) for i, row in enumerate(above_bars)]
    if max(known, default=0) >= 3:
        return _headed(rows, rows.index(rows[max(range(len(known)), key=lambda i: (known[i], i))]))
    if not bars:
        return None
    first_bar = bars[0]
    width = len(rows[first_bar])
    start = first_bar
    while start and not is_remark(rows[start - 1]):  # a damaged first bar is an error, not a title
        start -= 1
    above = next((i for i in reversed(range(start)) if filled(rows[i])), None)
    if above is not None and filled(rows[above]) >= 5 and not any(is_number(c) or is_timestamp(c) for c in rows[above]):
        return _headed(rows, above)
    return Layout([str(i) for i in range(width)], start, False)


def _headed(rows: Sequence[Row], at: int) -> Layout:
    names, start, symbols = [cell.strip() for cell in rows[at]], at + 1, None
    for i in (at - 1, at + 1):  # pandas writes a row for each level of the columns...
        row = rows[i] if 0 <= i < len(rows) else ()
        if len(row) != len(names) or not filled(row[1:2]) or is_timestamp(row[0]):
            continue
        prices, owners = _unmerged(names[1:]), _unmerged(row[1:])
        # Each of several symbols has each of the names, once.
        side_by_side = 1 < len(set(owners)) == len(set(zip(prices, owners, strict=True))) / len(set(prices))
        if side_by_side or row[0].strip().lower() in ("ticker", "tickers", "symbol", "symbols"):
            names, symbols, start = ["timestamp", *prices], ["", *owners], max(start, i + 1)
    # ...and one more for the name of the index. Other files have a row of units, or of names in another language.
    while start < min(at + 3, len(rows)) and not any(is_number(c) or is_timestamp(c) for c in rows[start]):
        if len(rows[start]) == len(names):
            names = [name or below.strip() for name, below in zip(names, rows[start], strict=True)]
        start += 1
    return Layout(names, start, True, symbols)


def _unmerged(cells: Row) -> list[str]:
    """A workbook writes a heading that spans columns in the first of them only."""
    headings = [cell.strip() for cell in cells]
    for i in range(1, len(headings)):
        headings[i] = headings[i] or headings[i - 1]
    return headings
