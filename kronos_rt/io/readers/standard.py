"""The short path for a sheet whose columns have the standard names and real types. Nothing is guessed here."""

from kronos_rt.data.series import COLUMNS, PRICES
from kronos_rt.io.readers.numbers import to_floats
from kronos_rt.io.readers.sheet import (
    BarColumns,
    Sheet,
    for_columns,
    has_volume,
    holds_numbers,
    holds_times,
    rows_to_convert,
)

_NUMBERS = (*COLUMNS, "adj_close", "pre_close")
_STANDARD = frozenset({"symbol", "timestamp", *_NUMBERS})
_REQUIRED = frozenset({"timestamp", *PRICES})


def standard_columns(sheet: Sheet) -> BarColumns | None:
    """Return the columns of `sheet` by their names alone, or None if it is not in the standard form.

    The standard form is the one that `read_bars` returns: its names in any order, each once, with a date or timestamp
    type for the time and number types for the rest. The time may also be a frame's index.
    """
    positions = {name: i for i, name in enumerate(sheet.names)}
    if sheet.symbols or len(positions) < len(sheet.names):
        return None
    if "" in positions:
        # An index with no name holds the times, unless a column does.
        positions.setdefault("timestamp", positions.pop(""))
    if not _REQUIRED <= positions.keys() <= _STANDARD:
        return None

    times = sheet.column(positions["timestamp"])
    if not len(times) or not holds_times(times):
        return None
    numbers = {name: sheet.column(positions[name]) for name in _NUMBERS if name in positions}
    if not all(map(holds_numbers, numbers.values())):
        return None
    values = for_columns(to_floats, numbers, rows_to_convert(numbers["close"]))
    return BarColumns(
        numbers=values,
        timestamp=times,
        time=None,
        symbol=sheet.column(positions["symbol"]) if "symbol" in positions else None,
        names={role: sheet.names[i] for role, i in positions.items()},
        notes=[] if has_volume(values) else ["found no volume"],
    )
