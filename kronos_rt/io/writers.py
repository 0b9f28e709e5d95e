"""Frames out: as files, as clean data for a pipe, and as a table for people."""

import json
import os
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd

from kronos_rt.errors import OptionError
from kronos_rt.io.files import atomic

FORMATS = ("csv", "tsv", "json", "jsonl", "parquet")
_CHUNK = 50_000  # rows turned into text at a time


def table_format(path: str | os.PathLike[str]) -> str:
    """The format that a file's extension asks for."""
    form = Path(path).suffix.lower().removeprefix(".")
    if form not in FORMATS:
        raise OptionError(f"can't write {os.fspath(path)}: its name must end in .{', .'.join(FORMATS)}")
    return form


def save_table(frame: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write a frame atomically, in the format of the file's extension."""
    form = table_format(path)
    with atomic(path) as staged:
        if form == "parquet":
            frame.to_parquet(staged, index=False)
        else:
            with staged.open("w", encoding="utf-8", newline="") as file:
                write_text(frame, file, form)


def write_text(frame: pd.DataFrame, file: IO[str], form: str = "csv") -> None:
    """Write a frame as csv, tsv, json (records) or jsonl, with every digit kept and ISO 8601 timestamps."""
    for start in range(0, max(len(frame), 1), _CHUNK):
        chunk = frame.iloc[start : start + _CHUNK]
        if form in ("csv", "tsv"):
            cells = pd.DataFrame({name: _for_spreadsheet(column) for name, column in chunk.items()})
            cells.to_csv(file, sep="," if form == "csv" else "\t", index=False, header=not start, lineterminator="\n")
            continue
        rows = zip(*(_for_json(column) for _, column in chunk.items()), strict=True)
        records = [json.dumps(dict(zip(frame.columns, row, strict=True)), ensure_ascii=False) for row in rows]
        if form == "jsonl":
            file.writelines(record + "\n" for record in records)
        else:
            file.write((",\n" if start else "[\n") + ",\n".join(records))
    if form == "json":
        file.write("\n]\n")


def _iso(column: pd.Series) -> pd.Series:
    codes, times = pd.factorize(column)
    return pd.Series(np.array([*(time.isoformat() for time in times), None], object)[codes], column.index)


def _for_spreadsheet(column: pd.Series) -> pd.Series:
    if column.dtype.kind == "M":
        return _iso(column)
    if column.dtype.kind != "O":
        return column
    # A spreadsheet would run a symbol such as =A1 as a formula.
    return column.astype("string").str.replace(r"^([=+\-@\t\r])", r"'\1", regex=True)


def _for_json(column: pd.Series) -> list[Any]:
    values = _iso(column) if column.dtype.kind == "M" else column
    known = np.isfinite(values) if values.dtype.kind == "f" else values.notna()
    return values.astype(object).where(known, None).tolist()


def printable(text: str) -> str:
    """Text on one line, with nothing in it that a terminal would obey."""
    return "".join(character if character.isprintable() else " " for character in text)


def format_table(frame: pd.DataFrame, percent: tuple[str, ...] = (), most_rows: int | None = None) -> str:
    """A frame for people to read: five or six digits of each number, and no more of a timestamp than varies."""
    shown = frame if most_rows is None else frame.head(most_rows)
    cells = pd.DataFrame({name: _for_people(column, name in percent) for name, column in shown.items()})
    with pd.option_context("display.unicode.east_asian_width", True):
        text = cells.to_string(index=False)
    return text + f"\n... and {len(frame) - len(shown):,} more rows" * (len(shown) < len(frame))


def _for_people(column: pd.Series, percent: bool) -> list[str]:
    if column.dtype.kind == "M":
        times = column.dropna().dt
        layout = "%Y-%m-%d" + " %H:%M" * bool((times.hour | times.minute | times.second).any())
        return column.dt.strftime(layout + ":%S" * bool(times.second.any())).fillna("").tolist()
    if column.dtype.kind != "f":
        return ["" if pd.isna(cell) else printable(str(cell)) for cell in column]
    sizes = np.abs(column[np.isfinite(column) & (column != 0)].to_numpy())
    # One number of decimals for a column reads best, unless its rows are of quite different sizes.
    alike = len(sizes) and sizes.max() < 30 * sizes.min()

    def show(value: float) -> str:
        if not np.isfinite(value):
            return ""
        if percent:
            return f"{value:.2%}"
        size = sizes.max() if alike else abs(value)
        return f"{value:,.{max(5 - int(np.floor(np.log10(1.01 * size / 2))) - 1, 0) if size else 0}f}"

    return [show(value) for value in column]
