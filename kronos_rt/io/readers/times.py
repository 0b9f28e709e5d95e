"""A column of timestamps in any form, as instants and a zone."""

import re
from collections.abc import Callable
from contextlib import suppress
from operator import call
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from kronos_rt.data.clock import DAY, HOUR, MINUTE, SECOND, from_wall, to_wall
from kronos_rt.errors import DataError
from kronos_rt.io.readers.dates import COMPACT, DATE_AND_CLOCK, ORDERS, from_era, is_timestamp, read_clock, read_date
from kronos_rt.io.readers.sheet import Column, ReadOptions, for_columns, holds_numbers, is_text, to_arrow, to_numpy
from kronos_rt.io.readers.zones import find_zone, second_occurrences

_UNITS = {"s": SECOND, "ms": 10**6, "us": 1000, "ns": 1}
# An epoch below the first bound is in seconds, below the second in milliseconds, and so on. Each unit then has a
# range of its own for all years from 1973 on.
_EPOCH_BOUNDS = np.array([10**11, 10**14, 10**17])
_EPOCH_UNITS = np.array(list(_UNITS.values()))
_LIMIT = 9_200_000_000 * SECOND  # int64 nanoseconds reach from 1678 to 2261.
_YEAR = 365 * DAY


class Times(NamedTuple):
    """Parsed timestamps.

    Attributes:
        instants: int64 nanoseconds since 1970. They are UTC if there is a zone, or else the wall clock.
        zone: an IANA name or a fixed offset, if the timestamps have one.
    """

    instants: np.ndarray
    zone: str | None


class TimeReader(NamedTuple):
    """Reads one column of times. Its errors name the column and the row.

    Attributes:
        name: the column's name.
        locate: returns where the user can find a row.
        options: the user's options, of which `dayfirst` and `timezone` are used.
        note: is called with each guess that the reader makes.
    """

    name: str
    locate: Callable[[int], str]
    options: ReadOptions
    note: Callable[[str], None] = lambda _: None

    def read(self, column: Column) -> Times:
        """Return the times in `column`. A date or timestamp type is taken as it is; text and numbers are parsed.

        Raises:
            DataError: if a timestamp is missing, unreadable, ambiguous or out of range.
        """
        if isinstance(column, np.ndarray) and column.dtype.kind == "M":
            unit, _ = np.datetime_data(column.dtype)
            return Times(self._to_nanoseconds(column.view(np.int64), _UNITS[unit]), None)
        column = to_arrow(column)
        if column.null_count:
            raise self._error(pc.index(column.is_null(), True).as_py(), "the timestamp is missing")
        if pa.types.is_date(column.type):
            column = column.cast(pa.timestamp("ms"))
        if pa.types.is_timestamp(column.type):
            ticks = to_numpy(column.cast(pa.int64()))
            # On Windows, pyarrow names a dateutil zone by the whole path of its file.
            zone = column.type.tz and column.type.tz.replace("\\", "/").rpartition("zoneinfo/")[2]
            return Times(self._to_nanoseconds(ticks, _UNITS[column.type.unit]), zone)
        if is_text(column):
            return self._from_text(column)
        if holds_numbers(column):
            return self._from_numbers(to_numpy(column))
        raise DataError(f"column {self.name!r} holds {column.type}, not timestamps")

    def with_clock(self, dates: Times, column: Column) -> Times:
        """Add a column of times of day to dates.

        Args:
            dates: the dates, from another column. If they have times of day already, they are returned as they are.
            column: the times of day. If it holds whole timestamps, they are returned in place of the dates.

        Raises:
            DataError: if a time can't be read.
        """
        midnights = to_wall(dates.instants, dates.zone)
        if (midnights % DAY).any():
            return dates
        cells = to_arrow(column)
        if cells.null_count == len(cells):
            return dates
        if pa.types.is_duration(cells.type):
            walls = midnights + cells.cast(pa.duration("ns")).cast(pa.int64()).to_numpy()
        else:
            texts, codes = _distinct(pc.fill_null(cells.cast(pa.string()), ""))
            if _is_whole_timestamp(texts[0]):
                return self.read(column)
            if all(text.isdigit() for text in texts):
                texts = _with_colons(texts)
            times = self._add_clocks(midnights, texts, codes)
            if times.zone:
                return times
            walls = times.instants
        instants, _, _ = from_wall(walls, dates.zone)
        return Times(instants, dates.zone)

    def localise(self, walls: np.ndarray, zone: str, symbols: np.ndarray | None = None) -> np.ndarray:
        """Return wall times as instants. In the hour that clocks repeat, the rows' order tells the two passes apart.

        Args:
            walls: the wall times, in the source's order.
            zone: the clock that they are on.
            symbols: each row's symbol as a number, if there are symbols.

        Raises:
            DataError: if the zone's clock skips one of the times.
        """
        instants, later, exists = from_wall(walls, zone)
        # Some zones skip midnight, which is still a valid label for a daily bar.
        skipped = ~exists & (walls % DAY > 0)
        if skipped.any():
            raise self._error(skipped.argmax(), f"clocks in {zone} skip this time, so the data is on another clock")
        ambiguous = np.flatnonzero(instants != later)
        if len(ambiguous):
            rows = second_occurrences(walls, ambiguous, symbols)
            instants[rows] = later[rows]
        return instants

    def _error(self, row: int | np.integer, problem: str) -> DataError:
        return DataError(f"{self.locate(int(row))}, column {self.name!r}: {problem}")

    def _to_nanoseconds(self, ticks: np.ndarray, unit: int) -> np.ndarray:
        """Return times that count `unit` nanoseconds each as int64 nanoseconds, after checking their range."""
        limit = _LIMIT // unit
        if not -limit < ticks.min() <= ticks.max() < limit:
            row = np.flatnonzero(~((ticks > -limit) & (ticks < limit)))[0]
            if ticks[row] == np.iinfo(np.int64).min:  # This is NumPy's NaT.
                raise self._error(row, "the timestamp is missing")
            raise self._error(row, "the timestamp is outside the years 1678 to 2261")
        if ticks.dtype.kind == "f":
            # A float holds an epoch to about a microsecond, so the fraction is rounded to that.
            whole = np.floor(ticks)
            return whole.astype(np.int64) * unit + np.round((ticks - whole) * unit, -3).astype(np.int64)
        return ticks if unit == 1 else ticks * unit

    def _from_numbers(self, numbers: np.ndarray) -> Times:
        """Read a spreadsheet's day numbers, digits such as 20240102, or epochs. Their size tells which they are."""
        numbers = numbers.astype(np.float64 if numbers.dtype.kind == "f" else np.int64, copy=False)
        low, high = numbers.min(), numbers.max()
        if low >= 10_000 and high < 80_000:  # As a spreadsheet's days, these are the years 1927 to 2119.
            times = pd.to_datetime(numbers, unit="D", origin="1899-12-30").round("s")
            self.note(f"read {numbers[0]:g} as a spreadsheet's day number, {times[0].date()}")
            return Times(times.to_numpy("M8[ns]").view(np.int64), None)
        typical = np.median(numbers[:99])
        for digits in (8, 10, 12, 14, 17):  # These end at the day, hour, minute, second and millisecond.
            if 1900 * 10 ** (digits - 4) <= typical < 2100 * 10 ** (digits - 4):
                try:
                    return Times(self._from_digits(numbers.astype(np.int64), digits), None)
                except DataError:
                    if digits not in (10, 12):  # Numbers of these two lengths may be epochs instead.
                        raise
        return Times(self._from_epochs(numbers, low, high), "UTC")

    def _from_epochs(self, numbers: np.ndarray, low: float, high: float) -> np.ndarray:
        """Read epochs in s, ms, µs or ns. `low` and `high` are the least and the greatest of them."""
        largest = max(abs(low), abs(high))
        if largest < 10**8:
            raise self._error(0, f"{numbers[0]} is not a date or an epoch; name the time column in `columns`")
        low_unit, unit = _EPOCH_UNITS[_EPOCH_BOUNDS.searchsorted([low, largest], "right")]

        # A file may change its unit midway. That is believed if the least number then falls in 1989 to 2096.
        if low_unit != unit and numbers.dtype.kind != "f" and 6e17 < float(low) * low_unit < 4e18:
            units = _EPOCH_UNITS[_EPOCH_BOUNDS.searchsorted(numbers, "right")]
            self._to_nanoseconds(numbers * units.astype(np.float64), 1)  # Check the range in floats, which can't wrap.
            return numbers * units

        instants = self._to_nanoseconds(numbers, int(unit))
        # A zero or a truncated epoch falls in 1970. A real history from then has bars in the next 20 years too.
        if low * float(unit) < _YEAR:
            years = np.abs(instants) // _YEAR
            if (years == 0).any() and years.max() > 20 and not ((years > 0) & (years < 20)).any():
                raise self._error(years.argmin(), f"{numbers[years.argmin()]} is not an epoch like the others")
        return instants

    def _from_digits(self, numbers: np.ndarray, digits: int) -> np.ndarray:
        """Read numbers whose digits are the first `digits` of YYYYMMDDhhmmssfff."""
        dates, clocks = np.divmod(numbers, 10 ** (digits - 8))
        hours, rest = np.divmod(clocks * 10 ** (17 - digits), 10**7)
        minutes, milliseconds = np.divmod(rest, 10**5)
        wrong = (hours > 23) | (minutes > 59) | (milliseconds >= 60_000)
        if wrong.any():
            raise self._error(wrong.argmax(), f"{numbers[wrong.argmax()]} is not a timestamp")
        days = self._days(*_distinct(to_arrow(dates)))
        return days * DAY + hours * HOUR + minutes * MINUTE + milliseconds * _UNITS["ms"]

    def _from_text(self, column: pa.ChunkedArray) -> Times:
        """Read text. Arrow parses ISO 8601 and numbers; only other forms reach the parsers of `dates`."""
        if "-" in column[0].as_py():
            with suppress(pa.ArrowInvalid):
                return self._from_iso(column)
        cells = pc.utf8_trim_whitespace(column)
        for number_type in (pa.int64(), pa.float64()):
            with suppress(pa.ArrowInvalid):
                return self._from_numbers(to_numpy(cells.cast(number_type)))
        first = cells[0].as_py()
        if first.isdigit() and len(first) > 8:  # The column starts with an epoch, so a later cell must be wrong.
            row = max(pc.index(pc.utf8_is_digit(cells), False).as_py(), 0)
            raise self._error(row, f"{cells[row].as_py()[:40]!r} is not a timestamp")
        if ":" not in first[:16]:
            cells = pc.replace_substring_regex(cells, COMPACT, r"\1 \2:\3:\4\5")
        dates, clocks = _split_dates_and_clocks(cells)
        midnights = self._days(*_distinct(dates)) * DAY
        return self._add_clocks(midnights, *_distinct(clocks))

    def _from_iso(self, column: pa.ChunkedArray) -> Times:
        """Read strict ISO 8601 with Arrow, which raises ArrowInvalid for anything else."""
        first_offset = re.search(r"(Z|[+-]\d\d:\d\d)$", column[0].as_py())
        if not first_offset:
            return Times(_cast_iso(column, None), None)
        # Arrow converts to UTC and forgets the offsets, so they are read beside it.
        passes = {
            "instants": lambda: _cast_iso(column, "UTC"),
            "offsets": lambda: _iso_offsets(column, len(first_offset[0])),
        }
        results = for_columns(call, passes, len(column))
        return self._with_zone(results["instants"], results["offsets"])

    def _days(self, texts: list[str], codes: np.ndarray) -> np.ndarray:
        """Return each row's date as days since 1970. The whole column decides the order of day, month and year."""
        readings = [read_date(text) for text in texts]
        if not all(readings) and (found := from_era(texts)):
            era, common = found
            self.note(f"read {texts[0]!r} as {common[0]}, with years of the {era} era")
            return self._days(common, codes)
        dayfirst = self.options.dayfirst
        orders = ORDERS
        if dayfirst is not None:
            orders = ("dmy",) if dayfirst else ("mdy", "ymd")
        fits = [
            np.array([reading[order] for reading in readings])
            for order in orders
            if all(order in reading for reading in readings)
        ]
        if not fits:
            likeliest = max(orders, key=lambda order: sum(order in reading for reading in readings))
            wrong = next(i for i, reading in enumerate(readings) if likeliest not in reading)
            in_order = f" in {'/'.join(likeliest)} order" if readings[wrong] else ""
            raise self._error(_first_row(codes, wrong), f"{texts[wrong][:40]!r} is not a date{in_order}")

        # With two-digit years, taking the day for the year scatters the dates over decades.
        shortest_span = min(np.ptp(days) for days in fits)
        best, *others = (days for days in fits if np.ptp(days) < shortest_span + 365)
        if dayfirst is None:
            for other in others:
                if (other != best).any():
                    unclear = (other != best).argmax()
                    problem = f"can't tell whether {texts[unclear]!r} has the day or the month first: set `dayfirst`"
                    raise self._error(_first_row(codes, unclear), problem)
        if not re.search(r"\d{4}", texts[0]):
            self.note(f"read {texts[0]!r} as {np.datetime64(int(best[0]), 'D')}")
        return best[codes]

    def _add_clocks(self, midnights: np.ndarray, texts: list[str], codes: np.ndarray) -> Times:
        """Add written times of day, and any zones that they name, to each row's midnight."""
        clocks = []
        for i, text in enumerate(texts):
            clock = read_clock(text)
            if clock is None:
                raise self._error(_first_row(codes, i), f"{text[:40]!r} is not a time of day")
            clocks.append(clock)
        times, zones = zip(*clocks, strict=True)
        walls = midnights + np.array(times, np.int64)[codes]

        # Among plain dates, a download may stamp the bar that is still forming with the time of its last trade.
        is_zoned = np.array([zone is not None for zone in zones])
        if is_zoned.any() and [text for text, zone in zip(texts, zones, strict=True) if zone is None] == [""]:
            stamped = is_zoned[codes]
            if stamped.mean() <= 0.5:
                self.note(f"ignored the time {texts[is_zoned.argmax()]!r}, since most rows have only a date")
                return Times(midnights, None)

        # All rows must have no zone, or an offset each, or the same named zone.
        first_zone = zones[0]
        for i, zone in enumerate(zones):
            if type(zone) is not type(first_zone) or (isinstance(zone, str) and zone != first_zone):
                problem = f"this row has {_describe_zone(zone)}, but the first has {_describe_zone(first_zone)}"
                raise self._error(_first_row(codes, i), f"{problem}: write all times in the same way")
        if first_zone is None:
            return Times(walls, None)
        if isinstance(first_zone, str):
            return Times(self.localise(walls, first_zone), first_zone)
        offsets = np.array(zones, np.int64)[codes]
        return self._with_zone(walls - offsets, offsets)

    def _with_zone(self, instants: np.ndarray, offsets: np.ndarray) -> Times:
        """Pair instants with the user's zone, or else with one that has the offsets that they were written with."""
        zone = self.options.timezone or find_zone(instants, offsets)
        if zone is None:
            row = (offsets != offsets[0]).argmax()
            raise self._error(row, "the offsets from UTC fit no single zone: set `timezone` to the clock to use")
        if not self.options.timezone and offsets.min() < offsets.max():
            self.note(f"took the changing offsets from UTC for the zone {zone} (`timezone` sets another)")
        return Times(instants, str(zone))


def _describe_zone(zone: int | str | None) -> str:
    if zone is None:
        return "no time zone"
    return f"the zone {zone}" if isinstance(zone, str) else "an offset from UTC"


def _distinct(column: pa.ChunkedArray) -> tuple[list[str], np.ndarray]:
    """Return a column's distinct values as text, in order of first appearance, and each row's position among them."""
    encoded = column.dictionary_encode().combine_chunks()
    return [str(value).strip() for value in encoded.dictionary.to_pylist()], encoded.indices.to_numpy()


def _first_row(codes: np.ndarray, code: int) -> int:
    return int((codes == code).argmax())


def _cast_iso(column: pa.ChunkedArray, zone: str | None) -> np.ndarray:
    return to_numpy(column.cast(pa.timestamp("ns", zone)).cast(pa.int64()))


def _iso_offsets(column: pa.ChunkedArray, length: int) -> np.ndarray:
    """Return the offset from UTC that the last `length` characters of each ISO 8601 timestamp give."""
    endings = pc.binary_slice(column.cast(pa.binary()), -length, 2**31)
    texts, codes = _distinct(endings.cast(pa.string()))
    # The first midnight of 1970 at an offset is that long before the epoch.
    midnights = pa.chunked_array([[f"1970-01-01T00:00:00{text}" for text in texts]])
    return (-_cast_iso(midnights, "UTC"))[codes]


def _is_whole_timestamp(text: str) -> bool:
    """Return whether a cell of a time column has a date too. 93000000 and 0.25 (of a day) are only times."""
    only_a_time = (text.isdigit() and len(text) <= 9) or text.startswith("0.")
    return not only_a_time and is_timestamp(text)


def _with_colons(texts: list[str]) -> list[str]:
    """Rewrite times such as 930, 93000 or 93000000 as 09:30:00.000. The longest shows how many fields they have."""
    longest = max(map(len, texts))
    width = next((width for width in (2, 4, 6, 9) if longest <= width), longest)
    padded = [text.zfill(width).ljust(9, "0") for text in texts]
    return [f"{text[:2]}:{text[2:4]}:{text[4:6]}.{text[6:]}" for text in padded]


def _split_dates_and_clocks(cells: pa.ChunkedArray) -> list[pa.ChunkedArray]:
    """Return the date part and the time part of each timestamp."""
    # If every date is ten ASCII characters long, cutting there is many times faster than the general pattern.
    first = cells[0].as_py()
    first_fits = first.isascii() and first[10:11] in (" ", "T") and first[13:14] == ":"
    if first_fits and pc.all(pc.match_substring_regex(cells, r"^[ -~]{10}[ T]\d\d:")).as_py():
        data = cells.cast(pa.binary())
        return [pc.binary_slice(data, 0, 10).cast(pa.string()), pc.binary_slice(data, 11, 99).cast(pa.string())]
    return pc.extract_regex(cells, "(?s)" + DATE_AND_CLOCK).flatten()
