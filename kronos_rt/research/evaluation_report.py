"""The result of an evaluation: its tables, its verdict, and the forms in which it is printed and saved."""

import math
import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from kronos_rt.data.messages import plural
from kronos_rt.forecast.calibration import MIN_WINDOWS, Calibration, conformal_widths, describe_size
from kronos_rt.forecast.estimates import fewest_paths
from kronos_rt.io.readers.table import timestamps
from kronos_rt.io.writers import printable
from kronos_rt.research.bootstrap import UNKNOWN, Bootstrap, Estimate
from kronos_rt.research.market import format_time
from kronos_rt.research.measures import (
    AS_CLAIMED,
    BETTER,
    IN_SAMPLE,
    NO_BETTER,
    NO_DIFFERENCE,
    TOO_FEW_DATES,
    TOO_FEW_PATHS,
    TOO_NARROW,
    TOO_WIDE,
    WORSE,
    Measure,
)
from kronos_rt.research.reports import format_estimate, format_interval, join_words, report_json
from kronos_rt.research.scoring import AGAINST, MODEL, REPORTED_BAND, Scores
from kronos_rt.research.study import Study

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def bootstrap_over(study: Study, cutoffs: np.ndarray, step: int) -> Bootstrap:
    """Return the resamples of the windows of `study` at these `cutoffs`, which are `step` bars apart."""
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
        against: the study of a second model, if there is one.
        comparison: the lines of the table that compares the model with that one.
        notes: what was left out or assumed.
    """

    study: Study
    step: int
    scores: Scores = field(repr=False)
    bootstrap: Bootstrap
    measures: list[Measure]
    against: Study | None
    comparison: list[Measure]
    notes: list[str]

    @property
    def in_sample(self) -> bool:
        """Whether the folder of a model shows that it was trained on some of these dates."""
        return self.study.in_sample or bool(self.against and self.against.in_sample)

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
        bootstrap = bootstrap_over(self.study, cutoffs[later], self.step)
        return bootstrap.estimate(bootstrap.mean((misses[later] <= widths).mean(1)))

    @property
    def verdict(self) -> list[str]:
        """The findings, as sentences."""
        *comparisons, coverage = self.measures
        return [*self._baseline_findings(comparisons), *self._coverage_findings(coverage), *self._model_findings()]

    def _baseline_findings(self, comparisons: list[Measure]) -> list[str]:
        wins, losses = _with_verdict(comparisons, BETTER), _with_verdict(comparisons, WORSE)
        others = _with_verdict(comparisons, NO_BETTER, WORSE)
        lines = []
        if all(measure.verdict == TOO_FEW_DATES for measure in comparisons):
            lines.append(
                f"{plural(self.bootstrap.dates, 'date')} cannot tell skill from luck: an interval needs at least "
                f"{self.bootstrap.dates_needed} at this step. Nothing here shows that the model beats the baselines."
            )
        elif learnt := _with_verdict(comparisons, IN_SAMPLE):
            lines.append(
                f"The model leads on {_join_titles(learnt)}, but on dates that it has learnt: that is no skill."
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
        if coverage.verdict == TOO_FEW_PATHS:
            needed = fewest_paths((1 - REPORTED_BAND) / 2)
            lines = [f"Its {REPORTED_BAND:.0%} band is not scored, since it needs at least {needed} paths."]
        else:
            finding = f"{coverage.title} {coverage.scores[MODEL].value:.1%} of the closes{endings[coverage.verdict]}."
            if self.study.calibration:
                return [f"Its calibrated {finding}"]
            lines = [f"Its {finding}"]
        if held_out := self.held_out_coverage():
            covers = format_estimate(held_out, ".1%")
            lines.append(f"Calibrated on the earlier half of the dates, it covers {covers} on the later.")
        return lines

    def _model_findings(self) -> list[str]:
        """Return the sentences that compare the model with the second one, if there is one."""
        if not self.against:
            return []
        own, other = self._model_names(self.against)
        if all(measure.verdict == TOO_FEW_DATES for measure in self.comparison):
            return [f"These are too few dates to tell {own} from {other}."]
        lines = []
        if wins := _with_verdict(self.comparison, BETTER):
            lines.append(f"{own} is better than {other} on {_join_titles(wins)}.")
        if losses := _with_verdict(self.comparison, WORSE):
            lines.append(f"{own} is worse than {other} on {_join_titles(losses)}.")
        if learnt := _with_verdict(self.comparison, IN_SAMPLE):
            lines.append(
                f"The two models differ on {_join_titles(learnt)}, but on training dates, which shows nothing."
            )
        if _with_verdict(self.comparison, NO_DIFFERENCE):
            measures = "any other measure" if lines else "any measure"
            lines.append(f"There is no clear difference between {own} and {other} on {measures}.")
        return lines

    def _model_names(self, against: Study) -> list[str]:
        """Return the names of the two models, each with whatever it does not share with the other."""
        own, other = (
            (study.runtime.backend, study.runtime.loaded_with.get("precision"), f"lookback {study.settings.lookback}")
            for study in (self.study, against)
        )
        names = []
        for study, details, others in ((self.study, own, other), (against, other, own)):
            differences = ", ".join(str(detail) for detail in details if detail not in others)
            name = printable(study.runtime.name)
            names.append(f"{name} ({differences})" if differences else name)
        return names if names[0] != names[1] else ["this model", f"the other {names[1]}"]

    @property
    def heading(self) -> str:
        """Two lines that say what was evaluated, and with which settings. Warnings come first if it is in-sample."""
        warnings = dict.fromkeys(self.study.warnings + (self.against.warnings if self.against else []))
        return "\n".join([*warnings, self._description()])

    def _description(self) -> str:
        settings, market, cutoffs = self.study.settings, self.study.market, self.scores["cutoff"]
        symbols = len(set(self.scores["symbol"]))
        kind = ", as a stream gives them" if self.study.live else ""
        return (
            f"{printable(self.study.runtime.name)}: {plural(len(cutoffs), 'forecast')} of {plural(symbols, 'symbol')} "
            f"on {plural(self.bootstrap.dates, 'date')}, "
            f"{format_time(cutoffs.min(), market.zone)} to {format_time(cutoffs.max(), market.zone)}\n"
            f"bars of {describe_size(market.bar_size)}, lookback {settings.lookback}, horizon {settings.horizon}, "
            f"{plural(settings.samples, 'path')}, a cutoff every {plural(self.step, 'bar')}{kind}"
        )

    def _baseline_table(self) -> str:
        rows = []
        for measure in self.measures:
            known = {name: score.value for name, score in measure.scores.items() if not math.isnan(score.value)}
            values = {name: format(value, measure.format_spec) for name, value in known.items()}
            interval = format_interval(measure.scores[MODEL], measure.format_spec)
            rows.append({MODEL: values.pop(MODEL, ""), "95% interval": interval, **values})
        table = pd.DataFrame(rows, index=[measure.title for measure in self.measures]).fillna("")
        table["verdict"] = [measure.verdict for measure in self.measures]
        return table.to_string()

    def _comparison_table(self, against: Study) -> str:
        rows = []
        for measure in self.comparison:
            spec, lead = measure.format_spec, measure.leads[AGAINST]
            row = {name: format(score.value, spec) for name, score in measure.scores.items()}
            row |= {"lead": format(lead.value, f"+{spec}"), "95% interval": format_interval(lead, f"+{spec}")}
            rows.append(row | {"verdict": measure.verdict})
        table = pd.DataFrame(rows, index=[measure.title for measure in self.comparison])
        own, other = self._model_names(against)
        return f"{own} against {other}, with the same windows and random numbers\n{table.to_string()}"

    def __str__(self) -> str:
        parts = [self.heading, self._baseline_table()]
        if self.against:
            parts.append(self._comparison_table(self.against))
        return "\n\n".join([*parts, "\n".join(self.verdict)])

    __repr__ = __str__

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each measure and forecaster.

        The model's row has the verdict against the baselines. Another's row has the model's lead over it, where above
        0 is better. The row of a second model, "against", also has the verdict on that lead.
        """
        comparisons = {measure.name: measure for measure in self.comparison}
        rows = []
        for measure in self.measures:
            rows += [_frame_row(measure, name, has_verdict=name == MODEL) for name in measure.scores]
            if measure.name in comparisons:
                rows.append(_frame_row(comparisons[measure.name], AGAINST, has_verdict=True))
        return pd.DataFrame(rows)

    def window_scores(self) -> pd.DataFrame:
        """Return a row for each window: its symbol and cutoff, what came, and every forecaster's scores.

        A column is named for its forecaster and its score, such as `model_crps` or `random_walk_volatility`. CRPS, and
        `inside` for the 80% band, are means over the horizon.
        """
        scores, zone = self.scores, self.study.market.zone
        columns = {"symbol": scores["symbol"]} | {name: timestamps(scores[name], zone) for name in ("cutoff", "until")}
        for name, values in scores.items():
            if name not in columns and name != "miss" and not name.endswith(" bands"):
                columns[name.lower().replace(" ", "_")] = values if values.ndim == 1 else values.mean(1)
        return pd.DataFrame(columns).assign(**self.study.runtime.label.fields)

    def to_json(self) -> str:
        """Return the whole report as JSON text."""
        study, cutoffs = self.study, self.scores["cutoff"]
        against = None
        if self.against:
            against = {
                "model": self.against.runtime.name,
                "is_demo": self.against.runtime.label.is_demo,
                "settings": self.against.describe_settings(),
                "measures": _measures_json(self.comparison),
            }
        fields = {
            "in_sample": self.in_sample,
            "settings": study.describe_settings() | {"step": self.step, "calibrated": bool(study.calibration)},
            "bar_size": describe_size(study.market.bar_size),
            "price_limit": study.market.price_limit,
            "forecasts": len(cutoffs),
            "symbols": len(set(self.scores["symbol"])),
            "dates": self.bootstrap.dates,
            "block": self.bootstrap.block,
            "first_cutoff": format_time(cutoffs.min(), study.market.zone),
            "last_cutoff": format_time(cutoffs.max(), study.market.zone),
            "measures": _measures_json(self.measures),
            "against": against,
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
    return join_words([measure.title for measure in measures])


def _with_verdict(measures: list[Measure], *verdicts: str) -> list[Measure]:
    return [measure for measure in measures if measure.verdict in verdicts]


def _frame_row(measure: Measure, forecaster: str, has_verdict: bool) -> dict[str, Any]:
    lead = measure.leads.get(forecaster, UNKNOWN)
    return {
        "measure": measure.name,
        "forecaster": forecaster,
        **measure.scores[forecaster]._asdict(),
        "lead": lead.value,
        "lead_low": lead.low,
        "lead_high": lead.high,
        "verdict": measure.verdict if has_verdict else None,
    }


def _measures_json(measures: list[Measure]) -> dict[str, Any]:
    return {one.name: {"scores": one.scores, "leads": one.leads, "verdict": one.verdict} for one in measures}
