"""The form that every source is opened as: named columns of whatever types it holds."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from kronos_rt.data.clock import zone_info
from kronos_rt.errors import OptionError

# Plain numbers and times with no zone may be NumPy arrays. Everything else is Arrow.
Column: TypeAlias = np.ndarray | pa.ChunkedArray

_PARALLEL_ROWS = 200_000  # On shorter columns, starting threads takes longer than it saves.


@dataclass(frozen=True)
class ReadOptions:
    """The options of `read_bars`, which describes each of them.

    Raises:
        OptionError: if a zone is unknown, or `decimal` or `columns` is not of the form that it must have.
    """

    columns: Mapping[Any, Any] | None = None
    timezone: str | None = None
    source_timezone: str | None = None
    dayfirst: bool | None = None
    decimal: str | None = None
    encoding: str = "utf-8"
    sheet: str | None = None

    def __post_init__(self) -> None:
        for zone in (self.timezone, self.source_timezone):
            if zone is not None:
                zone_info(str(zone))
        if self.decimal not in (None, ".", ","):
            raise OptionError(f"decimal must be '.' or ',', not {self.decimal!r}")
        if self.columns is not None and not isinstance(self.columns, Mapping):
            raise OptionError("columns must map roles to the data's names, like {'close': 'Last'}")


@dataclass
class Sheet:
    """A source's columns. They are fetched on request, so unused ones cost nothing.

    Attributes:
        names: the name of each column.
        column: returns the column at a position.
        locate: returns where the user can find a row, such as "line 12".
        has_header: False if the names are only positions.
        symbols: the symbol of each column, if symbols stand side by side; "" for a column that they share.
        decimal: the decimal mark that the source's cells show, if they show one.
        default_decimal: the mark to assume for a number such as 1.234, or None if it is ambiguous in this source.
        skipped: the number of lines that were not rows of the table, such as footers.
    """

    names: Sequence[str]
    column: Callable[[int], Column]
    locate: Callable[[int], str] = "row {}".format
    has_header: bool = True
    symbols: Sequence[str] | None = None
    decimal: str | None = None
    default_decimal: str | None = "."
    skipped: int = 0


class BarColumns(NamedTuple):
    """The columns of a sheet that make up bars.

    Attributes:
        numbers: the prices, and any volume, amount, adj_close and pre_close, as float64 by role.
        timestamp: the dates or timestamps, as the source has them.
        time: the times of day, if they have a column of their own.
        symbol: the symbols, if there are any.
        names: what the source calls each role.
        notes: what was guessed or not found in choosing the columns.
    """

    numbers: dict[str, np.ndarray]
    timestamp: Column
    time: Column | None
    symbol: Column | None
    names: dict[str, str]
    notes: Sequence[str] = ()


def has_volume(numbers: Mapping[str, np.ndarray]) -> bool:
    """Return whether `numbers`, by role, has a volume that is not blank or zero throughout."""
    volumes = numbers.get("volume")
    return volumes is not None and bool(volumes[-1] > 0 or (volumes > 0).any())


def to_arrow(column: Column) -> pa.ChunkedArray:
    """Return `column` as an Arrow array, with null for NaN."""
    return pa.chunked_array([pa.array(column, from_pandas=True)]) if isinstance(column, np.ndarray) else column


def to_numpy(column: pa.ChunkedArray) -> np.ndarray:
    """Return an Arrow column of numbers as one NumPy array.

    NumPy joins the chunks, not Arrow, so that a frame can own the result without a second copy.
    """
    chunks = [chunk.to_numpy(zero_copy_only=False) for chunk in column.chunks]
    return chunks[0] if len(chunks) == 1 else np.concatenate(chunks)


def for_columns(work: Callable[[Any], np.ndarray], columns: Mapping[str, Any], rows: int) -> dict[str, np.ndarray]:
    """Apply a function to each value of a mapping, and return the results under the same keys.

    Args:
        work: the function.
        columns: the values.
        rows: how many rows each call processes. For many rows, the calls run on as many threads as Arrow uses.
    """
    if rows < _PARALLEL_ROWS:
        return {name: work(column) for name, column in columns.items()}
    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        return dict(zip(columns, pool.map(work, columns.values()), strict=True))


def rows_to_convert(column: Column) -> int:
    """Return the `rows` for `for_columns` when turning columns like this into floats. NumPy's need next to no work."""
    return 0 if isinstance(column, np.ndarray) else len(column)


def is_text(column: Column) -> bool:
    """Return whether `column` holds strings."""
    return not isinstance(column, np.ndarray) and column.type in (pa.string(), pa.large_string())


def holds_times(column: Column) -> bool:
    """Return whether `column` has a date or timestamp type."""
    if isinstance(column, np.ndarray):
        return column.dtype.kind == "M"
    return pa.types.is_timestamp(column.type) or pa.types.is_date(column.type)


def holds_numbers(column: Column) -> bool:
    """Return whether `column` has an integer or floating-point type."""
    if isinstance(column, np.ndarray):
        return column.dtype.kind in "fiu"
    return pa.types.is_floating(column.type) or pa.types.is_integer(column.type)


def cell_text(cell: Any) -> str:
    """Return the Python value `cell` as a text file would have it."""
    # Whole numbers arrive as floats from a workbook, and from any column that has a NaN.
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return "" if cell is None or cell is pd.NaT else str(cell)


def plain_arrow(column: pa.Array | pa.ChunkedArray) -> pa.ChunkedArray:
    """Return `column` in a type that Arrow's compute functions all take: no dictionary, string view or null type."""
    column = pa.chunked_array([column]) if isinstance(column, pa.Array) else column
    if pa.types.is_dictionary(column.type):
        return column.cast(column.type.value_type)
    return column.cast(pa.string()) if column.type in (pa.string_view(), pa.null()) else column


def to_column(values: pd.Series | pd.Index) -> Column:
    """Return a pandas column or index as a `Column`. Mixed Python objects become text, to be parsed like a file's."""
    dtype = values.dtype
    if isinstance(dtype, np.dtype) and dtype.kind in "fiuM":
        return values.to_numpy()
    if isinstance(dtype, pd.PeriodDtype):
        return pd.PeriodIndex(values).to_timestamp().to_numpy()
    holds_objects = pd.api.types.is_object_dtype(dtype)
    if not holds_objects or pd.api.types.infer_dtype(values) in ("string", "integer", "floating", "empty"):
        with suppress(pa.ArrowException, OverflowError):
            return plain_arrow(pa.array(values, from_pandas=True))
    return pa.chunked_array([[cell_text(cell) or None for cell in values]], pa.string())
