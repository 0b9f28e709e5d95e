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
_CHUNK_ROWS = 50_000  # Rows are turned into text this many at a time, which bounds the memory used.


def table_format(path: str | os.PathLike[str]) -> str:
    """Return the one of `FORMATS` that the extension of `path` names.

    Raises:
        OptionError: if it names none.
    """
    form = Path(path).suffix.lower().removeprefix(".")
    if form not in FORMATS:
        raise OptionError(f"can't write {os.fspath(path)}: its name must end in .{', .'.join(FORMATS)}")
    return form


def save_table(frame: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write `frame` atomically to `path`, in the format that the extension names. The index is not written.

    Raises:
        OptionError: if the extension is unknown, or the path is a device or a pipe.
        OSError: if the write fails.
    """
    form = table_format(path)
    with atomic(path) as staged:
        if form == "parquet":
            frame.to_parquet(staged, index=False)
        else:
            with staged.open("w", encoding="utf-8", newline="") as file:
                write_text(frame, file, form)


def write_text(frame: pd.DataFrame, file: IO[str], form: str = "csv") -> None:
    """Write a frame as text, with every digit kept and with ISO 8601 timestamps.

    Args:
        frame: the rows. The index is not written.
        file: an open text file.
        form: "csv", "tsv", "json" (an array of records) or "jsonl" (a record on each line).
    """
    # An empty frame still has one chunk, for its header or its opening bracket.
    for start in range(0, max(len(frame), 1), _CHUNK_ROWS):
        chunk = frame.iloc[start : start + _CHUNK_ROWS]
        is_first = start == 0
        if form in ("csv", "tsv"):
            cells = pd.DataFrame({name: _for_spreadsheet(column) for name, column in chunk.items()})
            cells.to_csv(file, sep="," if form == "csv" else "\t", index=False, header=is_first, lineterminator="\n")
        elif form == "jsonl":
            file.writelines(record + "\n" for record in _json_records(chunk))
        else:
            file.write(("[\n" if is_first else ",\n") + ",\n".join(_json_records(chunk)))
    if form == "json":
        file.write("\n]\n")


def _json_records(frame: pd.DataFrame) -> list[str]:
    """Return each row as a JSON object. pandas' own writer keeps only 15 digits of a number."""
    rows = zip(*(_for_json(column) for _, column in frame.items()), strict=True)
    return [json.dumps(dict(zip(frame.columns, row, strict=True)), ensure_ascii=False) for row in rows]


def _iso(column: pd.Series) -> pd.Series:
    """Return timestamps as ISO 8601 text. Each distinct one is formatted once."""
    codes, times = pd.factorize(column)
    # A missing timestamp has the code -1, which picks the None at the end.
    texts = np.array([*(time.isoformat() for time in times), None], object)
    return pd.Series(texts[codes], column.index)


def _for_spreadsheet(column: pd.Series) -> pd.Series:
    if column.dtype.kind == "M":
        return _iso(column)
    if column.dtype.kind != "O":
        return column
    # A spreadsheet would run a symbol such as =A1 as a formula. A leading apostrophe keeps it text.
    return column.astype("string").str.replace(r"^([=+\-@\t\r])", r"'\1", regex=True)


def _for_json(column: pd.Series) -> list[Any]:
    values = _iso(column) if column.dtype.kind == "M" else column
    known = np.isfinite(values) if values.dtype.kind == "f" else values.notna()
    return values.astype(object).where(known, None).tolist()


def printable(text: str) -> str:
    """Return `text` with a space for each line break or control character, which a terminal would obey."""
    return "".join(character if character.isprintable() else " " for character in text)


def format_table(frame: pd.DataFrame, percent: tuple[str, ...] = (), most_rows: int | None = None) -> str:
    """Return a frame as aligned text for people to read.

    Numbers have five or six digits. Timestamps show the time of day, and the seconds, only if some row needs them.

    Args:
        frame: the rows. The index is not shown.
        percent: the columns to show as percentages.
        most_rows: the most rows to show. A last line counts the rest.
    """
    shown = frame if most_rows is None else frame.head(most_rows)
    cells = pd.DataFrame({name: _for_people(column, name in percent) for name, column in shown.items()})
    with pd.option_context("display.unicode.east_asian_width", True):
        text = cells.to_string(index=False)
    if len(shown) < len(frame):
        text += f"\n... and {len(frame) - len(shown):,} more rows"
    return text


def _for_people(column: pd.Series, percent: bool) -> list[str]:
    if column.dtype.kind == "M":
        return column.dt.strftime(_time_format(column)).fillna("").tolist()
    if column.dtype.kind != "f":
        return ["" if pd.isna(cell) else printable(str(cell)) for cell in column]
    sizes = np.abs(column[np.isfinite(column) & (column != 0)].to_numpy())
    # One number of decimals for a column reads best, unless its rows are of quite different sizes.
    similar_sizes = len(sizes) > 0 and sizes.max() < 30 * sizes.min()

    def show(value: float) -> str:
        if not np.isfinite(value):
            return ""
        if percent:
            return f"{value:.2%}"
        return f"{value:,.{_decimals(sizes.max() if similar_sizes else abs(value))}f}"

    return [show(value) for value in column]


def _time_format(column: pd.Series) -> str:
    times = column.dropna().dt
    if times.second.any():
        return "%Y-%m-%d %H:%M:%S"
    if times.hour.any() or times.minute.any():
        return "%Y-%m-%d %H:%M"
    return "%Y-%m-%d"


def _decimals(size: float) -> int:
    """Return the decimals that show five digits of a number, or six if it starts with 1, as in the rate 1.08345."""
    if not size:
        return 0
    return max(4 - int(np.floor(np.log10(1.01 * size / 2))), 0)
