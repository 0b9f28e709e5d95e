"""A column of timestamps in any form, as instants and a zone."""

import re
from collections.abc import Callable
from contextlib import suppress
from operator import call
from typing import NamedTuple
from zoneinfo import available_timezones

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kronos_rt.data.clock import DAY, HOUR, MINUTE, SECOND, from_wall, offset_at, offset_name, offsets_at, to_wall
from kronos_rt.errors import DataError
from kronos_rt.io.readers.dates import COMPACT, DATE_AND_CLOCK, ORDERS, is_timestamp, read_clock, read_date
from kronos_rt.io.readers.sheet import Column, ReadOptions, arrow, for_columns, is_text, joined

_UNITS = {"s": SECOND, "ms": 10**6, "us": 1000, "ns": 1}
_LIMIT = 9_200_000_000 * SECOND  # int64 nanoseconds reach from 1678 to 2261
_YEAR = 365 * DAY
_EXCEL_EPOCH = 25569  # 1970 as a spreadsheet's day number
_MARKET_ZONES = (
    "America/New_York America/Chicago Europe/London Europe/Berlin Europe/Athens America/Los_Angeles America/Denver "
    "Australia/Sydney Pacific/Auckland America/Sao_Paulo Europe/Moscow Asia/Jerusalem"
)


class Times(NamedTuple):
    instants: np.ndarray  # int64 nanoseconds: UTC if there is a zone, else the wall clock
    zone: str | None


class TimeReader(NamedTuple):
    """Reads one column, and names it and the row in errors."""

    name: str
    locate: Callable[[int], str]
    options: ReadOptions

    def fail(self, row: int, problem: str) -> DataError:
        return DataError(f"{self.locate(int(row))}, column {self.name!r}: {problem}")

    def read(self, column: Column) -> Times:
        if isinstance(column, np.ndarray) and column.dtype.kind == "M":
            return Times(self._scale(column.view(np.int64), _UNITS[np.datetime_data(column.dtype)[0]]), None)
        column = arrow(column)
        if column.null_count:
            raise self.fail(pc.index(column.is_null(), True).as_py(), "the timestamp is missing")
        if pa.types.is_date(column.type):
            column = column.cast(pa.timestamp("ms"))
        if pa.types.is_timestamp(column.type):
            return Times(self._scale(joined(column.cast(pa.int64())), _UNITS[column.type.unit]), column.type.tz)
        if is_text(column):
            return self._from_text(column)
        if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
            return self._from_numbers(joined(column))
        raise DataError(f"column {self.name!r} holds {column.type}, not timestamps")

    def with_clock(self, dates: Times, column: Column) -> Times:
        """Dates joined with this column's times of day. A column of whole timestamps stands alone."""
        walls = to_wall(dates.instants, dates.zone)
        if (walls % DAY).any():
            return dates
        cells = arrow(column)
        if cells.null_count == len(cells):
            return dates
        if pa.types.is_duration(cells.type):
            times = cells.cast(pa.duration("ns")).cast(pa.int64()).to_numpy()
            return Times(from_wall(walls + times, dates.zone)[0], dates.zone)
        texts, codes = _distinct(pc.fill_null(cells.cast(pa.string()), ""))
        if is_timestamp(texts[0]) and not (texts[0].isdigit() and len(texts[0]) <= 9) and texts[0][:2] != "0.":
            return self.read(column)
        if all(text.isdigit() for text in texts):  # 930, 93000 or 93000000
            width = next(width for width in (2, 4, 6, 9, 99) if max(map(len, texts)) <= width)
            padded = [text.zfill(width).ljust(9, "0") for text in texts]
            texts = [f"{text[:2]}:{text[2:4]}:{text[4:6]}.{text[6:]}" for text in padded]
        whole = self._join(walls, texts, codes)
        return whole if whole.zone else Times(from_wall(whole.instants, dates.zone)[0], dates.zone)

    def _scale(self, ticks: np.ndarray, unit: int) -> np.ndarray:
        limit = _LIMIT // unit
        if not -limit < ticks.min() <= ticks.max() < limit:
            row = np.flatnonzero(~((ticks > -limit) & (ticks < limit)))[0]
            missing = ticks[row] == np.iinfo(np.int64).min
            raise self.fail(row, "the timestamp is " + ("missing" if missing else "outside the years 1678 to 2261"))
        if ticks.dtype.kind == "f":  # a float holds an epoch to about a microsecond
            whole = np.floor(ticks)
            return whole.astype(np.int64) * unit + np.round((ticks - whole) * unit, -3).astype(np.int64)
        return ticks if unit == 1 else ticks * unit

    def _from_numbers(self, numbers: np.ndarray) -> Times:
        numbers = numbers.astype(np.float64 if numbers.dtype.kind == "f" else np.int64, copy=False)
        low, high = numbers.min(), numbers.max()
        if low >= 10_000 and high < 80_000:  # a spreadsheet's days
            return Times(np.round((numbers - _EXCEL_EPOCH) * 86400).astype(np.int64) * SECOND, None)
        for digits in (8, 10, 12, 14, 17):  # 20240102, and on to its milliseconds
            if 1900 * 10 ** (digits - 4) <= np.median(numbers[:99]) < 2100 * 10 ** (digits - 4):
                try:
                    return Times(self._from_digits(numbers.astype(np.int64), digits), None)
                except DataError:
                    if digits not in (10, 12):  # those two lengths are also epochs
                        raise
        largest = max(abs(low), abs(high))
        if largest < 10**8:
            raise self.fail(0, f"{numbers[0]} is not a date or an epoch; name the time column in `columns`")
        # Each unit puts the years from 1973 on in a range of its own. A file may change unit midway.
        bounds, units = np.array([10**11, 10**14, 10**17]), np.array(list(_UNITS.values()))
        least, most = bounds.searchsorted([low, largest], "right")
        if least == most or numbers.dtype.kind == "f" or not 6e17 < float(low) * units[least] < 4e18:
            instants = self._scale(numbers, int(units[most]))
            # A zero or a cut-off epoch lands in 1970, where a real history would have neighbours.
            if low * float(units[most]) < _YEAR:
                years = np.abs(instants) // _YEAR
                if (years == 0).any() and years.max() > 20 and not ((years > 0) & (years < 20)).any():
                    raise self.fail(years.argmin(), f"{numbers[years.argmin()]} is not an epoch like the others")
            return Times(instants, "UTC")
        own = units[bounds.searchsorted(numbers, "right")]
        self._scale(numbers * own.astype(np.float64), 1)
        return Times(numbers * own, "UTC")

    def _from_digits(self, numbers: np.ndarray, digits: int) -> np.ndarray:
        dates, clock = np.divmod(numbers, 10 ** (digits - 8))
        clock = clock * 10 ** (17 - digits)
        hours, minutes, millis = clock // 10**7, clock // 10**5 % 100, clock % 10**5
        if (wrong := (hours > 23) | (minutes > 59) | (millis >= 60_000)).any():
            raise self.fail(wrong.argmax(), f"{numbers[wrong.argmax()]} is not a timestamp")
        texts, codes = _distinct(arrow(dates))
        return self._days(texts, codes) * DAY + hours * HOUR + minutes * MINUTE + millis * 10**6

    def _from_text(self, column: pa.ChunkedArray) -> Times:
        if "-" in column[0].as_py():
            with suppress(pa.ArrowInvalid):
                return self._from_iso(column)
        cells = pc.utf8_trim_whitespace(column)
        for kind in (pa.int64(), pa.float64()):
            with suppress(pa.ArrowInvalid):
                return self._from_numbers(joined(cells.cast(kind)))
        first = cells[0].as_py()
        if first.isdigit() and len(first) > 8:
            row = pc.index(pc.utf8_is_digit(cells), False).as_py()
            raise self.fail(max(row, 0), f"{cells[max(row, 0)].as_py()[:40]!r} is not a timestamp")
        if ":" not in first[:16]:
            cells = pc.replace_substring_regex(cells, COMPACT, r"\1 \2:\3:\4\5")
        dates, clocks = _split(cells)
        return self._join(self._days(*_distinct(dates)) * DAY, *_distinct(clocks))

    def _from_iso(self, column: pa.ChunkedArray) -> Times:
        """Arrow reads strict ISO 8601 many times faster, but keeps no offsets."""
        ending = re.search(r"(Z|[+-]\d\d:\d\d)$", column[0].as_py())
        kind = pa.timestamp("ns", ending and "UTC")

        def instants() -> np.ndarray:
            return joined(column.cast(kind).cast(pa.int64()))

        def offsets() -> np.ndarray:
            endings = pc.binary_slice(column.cast(pa.binary()), -len(ending[0]) if ending else 0, 2**31)
            texts, codes = _distinct(endings.cast(pa.string()))
            noons = pa.array([f"1970-01-01T12:00:00{text}" for text in texts]).cast(kind).cast(pa.int64())
            return (12 * HOUR - noons.to_numpy())[codes]

        if not ending:
            return Times(instants(), None)
        return self._zoned(**for_columns(call, {"instants": instants, "offsets": offsets}, len(column)))

    def _days(self, texts: list[str], codes: np.ndarray) -> np.ndarray:
        """Each row's date, with the order of day, month and year settled from the whole column."""
        readings = [read_date(text) for text in texts]
        dayfirst = self.options.dayfirst
        orders = ORDERS if dayfirst is None else ORDERS[:1] if dayfirst else ORDERS[1:]
        fits = {order: np.array([r[order] for r in readings]) for order in orders if all(order in r for r in readings)}
        if not fits:
            likeliest = max(orders, key=lambda order: sum(order in reading for reading in readings))
            wrong = next(i for i, reading in enumerate(readings) if likeliest not in reading)
            order = f" in {'/'.join(likeliest)} order" if readings[wrong] else ""
            raise self.fail((codes == wrong).argmax(), f"{texts[wrong][:40]!r} is not a date{order}")
        # Beside a two-digit year, the wrong end for the year scatters the dates over decades.
        tightest = min(np.ptp(days) for days in fits.values())
        best, *others = (days for days in fits.values() if np.ptp(days) <= tightest + 364)
        for other in others if dayfirst is None else ():
            if (differs := other != best).any():
                text, row = texts[differs.argmax()], (codes == differs.argmax()).argmax()
                raise self.fail(row, f"can't tell whether {text!r} has the day or the month first: set `dayfirst`")
        return best[codes]

    def _join(self, midnights: np.ndarray, texts: list[str], codes: np.ndarray) -> Times:
        clocks = []
        for i, text in enumerate(texts):
            if (clock := read_clock(text)) is None:
                raise self.fail((codes == i).argmax(), f"{text[:40]!r} is not a time of day")
            clocks.append(clock)
        times, zones = zip(*clocks, strict=True)
        walls = midnights + np.array(times, np.int64)[codes]
        for i, zone in enumerate(zones):
            if type(zone) is not type(zones[0]) or (isinstance(zone, str) and zone != zones[0]):
                raise self.fail((codes == i).argmax(), f"{texts[i]!r} is not zoned like the first row's {texts[0]!r}")
        if zones[0] is None:
            return Times(walls, None)
        if isinstance(zones[0], str):
            return Times(self.localise(walls, zones[0]), zones[0])
        offsets = np.array(zones, np.int64)[codes]
        return self._zoned(walls - offsets, offsets)

    def _zoned(self, instants: np.ndarray, offsets: np.ndarray) -> Times:
        zone = self.options.timezone or _zone_with(instants, offsets)
        if zone is None:
            row = (offsets != offsets[0]).argmax()
            raise self.fail(row, "the offsets from UTC fit no single zone: set `timezone` to the clock to use")
        return Times(instants, str(zone))

    def localise(self, walls: np.ndarray, zone: str, symbols: np.ndarray | None = None) -> np.ndarray:
        """Wall-clock times as instants. In the hour that clocks repeat, the rows' order tells the two passes apart."""
        first, last, exists = from_wall(walls, zone)
        if (skipped := ~exists & (walls % DAY > 0)).any():
            raise self.fail(skipped.argmax(), f"clocks in {zone} skip this time, so the data is on another clock")
        repeated = np.flatnonzero(first != last)
        if not len(repeated):
            return first
        newest_first = np.sign(np.diff(walls)).sum() < 0
        latest: dict[tuple[int, int], int] = {}
        for row in repeated[::-1] if newest_first else repeated:
            night = (0 if symbols is None else symbols[row], walls[row] // DAY)
            if night in latest and walls[row] <= latest[night]:
                first[row] = last[row]
            else:
                latest[night] = walls[row]
        return first


def _distinct(column: pa.ChunkedArray) -> tuple[list[str], np.ndarray]:
    """A column's distinct values as text, in order of first appearance, and each row's position among them."""
    encoded = column.dictionary_encode().combine_chunks()
    return [str(value).strip() for value in encoded.dictionary.to_pylist()], encoded.indices.to_numpy()


def _split(cells: pa.ChunkedArray) -> list[pa.ChunkedArray]:
    """Dates and times of day. Cutting at a fixed place, where that holds throughout, is many times faster."""
    first = cells[0].as_py()
    if first.isascii() and first[10:11] in (" ", "T") and first[13:14] == ":":
        data = cells.cast(pa.binary())
        if pc.all(pc.match_substring_regex(cells, r"^[ -~]{10}[ T]\d\d:")).as_py():
            return [pc.binary_slice(data, *part).cast(pa.string()) for part in ((0, 10), (11, 99))]
    return pc.extract_regex(cells, "(?s)" + DATE_AND_CLOCK).flatten()


def _zone_with(instants: np.ndarray, offsets: np.ndarray) -> str | None:
    """A zone that has these offsets at these instants. Its rules then carry daylight saving into the future."""
    changes = np.flatnonzero(offsets[1:] != offsets[:-1])[:4]
    if not len(changes):
        return offset_name(int(offsets[0]))
    probes = [(int(instants[row]), offsets[row]) for row in (*changes, *changes + 1)]

    def fits(zone: str) -> bool:
        quick = all(offset_at(instant, zone) == offset for instant, offset in probes)
        return quick and np.array_equal(offsets_at(instants, zone), offsets)

    return next(filter(fits, _MARKET_ZONES.split()), None) or next(filter(fits, sorted(available_timezones())), None)
