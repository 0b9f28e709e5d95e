"""One incoming bar, checked. No pandas here."""

import math
from collections.abc import Mapping
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from kronos_rt.data.clock import HOUR, SECOND, from_wall, offset_at, to_instant, to_wall
from kronos_rt.data.series import COLUMNS, LARGEST, PRICES
from kronos_rt.errors import DataError

FIELDS = ("timestamp", *COLUMNS, "symbol")


class Bar(NamedTuple):
    instant: int
    values: tuple[float, ...]  # NaN for an unknown volume or amount


def fields_of(record: Any) -> Mapping[str, Any]:
    """A mapping of FIELDS, or a sequence in their order."""
    if isinstance(record, Mapping):
        return record
    if isinstance(record, tuple | list) and len(PRICES) < len(record) <= len(FIELDS):
        return dict(zip(FIELDS, record, strict=False))
    raise DataError(f"a bar is a mapping or a tuple of {', '.join(FIELDS)}, not {record!r:.80}")


def check_bar(fields: Mapping[str, Any], zone: str | None) -> Bar:
    if unknown := fields.keys() - FIELDS:  # a misspelt volume must not pass for a missing one
        raise DataError(f"a bar has no field {min(map(repr, unknown)):.40}: its fields are {', '.join(FIELDS)}")
    if missing := [name for name in ("timestamp", *PRICES) if fields.get(name) is None]:
        raise DataError(f"the bar has no {', '.join(missing)}")
    return Bar(instant_of(fields["timestamp"], zone), tuple(_number(name, fields.get(name)) for name in COLUMNS))


def _number(name: str, value: Any) -> float:
    if value is None:
        return math.nan
    try:
        # Exchanges send prices as strings, to keep their digits.
        number = (
            float(value) if isinstance(value, float | str | Real | Decimal) and type(value) is not bool else math.nan
        )
    except (ValueError, OverflowError):
        number = math.nan
    if not abs(number) <= LARGEST:
        raise DataError(f"{name} must be a finite number, not {value!r:.40}")
    if number < 0 and name not in PRICES:
        raise DataError(f"{name} can't be negative, and is {number!r}")
    return number


def instant_of(when: Any, zone: str | None) -> int:
    """A timestamp, or an epoch in seconds, milli-, micro- or nanoseconds, as an instant of a series in `zone`."""
    if isinstance(when, Real) and not isinstance(when, bool):
        return _epoch(when, zone)
    instant = to_instant(when, zone)
    if zone is not None and offset_at(instant, zone) > offset_at(instant + 2 * HOUR, zone):
        first, last, _ = from_wall(to_wall(np.array([instant]), zone), zone)
        if first[0] != last[0] and to_instant(when, "UTC") != instant:
            raise DataError(f"clocks in {zone} show {when} twice: give the timestamp its offset from UTC")
    return instant


def _epoch(number: Any, zone: str | None) -> int:
    if zone is None:
        raise DataError(
            f"{number!r} is an epoch, but the history's times have no zone: send times on the history's own clock, "
            "or read it with a timezone"
        )
    for unit in (SECOND, 10**6, 10**3, 1):
        if 10**17 <= min(number, 2**63) * float(unit) < 2**63:  # from 1973 on, where no two units overlap
            return int(number) * unit + round(number % 1 * unit)
    raise DataError(f"{number!r} is not an epoch in seconds, milliseconds, microseconds or nanoseconds")
