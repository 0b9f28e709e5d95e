"""What the reports of `evaluate` and `backtest` say in the same way."""

import json
import math
from typing import Any

from kronos_rt.model.label import ModelLabel
from kronos_rt.research.bootstrap import Estimate


def format_interval(estimate: Estimate, format_spec: str) -> str:
    """Return an estimate's interval in `format_spec`, such as "1% to 3%", or "" if it has none."""
    if math.isnan(estimate.low):
        return ""
    return f"{estimate.low:{format_spec}} to {estimate.high:{format_spec}}"


def format_estimate(estimate: Estimate, format_spec: str) -> str:
    """Return an estimate in `format_spec`, with its interval if it has one, such as "2% (1% to 3%)"."""
    value, interval = format(estimate.value, format_spec), format_interval(estimate, format_spec)
    return f"{value} ({interval})" if interval else value


def report_json(label: ModelLabel, fields: dict[str, Any]) -> str:
    """Return a report as JSON: the model's `label`, then `fields`. Estimates become objects, and NaN becomes null."""
    report = {"model": label.name, "is_demo": label.is_demo, **fields}
    return json.dumps(_json_ready(report), indent=1, ensure_ascii=False)


def _json_ready(value: Any) -> Any:
    if isinstance(value, Estimate):
        value = value._asdict()
    if isinstance(value, dict):
        return {name: _json_ready(item) for name, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def split_note(subject: str, price_limit: float) -> str:
    """Return the note that gaps were taken for splits. It begins with `subject`, and names any `price_limit`."""
    rule = f" (a jump, or a fall past the {price_limit:.0%} price limit)" if price_limit else ""
    return f"{subject} taken for a split{rule} and not booked as a return; if there are no splits, set `adjusted`"
