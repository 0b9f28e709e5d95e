"""Files and frames to bars."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import pandas as pd

from kronos_rt.data.series import Series
from kronos_rt.errors import DataError
from kronos_rt.io.readers.parsing import parse_sheet
from kronos_rt.io.readers.sheet import ReadOptions, from_frame
from kronos_rt.io.readers.sources import is_file, read_file
from kronos_rt.io.readers.table import Table, build_table

log = logging.getLogger("kronos_rt")


def read_bars(
    source: Any,
    *,
    columns: Mapping[Any, Any] | None = None,
    timezone: str | None = None,
    source_timezone: str | None = None,
    dayfirst: bool | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8",
    sheet: str | None = None,
) -> pd.DataFrame:
    """Read a file, a pandas or Polars frame or an Arrow table of bars.

    Returns [symbol,] timestamp, open, high, low, close, and whichever of volume, amount, adj_close and pre_close the
    source has. Prices are as written. Rows are ordered by symbol, as first seen, then oldest first.

    Args:
        columns: roles mapped to the source's names, or to positions from 0, like {"close": "Last", "amount": None}.
        timezone: the clock to convert to. Times with no offset are taken to be on it already...
        source_timezone: ...unless this names the clock that they are on.
        dayfirst: whether 01/02/2024 is in February; needed only where no date in the column settles it.
        decimal: "." or ","; needed only where no number settles it.
        encoding: of a text file.
        sheet: of a workbook; needed only where several hold bars.
    """
    options = ReadOptions(columns, timezone, source_timezone, dayfirst, decimal, encoding, sheet)
    return _checked(read_table(source, options, drop_partial=True), source).to_frame()


def to_series(source: Any, options: ReadOptions | None = None) -> list[Series]:
    """A file's or a frame's bars as arrays for each symbol, in order of first appearance. Any fault is an error."""
    return [series for series in _checked(read_table(source, options), source).series() if len(series.instants)]


def read_table(source: Any, options: ReadOptions | None = None, drop_partial: bool = False) -> Table:
    """Bars, with each symbol's fault noted and not raised.

    A file's row that lacks a price is a gap in an export, and is dropped. In a frame, a row that lacks only some is
    more likely a slip in the caller's code, and is a fault.
    """
    if isinstance(source, Table):
        return source
    options = options or ReadOptions()
    if not is_file(source):
        return build_table(parse_sheet(from_frame(source), options), drop_partial)
    with _naming(source):
        return build_table(parse_sheet(read_file(source, options), options), drop_partial=True)


def _checked(table: Table, source: Any) -> Table:
    if table.faults:
        with _naming(source):
            raise DataError(table.explain(min(table.faults.values(), key=lambda fault: fault.rows[-1])))
    if table.dropped:
        log.warning("%sdropped %d row%s without prices", _prefix(source), table.dropped, "s" * (table.dropped != 1))
    return table


def _prefix(source: Any) -> str:
    return f"{os.fspath(source)}: " if isinstance(source, str | os.PathLike) else ""


@contextmanager
def _naming(source: Any) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(f"{_prefix(source)}{error}") from None
