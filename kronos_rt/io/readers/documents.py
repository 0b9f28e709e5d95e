"""Workbooks and JSON, whose cells arrive as Python objects."""

import json
from collections.abc import Iterator
from typing import IO, Any

import pandas as pd

from kronos_rt.errors import DataError
from kronos_rt.io.readers.dates import is_timestamp
from kronos_rt.io.readers.layout import HEAD_ROWS, find_layout, is_remark
from kronos_rt.io.readers.names import count_known, listing
from kronos_rt.io.readers.sheet import Column, ReadOptions, Sheet, cell_text, from_pandas, to_column


def _from_grid(rows: list[list[Any]], options: ReadOptions, unit: str) -> Sheet | None:
    layout = find_layout([[cell_text(cell) for cell in row] for row in rows[:HEAD_ROWS]], options)
    if layout is None:
        return None
    body, width = rows[layout.start :], len(layout.names)
    for i, row in enumerate(body):
        if len(row) != width and not is_remark([cell_text(cell) for cell in row]):
            raise DataError(f"{unit} {layout.start + i + 1} has {len(row)} cells, but the others have {width}")

    def column(i: int) -> Column:
        cells = [row[i] if len(row) == width and row[i] != "" else None for row in body]
        if not all(cell is None or type(cell) in (int, float) for cell in cells):
            cells = [None if cell is None else cell_text(cell) for cell in cells]
        return to_column(pd.Series(cells, dtype=object))

    return Sheet(layout.names, column, lambda row: f"{unit} {layout.start + row + 1}", layout.headed, layout.symbols)


def read_workbook(data: IO[bytes], options: ReadOptions) -> Sheet:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        book = CalamineWorkbook.from_filelike(data)
        if options.sheet is not None and options.sheet not in book.sheet_names:
            raise DataError(f"there is no sheet {options.sheet!r} among {listing(book.sheet_names)}")
        names = book.sheet_names if options.sheet is None else [options.sheet]
        pages = {name: book.get_sheet_by_name(name, load_merged_cells=False) for name in names}
        grids = {name: page.to_python(skip_empty_area=False) for name, page in pages.items()}
    except CalamineError as error:
        raise DataError(f"it can't be read as a workbook: {error}") from None
    sheets = {name: sheet for name, grid in grids.items() if (sheet := _from_grid(grid, options, "row"))}
    if len(sheets) > 1:
        raise DataError(f"several sheets hold bars: set `sheet` to one of {listing(list(sheets))}")
    if not sheets:
        raise DataError("no sheet has a table with a time, open, high, low and close")
    return next(iter(sheets.values()))


def read_json(text: str, options: ReadOptions) -> Sheet:
    """Arrays, records or columns, at any depth; one document, or one a line."""
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise DataError(f"line {error.lineno} is not valid JSON: {error.msg}") from None
        document = [_json_line(line, number) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    tables = list(_tables(document, (), options))
    if not tables:
        raise DataError("found no arrays or records with a time, open, high, low and close")
    (path, table), *others = tables
    if others:  # side by side under one parent, their keys are symbols
        if any(other[:-1] != path[:-1] or type(rows) is not type(table) for other, rows in others):
            raise DataError(f"there are several tables of bars: {listing(['.'.join(path) for path, _ in tables])}")
        if isinstance(table, list):
            table = [[path[-1], *row] for path, rows in tables for row in rows]
        else:
            table = pd.concat([rows.assign(symbol=path[-1]) for path, rows in tables])
    if isinstance(table, list):
        sheet = _from_grid(table, options, "array")
        if sheet is None:
            raise DataError("found no arrays with a time, open, high, low and close")
        return sheet
    sheet = from_pandas(table)
    sheet.locate = lambda row: f"record {row + 1}"
    return sheet


def _json_line(line: str, number: int) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise DataError(f"line {number} is not valid JSON: {error.msg}") from None


def _flat(record: dict[str, Any]) -> dict[str, Any]:
    """A record with the fields of those inside it named like mid.open."""
    inner = {f"{key}.{k}": v for key, value in record.items() if isinstance(value, dict) for k, v in value.items()}
    return record | inner if inner else record


def _tables(node: Any, path: tuple[str, ...], options: ReadOptions) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each table in a document, with its path: a frame, or a list of rows that may have no names."""

    def names_bars(record: Any) -> bool:
        fields = _flat(record).items() if isinstance(record, dict) else ()
        return count_known([key for key, cell in fields if not isinstance(cell, list)], options.columns) >= 4

    def is_plain(cells: Any) -> bool:
        return isinstance(cells, list) and not any(isinstance(cell, list | dict) for cell in cells[:8])

    if isinstance(node, list) and node:
        if all(isinstance(row, list) for row in node) and any(is_plain(row) and len(row) >= 5 for row in node[:9]):
            yield path, node
        elif any(map(names_bars, node[:9])) and all(row is None or isinstance(row, dict) for row in node):
            yield path, pd.DataFrame([_flat(row or {}) for row in node], dtype=object)
        else:
            for i, child in enumerate(node):
                name = child.get("symbol", child.get("ticker")) if isinstance(child, dict) else None
                for inner, table in _tables(child, (*path, str(i)), options):
                    yield (*path, str(name)) if name else inner, table
    elif isinstance(node, dict) and node:
        header = next((node[key] for key in ("columns", "fields") if is_plain(node.get(key))), None)
        rows = node.get("data", node.get("items"))
        columns = {key: value for key, value in node.items() if isinstance(value, dict) or is_plain(value)}
        if header and isinstance(rows, list) and all(isinstance(row, list) for row in rows):
            index = node.get("index", [None] * len(rows))
            yield path, [[*header, "index"], *([*row, label] for row, label in zip(rows, index, strict=False))]
        elif count_known(list(columns), options.columns) >= 4:
            if len({len(value) for value in columns.values() if isinstance(value, list)}) > 1:
                raise DataError(f"the columns {listing(list(columns))} differ in length")
            yield path, pd.DataFrame(columns, dtype=object)
        elif is_timestamp(next(iter(node))) and names_bars(next(iter(node.values()))):
            yield path, pd.DataFrame(list(node.values()), index=list(node), dtype=object)
        else:
            for key, child in node.items():
                for inner, table in _tables(child, (*path, key), options):
                    times = columns.get("timestamp", ())  # they may stand a level or two above their prices
                    shared = isinstance(table, pd.DataFrame) and "timestamp" not in table and len(times) == len(table)
                    yield inner, table.assign(timestamp=times) if shared else table
