"""Finding the columns of a sheet that is not in the standard form: by name where possible, and else by value."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kronos_rt.data.series import PRICES
from kronos_rt.errors import DataError
from kronos_rt.io.readers import roles
from kronos_rt.io.readers.names import NUMERIC_ROLES, Match, format_names, match_columns
from kronos_rt.io.readers.numbers import infer_decimal, parse_numbers
from kronos_rt.io.readers.sheet import (
    BarColumns,
    Column,
    ReadOptions,
    Sheet,
    for_columns,
    has_volume,
    is_text,
    rows_to_convert,
    to_arrow,
)
from kronos_rt.io.readers.times import TimeReader

_VOLUME_ROLES = ("volume", "amount")
_MOST_VOLUME_CANDIDATES = 9
_CHECKED_ROWS = 200
_FEWEST_CHECKED_ROWS = 10


def guess_columns(sheet: Sheet, options: ReadOptions) -> BarColumns:
    """Decide which column of `sheet` has each role, within what `options` say, and parse the numbers.

    Raises:
        DataError: if a column is missing, ambiguous or contradicted by its values, a number can't be read, or there
            are no rows.
        OptionError: if `options.columns` has an unknown role.
    """
    sheet = replace(sheet, column=cache(sheet.column))
    match = match_columns(sheet.names, options.columns)
    found = {role: positions[0] for role, positions in match.candidates.items() if positions}
    absent = [role for role in PRICES if role not in found]
    if absent and sheet.has_header:
        among = format_names(sheet.names)
        raise DataError(f"there is no {' or '.join(absent)} column among {among}: name it in `columns`")
    if not len(sheet.column(0 if absent else found["close"])):
        raise DataError("there are no bars")
    notes: list[str] = []
    if "timestamp" not in found:
        found["timestamp"] = roles.find_time(sheet, match, notes.append)
    elif match.other_times:
        named = found["timestamp"]
        found["timestamp"] = roles.regular_time(sheet, named, match.other_times, options)
        if found["timestamp"] != named:
            chosen = sheet.names[found["timestamp"]]
            notes.append(f"took {chosen!r} as the timestamp, since {sheet.names[named]!r} is on no regular grid")

    unnamed_numbers: list[int] = []
    if not sheet.has_header:
        labels, unnamed_numbers = roles.label_by_position(sheet, match, found["timestamp"])
        found = _not_given(labels, match) | found
    _check_duplicates(sheet, match)

    numeric = _numeric_candidates(match)
    if absent:
        numeric += unnamed_numbers
    numbers = _number_parser(sheet, numeric, options)

    if not absent:
        volumes = roles.choose_volumes(match, sheet.names, numbers, found)
        found = {role: i for role, i in found.items() if role not in _VOLUME_ROLES} | volumes
    elif len(absent) == len(PRICES):
        newest_first = _is_newest_first(sheet, found, options)
        found |= _not_given(roles.label_numbers(unnamed_numbers, numbers, newest_first), match)
    else:
        raise DataError("with no header, `columns` must give all of open, high, low and close, or none")

    positions = {role: found[role] for role in NUMERIC_ROLES if role in found}
    values = for_columns(numbers, positions, rows_to_convert(sheet.column(found["close"])))
    names = {role: sheet.names[i] for role, i in found.items()}
    _check_values(values, names, match)
    notes += _describe_guesses(sheet, match, found)
    if not has_volume(values) and "volume" not in match.given:
        notes.append(_describe_missing_volume(sheet, found))
    if "adj_factor" in values:
        values.setdefault("adj_close", values["close"] * values.pop("adj_factor"))
    return BarColumns(
        numbers=values,
        timestamp=sheet.column(found["timestamp"]),
        time=sheet.column(found["time"]) if "time" in found else None,
        symbol=sheet.column(found["symbol"]) if "symbol" in found else None,
        names=names,
        notes=notes,
    )


def _check_values(values: dict[str, np.ndarray], names: dict[str, str], match: Match) -> None:
    """Refuse a column whose last values contradict the role that it was given by its name."""
    last = {role: column[-_CHECKED_ROWS:] for role, column in values.items()}
    if "volume" in last and "volume" not in match.given and roles.is_signed(last["volume"]):
        raise DataError(
            f"{names['volume']!r} is often negative, so it is no volume: name another column, or none, in `columns`"
        )
    lows, highs = last["low"], last["high"]
    for role in ("open", "close"):
        outside = (lows <= highs) & ((last[role] < lows) | (last[role] > highs))
        if role not in match.given and len(outside) >= _FEWEST_CHECKED_ROWS and outside.mean() > 0.8:
            raise DataError(
                f"{names[role]!r} is outside {names['low']!r} to {names['high']!r} in most rows, so it is not their "
                f"{role}: name the right column in `columns`"
            )


def _describe_guesses(sheet: Sheet, match: Match, found: dict[str, int]) -> list[str]:
    """Return a note on the columns in `found` that their names alone did not decide."""
    guessed = {role: i for role, i in sorted(found.items(), key=lambda item: item[1]) if role not in match.given}
    if not sheet.has_header:
        listed = ", ".join(f"{role}={i}" for role, i in guessed.items())
        return [f"there is no header, so took the columns as {listed} (`columns` sets others)"] if guessed else []
    choices = [
        f"{sheet.names[i]!r} as the {role}"
        for role, i in guessed.items()
        if (role in _VOLUME_ROLES and (i != match.first(role) or i in match.uncertain))
        or (role == "close" and match.one_of_several_quotes)
    ]
    return [f"took {' and '.join(choices)} (`columns` sets others)"] if choices else []


def _describe_missing_volume(sheet: Sheet, found: dict[str, int]) -> str:
    """Return the note for a sheet with no volume. It names the columns that are not in `found`."""
    unused = [name for i, name in enumerate(sheet.names) if name and i not in found.values()]
    if not unused:
        return "found no volume"
    return f"found no volume: if it is one of the unused columns {format_names(unused)}, name it in `columns`"


def _not_given(guesses: dict[str, int], match: Match) -> dict[str, int]:
    """Return the guesses for the roles that the user has neither named nor switched off."""
    return {role: i for role, i in guesses.items() if role not in match.given}


def _numeric_candidates(match: Match) -> list[int]:
    """Return the columns that may be parsed: each role's best, and the alternatives for the volume and the amount."""
    positions = []
    for role in NUMERIC_ROLES:
        positions += match.candidates[role][: _MOST_VOLUME_CANDIDATES if role in _VOLUME_ROLES else 1]
    return positions


def _number_parser(sheet: Sheet, numeric: list[int], options: ReadOptions) -> Callable[[int], np.ndarray]:
    """Return a function that parses the column at a position once, with the decimal mark that `numeric` show."""
    texts = [sheet.column(i) for i in numeric if is_text(sheet.column(i))]
    decimal = options.decimal or (infer_decimal(texts, sheet.decimal, sheet.default_decimal) if texts else ".")
    return cache(lambda i: parse_numbers(sheet.column(i), decimal, sheet.names[i], sheet.locate))


def _check_duplicates(sheet: Sheet, match: Match) -> None:
    """Refuse two columns that have the same name for one role, unless their values are the same too."""
    for role in ("timestamp", *PRICES):
        for other in match.duplicates[role]:
            best = match.candidates[role][0]
            if not to_arrow(sheet.column(best)).equals(to_arrow(sheet.column(other))):
                raise DataError(
                    f"columns {best} ({sheet.names[best]!r}) and {other} ({sheet.names[other]!r}) could both be the "
                    f"{role}: give its position in `columns`"
                )


def _is_newest_first(sheet: Sheet, found: dict[str, int], options: ReadOptions) -> bool:
    """Return whether time runs backwards in a table with no header. That is needed to tell opens from closes."""
    cells = to_arrow(sheet.column(found["timestamp"])[:20_000]).drop_null()
    if is_text(cells):
        # Keep what starts like a date, which leaves out footers.
        cells = cells.filter(pc.match_substring_regex(cells, r"^\s*(\d|\w+\W+\d)"))
    reader = TimeReader(sheet.names[found["timestamp"]], sheet.locate, options)
    try:
        steps = np.diff(reader.read(cells).instants)
    except DataError:
        return False  # The error is raised again, with the right row, when the whole column is read.
    if "time" in found and not steps.any():
        clocks = [cell.zfill(12) for cell in roles.first_cells(sheet, found["time"])]
        return clocks[0] > clocks[-1]
    return bool(np.sign(steps).sum() < 0)


def stack_symbols(sheet: Sheet) -> Sheet:
    """Return `sheet` with its side-by-side symbols one under another, in a column "symbol". Others are unchanged."""
    if not sheet.symbols or not any(sheet.symbols):
        return sheet
    symbols = [symbol for symbol in dict.fromkeys(sheet.symbols) if symbol]
    names = list(dict.fromkeys(sheet.names))
    positions = {pair: i for i, pair in enumerate(zip(sheet.symbols, sheet.names, strict=True))}
    length = len(sheet.column(0))

    def part(symbol: str, name: str) -> pa.ChunkedArray:
        """Return the symbol's column of this name, or else the one that all symbols share, or else nulls."""
        position = positions.get((symbol, name), positions.get(("", name)))
        return pa.chunked_array([pa.nulls(length)]) if position is None else to_arrow(sheet.column(position))

    def column(i: int) -> Column:
        if i == len(names):
            return pa.chunked_array([pa.repeat(symbol, length) for symbol in symbols])
        return _concatenate([part(symbol, names[i]) for symbol in symbols])

    def locate(row: int) -> str:
        return sheet.locate(row % length)

    return replace(sheet, names=[*names, "symbol"], column=column, locate=locate, has_header=True, symbols=None)


def _concatenate(parts: list[pa.ChunkedArray]) -> pa.ChunkedArray:
    """Join columns end to end. If their types differ, the result is text where any is text, and else float64."""
    types = {part.type for part in parts} - {pa.null()}
    if len(types) == 1:
        common = types.pop()
    elif any(map(is_text, parts)):
        common = pa.string()
    else:
        common = pa.float64()
    return pa.chunked_array([chunk for part in parts for chunk in part.cast(common, safe=False).chunks], common)
