"""A sheet's columns, identified and parsed. Rows stay in the source's order."""

import unicodedata
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kronos_rt.data.series import PRICES
from kronos_rt.errors import DataError
from kronos_rt.io.readers import roles
from kronos_rt.io.readers.names import NUMERIC_ROLES, Match, listing, match_columns
from kronos_rt.io.readers.numbers import parse_numbers, settle_decimal
from kronos_rt.io.readers.sheet import Column, ReadOptions, Sheet, arrow, cell_text, for_columns, is_text
from kronos_rt.io.readers.times import TimeReader


class Rows(NamedTuple):
    """The rows that have some price."""

    symbols: list[str] | None
    codes: np.ndarray | None  # each row's position in `symbols`
    instants: np.ndarray
    zone: str | None
    numbers: dict[str, np.ndarray]  # by role
    names: dict[str, str]  # what the source calls each role
    locate: Callable[[int], str]
    finite: bool  # whether every price is
    dropped: int  # rows with no price at all


def parse_sheet(sheet: Sheet, options: ReadOptions) -> Rows:
    if sheet.symbols and any(sheet.symbols):
        sheet = _stacked(sheet)
    column = cache(sheet.column)
    match = match_columns(sheet.names, options.columns)
    found = {role: positions[0] for role, positions in match.candidates.items() if positions}
    unnamed = not sheet.headed and not all(role in found for role in PRICES)
    if not unnamed and (absent := [role for role in PRICES if role not in found]):
        raise DataError(f"there is no {' or '.join(absent)} column among {listing(sheet.names)}: name it in `columns`")
    if not len(column(0 if unnamed else found["close"])):
        raise DataError("there are no bars")
    if "timestamp" not in found:
        found["timestamp"] = roles.find_time(sheet, match)
    numeric = [i for role in NUMERIC_ROLES for i in match.candidates[role][: 9 if role in ("volume", "amount") else 1]]
    if not sheet.headed:
        labels, others = roles.label_by_position(sheet, match, found["timestamp"])
        found = {role: i for role, i in labels.items() if role not in match.by_hand} | found
        numeric += others if unnamed else []
    _check_rivals(sheet, match, column)

    texts = [column(i) for i in numeric if is_text(column(i))]
    decimal = options.decimal or (settle_decimal(texts, sheet.decimal, sheet.usual_decimal) if texts else ".")

    @cache
    def numbers(i: int) -> np.ndarray:
        return parse_numbers(column(i), decimal, sheet.names[i], sheet.locate)

    if unnamed:
        if any(role in found for role in PRICES):
            raise DataError("with no header, `columns` must give all of open, high, low and close, or none")
        guessed = roles.label_numbers(others, numbers, _is_newest_first(sheet, found, options))
        found |= {role: i for role, i in guessed.items() if role not in match.by_hand}
    else:
        found = {role: i for role, i in found.items() if role not in ("volume", "amount")}
        found |= roles.choose_volumes(match, sheet.names, numbers, found)
    positions = {role: found[role] for role in NUMERIC_ROLES if role in found}
    plain = isinstance(column(found["close"]), np.ndarray)
    values = for_columns(numbers, positions, 0 if plain else len(column(found["close"])))
    if (factors := values.pop("adj_factor", None)) is not None:
        values.setdefault("adj_close", values["close"] * factors)

    # Rows with no price go first: a footer's words are then never taken for a timestamp.
    kept, total = None, len(values["close"])
    finite = all(np.isfinite(values[role]).all() for role in PRICES)
    if not finite:
        kept = np.flatnonzero(~np.logical_and.reduce([np.isnan(values[role]) for role in PRICES]))
        if not len(kept):
            raise DataError("there are no bars: no row has prices")
        values = {role: array[kept] for role, array in values.items()}

    def cells(role: str) -> Column:
        return column(found[role]) if kept is None else column(found[role]).take(kept)

    def locate(row: int) -> str:
        return sheet.locate(int(row if kept is None else kept[row]))

    names = {role: sheet.names[i] for role, i in found.items()}
    symbols, codes = _symbols(arrow(cells("symbol")), names["symbol"], locate) if "symbol" in found else (None, None)
    reader = TimeReader(names["timestamp"], locate, options)
    times = reader.read(cells("timestamp"))
    if "time" in found:
        times = reader._replace(name=names["time"]).with_clock(times, cells("time"))
    instants, zone = times
    if zone is None and (clock := options.source_timezone or options.timezone):
        instants, zone = reader.localise(instants, str(clock), codes), str(clock)
    zone = str(options.timezone) if options.timezone else zone
    return Rows(symbols, codes, instants, zone, values, names, locate, finite, sheet.skipped + total - len(instants))


def _is_newest_first(sheet: Sheet, found: dict[str, int], options: ReadOptions) -> bool:
    """The direction of a table with no header, which tells its opens from its closes."""
    cells = arrow(sheet.column(found["timestamp"])[:20_000]).drop_null()
    if is_text(cells):
        cells = cells.filter(pc.match_substring_regex(cells, r"^\s*(\d|\w+\W+\d)"))
    reader = TimeReader(sheet.names[found["timestamp"]], sheet.locate, options)
    try:
        steps = np.diff(reader.read(cells).instants)
        if "time" in found and not steps.any():
            clocks = [cell.zfill(12) for cell in roles.first_cells(sheet, found["time"])]
            return clocks[0] > clocks[-1]
    except DataError:  # said properly, with its row, when the whole column is read
        return False
    return bool(np.sign(steps).sum() < 0)


def _check_rivals(sheet: Sheet, match: Match, column: Callable[[int], Column]) -> None:
    for role in ("timestamp", *PRICES):
        for rival in match.rivals[role]:
            best = match.candidates[role][0]
            if not arrow(column(best)).equals(arrow(column(rival))):
                raise DataError(
                    f"columns {best} ({sheet.names[best]!r}) and {rival} ({sheet.names[rival]!r}) could both be the "
                    f"{role}: give its position in `columns`"
                )


def _symbols(
    cells: pa.ChunkedArray, name: str, locate: Callable[[int], str]
) -> tuple[list[str], np.ndarray] | tuple[None, None]:
    encoded = cells.dictionary_encode("encode").combine_chunks()
    written = [unicodedata.normalize("NFKC", cell_text(cell)).strip(' \t"') for cell in encoded.dictionary.to_pylist()]
    symbols, codes = list(dict.fromkeys(written)), encoded.indices.to_numpy()
    if symbols == [""]:
        return None, None
    if "" in symbols:
        raise DataError(f"{locate((codes == written.index('')).argmax())}, column {name!r}: the symbol is missing")
    if len(symbols) < len(written):  # the same but for padding or the width of its letters
        positions = {symbol: i for i, symbol in enumerate(symbols)}
        codes = np.array([positions[symbol] for symbol in written])[codes]
    return symbols, codes


def _stacked(sheet: Sheet) -> Sheet:
    """Symbols that stand side by side, one under another."""
    owners = list(sheet.symbols or ())
    symbols = [symbol for symbol in dict.fromkeys(owners) if symbol]
    names = list(dict.fromkeys(sheet.names))
    positions = {pair: i for i, pair in enumerate(zip(owners, sheet.names, strict=True))}
    length = len(sheet.column(0))

    def column(i: int) -> Column:
        if i == len(names):
            return pa.chunked_array([pa.repeat(symbol, length) for symbol in symbols])
        places = [positions.get((symbol, names[i]), positions.get(("", names[i]))) for symbol in symbols]
        parts = [pa.chunked_array([pa.nulls(length)]) if at is None else arrow(sheet.column(at)) for at in places]
        kinds = {part.type for part in parts} - {pa.null()}
        kind = kinds.pop() if len(kinds) == 1 else pa.string() if any(map(is_text, parts)) else pa.float64()
        return pa.chunked_array([chunk for part in parts for chunk in part.cast(kind, safe=False).chunks], kind)

    def locate(row: int) -> str:
        return sheet.locate(row % length)

    return Sheet([*names, "symbol"], column, locate, True, None, sheet.decimal, sheet.usual_decimal, sheet.skipped)
