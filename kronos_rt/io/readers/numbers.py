"""Numbers as people and spreadsheets write them."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kronos_rt.errors import DataError
from kronos_rt.io.readers.sheet import Column, holds_numbers, is_text, to_numpy

BLANKS = ["", "null", "nan", "na", "n/a", "n.a.", "#n/a", "<na>", "none", "nat", "\\n", "-", "--", "\u2013", "\u2014"]
BLANKS += ["#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"]  # These are a spreadsheet's errors.
_POWERS = {"": 0, "k": 3, "K": 3, "M": 6, "B": 9, "T": 12, "万": 4, "萬": 4, "亿": 8, "億": 8}
# Older versions of Arrow leave the Korean won in its three letters when they normalise text.
_WON = "원|\u110b\u116f\u11ab"
_CURRENCY = rf"(?:[A-Z]{{0,2}}[$€£¥￥₹₩₽₺₿₫₪฿]|USDT?|EUR|GBP|JPY|CNY|CHF|CAD|AUD|HKD|INR|Rs\.?|kr\.?|zł|元|円|{_WON})"
_LONGEST_NUMBER = 100  # Longer text is not searched, because the patterns can be slow on it.
_MINUS = "\u2212"  # This is the typographic minus sign.
_SPACE = "[ \u00a0\u202f\u2009]*"
_SPACERS = " \u00a0\u202f\u2009'\u2019"  # Spaces and apostrophes can group digits, whatever the decimal mark.


def _pattern(decimal: str) -> str:
    """Return the regular expression of a number with this decimal mark. Both `re` and Arrow's RE2 can read it."""
    separator = f"[{',' if decimal == '.' else '.'}{_SPACERS}]"
    in_thousands = rf"[1-9]\d{{0,2}}(?:{separator}\d{{3}})+"
    in_lakhs = rf"[1-9]\d?(?:{separator}\d\d)+{separator}\d{{3}}"  # India writes 1,23,456.
    digits = rf"(?:{in_thousands}|{in_lakhs}|\d+)(?:[{decimal}]\d*)?|[{decimal}]\d+"
    units = "".join(_POWERS)
    # A negative number has brackets around it, or a minus before or after its currency sign.
    return (
        rf"^(?P<bracket>\(?)(?P<sign>[-+{_MINUS}]?){_CURRENCY}?{_SPACE}(?P<inner_sign>[-{_MINUS}]?)"
        rf"(?P<digits>{digits})(?:(?P<exponent>[eE][-+]?\d+)|{_SPACE}(?P<unit>[{units}]))?"
        rf"{_SPACE}{_CURRENCY}?(?P<closing>\)?)$"
    )


_PATTERNS = {decimal: _pattern(decimal) for decimal in ".,"}
_COMPILED = {decimal: re.compile(pattern) for decimal, pattern in _PATTERNS.items()}


def is_number(cell: str) -> bool:
    """Return whether `cell` is a number with either decimal mark."""
    text = cell.strip()
    return len(text) <= _LONGEST_NUMBER and any(pattern.match(text) for pattern in _COMPILED.values())


def decimal_shown(cells: Iterable[str]) -> str | None:
    """Return the decimal mark with which more of `cells` are numbers, or None for a tie. 1,234 fits both marks."""
    texts = [cell.strip().removesuffix("%") for cell in cells]
    counts = {decimal: sum(bool(pattern.match(text)) for text in texts) for decimal, pattern in _COMPILED.items()}
    return _commoner(counts)


def _commoner(counts: dict[str, int]) -> str | None:
    if counts["."] == counts[","]:
        return None
    return "." if counts["."] > counts[","] else ","


def infer_decimal(columns: list[pa.ChunkedArray], shown: str | None, default: str | None) -> str:
    """Return the decimal mark of a table.

    Args:
        columns: its columns of numbers that are text. They decide, if they can.
        shown: the mark that the source's other cells show, if any.
        default: "." if 1.234 may be assumed to have decimals, or None if not.

    Raises:
        DataError: if nothing shows the mark, and some cell's value depends on it.
    """
    for rows in (2000, None):  # The first rows are nearly always enough.
        chunks = [chunk for column in columns for chunk in column[:rows].cast(pa.string()).chunks]
        cells = pc.utf8_trim_whitespace(pa.chunked_array(chunks, pa.string()))
        readable = {decimal: pc.match_substring_regex(cells, pattern) for decimal, pattern in _PATTERNS.items()}
        decimal = _commoner({decimal: pc.sum(mask).as_py() or 0 for decimal, mask in readable.items()}) or shown
        if decimal:
            return decimal
    ambiguous = cells.filter(pc.and_(readable["."], pc.match_substring_regex(cells, "," if default else "[.,]")))
    if len(ambiguous):
        raise DataError(
            f"can't tell whether {ambiguous[0].as_py()!r} has decimals or grouped digits: set `decimal` to '.' or ','"
        )
    return "."


def parse_numbers(column: Column, decimal: str, name: str, locate: Callable[[int], str]) -> np.ndarray:
    """Return a column as float64, with NaN for blank cells.

    Args:
        column: numbers, or text.
        decimal: the decimal mark of text.
        name: the column's name, for messages.
        locate: returns where the user can find a row.

    Raises:
        DataError: if a cell is not a number, or the column has a type that holds none.
    """
    if holds_numbers(column):
        return to_floats(column)
    if isinstance(column, np.ndarray):
        raise DataError(f"column {name!r} holds times, not numbers")
    if is_text(column):
        return to_floats(_from_text(column, decimal, name, locate))
    if pa.types.is_decimal(column.type):
        return to_floats(column.cast(pa.string()))  # Arrow's direct cast can get the last digit wrong.
    raise DataError(f"column {name!r} holds {column.type}, not numbers")


def to_floats(column: Column) -> np.ndarray:
    """Return a column of numbers, or of text that Arrow can cast to them, as float64 with NaN for null."""
    if isinstance(column, np.ndarray):
        return column.astype(np.float64, copy=False)
    return to_numpy(column.cast(pa.float64(), safe=False))


def _from_text(column: pa.ChunkedArray, decimal: str, name: str, locate: Callable[[int], str]) -> pa.ChunkedArray:
    """Return text as floats, or rewritten in the plain form that Arrow can cast, such as -1200.5e3."""
    cells = pc.utf8_trim_whitespace(column.cast(pa.string()))
    # The column's own name counts as blank, because files that were joined end to end repeat their header.
    blanks = pa.array([*BLANKS, name.strip().lower()])
    cells = pc.if_else(pc.is_in(pc.utf8_lower(cells), blanks), None, cells)
    if decimal == ".":
        with suppress(pa.ArrowInvalid):
            return cells.cast(pa.float64())

    if not pc.all(pc.string_is_ascii(cells)).as_py():
        cells = pc.utf8_normalize(cells, "NFKC")  # East Asian keyboards type full-width digits.
    bracket, sign, inner_sign, digits, exponent, unit, closing = pc.extract_regex(cells, _PATTERNS[decimal]).flatten()
    signs = _concatenate(bracket, sign, inner_sign)
    unbalanced = pc.not_equal(pc.binary_length(bracket), pc.binary_length(closing))
    several_signs = pc.greater(pc.utf8_length(signs), 1)
    wrong = pc.fill_null(pc.or_(unbalanced, several_signs), True)  # A cell that doesn't match gives null.
    row = pc.index(pc.and_(wrong, pc.is_valid(cells)), True).as_py()
    if row >= 0:
        raise DataError(f"{locate(row)}, column {name!r}: {cells[row].as_py()[:40]!r} is not a number")

    digits = pc.replace_substring(pc.replace_substring_regex(digits, rf"[^\d{decimal}]", ""), ",", ".")
    # Units such as K and M become exponents. Multiplying by them would add a rounding error.
    exponents = pa.array([f"e{power}" if power else "" for power in _POWERS.values()])
    unit_exponent = exponents.take(pc.index_in(unit, pa.array(list(_POWERS))))
    minus = pc.if_else(pc.is_in(signs, pa.array(["", "+"])), "", "-")
    return _concatenate(minus, digits, exponent, unit_exponent)


def _concatenate(*parts: pa.ChunkedArray) -> pa.ChunkedArray:
    """Join strings row by row."""
    return pc.binary_join_element_wise(*parts, "")
