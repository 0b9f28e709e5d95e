"""What the reports of `evaluate` and `backtest` say in the same way."""

import math
from typing import Any

from kronos_rt.research.bootstrap import Estimate


def show(estimate: Estimate, layout: str) -> str:
    """A value and, if it has one, its interval."""
    value, low, high = (format(number, layout) for number in estimate)
    return value if math.isnan(estimate.low) else f"{value} ({low} to {high})"


def json_ready(value: Any) -> Any:
    """With estimates as objects, and null for the numbers that JSON lacks."""
    if isinstance(value, Estimate):
        value = value._asdict()
    if isinstance(value, dict):
        return {name: json_ready(item) for name, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def split_note(gaps: str, price_limit: float) -> str:
    rule = f" (a jump, or a fall past the {price_limit:.0%} price limit)" if price_limit else ""
    return f"{gaps} taken for a split{rule} and not booked as a return; if there are no splits, set `adjusted`"
