"""What the reports of `evaluate` and `backtest` say in the same way."""

import json
import math
from collections.abc import Sequence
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
    if isinstance(value, list):
        return [_json_ready(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def join_words(words: Sequence[str], conjunction: str = "and") -> str:
    """Return one or more `words` as a list in a sentence, such as "A, B and C"."""
    *others, last = words
    return f"{', '.join(others)} {conjunction} {last}" if others else last
