"""The options of `walk_forward`, `evaluate`, `backtest` and `simulate`, beyond those of every forecast."""

import inspect
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from kronos_rt.data.checks import reject_unknown
from kronos_rt.forecast.calibration import Calibration
from kronos_rt.forecast.settings import SamplingOptions


class ResearchOptions(SamplingOptions, total=False):
    """The options that all four functions take, besides those of `SamplingOptions`.

    Attributes:
        calendar: an exchange's code, such as "XNYS", whose holidays the inferred timestamps skip.
        clean: drop bad ticks and halts, and adjust for splits or start after them; on by default.
        progress: show a progress bar on a terminal once the work has taken a second; on by default.
    """

    calendar: str | None
    clean: bool
    progress: bool


class StudyOptions(ResearchOptions, total=False):
    """The options of `walk_forward`, `evaluate` and `backtest`, besides those of `ResearchOptions`.

    Attributes:
        live: give the forecasts that a stream with these options would have given; off by default. The horizon and
            the lookback then have a stream's defaults.
        start: the date or time of the earliest cutoff. Bars before it serve as history. By default it is after the
            model's training dates, if its folder records them and enough bars come later.
        end: the date or time of the last bar to use.
        calibration: a file saved by `kronos-rt evaluate`, or a Calibration, to correct the quantiles of close.
        adjusted: the prices have no splits, so no gap is closed except by the data's own factor, and a dip is no bad
            tick; off by default.
        price_limit: the market's daily limit, such as 0.1, or 0 for none. A fall past it is taken for a split. By
            default it is inferred for daily bars.
        scheduler: a Dask scheduler's address, or a `distributed.Client`, to run on.
        resume: a folder that keeps finished shards, so that a run that was killed goes on from them.
    """

    live: bool
    start: Any
    end: Any
    calibration: str | os.PathLike[str] | Calibration | None
    adjusted: bool
    price_limit: float | None
    scheduler: Any
    resume: str | os.PathLike[str] | None


MARKET_OPTIONS = ("end", "price_limit", "clean", "adjusted")  # Those of `StudyOptions` that `Market` takes.


class WalkForwardOptions(StudyOptions, total=False):
    """The options of `walk_forward`, besides those of `StudyOptions`.

    Attributes:
        quantiles: the levels of the quantiles of close; 0.1, 0.5 and 0.9 by default.
    """

    quantiles: float | Sequence[float]


def check_option_names(function: Callable[..., Any], given: Iterable[str], options_type: type) -> None:
    """Refuse an option that a function does not take.

    Args:
        function: the function that was called. The message may suggest one of its named arguments.
        given: the names that its `**options` received.
        options_type: the TypedDict of its `**options`.

    Raises:
        OptionError: naming the first unknown option.
    """
    parameters = inspect.signature(function).parameters.values()
    named = [one.name for one in parameters if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)]
    reject_unknown(given, [*named, *options_type.__annotations__])


def sampling_options(options: SamplingOptions) -> dict[str, Any]:
    """Return those of `options` that `SamplingOptions` itself lists."""
    return {name: value for name, value in options.items() if name in SamplingOptions.__annotations__}
