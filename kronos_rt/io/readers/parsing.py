"""A sheet as rows of numbers, instants and symbols, still in the source's order."""

import re
import unicodedata
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from kronos_rt.data.messages import plural
from kronos_rt.data.series import PRICES
from kronos_rt.errors import DataError
from kronos_rt.io.readers.guessing import guess_columns, stack_symbols
from kronos_rt.io.readers.numbers import BLANKS
from kronos_rt.io.readers.sheet import BarColumns, ReadOptions, Sheet, cell_text, is_text, to_arrow
from kronos_rt.io.readers.standard import standard_columns
from kronos_rt.io.readers.times import TimeReader, Times

_MOST_SUMMARY_ROWS = 8


class Rows(NamedTuple):
    """The rows of a sheet that have at least one price.

    Attributes:
        symbols: the distinct symbols in order of first appearance, or None if there are none.
        codes: each row's position in `symbols`.
        instants: each row's time, as in `Series`.
        zone: the time zone, if there is one.
        numbers: float64 columns, by role.
        names: what the source calls each role.
        locate: returns where the user can find a row.
        all_finite: whether every price of the sheet was finite.
        dropped: the number of rows left out for having no price.
        notes: what was guessed or not found.
    """

    symbols: list[str] | None
    codes: np.ndarray | None
    instants: np.ndarray
    zone: str | None
    numbers: dict[str, np.ndarray]
    names: dict[str, str]
    locate: Callable[[int], str]
    all_finite: bool
    dropped: int
    notes: list[str]


def parse_sheet(sheet: Sheet, options: ReadOptions) -> Rows:
    """Find and parse the columns of `sheet`, as `options` direct, and return its rows.

    Raises:
        DataError: if a column is missing or ambiguous, a cell can't be read, or no row has a price.
        OptionError: if `options.columns` has an unknown role.
    """
    columns = None if options.columns else standard_columns(sheet)
    if columns is None:
        sheet = stack_symbols(sheet)
        columns = guess_columns(sheet, options)

    # Rows with no price are dropped first, so that a footer's words are never read as a timestamp.
    total = len(columns.timestamp)
    notes = list(columns.notes)
    kept = None
    all_finite = all(np.isfinite(columns.numbers[role]).all() for role in PRICES)
    if not all_finite:
        kept = np.flatnonzero(~np.logical_and.reduce([np.isnan(columns.numbers[role]) for role in PRICES]))
        if not len(kept):
            raise DataError("there are no bars: no row has prices")
        columns = _take(columns, kept)
    if summaries := _summary_labels(columns):
        notes.append(f"skipped {plural(len(summaries), 'row')} below the bars, from {summaries[0][:30]!r} on")
        columns = _take(columns, np.arange(len(columns.timestamp) - len(summaries)))

    def locate(row: int) -> str:
        return sheet.locate(int(row if kept is None else kept[row]))

    symbols, codes = None, None
    if columns.symbol is not None:
        symbols, codes = _encode_symbols(to_arrow(columns.symbol), columns.names["symbol"], locate)
    instants, zone = _read_times(columns, codes, locate, options, notes.append)
    return Rows(
        symbols=symbols,
        codes=codes,
        instants=instants,
        zone=zone,
        numbers=columns.numbers,
        names=columns.names,
        locate=locate,
        all_finite=all_finite,
        dropped=sheet.skipped + total - len(instants) - len(summaries),
        notes=notes,
    )


def _summary_labels(columns: BarColumns) -> list[str]:
    """Return the labels of the last rows that have a word, such as "Total", in place of a time."""
    if not is_text(columns.timestamp):
        return []
    cells = [cell_text(cell).strip() for cell in to_arrow(columns.timestamp)[-_MOST_SUMMARY_ROWS - 1 :].to_pylist()]
    for count, cell in enumerate(reversed(cells)):
        if cell.lower() in BLANKS or any(map(str.isdigit, cell)):
            return cells[len(cells) - count :]
    return []


def _take(columns: BarColumns, rows: np.ndarray) -> BarColumns:
    return columns._replace(
        numbers={role: values[rows] for role, values in columns.numbers.items()},
        timestamp=columns.timestamp.take(rows),
        time=None if columns.time is None else columns.time.take(rows),
        symbol=None if columns.symbol is None else columns.symbol.take(rows),
    )


def _read_times(
    columns: BarColumns,
    codes: np.ndarray | None,
    locate: Callable[[int], str],
    options: ReadOptions,
    note: Callable[[str], None],
) -> Times:
    """Return each row's instant, and the zone that the data and the options give."""
    reader = TimeReader(columns.names["timestamp"], locate, options, note)
    times = reader.read(columns.timestamp)
    if columns.time is not None:
        times = TimeReader(columns.names["time"], locate, options, note).with_clock(times, columns.time)
    assumed_zone = options.source_timezone or options.timezone
    if times.zone is None and assumed_zone:
        times = Times(reader.localise(times.instants, str(assumed_zone), codes), str(assumed_zone))
    return Times(times.instants, str(options.timezone)) if options.timezone else times


def symbol_text(cell: object) -> str:
    """Return the symbol in `cell`, without padding or full-width letters.

    An apostrophe before a sign that starts a formula is dropped: `write_text` puts it there for spreadsheets.
    """
    text = unicodedata.normalize("NFKC", cell_text(cell)).strip(' \t"\0')
    return re.sub(r"^'(?=[=+\-@])", "", text)


def _encode_symbols(
    cells: pa.ChunkedArray, name: str, locate: Callable[[int], str]
) -> tuple[list[str], np.ndarray] | tuple[None, None]:
    """Return the distinct symbols and each row's position among them, or two Nones if the column is blank."""
    encoded = cells.dictionary_encode(null_encoding="encode").combine_chunks()
    codes = encoded.indices.to_numpy()
    symbols = [symbol_text(cell) for cell in encoded.dictionary.to_pylist()]
    if not any(symbols):
        return None, None
    if "" in symbols:
        raise DataError(f"{locate((codes == symbols.index('')).argmax())}, column {name!r}: the symbol is missing")
    if len(set(symbols)) < len(symbols):
        merged, distinct = pd.factorize(np.array(symbols, object))
        return distinct.tolist(), merged[codes]
    return symbols, codes
