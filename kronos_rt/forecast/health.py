"""Whether each series' forecast can be trusted, and what was done to its history, in words and as a frame."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from kronos_rt.data.clock import format_instant
from kronos_rt.data.messages import plural
from kronos_rt.data.scaling import clipped
from kronos_rt.data.series import Changes
from kronos_rt.data.visibility import CLIPPED, HIDDEN, NEAR_LIMIT
from kronos_rt.forecast.inputs import ForecastInput, LeftOut

if TYPE_CHECKING:
    import pandas as pd

# If a larger share of its candles is broken, a history's columns don't belong together.
_MOST_REPAIRS = 0.2
_VISIBILITY_WARNINGS = {
    CLIPPED: "the last close is more than 5 deviations from the history's mean, beyond what the model can see",
    NEAR_LIMIT: "the last close is so far from the history's mean that the paths run into the model's limit",
    HIDDEN: "the recent moves are too small for the model to see, beside the range of this `lookback`",
}
_NOT_A_TIME = np.iinfo(np.int64).min


def warning_of(one: ForecastInput) -> str:
    """Return why a series' forecast is unreliable, or "" if it is not."""
    if one.history.warning:
        return one.history.warning
    if warning := _VISIBILITY_WARNINGS.get(one.visibility):
        return warning
    if one.history.changes.repaired_bars > _MOST_REPAIRS * len(one.history.instants):
        return "many bars open or close outside their high and low, so the columns may be on different bases"
    return ""


def status_of(warning: str) -> str:
    """Return the status of a forecast with this warning."""
    return "unreliable" if warning else "ok"


def describe_cleaning(one: ForecastInput) -> str:
    """Return what was done to a series' history in words, or "" if nothing was."""
    changes = one.history.changes
    phrases = (
        (changes.bad_bars, "dropped {} (zero prices or isolated ticks)", "bad bar"),
        (changes.halted_bars, "dropped {} (flat at the previous close, with no volume)", "halted bar"),
        (changes.repaired_bars, "repaired the high or low of {}", "bar"),
        (changes.filled_volumes, "filled {} with the median", "missing volume"),
        (changes.adjustments, "adjusted earlier prices for {} (splits or dividends)", "corporate action"),
        (changes.bonus_issues, "adjusted earlier prices for {} (an open beyond the price limit)", "bonus issue"),
        (changes.merged_rows, "merged {} into the bar of the same period", "live row"),
        (changes.holes, "bars are missing in {} of the history", "hole"),
    )
    done = [phrase.format(plural(count, noun)) for count, phrase, noun in phrases if count]
    if one.history.starts_after:
        start = format_instant(one.history.instants[0], one.zone)
        done.append(f"the history starts at {start}, after {one.history.starts_after}")
    if one.history.is_unfinished:
        done.append(f"the last bar, at {format_instant(one.history.instants[-1], one.zone)}, may be unfinished")
    if one.history.is_shortened:
        done.append(f"the lookback is {len(one.history.instants)} bars, so that the model sees the recent prices")
    if missing := one.missing_bars:
        done.append(f"the timetable has {plural(missing, 'recent bar')} that the stream never got")
    return "; ".join(done)


def health_frame(inputs: Sequence[ForecastInput], left_out: Sequence[LeftOut]) -> "pd.DataFrame":
    """Return the frame of `Forecast.health`: a row for each of the `inputs`, then for each symbol `left_out`."""
    import pandas as pd

    from kronos_rt.io.readers.table import timestamps

    frame = pd.DataFrame([*map(_row, inputs), *map(_left_out_row, left_out)])
    frame["last_timestamp"] = timestamps(frame["last_timestamp"].to_numpy(np.int64), inputs[0].zone)
    return frame


def _row(one: ForecastInput) -> dict[str, Any]:
    warning = warning_of(one)
    return {
        "symbol": one.symbol,
        "status": status_of(warning),
        "bars": len(one.history.instants),
        "last_timestamp": int(one.history.instants[-1]),
        **one.history.changes._asdict(),
        "clipped_bars": int(clipped(one.history.values, one.stats)[:, :4].any(1).sum()),
        "stats_age": one.stats_age,
        "missing_bars": one.missing_bars,
        "reason": "; ".join(filter(None, [warning, describe_cleaning(one)])),
    }


def _left_out_row(one: LeftOut) -> dict[str, Any]:
    return {
        "symbol": one.symbol,
        "status": "left out",
        "bars": 0,
        "last_timestamp": _NOT_A_TIME if one.last_instant is None else one.last_instant,
        **Changes()._asdict(),
        "clipped_bars": 0,
        "stats_age": 0,
        "missing_bars": 0,
        "reason": one.reason,
    }
