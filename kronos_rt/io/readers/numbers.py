"""Numbers as people and spreadsheets write them."""

import re
from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kronos_rt.errors import DataError
from kronos_rt.io.readers.sheet import Column, is_text, joined

BLANKS = ("", "null", "nan", "na", "n/a", "n.a.", "#n/a", "<na>", "none", "nat", "\\n", "-", "--", "\u2013", "\u2014")
_POWERS = {"": 0, "k": 3, "K": 3, "M": 6, "B": 9, "T": 12, "万": 4, "萬": 4, "亿": 8, "億": 8}
_CURRENCY = r"(?:[A-Z]{0,2}[$€£¥￥₹₩₽₺₿₫₪฿]|USDT?|EUR|GBP|JPY|CNY|CHF|CAD|AUD|HKD|INR|Rs\.?|kr\.?|zł|元|円|원)"
_SPACE = "[ \u00a0\u202f\u2009]*"
_SPACERS = " \u00a0\u202f\u2009'\u2019"  # only ever group digits


def _pattern(decimal: str) -> str:
    """A number with this decimal mark. Groups are of three digits, or of two before the last as in India."""
    group = f"[{',' if decimal == '.' else '.'}{_SPACERS}]"
    whole = rf"[1-9]\d{{0,2}}(?:{group}\d{{3}})+|[1-9]\d?(?:{group}\d\d)+{group}\d{{3}}|\d+"
    return (
        rf"^(?P<bracket>\(?)(?P<sign>[-+\u2212]?){_CURRENCY}?{_SPACE}(?P<inner>[-\u2212]?)"
        rf"(?P<digits>(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:(?P<exponent>[eE][-+]?\d+)|{_SPACE}"
        rf"(?P<unit>[{''.join(_POWERS)}]))?{_SPACE}{_CURRENCY}?(?P<closing>\)?)$"
    ).replace(r"\u2212", "\u2212")


_PATTERNS = {decimal: _pattern(decimal) for decimal in ".,"}
_COMPILED = {decimal: re.compile(pattern) for decimal, pattern in _PATTERNS.items()}


def is_number(cell: str) -> bool:
    return any(pattern.match(cell.strip()) for pattern in _COMPILED.values())


def decimal_shown(cells: Iterable[str]) -> str | None:
    """The decimal mark that more of these cells need. 1,234 and 1.234 can be read both ways, and need neither."""
    texts = [cell.strip().removesuffix("%") for cell in cells]
    return _better({decimal: sum(bool(p.match(text)) for text in texts) for decimal, p in _COMPILED.items()})


def _better(readable: dict[str, int]) -> str | None:
    return None if readable["."] == readable[","] else max(readable, key=readable.__getitem__)


def settle_decimal(columns: list[pa.ChunkedArray], shown: str | None, usual: str | None) -> str:
    """The decimal mark of a table's text columns, from all their cells; else from what the source shows or assumes."""
    for rows in (2000, None):  # nearly always, the first rows settle it
        cells = pa.chunked_array([c for column in columns for c in column[:rows].cast(pa.string()).chunks], pa.string())
        cells = pc.utf8_trim_whitespace(cells)
        readable = {decimal: pc.match_substring_regex(cells, pattern) for decimal, pattern in _PATTERNS.items()}
        if decimal := _better({decimal: pc.sum(mask).as_py() or 0 for decimal, mask in readable.items()}) or shown:
            return decimal
    marked = cells.filter(pc.and_(readable["."], pc.match_substring_regex(cells, "," if usual else "[.,]")))
    if len(marked):
        raise DataError(
            f"can't tell whether {marked[0].as_py()!r} has decimals or grouped digits: set `decimal` to '.' or ','"
        )
    return "."


def parse_numbers(column: Column, decimal: str, name: str, locate: Callable[[int], str]) -> np.ndarray:
    """A column as float64, with NaN for blanks."""
    if isinstance(column, np.ndarray):
        if column.dtype.kind == "M":
            raise DataError(f"column {name!r} holds times, not numbers")
        return column.astype(np.float64, copy=False)
    if is_text(column):
        column = _from_text(column, decimal, name, locate)
    elif pa.types.is_decimal(column.type):
        column = column.cast(pa.string())  # the direct cast is a last digit off
    elif not (pa.types.is_floating(column.type) or pa.types.is_integer(column.type)):
        raise DataError(f"column {name!r} holds {column.type}, not numbers")
    return joined(column.cast(pa.float64(), safe=False))


def without_blanks(column: pa.ChunkedArray, *more: str) -> pa.ChunkedArray:
    """Text trimmed, with null for every way to write nothing."""
    cells = pc.utf8_trim_whitespace(column.cast(pa.string()))
    return pc.if_else(pc.is_in(pc.utf8_lower(cells), pa.array([*BLANKS, *more])), None, cells)


def _from_text(column: pa.ChunkedArray, decimal: str, name: str, locate: Callable[[int], str]) -> pa.ChunkedArray:
    cells = without_blanks(column, name.strip().lower())  # files joined end to end repeat their header
    if decimal == ".":
        try:
            return cells.cast(pa.float64())
        except pa.ArrowInvalid:
            pass
    parts = pc.extract_regex(cells, _PATTERNS[decimal])
    bracket, sign, inner, digits, exponent, unit, closing = parts.flatten()
    unbalanced = pc.not_equal(pc.binary_length(bracket), pc.binary_length(closing))
    signs = pc.binary_join_element_wise(bracket, sign, inner, "")
    wrong = pc.fill_null(pc.or_(unbalanced, pc.greater(pc.utf8_length(signs), 1)), True)
    if (row := pc.index(pc.and_(wrong, pc.is_valid(cells)), True).as_py()) >= 0:
        raise DataError(f"{locate(row)}, column {name!r}: {cells[row].as_py()[:40]!r} is not a number")
    digits = pc.replace_substring(pc.replace_substring_regex(digits, rf"[^\d{decimal}]", ""), ",", ".")
    # As an exponent, K and M scale without rounding.
    powers = pa.array([f"e{power}" if power else "" for power in _POWERS.values()])
    power = powers.take(pc.index_in(unit, pa.array(list(_POWERS))))
    minus = pc.if_else(pc.is_in(signs, pa.array(["", "+"])), "", "-")
    return pc.binary_join_element_wise(minus, digits, exponent, power, "")
