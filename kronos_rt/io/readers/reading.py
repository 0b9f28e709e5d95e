"""The entry points for reading bars from a file or a frame."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

import pandas as pd

from kronos_rt.data.checks import reject_unknown
from kronos_rt.data.series import Series
from kronos_rt.errors import DataError
from kronos_rt.io.readers.frames import from_frame
from kronos_rt.io.readers.parsing import parse_sheet
from kronos_rt.io.readers.sheet import ReadOptions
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
    **unknown: Any,
) -> pd.DataFrame:
    """Read bars from a file or a frame.

    One line on the `kronos_rt` logger tells what was guessed, that no volume was found, and how many rows were dropped
    for lack of a price.

    Args:
        source: a path, an open file, a pandas or Polars frame, an Arrow table or a dict of columns.
        columns: roles mapped to the source's names, or to positions from 0, like {"close": "Last", "amount": None}.
            None ignores a role.
        timezone: the clock to convert to. Times with no offset are taken to be on it already.
        source_timezone: the clock of times with no offset, if that is not `timezone`.
        dayfirst: whether 01/02/2024 is in February. It is needed only where no date in the column shows the order.
        decimal: the decimal mark, "." or ",". It is needed only where no number shows it.
        encoding: the encoding of a text file.
        sheet: the name of a workbook's sheet. It is needed only where several hold bars.
        **unknown: any other option is an error.

    Returns:
        A frame of [symbol,] timestamp, open, high, low, close, and whichever of volume, amount, adj_close and
        pre_close the source has. Prices are as written. Rows are ordered by symbol, as first seen, then oldest first.

    Raises:
        DataError: if the source can't be read, is ambiguous or past a limit, or has an infinity or conflicting bars.
        OptionError: if an option is unknown or has a wrong value.
    """
    reject_unknown(unknown, [field.name for field in fields(ReadOptions)])
    options = ReadOptions(
        columns=columns,
        timezone=timezone,
        source_timezone=source_timezone,
        dayfirst=dayfirst,
        decimal=decimal,
        encoding=encoding,
        sheet=sheet,
    )
    table = read_table(source, options, drop_partial=True)
    _report(table, source)
    return table.to_frame()


def to_series(source: Any, options: ReadOptions | None = None) -> list[Series]:
    """Read `source` as `read_table` does, and return a series for each symbol, in order of first appearance.

    Raises:
        DataError: if the source can't be read, or any symbol has a fault.
        OptionError: if an option has a wrong value.
    """
    table = read_table(source, options)
    _report(table, source)
    return [series for series in table.series() if len(series.instants)]


def read_table(source: Any, options: ReadOptions | None = None, drop_partial: bool = False) -> Table:
    """Read bars into a table. A bad row of one symbol is recorded in `Table.faults`, so that the others can be used.

    Args:
        source: anything that `read_bars` takes, or a table, which is returned as it is.
        options: the options of `read_bars`.
        drop_partial: whether to drop a frame's rows that lack only some prices. By default they are faults, because
            they are likely a mistake in the caller's code. In a file they are gaps in an export, and always dropped.

    Raises:
        DataError: if the source as a whole can't be read, or is ambiguous.
        OptionError: if an option has a wrong value.
    """
    if isinstance(source, Table):
        return source
    options = options or ReadOptions()
    if not is_file(source):
        return build_table(parse_sheet(from_frame(source), options), drop_partial)
    with _errors_naming(source):
        return build_table(parse_sheet(read_file(source, options), options), drop_partial=True)


def log_notes(table: Table, source: Any = None) -> None:
    """Log the notes of `table`, if it has any, in one line that starts with its `source` if that is a path."""
    if table.notes:
        log.warning("%s%s", _path_prefix(source), "; ".join(table.notes))


def _report(table: Table, source: Any) -> None:
    """Raise the fault that comes first in the source, if there is one, and log the table's notes."""
    if table.faults:
        first = min(table.faults.values(), key=lambda fault: fault.rows[-1])
        with _errors_naming(source):
            raise DataError(table.explain(first))
    log_notes(table, source)


def _path_prefix(source: Any) -> str:
    return f"{os.fspath(source)}: " if isinstance(source, str | os.PathLike) else ""


@contextmanager
def _errors_naming(source: Any) -> Iterator[None]:
    """Put the source's path, if it has one, before the message of a DataError from the block."""
    try:
        yield
    except DataError as error:
        raise DataError(f"{_path_prefix(source)}{error}") from None
