"""Parsed rows, checked and put in order: by symbol, then by time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from kronos_rt.data.clock import HOUR, format_instant, zone_info
from kronos_rt.data.messages import plural
from kronos_rt.data.series import COLUMNS, PRICES, Series
from kronos_rt.errors import DataError
from kronos_rt.io.readers.nights import describe_redating, redate_by_order, redate_by_prices
from kronos_rt.io.readers.parsing import Rows
from kronos_rt.io.readers.sheet import for_columns


class Fault(NamedTuple):
    """A symbol's earliest row that can't be used. Other symbols are not affected by it.

    Attributes:
        instant: the row's time.
        rows: the row, after the one that it conflicts with if there is one.
        problem: the message, with a {} for the location of each row. Finding a file's line is slow, so that waits
            until `Table.explain` is called.
    """

    instant: int
    rows: tuple[int, ...]
    problem: str


@dataclass
class Table:
    """Bars, sorted by symbol and time, with no duplicates.

    Attributes:
        symbols: the symbols in order of first appearance, or None if the source names none.
        bounds: symbol i has the rows `bounds[i]:bounds[i + 1]`.
        instants: each row's time, as in `Series`.
        zone: the time zone, if there is one.
        numbers: float64 columns, by role.
        faults: the fault of each symbol that has one, by the symbol's position.
        dropped: the number of rows left out for lack of usable prices.
        locate: returns where the user can find one of a fault's rows.
        notes: what the user should know about the reading: each guess, a missing volume, and rows that were dropped.
    """

    symbols: list[str] | None
    bounds: np.ndarray
    instants: np.ndarray
    zone: str | None
    numbers: dict[str, np.ndarray]
    faults: dict[int, Fault]
    dropped: int
    locate: Callable[[int], str]
    notes: list[str]

    def explain(self, fault: Fault) -> str:
        """Return the message of `fault`, with its lines or rows."""
        return fault.problem.format(*map(self.locate, fault.rows))

    def series(self) -> list[Series]:
        """Return a view of each symbol's bars, in the order of `symbols`. One may be empty."""
        unknown = np.broadcast_to(np.nan, self.instants.shape)
        whole = Series(
            symbol=None,
            instants=self.instants,
            columns=[self.numbers.get(name, unknown) for name in COLUMNS],
            zone=self.zone,
            adj_close=self.numbers.get("adj_close"),
            pre_close=self.numbers.get("pre_close"),
        )
        if self.symbols is None:
            return [whole]
        bounds = pairwise(self.bounds.tolist())
        return [whole.cut(*rows)._replace(symbol=symbol) for symbol, rows in zip(self.symbols, bounds, strict=True)]

    def to_frame(self) -> pd.DataFrame:
        """Return the frame that `read_bars` describes. It shares no memory with the source."""
        columns = {"timestamp": timestamps(self.instants, self.zone)}
        columns |= {name: _owned(array) for name, array in self.numbers.items()}
        if self.symbols is not None:
            codes = np.repeat(np.arange(len(self.symbols), dtype=np.int32), np.diff(self.bounds))
            columns = {"symbol": labels(self.symbols, codes), **columns}
        return pd.DataFrame(columns, copy=False)


def labels(texts: Sequence[str | None], codes: np.ndarray) -> pd.api.extensions.ExtensionArray:
    """Return a pandas column of text, given its distinct `texts` and each row's position among them in `codes`."""
    return pa.array(texts, pa.large_string()).take(codes).to_pandas().array


def timestamps(instants: np.ndarray, zone: str | None) -> pd.DatetimeIndex:
    """Return `instants` as pandas timestamps in `zone`."""
    dtype = "M8[ns]" if zone is None else pd.DatetimeTZDtype("ns", zone_info(zone))
    return pd.DatetimeIndex(_owned(instants), dtype=dtype, copy=False)


def _owned(array: np.ndarray) -> np.ndarray:
    """Copy a view of the caller's frame or of Arrow's memory, so that the new frame is safe to change."""
    return array if array.flags.writeable and array.flags.owndata else array.copy()


def build_table(rows: Rows, drop_partial: bool) -> Table:
    """Sort rows by their true times, collapse the copies of a bar, and record each symbol's earliest fault.

    Args:
        rows: the parsed rows.
        drop_partial: whether a row that lacks only some prices is just dropped. If not, it is also a fault.

    Raises:
        DataError: if no row has all four prices, or the highs and lows are swapped.
    """
    codes = rows.codes if rows.symbols and len(rows.symbols) > 1 else None
    faults: dict[int, Fault] = {}
    notes = list(rows.notes)
    in_order = _is_increasing(rows.instants, codes)
    if not in_order and (redated := redate_by_order(rows.instants, rows.zone, codes)) is not None:
        notes.append(describe_redating(rows.instants, redated, rows.zone))
        rows = rows._replace(instants=redated)
    # `order` lists the rows that stay. None stands for all of them as they are, which saves copying every column.
    order = _usable_rows(rows, drop_partial, faults)
    dropped = rows.dropped if order is None else rows.dropped + len(rows.instants) - len(order)

    def kept(array: np.ndarray) -> np.ndarray:
        return array if order is None else array[order]

    if not in_order and (order is None or len(order)):
        sorting = _sorting(kept(rows.instants), None if codes is None else kept(codes))
        order = _without_duplicates(rows, sorting if order is None else order[sorting], faults, notes)

    numbers = for_columns(kept, rows.numbers, 0 if order is None else len(order))
    highs, lows = numbers["high"][-200:], numbers["low"][-200:]
    if np.count_nonzero(highs < lows) > 0.8 * len(lows):
        raise DataError(f"{rows.names['high']!r} is below {rows.names['low']!r}: name the right columns in `columns`")
    count = len(numbers["close"])
    if not count and not faults:
        raise DataError("there are no bars: no row has all four prices")
    if codes is None:
        bounds = np.array([0, count])
    else:
        bounds = kept(codes).searchsorted(np.arange(len(rows.symbols or ()) + 1, dtype=np.int32))
    instants = kept(rows.instants)
    if (redated := redate_by_prices(instants, rows.zone, bounds, numbers["open"], numbers["close"])) is not None:
        notes.append(describe_redating(instants, redated, rows.zone))
        sorting = _sorting(redated, None if codes is None else kept(codes))
        instants, numbers = redated[sorting], {role: values[sorting] for role, values in numbers.items()}
    if dropped:
        notes.append(f"dropped {plural(dropped, 'row')} without prices")
    return Table(
        symbols=rows.symbols,
        bounds=bounds,
        instants=instants,
        zone=rows.zone,
        numbers=numbers,
        faults=faults,
        dropped=dropped,
        locate=rows.locate,
        notes=notes,
    )


def _record_faults(
    faults: dict[int, Fault], rows: Rows, bad: np.ndarray, problem: str, conflicts: np.ndarray | None = None
) -> None:
    """Record each symbol's earliest bad row in `faults`, unless the symbol has an earlier fault.

    Args:
        faults: the faults so far.
        rows: all rows.
        bad: the positions of the bad rows.
        problem: the message for `Fault`, in which {when} stands for the row's time.
        conflicts: the row that each bad row conflicts with, if that is the problem.
    """
    by_time = np.argsort(rows.instants[bad], kind="stable")
    codes = np.zeros(len(bad), int) if rows.codes is None else rows.codes[bad[by_time]]
    symbols, first_seen = np.unique(codes, return_index=True)
    for symbol, earliest in zip(symbols.tolist(), by_time[first_seen], strict=True):
        row = int(bad[earliest])
        instant = int(rows.instants[row])
        if symbol not in faults or instant < faults[symbol].instant:
            involved = (row,) if conflicts is None else (int(conflicts[earliest]), row)
            faults[symbol] = Fault(instant, involved, problem.replace("{when}", format_instant(instant, rows.zone)))


def _usable_rows(rows: Rows, drop_partial: bool, faults: dict[int, Fault]) -> np.ndarray | None:
    """Return the rows with no infinity and no missing price, or None if all are so. The others go into `faults`."""
    unusable = None
    for role, values in rows.numbers.items():
        is_price = role in PRICES
        if is_price and rows.all_finite:
            continue
        wrong = np.isinf(values)
        if not is_price and not wrong.any():
            continue
        # The message goes through `str.format` later, so braces in the column's name are doubled.
        where = "{}, column " + repr(rows.names.get(role, role)).replace("{", "{{").replace("}", "}}")
        _record_faults(faults, rows, np.flatnonzero(wrong), where + ": the value is infinite")
        if is_price:
            missing = np.isnan(values)
            if not drop_partial:
                problem = where + ": the price is NaN; read_bars(frame) drops such rows"
                _record_faults(faults, rows, np.flatnonzero(missing), problem)
            wrong |= missing
        unusable = wrong if unusable is None else unusable | wrong
    return np.flatnonzero(~unusable) if unusable is not None and unusable.any() else None


def _without_duplicates(rows: Rows, order: np.ndarray, faults: dict[int, Fault], notes: list[str]) -> np.ndarray:
    """Keep one of the sorted rows `order` for each symbol and instant.

    A row that updates another replaces it, which goes into `notes`. Rows that differ otherwise go into `faults`.
    """
    instants = rows.instants[order]
    repeats = np.flatnonzero(instants[1:] == instants[:-1])
    if rows.codes is not None:
        repeats = repeats[rows.codes[order[repeats]] == rows.codes[order[repeats + 1]]]
    if not len(repeats):
        return order
    first, second = order[repeats], order[repeats + 1]
    newest_first = np.sign(np.diff(rows.instants)).sum() < 0
    older, newer = (second, first) if newest_first else (first, second)
    differ, updated = _compare({role: (values[older], values[newer]) for role, values in rows.numbers.items()})
    conflict = differ & ~updated
    if conflict.any():
        problem = "{} and {} are different bars at {when}" + _conflict_hint(rows, first[conflict])
        _record_faults(faults, rows, second[conflict], problem, conflicts=first[conflict])
    if updated.any():
        when = format_instant(rows.instants[newer[updated][-1]], rows.zone)
        notes.append(f"replaced {plural(int(updated.sum()), 'row')} by a later copy of the bar, as at {when}")
    return np.delete(order, repeats + 1 if newest_first else repeats)


def _compare(pairs: dict[str, tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """Return which pairs of rows differ, and in which the newer is an update. `pairs` has both values, by role.

    An update corrects only what was traded, or it is the same bar after more trades: the open is the same, the range
    is no narrower, and the volume is larger.
    """
    changed = {role: (old != new) & ~(np.isnan(old) & np.isnan(new)) for role, (old, new) in pairs.items()}
    differ = np.logical_or.reduce(list(changed.values()))
    repriced = np.logical_or.reduce([mask for role, mask in changed.items() if role not in ("volume", "amount")])
    updated = differ & ~repriced
    if "volume" in pairs:
        narrower = np.greater(*pairs["high"]) | np.less(*pairs["low"])
        updated |= ~changed["open"] & ~narrower & np.less(*pairs["volume"])
    return differ, updated


def _is_increasing(instants: np.ndarray, codes: np.ndarray | None) -> bool:
    """Return whether rows are already sorted by symbol and time, with no duplicates."""
    later = instants[1:] > instants[:-1]
    if codes is None:
        return bool(later.all())
    return bool((codes[1:] >= codes[:-1]).all() and (later | (codes[1:] != codes[:-1])).all())


def _sorting(instants: np.ndarray, codes: np.ndarray | None) -> np.ndarray:
    """Return the stable order by symbol and time.

    NumPy's stable sort takes linear time on sorted or reversed runs, and on integers of up to 16 bits. That is why
    the codes are narrowed, and the two keys are sorted one after the other.
    """
    if codes is None:
        return np.argsort(instants, kind="stable")
    codes = codes.astype(np.min_scalar_type(codes.max()))
    if (instants[1:] >= instants[:-1]).all():
        return np.argsort(codes, kind="stable")
    order = np.argsort(instants, kind="stable")
    return order[np.argsort(codes[order], kind="stable")]


def _conflict_hint(rows: Rows, conflicting: np.ndarray) -> str:
    """Return the likely cause of conflicting rows as the end of a message, or else the general remedy."""
    if len(conflicting) > 0.3 * len(rows.instants):
        return "; if another column holds the symbol or the time of day, name it in `columns`"
    if rows.zone is None and rows.instants[conflicting[0]] // HOUR % 24 in (1, 2, 3):
        return "; if the clocks went back then, set `timezone` to the data's zone"
    return "; remove the wrong one"
