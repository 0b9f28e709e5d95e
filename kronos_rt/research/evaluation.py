"""Whether a model works on the user's own bars."""

import json
import math
import os
from dataclasses import asdict, dataclass, field
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from kronos_rt.data.messages import plural
from kronos_rt.errors import DataError
from kronos_rt.forecast.calibration import MIN_WINDOWS, Calibration, conformal_widths, describe_size
from kronos_rt.io.writers import printable
from kronos_rt.research import measures
from kronos_rt.research.bootstrap import Bootstrap, Estimate
from kronos_rt.research.market import format_time
from kronos_rt.research.measures import Measure
from kronos_rt.research.reports import json_ready, show, split_note
from kronos_rt.research.scoring import BAND, BANDS, MODEL, score_batch, to_arrays
from kronos_rt.research.walk import Walk

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from kronos_rt.runtime import Runtime

_USUAL_FORECASTS, _USUAL_DATES = 2000, 60  # about as many as are made unless more are asked for


def evaluate(
    runtime: "Runtime",
    bars: Any,
    horizon: int | None = None,
    *,
    windows: int | None = None,
    step: int | None = None,
    **options: Any,
) -> "Evaluation":
    """Score forecasts from past cutoffs against what followed, and against plain baselines.

    The arguments are those of `Runtime.walk_forward`. With neither `windows` nor `step`, about 2,000 forecasts, or
    60 dates if that is more, are spread over the bars.
    """
    walk = Walk(runtime, bars, horizon=horizon, **options)
    walk.market.check_one_size()
    places = walk.places(windows, step)
    if windows is None and step is None:
        places = _thinned(walk, places)
    table, tally = walk.run(places, "scores", score_batch)
    if not table.num_rows:
        raise DataError("no window can be scored: each needs all of its horizon's bars, and prices above zero")
    scores, notes = to_arrays(table), walk.notes
    if unscored := tally.forecasts - table.num_rows:
        notes.append(f"{plural(unscored, 'forecast')} had no whole outcome in positive prices, and went unscored")
    if unreliable := int(scores["unreliable"].sum()):
        notes.append(f"{plural(unreliable, 'forecast')} that `forecast` would call unreliable count like the rest")
    if splits := int(np.count_nonzero(scores["splits"])):
        notes.append(split_note(f"in {plural(splits, 'window')} an opening gap was", walk.market.price_limit))
    if walk.settings.samples < 9 and not walk.calibration:
        notes.append("with under 9 `samples`, even a perfect model's 80% band is too narrow")
    boot = Bootstrap(scores["cutoff"], -(-walk.settings.horizon // places.step), walk.settings.seed)
    return Evaluation(walk, places.step, scores, boot, measures.measure(scores, boot), notes)


def _thinned(walk: Walk, places: range) -> range:
    forecasts = sum(len(walk.market.cutoffs_of(track, places)) for track in walk.market.tracks)
    least = int(places.step * min(forecasts / _USUAL_FORECASTS, len(places) / _USUAL_DATES))
    if least <= places.step:
        return places
    # A prime, so that the cutoffs don't all fall on one weekday or one time of day.
    step = next(n for n in count(least) if all(n % divisor for divisor in range(2, math.isqrt(n) + 1)))
    return walk.places(None, step)


@dataclass(eq=False)
class Evaluation:
    """Made by `evaluate`. Printing it gives the table and the verdict."""

    walk: Walk
    step: int
    scores: dict[str, np.ndarray] = field(repr=False)  # of each window
    boot: Bootstrap
    measures: list[Measure]
    notes: list[str]

    def calibration(self) -> Calibration:
        """Corrections to the bands, learnt from all of these windows, for later forecasts with the same settings."""
        walk = self.walk
        until = self.scores["until"].max()
        return Calibration.fit(self.scores["miss"], walk.runtime.engine, walk.settings, walk.market.bar_size, until)

    def held_out_coverage(self) -> Estimate | None:
        """What the 80% band covers on the later half of the dates, calibrated on outcomes known before they begin."""
        cutoffs, miss = self.scores["cutoff"], self.scores["miss"]
        dates, known = np.unique(cutoffs), np.isfinite(miss).all(1)
        split = dates[len(dates) // 2]
        earlier, later = known & (self.scores["until"] <= split), known & (cutoffs >= split)
        if earlier.sum() < MIN_WINDOWS or not later.any():
            return None
        widths = conformal_widths(miss[earlier], np.array([round(1000 * BANDS[BAND])]))[:, 0]
        boot = Bootstrap(cutoffs[later], -(-miss.shape[1] // self.step), self.walk.settings.seed)
        return boot.estimate(boot.mean((miss[later] <= widths).mean(1)))

    @property
    def verdict(self) -> list[str]:
        """The findings in words."""
        *contests, band = self.measures
        lines = []
        if all(line.verdict == measures.UNKNOWN for line in contests):
            lines.append(
                f"{plural(self.boot.dates, 'date')} cannot tell skill from luck: an interval needs at least "
                f"{self.boot.dates_needed} at this step. Nothing here shows that the model beats the baselines."
            )
        elif not any(line.verdict == measures.BETTER for line in contests):
            lines.append("The model does not beat the baselines on any measure.")
        else:
            lines.append(f"The model beats every baseline on {_listed(contests, measures.BETTER)}.")
            if others := _listed(contests, measures.LEVEL, measures.WORSE):
                lines.append(f"It does not beat them on {others}.")
            if sum(line.verdict == measures.BETTER for line in contests) <= 2:
                lines.append(f"Among {len(contests)} measures, a win or two can be luck: check them on other dates.")
        if worse := _listed(contests, measures.WORSE):
            lines.append(f"It is worse than a baseline on {worse}.")
        finding = {measures.NARROW: ": too narrow", measures.WIDE: ": too wide", measures.RIGHT: ", as it should"}
        covers = f"{'calibrated ' * bool(self.walk.calibration)}{band.title} {band.scores[MODEL].value:.1%}"
        lines.append(f"Its {covers} of the closes{finding.get(band.verdict, '')}.")
        if not self.walk.calibration and (later := self.held_out_coverage()):
            lines.append(f"Calibrated on the earlier half of the dates, it covers {show(later, '.1%')} on the later.")
        return lines

    @property
    def heading(self) -> str:
        settings, market, cutoffs = self.walk.settings, self.walk.market, self.scores["cutoff"]
        first, last = (format_time(instant, market.zone) for instant in (cutoffs.min(), cutoffs.max()))
        return (
            f"{printable(self.walk.runtime.name)}: {plural(len(cutoffs), 'forecast')} of "
            f"{plural(len(set(self.scores['symbol'])), 'symbol')} on {plural(self.boot.dates, 'date')}, {first} to "
            f"{last}\nbars of {describe_size(market.bar_size)}, lookback {settings.lookback}, horizon "
            f"{settings.horizon}, {plural(settings.samples, 'path')}, a cutoff every {plural(self.step, 'bar')}"
        )

    def __str__(self) -> str:
        rows = {
            line.title: {MODEL: format(line.scores[MODEL].value, line.layout)}
            | {"95% interval": show(line.scores[MODEL], line.layout).partition(" ")[2].strip("()")}
            | {who: format(score.value, line.layout) for who, score in line.scores.items() if who != MODEL}
            for line in self.measures
        }
        table = pd.DataFrame(list(rows.values()), index=list(rows)).fillna("")
        table["verdict"] = [line.verdict for line in self.measures]
        return "\n".join([self.heading, "", table.to_string(), "", *self.verdict])

    __repr__ = __str__

    def to_frame(self) -> pd.DataFrame:
        """A row for each measure and forecaster. A baseline's row has the model's lead over it; above 0 is better."""
        nothing = Estimate(math.nan, math.nan, math.nan)
        rows = [
            (line.name, who, *score, *line.leads.get(who, nothing), line.verdict if who == MODEL else None)
            for line in self.measures
            for who, score in line.scores.items()
        ]
        leads = ["lead", "lead_low", "lead_high"]
        return pd.DataFrame(rows, columns=["measure", "forecaster", *Estimate._fields, *leads, "verdict"])

    def to_json(self) -> str:
        walk, cutoffs = self.walk, self.scores["cutoff"]
        report = {
            "model": walk.runtime.name,
            "is_demo": walk.runtime.label.is_demo,
            "settings": asdict(walk.settings) | {"step": self.step, "calibrated": bool(walk.calibration)},
            "bar_size": describe_size(walk.market.bar_size),
            "price_limit": walk.market.price_limit,
            "forecasts": len(cutoffs),
            "symbols": len(set(self.scores["symbol"])),
            "dates": self.boot.dates,
            "block": self.boot.block,
            "first_cutoff": format_time(cutoffs.min(), walk.market.zone),
            "last_cutoff": format_time(cutoffs.max(), walk.market.zone),
            "measures": {
                line.name: {"scores": line.scores, "leads": line.leads, "verdict": line.verdict}
                for line in self.measures
            },
            "coverage_by_step": self.scores[f"{MODEL} inside"].mean(0).tolist(),
            "held_out_calibrated_coverage": self.held_out_coverage(),
            "verdict": self.verdict,
            "notes": self.notes,
        }
        return json.dumps(json_ready(report), indent=1, ensure_ascii=False)

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """One page of plots, saved if a path is given."""
        from kronos_rt.research.charts import plot_evaluation

        return plot_evaluation(self, path)


def _listed(lines: list[Measure], *verdicts: str) -> str:
    titles = [line.title for line in lines if line.verdict in verdicts]
    return " and ".join(filter(None, [", ".join(titles[:-1]), *titles[-1:]]))
