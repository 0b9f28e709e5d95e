"""Whether a model works on the user's own bars."""

import math
import os
from dataclasses import asdict, dataclass, field
from itertools import count
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import pandas as pd

from kronos_rt.data.messages import plural
from kronos_rt.errors import DataError
from kronos_rt.forecast.calibration import MIN_WINDOWS, Calibration, conformal_widths, describe_size
from kronos_rt.io.writers import printable
from kronos_rt.research.bootstrap import Bootstrap, Estimate
from kronos_rt.research.market import format_time
from kronos_rt.research.measures import (
    AS_CLAIMED,
    BETTER,
    NO_BETTER,
    TOO_FEW_DATES,
    TOO_NARROW,
    TOO_WIDE,
    WORSE,
    Measure,
    compute_measures,
)
from kronos_rt.research.options import StudyOptions, check_option_names
from kronos_rt.research.reports import format_estimate, format_interval, report_json, split_note
from kronos_rt.research.scoring import MODEL, REPORTED_BAND, Scores, score_shard, to_arrays
from kronos_rt.research.study import Study
from kronos_rt.runtime import Runtime

if TYPE_CHECKING:
    from matplotlib.figure import Figure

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
    **options: Unpack[StudyOptions],
) -> "Evaluation":
    """Score forecasts from past cutoffs against what followed, and against plain baselines.

    With neither `windows` nor `step`, about 2,000 forecasts, or 60 dates if that is more, are spread over the bars.

    Args:
        runtime: the model, from `kronos_rt.load`.
        bars: a frame, a table or a file, or a list of them, all of one bar size.
        horizon: the number of bars to forecast; 24 by default.
        windows: the number of cutoffs, counted back from the last bar.
        step: the number of bars between cutoffs; at least the horizon by default.
        **options: see `StudyOptions`.

    Returns:
        The report.

    Raises:
        OptionError: if an option is unknown or out of range.
        DataError: if the bars can't be read, differ in size, or hold no window that can be scored.
        BackendError: if Dask is missing or its cluster fails.
    """
    check_option_names(evaluate, options, StudyOptions)
    study = Study(runtime, bars, horizon, **options)
    study.market.check_one_size()
    positions = study.cutoff_positions(windows, step)
    if windows is None and step is None:
        positions = _spread_out(study, positions)
    table, counts = study.run(positions, "scores", score_shard)
    if not table.num_rows:
        raise DataError("no window can be scored: each needs all of its horizon's bars, and prices above zero")

    scores, notes = to_arrays(table), study.notes
    if unscored := counts.forecasts - table.num_rows:
        notes.append(f"{plural(unscored, 'forecast')} had no whole outcome in positive prices, and went unscored")
    if unreliable := int(scores["unreliable"].sum()):
        notes.append(f"{plural(unreliable, 'forecast')} that `forecast` would call unreliable count like the rest")
    if splits := int(np.count_nonzero(scores["splits"])):
        notes.append(split_note(f"in {plural(splits, 'window')} an opening gap was", study.market.price_limit))
    if study.settings.samples < 9 and not study.calibration:
        notes.append("with under 9 `samples`, even a perfect model's 80% band is too narrow")
    bootstrap = _bootstrap(study, scores["cutoff"], positions.step)
    return Evaluation(study, positions.step, scores, bootstrap, compute_measures(scores, bootstrap), notes)


def _spread_out(study: Study, positions: range) -> range:
    """Widen the step between cutoffs until the evaluation has its default size."""
    forecasts = sum(len(study.market.cutoffs_of(symbol, positions)) for symbol in study.market.symbols)
    step = int(positions.step * min(forecasts / _DEFAULT_FORECASTS, len(positions) / _DEFAULT_DATES))
    if step <= positions.step:
        return positions
    # We take a prime, so that the cutoffs don't all fall on one weekday or one time of day.
    return study.cutoff_positions(step=next(filter(_is_prime, count(step))))


def _is_prime(number: int) -> bool:
    return all(number % divisor for divisor in range(2, math.isqrt(number) + 1))


def _bootstrap(study: Study, cutoffs: np.ndarray, step: int) -> Bootstrap:
    return Bootstrap(cutoffs, overlap=math.ceil(study.settings.horizon / step), seed=study.settings.seed)


@dataclass(eq=False)
class Evaluation:
    """The result of `evaluate`. Printing it gives the table and the verdict.

    Attributes:
        study: the model, the bars and the options.
        step: the number of bars between cutoffs.
        scores: each window's scores.
        bootstrap: the resamples behind the intervals.
        measures: the lines of the table.
        notes: what was left out or assumed.
    """

    study: Study
    step: int
    scores: Scores = field(repr=False)
    bootstrap: Bootstrap
    measures: list[Measure]
    notes: list[str]

    def calibration(self) -> Calibration:
        """Return corrections to the bands, learnt from all the windows, for later forecasts with the same settings.

        Raises:
            DataError: if there are too few windows.
        """
        study = self.study
        until = self.scores["until"].max()
        return Calibration.fit(self.scores["miss"], study.runtime.engine, study.settings, study.market.bar_size, until)

    def held_out_coverage(self) -> Estimate | None:
        """Return what the 80% band covers on the later half of the dates, once it is calibrated on the earlier half.

        Only outcomes known before the later half begins are used. The result is None if there are too few of them.
        """
        cutoffs, misses = self.scores["cutoff"], self.scores["miss"]
        dates = np.unique(cutoffs)
        middle = dates[len(dates) // 2]
        usable = np.isfinite(misses).all(1)
        earlier = usable & (self.scores["until"] <= middle)
        later = usable & (cutoffs >= middle)
        if earlier.sum() < MIN_WINDOWS or not later.any():
            return None
        per_mille = np.array([round(1000 * REPORTED_BAND)])
        widths = conformal_widths(misses[earlier], per_mille)[:, 0]
        bootstrap = _bootstrap(self.study, cutoffs[later], self.step)
        return bootstrap.estimate(bootstrap.mean((misses[later] <= widths).mean(1)))

    @property
    def verdict(self) -> list[str]:
        """The findings, as sentences."""
        *comparisons, coverage = self.measures
        return [*self._baseline_findings(comparisons), *self._coverage_findings(coverage)]

    def _baseline_findings(self, comparisons: list[Measure]) -> list[str]:
        wins = [measure for measure in comparisons if measure.verdict == BETTER]
        others = [measure for measure in comparisons if measure.verdict in (NO_BETTER, WORSE)]
        losses = [measure for measure in comparisons if measure.verdict == WORSE]
        lines = []
        if all(measure.verdict == TOO_FEW_DATES for measure in comparisons):
            lines.append(
                f"{plural(self.bootstrap.dates, 'date')} cannot tell skill from luck: an interval needs at least "
                f"{self.bootstrap.dates_needed} at this step. Nothing here shows that the model beats the baselines."
            )
        elif not wins:
            lines.append("The model does not beat the baselines on any measure.")
        else:
            lines.append(f"The model beats every baseline on {_join_titles(wins)}.")
            if others:
                lines.append(f"It does not beat them on {_join_titles(others)}.")
            if len(wins) <= 2:
                lines.append(f"Among {len(comparisons)} measures, a win or two can be luck: check them on other dates.")
        if losses:
            lines.append(f"It is worse than a baseline on {_join_titles(losses)}.")
        return lines

    def _coverage_findings(self, coverage: Measure) -> list[str]:
        endings = {TOO_NARROW: ": too narrow", TOO_WIDE: ": too wide", AS_CLAIMED: ", as it should", TOO_FEW_DATES: ""}
        finding = f"{coverage.title} {coverage.scores[MODEL].value:.1%} of the closes{endings[coverage.verdict]}."
        if self.study.calibration:
            return [f"Its calibrated {finding}"]
        lines = [f"Its {finding}"]
        if held_out := self.held_out_coverage():
            covers = format_estimate(held_out, ".1%")
            lines.append(f"Calibrated on the earlier half of the dates, it covers {covers} on the later.")
        return lines

    @property
    def heading(self) -> str:
        """Two lines that say what was evaluated, and with which settings."""
        settings, market, cutoffs = self.study.settings, self.study.market, self.scores["cutoff"]
        symbols = len(set(self.scores["symbol"]))
        return (
            f"{printable(self.study.runtime.name)}: {plural(len(cutoffs), 'forecast')} of {plural(symbols, 'symbol')} "
            f"on {plural(self.bootstrap.dates, 'date')}, "
            f"{format_time(cutoffs.min(), market.zone)} to {format_time(cutoffs.max(), market.zone)}\n"
            f"bars of {describe_size(market.bar_size)}, lookback {settings.lookback}, horizon {settings.horizon}, "
            f"{plural(settings.samples, 'path')}, a cutoff every {plural(self.step, 'bar')}"
        )

    def __str__(self) -> str:
        rows = []
        for measure in self.measures:
            values = {name: format(score.value, measure.format_spec) for name, score in measure.scores.items()}
            interval = format_interval(measure.scores[MODEL], measure.format_spec)
            rows.append({MODEL: values.pop(MODEL), "95% interval": interval, **values})
        table = pd.DataFrame(rows, index=[measure.title for measure in self.measures]).fillna("")
        table["verdict"] = [measure.verdict for measure in self.measures]
        return "\n".join([self.heading, "", table.to_string(), "", *self.verdict])

    __repr__ = __str__

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each measure and forecaster.

        The model's row has the verdict. A baseline's row has the model's lead over it, where above 0 is better.
        """
        no_lead = Estimate(math.nan, math.nan, math.nan)
        rows = []
        for measure in self.measures:
            for forecaster, score in measure.scores.items():
                lead = measure.leads.get(forecaster, no_lead)
                rows.append(
                    {
                        "measure": measure.name,
                        "forecaster": forecaster,
                        **score._asdict(),
                        "lead": lead.value,
                        "lead_low": lead.low,
                        "lead_high": lead.high,
                        "verdict": measure.verdict if forecaster == MODEL else None,
                    }
                )
        return pd.DataFrame(rows)

    def to_json(self) -> str:
        """Return the whole report as JSON text."""
        study, cutoffs = self.study, self.scores["cutoff"]
        fields = {
            "settings": asdict(study.settings) | {"step": self.step, "calibrated": bool(study.calibration)},
            "bar_size": describe_size(study.market.bar_size),
            "price_limit": study.market.price_limit,
            "forecasts": len(cutoffs),
            "symbols": len(set(self.scores["symbol"])),
            "dates": self.bootstrap.dates,
            "block": self.bootstrap.block,
            "first_cutoff": format_time(cutoffs.min(), study.market.zone),
            "last_cutoff": format_time(cutoffs.max(), study.market.zone),
            "measures": {
                measure.name: {"scores": measure.scores, "leads": measure.leads, "verdict": measure.verdict}
                for measure in self.measures
            },
            "coverage_by_step": self.scores[f"{MODEL} inside"].mean(0).tolist(),
            "held_out_calibrated_coverage": self.held_out_coverage(),
            "verdict": self.verdict,
            "notes": self.notes,
        }
        return report_json(study.runtime.label, fields)

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Draw one page of CRPS, coverage, returns and volatility.

        Args:
            path: a .png, .svg or .pdf file to save it to.

        Returns:
            The matplotlib figure.

        Raises:
            OptionError: if the file's name has another ending.
        """
        from kronos_rt.research import charts  # Importing matplotlib is slow.

        captions = charts.Captions(self.heading, self.study.runtime.label, self.verdict)
        return charts.plot_evaluation(captions, self.scores, self.study.market.zone, path)


def _join_titles(measures: list[Measure]) -> str:
    """Return the measures' titles as "A, B and C"."""
    *others, last = [measure.title for measure in measures]
    return f"{', '.join(others)} and {last}" if others else last
