"""What every source is turned into first: named columns of whatever it holds."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from kronos_rt.data.clock import zone_info
from kronos_rt.errors import DataError, OptionError
from kronos_rt.io.readers.names import count_known

Column: TypeAlias = np.ndarray | pa.ChunkedArray  # NumPy for plain numbers and naive times, Arrow for the rest


@dataclass(frozen=True)
class ReadOptions:
    """What the user says of the data. See `read_bars`."""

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
    """Columns are fetched on request, so unused ones cost nothing."""

    names: Sequence[str]
    column: Callable[[int], Column]
    locate: Callable[[int], str] = "row {}".format  # a row's place, as its owner would look it up
    headed: bool = True  # False where the names are only positions
    symbols: Sequence[str] | None = None  # of each column, where symbols stand side by side
    decimal: str | None = None  # the decimal mark that the source's other cells show
    usual_decimal: str | None = "."  # the one to assume of 1.234, if any
    skipped: int = 0  # lines that were no rows of the table


def arrow(column: Column) -> pa.ChunkedArray:
    """A column in Arrow's form."""
    return pa.chunked_array([pa.array(column, from_pandas=True)]) if isinstance(column, np.ndarray) else column


def joined(column: pa.ChunkedArray) -> np.ndarray:
    """Numbers in one array. Joined by NumPy, they are memory that a frame can keep without a second copy."""
    chunks = [chunk.to_numpy(zero_copy_only=False) for chunk in column.chunks]
    return chunks[0] if len(chunks) == 1 else np.concatenate(chunks)


def for_columns(work: Callable[[Any], np.ndarray], columns: Mapping[str, Any], rows: int) -> dict[str, np.ndarray]:
    """Do the same to each column; to long ones, on as many cores as Arrow reads with."""
    if rows < 200_000:
        return {name: work(column) for name, column in columns.items()}
    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        return dict(zip(columns, pool.map(work, columns.values()), strict=True))


def is_text(column: Column) -> bool:
    return not isinstance(column, np.ndarray) and column.type in (pa.string(), pa.large_string())


def cell_text(cell: Any) -> str:
    """A Python value as a text file would have it."""
    if isinstance(cell, float) and cell.is_integer():  # a workbook has no integers, nor has a column with a NaN
        return str(int(cell))
    return "" if cell is None or cell is pd.NaT else str(cell)


def _plain(column: pa.Array | pa.ChunkedArray) -> pa.ChunkedArray:
    column = pa.chunked_array([column]) if isinstance(column, pa.Array) else column
    if pa.types.is_dictionary(column.type):
        return column.cast(column.type.value_type)
    return column.cast(pa.string()) if column.type in (pa.string_view(), pa.null()) else column


def to_column(values: pd.Series | pd.Index) -> Column:
    """A frame's column or index. Mixed Python objects become text, which the parsers read cell by cell."""
    if isinstance(values.dtype, np.dtype) and values.dtype.kind in "fiuM":
        return values.to_numpy()
    if isinstance(values.dtype, pd.PeriodDtype):
        return pd.PeriodIndex(values).to_timestamp().to_numpy()
    if values.dtype != object or pd.api.types.infer_dtype(values) in ("string", "integer", "floating", "empty"):
        try:
            return _plain(pa.array(values, from_pandas=True))
        except (pa.ArrowException, OverflowError):
            pass
    return pa.chunked_array([[cell_text(cell) or None for cell in values]], pa.string())


def from_pandas(frame: pd.DataFrame) -> Sheet:
    labels, index, width = frame.columns.tolist(), frame.index, frame.shape[1]
    names, symbols = [str(label) for label in labels], None
    if frame.columns.nlevels == 2:  # prices by symbol, either way up
        levels = [[str(label[level]) for label in labels] for level in (0, 1)]
        names, others = sorted(levels, key=count_known, reverse=True)
        symbols = [other if name else "" for name, other in zip(names, others, strict=True)]
        names = [name or other for name, other in zip(names, others, strict=True)]
    if not isinstance(index, pd.RangeIndex):
        # An index that repeats a column is only a copy of it.
        names += ["" if name is None or name in labels else str(name) for name in index.names]
        symbols = symbols and symbols + [""] * index.nlevels
    unique = frame.columns.is_unique

    def column(i: int) -> Column:
        if i >= width:
            return to_column(index.get_level_values(i - width))
        return to_column(frame[labels[i]] if unique else frame.iloc[:, i])

    def locate(row: int) -> str:
        label = index[row]
        return f"row {row}" if isinstance(label, int | np.integer) and label == row else f"row {row} (index {label})"

    return Sheet(names, column, locate, labels != list(range(width)), symbols)


def from_arrow(table: pa.Table) -> Sheet:
    if len((table.schema.pandas_metadata or {}).get("column_indexes", ())) > 1:
        return from_pandas(table.to_pandas())
    return Sheet(table.column_names, lambda i: _plain(table.column(i)))


def from_frame(frame: Any) -> Sheet:
    """A pandas or Polars frame, an Arrow table, or a dict of columns."""
    if isinstance(frame, pd.DataFrame):
        return from_pandas(frame)
    if hasattr(frame, "collect"):  # a lazy Polars frame
        frame = frame.collect()
    try:
        if hasattr(frame, "to_arrow"):
            return from_arrow(pa.table(frame.to_arrow()))
        if hasattr(frame, "__arrow_c_stream__") and not isinstance(frame, pd.Series):
            return from_arrow(pa.table(frame))
        if isinstance(frame, Mapping):
            return from_pandas(pd.DataFrame(frame))
    except (ValueError, TypeError) as error:
        raise DataError(f"this {type(frame).__name__} is not a table of bars: {error}") from None
    raise DataError(f"bars must be a file, a pandas or Polars frame or an Arrow table, not {type(frame).__name__}")
