"""One incoming bar, checked. This is on the path of every update, so it uses no pandas."""

import math
from collections.abc import Mapping
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple

from kronos_rt.data.series import COLUMNS, LARGEST, PRICES, Series
from kronos_rt.errors import DataError
from kronos_rt.stream.clocks import locate

FIELDS = ("timestamp", *COLUMNS, "symbol", "adj_close", "pre_close")


class Bar(NamedTuple):
    """A checked bar."""

    instant: int
    zone: str | None  # of its series, once it has joined that
    values: tuple[float, ...]  # NaN for an unknown volume or amount
    adj_close: float | None
    pre_close: float | None


def fields_of(record: Any) -> Mapping[str, Any]:
    """Return a mapping of FIELDS, given one or a sequence in their order. Raises DataError for anything else."""
    if isinstance(record, tuple | list) and len(PRICES) < len(record) <= len(FIELDS):
        return dict(zip(FIELDS, record, strict=False))
    if isinstance(record, Mapping):
        return record
    raise DataError(f"a bar is a mapping or a tuple of {', '.join(FIELDS)}, not {record!r:.80}")


def check_bar(fields: Mapping[str, Any], series: Series) -> Bar:
    """Return the bar of `series` that has these `fields`. Raises DataError if one is missing, unknown or invalid."""
    if unknown := fields.keys() - FIELDS:  # a misspelt volume must not pass for a missing one
        raise DataError(f"a bar has no field {min(map(repr, unknown)):.40}: its fields are {', '.join(FIELDS)}")
    if missing := [name for name in ("timestamp", *PRICES) if fields.get(name) is None]:
        raise DataError(f"the bar has no {', '.join(missing)}")
    instant, zone = locate(fields["timestamp"], series)
    values = [_number(name, fields.get(name)) for name in COLUMNS]
    adj_close, pre_close = _number("adj_close", fields.get("adj_close")), _number("pre_close", fields.get("pre_close"))
    return Bar(instant, zone, tuple(math.nan if value is None else value for value in values), adj_close, pre_close)


def _number(name: str, value: Any) -> float | None:
    """Return a field as a number, or None where an optional field is left out or NaN."""
    if value is None:
        return None
    if type(value) is float and 0 <= value <= LARGEST:  # Nearly every value is, and the checks below are slow.
        return value
    # Exchanges send prices as strings, to keep their digits.
    is_numeric = isinstance(value, float | str | Real | Decimal) and not isinstance(value, bool)
    try:
        number = float(value) if is_numeric else math.inf
    except (ValueError, OverflowError):
        number = math.inf
    if math.isnan(number) and name not in PRICES:
        return None
    if not abs(number) <= LARGEST:
        raise DataError(f"{name} must be a finite number, not {value!r:.40}")
    if number < 0 and name in ("volume", "amount"):
        raise DataError(f"{name} can't be negative, and is {number!r}")
    return number
