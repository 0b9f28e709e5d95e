"""Parsed rows, checked and put in order: by symbol, then by time."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from kronos_rt.data.clock import HOUR, format_instant, zone_info
from kronos_rt.data.series import COLUMNS, PRICES, Series
from kronos_rt.errors import DataError
from kronos_rt.io.readers.parsing import Rows
from kronos_rt.io.readers.sheet import for_columns


class Fault(NamedTuple):
    """A symbol's earliest row that can't be used. It need not stop the other symbols."""

    instant: int
    rows: tuple[int, ...]
    problem: str  # with a {} for the place of each row, which can be slow to find


@dataclass
class Table:
    """Bars, sorted and unique."""

    symbols: list[str] | None
    bounds: np.ndarray  # symbol i has rows bounds[i]:bounds[i + 1]
    instants: np.ndarray
    zone: str | None
    numbers: dict[str, np.ndarray]
    faults: dict[int, Fault]  # by symbol
    dropped: int  # rows without prices
    source: Rows

    def explain(self, fault: Fault) -> str:
        return fault.problem.format(*map(self.source.locate, fault.rows))

    def series(self) -> list[Series]:
        unknown = np.broadcast_to(np.nan, self.instants.shape)
        columns = [self.numbers.get(name, unknown) for name in COLUMNS]
        whole = Series(None, self.instants, columns, self.zone, *map(self.numbers.get, ("adj_close", "pre_close")))
        if self.symbols is None:
            return [whole]
        bounds = pairwise(self.bounds.tolist())
        return [whole.cut(*rows)._replace(symbol=symbol) for symbol, rows in zip(self.symbols, bounds, strict=True)]

    def to_frame(self) -> pd.DataFrame:
        columns = {"timestamp": timestamps(self.instants, self.zone)}
        columns |= {name: _owned(array) for name, array in self.numbers.items()}
        if self.symbols is not None:
            codes = np.repeat(np.arange(len(self.symbols), dtype=np.int32), np.diff(self.bounds))
            columns = {"symbol": labels(self.symbols, codes), **columns}
        return pd.DataFrame(columns, copy=False)


def labels(texts: Sequence[str | None], codes: np.ndarray) -> pd.api.extensions.ExtensionArray:
    """A column of text, from its distinct values and each row's position among them."""
    return pa.array(texts, pa.large_string()).take(codes).to_pandas().array


def timestamps(instants: np.ndarray, zone: str | None) -> pd.DatetimeIndex:
    """Instants as pandas holds them."""
    kind = "M8[ns]" if zone is None else pd.DatetimeTZDtype("ns", zone_info(zone))
    return pd.DatetimeIndex(_owned(instants), dtype=kind, copy=False)


def _owned(array: np.ndarray) -> np.ndarray:
    """A view of the caller's frame or of Arrow's memory is copied: a new frame must be free to change."""
    return array if array.flags.writeable and array.flags.owndata else array.copy()


def build_table(rows: Rows, drop_partial: bool) -> Table:
    """Sort rows and collapse identical ones. One that lacks only some prices is dropped, or else is a fault."""
    instants, numbers = rows.instants, rows.numbers
    codes = rows.codes if rows.symbols and len(rows.symbols) > 1 else None
    faults: dict[int, Fault] = {}
    order: np.ndarray | None = None  # the rows that stay, if not all in the source's order
    dropped = rows.dropped

    def note(culprits: np.ndarray, problem: str, others: np.ndarray | None = None) -> None:
        earliest = np.argsort(instants[culprits], kind="stable")
        owners = np.zeros(len(culprits), int) if codes is None else codes[culprits[earliest]]
        for owner, at in zip(*np.unique(owners, return_index=True), strict=True):
            row = int(culprits[earliest[at]])
            if owner not in faults or instants[row] < faults[owner].instant:
                places = (row,) if others is None else (int(others[earliest[at]]), row)
                when = format_instant(instants[row], rows.zone)
                faults[int(owner)] = Fault(int(instants[row]), places, problem.replace("{when}", when))

    unusable = None
    for role, values in numbers.items():
        if (role in PRICES and rows.finite) or not (role in PRICES or np.isinf(values).any()):
            continue
        place = "{}, column " + repr(rows.names.get(role, role)).replace("{", "{{").replace("}", "}}")
        wrong = np.isinf(values)
        note(np.flatnonzero(wrong), place + ": the value is infinite")
        if role in PRICES:
            if not drop_partial:
                note(np.flatnonzero(np.isnan(values)), place + ": the price is NaN; read_bars(frame) drops such rows")
            wrong |= np.isnan(values)
        unusable = wrong if unusable is None else unusable | wrong
    if unusable is not None and unusable.any():
        order = np.flatnonzero(~unusable)
        dropped += len(instants) - len(order)

    def kept(array: np.ndarray) -> np.ndarray:
        return array if order is None else array[order]

    if not _is_increasing(kept(instants), None if codes is None else kept(codes)):
        sorting = _sorting(kept(instants), None if codes is None else kept(codes))
        order = sorting if order is None else order[sorting]
        times = instants[order]
        twins = np.flatnonzero(times[1:] == times[:-1])
        if codes is not None:
            twins = twins[codes[order[twins]] == codes[order[twins + 1]]]
        first, second = order[twins], order[twins + 1]
        differ = np.zeros(len(twins), bool)
        for values in numbers.values():
            differ |= (values[first] != values[second]) & ~(np.isnan(values[first]) & np.isnan(values[second]))
        if differ.any():
            note(second[differ], "{} and {} are different bars at {when}" + _hint(rows, first[differ]), first[differ])
        order = np.delete(order, twins + 1) if len(twins) else order

    table = for_columns(kept, numbers, 0 if order is None else len(order))
    if np.count_nonzero(table["high"][-200:] < table["low"][-200:]) > 0.8 * len(table["low"][-200:]):
        raise DataError(f"{rows.names['high']!r} is below {rows.names['low']!r}: name the right columns in `columns`")
    count = len(table["close"])
    if not count and not faults:
        raise DataError("there are no bars: no row has all four prices")
    numbering = np.arange(len(rows.symbols or ()) + 1, dtype=np.int32)
    bounds = np.array([0, count]) if codes is None else kept(codes).searchsorted(numbering)
    return Table(rows.symbols, bounds, kept(instants), rows.zone, table, faults, dropped, rows)


def _is_increasing(instants: np.ndarray, codes: np.ndarray | None) -> bool:
    later = instants[1:] > instants[:-1]
    if codes is None:
        return bool(later.all())
    return bool((codes[1:] >= codes[:-1]).all() and (later | (codes[1:] != codes[:-1])).all())


def _sorting(instants: np.ndarray, codes: np.ndarray | None) -> np.ndarray:
    """The stable order by symbol and time. Stable sorts take sorted or reversed runs, and short codes, in one pass."""
    if codes is None:
        return np.argsort(instants, kind="stable")
    codes = codes.astype(np.min_scalar_type(codes.max()))
    if (instants[1:] >= instants[:-1]).all():
        return np.argsort(codes, kind="stable")
    order = np.argsort(instants, kind="stable")
    return order[np.argsort(codes[order], kind="stable")]


def _hint(rows: Rows, twins: np.ndarray) -> str:
    """The likely cause of conflicting bars."""
    if len(twins) > 0.3 * len(rows.instants):
        return "; if another column holds the symbol or the time of day, name it in `columns`"
    if rows.zone is None and rows.instants[twins[0]] // HOUR % 24 in (1, 2, 3):
        return "; if the clocks went back then, set `timezone` to the data's zone"
    return ""
