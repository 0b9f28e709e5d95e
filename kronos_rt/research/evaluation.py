"""Whether a model works on the user's own bars."""

import math
from functools import partial
from itertools import count
from typing import Any, Unpack

import numpy as np

from kronos_rt.data.messages import plural
from kronos_rt.errors import DataError, OptionError
from kronos_rt.research.evaluation_report import Evaluation, bootstrap_over
from kronos_rt.research.garch import why_unavailable
from kronos_rt.research.measures import BETTER, WORSE, compute_measures, withhold
from kronos_rt.research.options import StudyOptions, check_option_names
from kronos_rt.research.scoring import GARCH, WALKS, Scores, paired, score_shard, to_arrays
from kronos_rt.research.study import Study
from kronos_rt.runtime import Runtime

# By default an evaluation makes about this many forecasts, or has this many dates if that is more.
_DEFAULT_FORECASTS = 2000
_DEFAULT_DATES = 60


def evaluate(
    runtime: Runtime,
    bars: Any,
    horizon: int | None = None,
    *,
    windows: int | None = None,
    step: int | None = None,
    against: Runtime | None = None,
    garch: bool = True,
    **options: Unpack[StudyOptions],
) -> Evaluation:
    """Score forecasts from past cutoffs against what followed, and against plain baselines.

    With neither `windows` nor `step`, about 2,000 forecasts, or 60 dates if that is more, are spread over the bars.

    Args:
        runtime: the model, from `kronos_rt.load`.
        bars: a frame, a table or a file, or a list of them, all of one bar size.
        horizon: the number of bars to forecast; by default 24, or a stream's 1 with `live`.
        windows: the number of cutoffs, counted back from the last bar.
        step: the number of bars between cutoffs; at least the horizon by default.
        against: a second model, to compare with on the same windows and with the same random numbers.
        garch: have the GARCH baseline, where `arch` is installed. It is fitted to each window, which takes time.
        **options: see `StudyOptions`.

    Returns:
        The report.

    Raises:
        OptionError: if an option is unknown or out of range.
        DataError: if the bars can't be read, differ in size, or hold no window that can be scored.
        BackendError: if Dask is missing or its cluster fails.
    """
    check_option_names(evaluate, options, StudyOptions)
    if not isinstance(against, Runtime | None):
        raise OptionError(f"`against` must be a runtime from `kronos_rt.load`, not {against!r:.60}")
    study = Study(runtime, bars, horizon, **options)
    other = None if against is None else study.for_model(against)
    study.market.check_one_size()
    positions = study.cutoff_positions(windows, step, other=other)
    if windows is None and step is None:
        positions = _spread_out(study, other, positions)

    garch_note = why_unavailable(study.settings.lookback) if garch else None
    has_garch = garch and garch_note is None
    scores = _score(study, positions, [walk for walk in WALKS if walk != GARCH or has_garch])
    notes = study.notes
    if other:
        other_scores = _score(other, positions, [])
        scored = len(scores["cutoff"]) + len(other_scores["cutoff"])
        scores = paired(scores, other_scores)
        notes += [note for note in other.notes if note not in notes]
        if unpaired := scored - 2 * len(scores["cutoff"]):
            notes.append(f"left out {plural(unpaired, 'window')} that only one of the models could forecast")
            if not len(scores["cutoff"]):
                raise DataError("the two models have no window in common: give them one `lookback`")
    notes += _score_notes(scores)
    if garch_note:
        notes.append(garch_note)

    bootstrap = bootstrap_over(study, scores["cutoff"], positions.step)
    measures, comparison = compute_measures(scores, bootstrap)
    if study.in_sample:
        measures, comparison = withhold(measures, BETTER), withhold(comparison, BETTER)
    if other and other.in_sample:
        comparison = withhold(withhold(comparison, BETTER), WORSE)
    return Evaluation(study, positions.step, scores, bootstrap, measures, other, comparison, notes)


def _score(study: Study, positions: range, walks: list[str]) -> Scores:
    """Forecast from the cutoffs at `positions`, and score the model beside these `walks`."""
    table, counts = study.run(positions, f"scores beside {walks}", partial(score_shard, walks))
    if not table.num_rows:
        raise DataError("no window can be scored: each needs all of its horizon's bars, and prices above zero")
    if unscored := counts.forecasts - table.num_rows:
        study.notes.append(f"{plural(unscored, 'forecast')} had no whole outcome in positive prices, and went unscored")
    return to_arrays(table)


def _score_notes(scores: Scores) -> list[str]:
    notes = []
    if unreliable := int(scores["unreliable"].sum()):
        notes.append(f"{plural(unreliable, 'forecast')} that `forecast` would call unreliable count like the rest")
    if splits := int(np.count_nonzero(scores["splits"])):
        notes.append(
            f"in {plural(splits, 'window')} an opening gap was taken for a split and not scored as a return; "
            "if the prices have no splits, set `adjusted`"
        )
    return notes


def _spread_out(study: Study, other: Study | None, positions: range) -> range:
    """Widen the step between cutoffs until the evaluation has its default size."""
    forecasts = sum(len(study.market.cutoffs_of(symbol, positions)) for symbol in study.market.symbols)
    step = int(positions.step * min(forecasts / _DEFAULT_FORECASTS, len(positions) / _DEFAULT_DATES))
    if step <= positions.step:
        return positions
    # We take a prime, so that the cutoffs don't all fall on one weekday or one time of day.
    return study.cutoff_positions(step=next(filter(_is_prime, count(step))), other=other)


def _is_prime(number: int) -> bool:
    return all(number % divisor for divisor in range(2, math.isqrt(number) + 1))
