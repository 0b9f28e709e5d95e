"""Workbooks and JSON as sheets. Their cells arrive as Python objects."""

import json
from collections.abc import Iterator
from functools import cache
from typing import IO, Any, NamedTuple

import pandas as pd

from kronos_rt.errors import DataError
from kronos_rt.io.readers.dates import is_timestamp
from kronos_rt.io.readers.frames import from_pandas
from kronos_rt.io.readers.layout import HEAD_ROWS, find_layout, is_comment
from kronos_rt.io.readers.names import count_known, format_names
from kronos_rt.io.readers.sheet import Column, ReadOptions, Sheet, cell_text, to_column


def _from_grid(rows: list[list[Any]], options: ReadOptions, unit: str) -> Sheet | None:
    """Return the table in a grid of cells, or None if there is none. `unit` is what messages call a row."""
    layout = find_layout([[cell_text(cell) for cell in row] for row in rows[:HEAD_ROWS]], options)
    if layout is None:
        return None
    body = rows[layout.start :]
    width = len(layout.names)
    for i, row in enumerate(body):
        if len(row) != width and not is_comment([cell_text(cell) for cell in row]):
            raise DataError(f"{unit} {layout.start + i + 1} has {len(row)} cells, but the others have {width}")

    @cache
    def column(i: int) -> Column:
        cells = [row[i] if len(row) == width and row[i] != "" else None for row in body]
        if not all(cell is None or type(cell) in (int, float) for cell in cells):
            cells = [None if cell is None else cell_text(cell) for cell in cells]
        return to_column(pd.Series(cells, dtype=object))

    def locate(row: int) -> str:
        return f"{unit} {layout.start + row + 1}"

    return Sheet(layout.names, column, locate, has_header=layout.has_header, symbols=layout.symbols)


def read_workbook(data: IO[bytes], options: ReadOptions) -> Sheet:
    """Return the one sheet of the workbook `data` that holds bars, or the one that `options.sheet` names.

    Raises:
        DataError: if the workbook is damaged, or no sheet or several sheets hold bars.
    """
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        book = CalamineWorkbook.from_filelike(data)
        if options.sheet is not None and options.sheet not in book.sheet_names:
            raise DataError(f"there is no sheet {options.sheet!r} among {format_names(book.sheet_names)}")
        names = book.sheet_names if options.sheet is None else [options.sheet]
        pages = {name: book.get_sheet_by_name(name, load_merged_cells=False) for name in names}
        grids = {name: page.to_python(skip_empty_area=False) for name, page in pages.items()}
    except CalamineError as error:
        raise DataError(f"it can't be read as a workbook: {error}") from None
    sheets = {name: sheet for name, grid in grids.items() if (sheet := _from_grid(grid, options, "row"))}
    if len(sheets) > 1:
        raise DataError(f"several sheets hold bars: set `sheet` to one of {format_names(list(sheets))}")
    if not sheets:
        raise DataError("no sheet has a table with a time, open, high, low and close")
    return next(iter(sheets.values()))


class _JsonTable(NamedTuple):
    """A table inside a JSON document, and the keys that lead to it. Arrays are a list of rows; the rest a frame."""

    path: tuple[str, ...]
    rows: pd.DataFrame | list[list[Any]]


def read_json(text: str, options: ReadOptions) -> Sheet:
    """Return the bars in the JSON `text` as a sheet, read as `options` direct.

    The text is one document, or one on each line. The bars are arrays, records or columns, at any depth.

    Raises:
        DataError: if the JSON is invalid, or holds no table of bars, or several that are not one for each symbol.
    """
    tables = list(_find_tables(_parse_json(text), (), options))
    if not tables:
        raise DataError("found no arrays or records with a time, open, high, low and close")
    rows = tables[0].rows if len(tables) == 1 else _join_symbols(tables)
    if isinstance(rows, list):
        sheet = _from_grid(rows, options, "array")
        if sheet is None:
            raise DataError("found no arrays with a time, open, high, low and close")
        return sheet
    sheet = from_pandas(rows)
    sheet.locate = lambda row: f"record {row + 1}"
    return sheet


def _parse_json(text: str) -> Any:
    """Return one document, or a list of the documents of JSON lines."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise DataError(f"line {error.lineno} is not valid JSON: {error.msg}") from None
    documents = []
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                documents.append(json.loads(line))
            except json.JSONDecodeError as error:
                raise DataError(f"line {number} is not valid JSON: {error.msg}") from None
    return documents


def _join_symbols(tables: list[_JsonTable]) -> pd.DataFrame | list[list[Any]]:
    """Join tables of one form that have the same parent. Their keys are their symbols."""
    first = tables[0]
    if any(path[:-1] != first.path[:-1] or type(rows) is not type(first.rows) for path, rows in tables):
        raise DataError(f"there are several tables of bars: {format_names(['.'.join(path) for path, _ in tables])}")
    if isinstance(first.rows, list):
        return [[path[-1], *row] for path, rows in tables for row in rows]
    return pd.concat([pd.DataFrame(rows).assign(symbol=path[-1]) for path, rows in tables])


def _flatten(record: dict[str, Any]) -> dict[str, Any]:
    """Return a record with the fields of its inner records added, under names such as mid.open."""
    inner: dict[str, Any] = {}
    for key, value in record.items():
        if isinstance(value, dict):
            inner |= {f"{key}.{name}": cell for name, cell in value.items()}
    return record | inner if inner else record


def _is_bar_record(node: Any, options: ReadOptions) -> bool:
    if not isinstance(node, dict):
        return False
    names = [key for key, cell in _flatten(node).items() if not isinstance(cell, list)]
    return count_known(names, options.columns) >= 4


def _is_flat_list(node: Any) -> bool:
    return isinstance(node, list) and not any(isinstance(cell, list | dict) for cell in node[:8])


def _find_tables(node: Any, path: tuple[str, ...], options: ReadOptions) -> Iterator[_JsonTable]:
    """Yield each table in the part of a document that is at `path`.

    Frames are built with dtype=object, because a null would otherwise turn a column of epochs into inexact floats.
    """
    if isinstance(node, list) and node:
        yield from _tables_in_array(node, path, options)
    elif isinstance(node, dict) and node:
        yield from _tables_in_object(node, path, options)


def _tables_in_array(node: list[Any], path: tuple[str, ...], options: ReadOptions) -> Iterator[_JsonTable]:
    head = node[:9]
    # Each bar is an array: [[time, open, ...], ...].
    if all(isinstance(row, list) for row in node) and any(_is_flat_list(row) and len(row) >= 5 for row in head):
        yield _JsonTable(path, node)
    # Each bar is a record: [{"time": ..., "open": ...}, ...].
    elif any(_is_bar_record(row, options) for row in head) and all(isinstance(row, dict | None) for row in node):
        yield _JsonTable(path, pd.DataFrame([_flatten(row or {}) for row in node], dtype=object))
    else:
        for i, child in enumerate(node):
            # An item such as {"symbol": "AAPL", "bars": [...]} names the table inside it.
            symbol = child.get("symbol", child.get("ticker")) if isinstance(child, dict) else None
            for table in _find_tables(child, (*path, str(i)), options):
                yield table._replace(path=(*path, str(symbol))) if symbol else table


def _tables_in_object(node: dict[str, Any], path: tuple[str, ...], options: ReadOptions) -> Iterator[_JsonTable]:
    header = next((node[key] for key in ("columns", "fields") if _is_flat_list(node.get(key))), None)
    data = node.get("data", node.get("items"))
    columns = {key: value for key, value in node.items() if isinstance(value, dict) or _is_flat_list(value)}
    first_key, first_value = next(iter(node.items()))
    # The names stand beside the rows: {"columns": [...], "index": [...], "data": [[...], ...]}.
    if header and isinstance(data, list) and all(isinstance(row, list) for row in data):
        index = node.get("index", [None] * len(data))
        body = [[*row, label] for row, label in zip(data, index, strict=False)]
        yield _JsonTable(path, [[*header, "index"], *body])
    # Each key is a column: {"open": [...], "high": [...], ...}.
    elif count_known(list(columns), options.columns) >= 4:
        if len({len(value) for value in columns.values() if isinstance(value, list)}) > 1:
            raise DataError(f"the columns {format_names(list(columns))} differ in length")
        yield _JsonTable(path, pd.DataFrame(columns, dtype=object))
    # Each key is a bar's time: {"2024-01-02": {"open": ...}, ...}.
    elif is_timestamp(first_key) and _is_bar_record(first_value, options):
        yield _JsonTable(path, pd.DataFrame(list(node.values()), index=list(node), dtype=object))
    else:
        times = columns.get("timestamp", ())  # Yahoo puts the times two levels above their prices.
        for key, child in node.items():
            for inner_path, rows in _find_tables(child, (*path, key), options):
                if isinstance(rows, pd.DataFrame) and "timestamp" not in rows and len(times) == len(rows):
                    rows = rows.assign(timestamp=times)
                yield _JsonTable(inner_path, rows)
