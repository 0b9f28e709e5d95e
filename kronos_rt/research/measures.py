"""From the windows' scores to measures with intervals, and to a verdict on each."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from kronos_rt.research import metrics
from kronos_rt.research.bootstrap import Bootstrap, Estimate
from kronos_rt.research.scoring import ALWAYS_UP, LAST_CLOSE, MODEL, REPORTED_BAND, REVERSION, WALKS, Scores

BETTER, WORSE, NO_BETTER, TOO_FEW_DATES = "better", "worse", "no better", "too few dates"
AS_CLAIMED, TOO_NARROW, TOO_WIDE = "as claimed", "too narrow", "too wide"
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


def compute_measures(scores: Scores, bootstrap: Bootstrap) -> list[Measure]:
    """Return every measure that the windows' `scores` allow, with intervals from `bootstrap`. Coverage comes last."""
    measures = [
        *_directional_measures(scores, bootstrap),
        *_error_measures(scores, bootstrap),
        _coverage(scores, bootstrap),
    ]
    return [measure for measure in measures if math.isfinite(measure.scores[MODEL].value)]


def _directional_measures(scores: Scores, bootstrap: Bootstrap) -> list[Measure]:
    """Return the measures of whether the forecast moves with the price."""
    actual = scores["actual return"]
    returns = {forecaster: scores[f"{forecaster} return"] for forecaster in (MODEL, REVERSION)}
    measures = []
    for name, title in (("price_ic", "Price IC"), ("price_rank_ic", "Price RankIC")):
        draws = {forecaster: bootstrap.mean(scores[f"{forecaster} {name}"]) for forecaster in (*returns, ALWAYS_UP)}
        measures.append(_compare(bootstrap, name, title, ".3f", _with_driftless_baselines(draws, 0.0)))
    for name, title, correlate in (
        ("return_ic", "Return IC", bootstrap.pearson),
        ("return_rank_ic", "Return RankIC", bootstrap.spearman),
        ("date_rank_ic", "RankIC within a date", partial(_rank_ic_within_dates, bootstrap)),
    ):
        draws = {forecaster: correlate(predicted, actual) for forecaster, predicted in returns.items()}
        measures.append(_compare(bootstrap, name, title, ".3f", _with_driftless_baselines(draws, 0.0)))
    hit_rates = {
        forecaster: bootstrap.mean(metrics.direction(predicted, actual))
        for forecaster, predicted in (returns | {ALWAYS_UP: np.ones(1)}).items()
    }
    measures.append(_compare(bootstrap, "direction", "Direction", ".1%", _with_driftless_baselines(hit_rates, 0.5)))
    return measures


def _with_driftless_baselines(draws: Draws, chance: float) -> Draws:
    """Add the last close and the walks. They predict no move, so their score is exactly that of chance."""
    driftless = dict.fromkeys((LAST_CLOSE, *WALKS), np.full(len(draws[MODEL]), chance))
    return {MODEL: draws[MODEL]} | driftless | draws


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


def _error_measures(scores: Scores, bootstrap: Bootstrap) -> list[Measure]:
    """Return the measures of how far the forecast volatility and distribution are from what came."""
    actual = scores["actual volatility"]
    absolute_errors, r_squared, crps = {}, {}, {}
    for forecaster in (MODEL, *WALKS):
        predicted = scores[f"{forecaster} volatility"]
        absolute_errors[forecaster] = bootstrap.mean(np.abs(predicted - actual))
        r_squared[forecaster] = bootstrap.r_squared(predicted, actual)
    for forecaster in (MODEL, LAST_CLOSE, *WALKS):
        crps[forecaster] = bootstrap.mean(scores[f"{forecaster} crps"].mean(1))
    return [
        _compare(bootstrap, "volatility_mae", "Volatility MAE", ".3%", absolute_errors, lower_is_better=True),
        _compare(bootstrap, "volatility_r2", "Volatility R²", ".3f", r_squared),
        _compare(bootstrap, "crps", "CRPS", ".3%", crps, lower_is_better=True),
    ]


def _compare(
    bootstrap: Bootstrap, name: str, title: str, format_spec: str, draws: Draws, lower_is_better: bool = False
) -> Measure:
    """Compare the model with the baselines. It is better only if it is ahead of every one by more than chance."""
    sign = -1 if lower_is_better else 1
    baselines = [forecaster for forecaster in draws if forecaster != MODEL]
    leads = {baseline: bootstrap.estimate(sign * (draws[MODEL] - draws[baseline])) for baseline in baselines}
    if any(math.isnan(lead.low) for lead in leads.values()):
        verdict = TOO_FEW_DATES
    elif all(lead.low > 0 for lead in leads.values()):
        verdict = BETTER
    elif any(lead.high < 0 for lead in leads.values()):
        verdict = WORSE
    else:
        verdict = NO_BETTER
    estimates = {forecaster: bootstrap.estimate(values) for forecaster, values in draws.items()}
    return Measure(name, title, format_spec, estimates, leads, verdict)


def _coverage(scores: Scores, bootstrap: Bootstrap) -> Measure:
    """Return how many closes the reported band covers. The verdict is against its claim, not against the baselines."""
    estimates = {
        forecaster: bootstrap.estimate(bootstrap.mean(scores[f"{forecaster} inside"].mean(1)))
        for forecaster in (MODEL, *WALKS)
    }
    coverage = estimates[MODEL]
    if math.isnan(coverage.low):
        verdict = TOO_FEW_DATES
    elif coverage.high < REPORTED_BAND:
        verdict = TOO_NARROW
    elif coverage.low > REPORTED_BAND:
        verdict = TOO_WIDE
    else:
        verdict = AS_CLAIMED
    return Measure("coverage", f"{REPORTED_BAND:.0%} band covers", ".1%", estimates, {}, verdict)
