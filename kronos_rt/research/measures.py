"""From the windows' scores to measures with intervals, and to a verdict on each."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from kronos_rt.research import metrics
from kronos_rt.research.bootstrap import Bootstrap, Estimate
from kronos_rt.research.scoring import AGAINST, ALWAYS_UP, LAST_CLOSE, MODEL, REPORTED_BAND, REVERSION, Scores, walks_in

BETTER, WORSE, NO_BETTER, TOO_FEW_DATES = "better", "worse", "no better", "too few dates"
NO_DIFFERENCE = "no clear difference"  # Between two models.
IN_SAMPLE = "in-sample"  # In place of a win on dates that the winner was trained on.
AS_CLAIMED, TOO_NARROW, TOO_WIDE, TOO_FEW_PATHS = "as claimed", "too narrow", "too wide", "too few paths"
_MIN_SYMBOLS = 5  # A date with fewer symbols has no correlation across them.

Draws = dict[str, np.ndarray]  # A statistic's bootstrap draws for each forecaster.


@dataclass(frozen=True)
class Measure:
    """One line of a report.

    Attributes:
        name: the key in JSON and in frames, such as "price_ic".
        title: the name for people, such as "Price IC".
        format_spec: how to print a value.
        scores: the model's score, then each baseline's.
        leads: the model's advantage over each baseline. Above 0 is better.
        verdict: one of this module's verdicts.
    """

    name: str
    title: str
    format_spec: str
    scores: dict[str, Estimate]
    leads: dict[str, Estimate]
    verdict: str


class _Statistic(NamedTuple):
    """A measure before any forecaster is compared with another."""

    name: str
    title: str
    format_spec: str
    draws: Draws
    lower_is_better: bool = False


def compute_measures(scores: Scores, bootstrap: Bootstrap) -> tuple[list[Measure], list[Measure]]:
    """Return every measure that the windows' `scores` allow, with intervals from `bootstrap`.

    Returns:
        The model beside the baselines, and the model beside a second one, which is empty if `scores` hold none. In
        the first list coverage comes last, even if the model has too few paths for it.
    """
    models = [model for model in (MODEL, AGAINST) if f"{model} crps" in scores]
    statistics = [*_directional_statistics(scores, bootstrap, models), *_error_statistics(scores, bootstrap, models)]
    statistics = [one for one in statistics if math.isfinite(one.draws[MODEL][0])]
    coverages = {name: bootstrap.mean(scores[f"{name} inside"].mean(1)) for name in (*models, *walks_in(scores))}
    coverage = _Statistic("coverage", f"{REPORTED_BAND:.0%} band covers", ".1%", coverages)

    measures = [_compare(bootstrap, one, [name for name in one.draws if name not in models]) for one in statistics]
    measures.append(_coverage_against_claim(bootstrap, coverage))
    return measures, _compare_models(bootstrap, statistics, coverage) if AGAINST in models else []


def withhold(measures: list[Measure], verdict: str) -> list[Measure]:
    """Return `measures` with "in-sample" in place of this `verdict`."""
    return [replace(measure, verdict=IN_SAMPLE) if measure.verdict == verdict else measure for measure in measures]


def _directional_statistics(scores: Scores, bootstrap: Bootstrap, models: list[str]) -> Iterator[_Statistic]:
    """Yield the statistics of whether the forecast moves with the price."""
    actual = scores["actual return"]
    returns = {forecaster: scores[f"{forecaster} return"] for forecaster in (*models, REVERSION)}

    def with_driftless_baselines(draws: Draws, chance: float) -> Draws:
        """Add the last close and the walks. They predict no move, so their score is exactly that of chance."""
        driftless = dict.fromkeys((LAST_CLOSE, *walks_in(scores)), np.full(len(draws[MODEL]), chance))
        return driftless | draws

    for name, title in (("price_ic", "Price IC"), ("price_rank_ic", "Price RankIC")):
        draws = {forecaster: bootstrap.mean(scores[f"{forecaster} {name}"]) for forecaster in (*returns, ALWAYS_UP)}
        yield _Statistic(name, title, ".3f", with_driftless_baselines(draws, 0.0))
    for name, title, correlate in (
        ("return_ic", "Return IC", bootstrap.pearson),
        ("return_rank_ic", "Return RankIC", bootstrap.spearman),
        ("date_rank_ic", "RankIC within a date", partial(_rank_ic_within_dates, bootstrap)),
    ):
        draws = {forecaster: correlate(predicted, actual) for forecaster, predicted in returns.items()}
        yield _Statistic(name, title, ".3f", with_driftless_baselines(draws, 0.0))
    hit_rates = {
        forecaster: bootstrap.mean(metrics.direction(predicted, actual))
        for forecaster, predicted in (returns | {ALWAYS_UP: np.ones(1)}).items()
    }
    yield _Statistic("direction", "Direction", ".1%", with_driftless_baselines(hit_rates, 0.5))


def _rank_ic_within_dates(bootstrap: Bootstrap, predicted: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Return draws of the mean of each date's RankIC across its symbols, which is what a portfolio depends on."""
    counts = np.bincount(bootstrap.date_of)
    windows_by_date = np.split(np.argsort(bootstrap.date_of, kind="stable"), counts.cumsum()[:-1])
    rank_ics = np.full(len(counts), np.nan)
    for date, windows in enumerate(windows_by_date):
        if len(windows) >= _MIN_SYMBOLS:
            rank_ics[date] = metrics.spearman(predicted[windows], actual[windows])
    # Each window carries its date's value, weighted so that every date counts once.
    return bootstrap.mean(rank_ics[bootstrap.date_of], 1 / counts[bootstrap.date_of])


def _error_statistics(scores: Scores, bootstrap: Bootstrap, models: list[str]) -> Iterator[_Statistic]:
    """Yield the statistics of how far the forecast volatility and distribution are from what came."""
    actual, walks = scores["actual volatility"], walks_in(scores)
    absolute_errors, r_squared, crps = {}, {}, {}
    for forecaster in (*models, *walks):
        predicted = scores[f"{forecaster} volatility"]
        absolute_errors[forecaster] = bootstrap.mean(np.abs(predicted - actual))
        r_squared[forecaster] = bootstrap.r_squared(predicted, actual)
    for forecaster in (*models, LAST_CLOSE, *walks):
        crps[forecaster] = bootstrap.mean(scores[f"{forecaster} crps"].mean(1))
    yield _Statistic("volatility_mae", "Volatility MAE", ".3%", absolute_errors, lower_is_better=True)
    yield _Statistic("volatility_r2", "Volatility R²", ".3f", r_squared)
    yield _Statistic("crps", "CRPS", ".3%", crps, lower_is_better=True)


def _compare(
    bootstrap: Bootstrap, statistic: _Statistic, rivals: list[str], undecided: str = NO_BETTER, stretch: float = 1.0
) -> Measure:
    """Compare the model with its `rivals`. It is better only if it is ahead of every one by more than chance."""
    draws, leads = statistic.draws, {}
    for rival in rivals:
        lead = draws[rival] - draws[MODEL] if statistic.lower_is_better else draws[MODEL] - draws[rival]
        leads[rival] = bootstrap.estimate(lead, stretch)
    if any(math.isnan(lead.low) for lead in leads.values()):
        verdict = TOO_FEW_DATES
    elif all(lead.low > 0 for lead in leads.values()):
        verdict = BETTER
    elif any(lead.high < 0 for lead in leads.values()):
        verdict = WORSE
    else:
        verdict = undecided
    estimates = {forecaster: bootstrap.estimate(draws[forecaster]) for forecaster in (MODEL, *rivals)}
    return Measure(statistic.name, statistic.title, statistic.format_spec, estimates, leads, verdict)


def _coverage_against_claim(bootstrap: Bootstrap, coverage: _Statistic) -> Measure:
    """Return how many closes the reported band covers. The verdict is against its claim, not against the baselines."""
    estimates = {name: bootstrap.estimate(draws) for name, draws in coverage.draws.items() if name != AGAINST}
    covered = estimates[MODEL]
    if math.isnan(covered.value):
        verdict = TOO_FEW_PATHS
    elif math.isnan(covered.low):
        verdict = TOO_FEW_DATES
    elif covered.high < REPORTED_BAND:
        verdict = TOO_NARROW
    elif covered.low > REPORTED_BAND:
        verdict = TOO_WIDE
    else:
        verdict = AS_CLAIMED
    return Measure(coverage.name, coverage.title, coverage.format_spec, estimates, {}, verdict)


def _compare_models(bootstrap: Bootstrap, statistics: list[_Statistic], coverage: _Statistic) -> list[Measure]:
    """Compare the model with the second one. On coverage, the one that is nearer to what the band claims is ahead."""
    distances = {model: np.abs(coverage.draws[model] - REPORTED_BAND) for model in (MODEL, AGAINST)}
    has_coverage = all(math.isfinite(draws[0]) for draws in distances.values())
    if has_coverage:
        statistics = [*statistics, coverage._replace(draws=distances, lower_is_better=True)]
    # With a separate 95% interval for each of ten measures, two equal models would often seem to differ on one.
    stretch = bootstrap.joint_stretch([one.draws[MODEL] - one.draws[AGAINST] for one in statistics])
    measures = [_compare(bootstrap, one, [AGAINST], NO_DIFFERENCE, stretch) for one in statistics]
    if has_coverage:
        covered = {model: bootstrap.estimate(coverage.draws[model]) for model in distances}
        measures[-1] = replace(measures[-1], scores=covered)
    return measures
