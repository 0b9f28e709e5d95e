"""Data in memory as sheets: pandas and Polars frames, Arrow tables and dicts of columns."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from kronos_rt.errors import DataError
from kronos_rt.io.readers.names import count_known
from kronos_rt.io.readers.sheet import Column, Sheet, plain_arrow, to_column


def from_frame(frame: Any) -> Sheet:
    """Return a pandas or Polars frame, an Arrow table or a dict of columns as a sheet.

    Raises:
        DataError: if `frame` is none of these.
    """
    if isinstance(frame, pd.DataFrame):
        return from_pandas(frame)
    if hasattr(frame, "collect"):  # This is a lazy Polars frame.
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


def from_arrow(table: pa.Table) -> Sheet:
    """Return an Arrow table as a sheet."""
    # Arrow flattens a two-level header into text, and only pandas restores it.
    if len((table.schema.pandas_metadata or {}).get("column_indexes", ())) > 1:
        return from_pandas(table.to_pandas())
    return Sheet(table.column_names, lambda i: plain_arrow(table.column(i)))


def from_pandas(frame: pd.DataFrame) -> Sheet:
    """Return a pandas frame as a sheet. The levels of its index follow its columns, unless it only counts the rows."""
    labels = frame.columns.tolist()
    index = frame.index
    width = len(labels)
    symbols = None
    if frame.columns.nlevels == 2:
        names, symbols = _split_levels(labels)
    else:
        names = [str(label) for label in labels]
    if not isinstance(index, pd.RangeIndex):
        # An index that has the name of a column is only a copy of it, so it is left unnamed.
        names += ["" if name is None or name in labels else str(name) for name in index.names]
        if symbols:
            symbols += [""] * index.nlevels
    unique = frame.columns.is_unique

    def column(i: int) -> Column:
        if i >= width:
            return to_column(index.get_level_values(i - width))
        return to_column(frame[labels[i]] if unique else frame.iloc[:, i])  # By label is the faster way.

    def locate(row: int) -> str:
        label = index[row]
        return f"row {row}" if isinstance(label, int | np.integer) and label == row else f"row {row} (index {label})"

    return Sheet(names, column, locate, has_header=labels != list(range(width)), symbols=symbols)


def _split_levels(labels: list[tuple[Any, Any]]) -> tuple[list[str], list[str]]:
    """Return each column's name and symbol from a two-level header, whichever of its levels holds the names."""
    upper = [str(label[0]) for label in labels]
    lower = [str(label[1]) for label in labels]
    name_level, symbol_level = sorted((upper, lower), key=count_known, reverse=True)
    # A column with only one heading, such as the date after `reset_index`, belongs to no symbol.
    pairs = list(zip(name_level, symbol_level, strict=True))
    return [name or symbol for name, symbol in pairs], [symbol if name else "" for name, symbol in pairs]
