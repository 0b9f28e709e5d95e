"""From the windows' scores to measures with intervals, and to a verdict on each."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from kronos_rt.research import metrics
from kronos_rt.research.bootstrap import Bootstrap, Estimate
from kronos_rt.research.scoring import ALWAYS_UP, BAND, BANDS, LAST_CLOSE, MODEL, REVERSION, WALKS

BETTER, WORSE, LEVEL, UNKNOWN = "better", "worse", "no better", "too few dates"
RIGHT, NARROW, WIDE = "as claimed", "too narrow", "too wide"
_MIN_SYMBOLS = 5  # for a correlation across one date

Draws = dict[str, np.ndarray]  # by forecaster


@dataclass(frozen=True)
class Measure:
    """One line of a report."""

    name: str
    title: str
    layout: str  # how to print a value
    scores: dict[str, Estimate]  # the model's, then each baseline's
    leads: dict[str, Estimate]  # the model's advantage over each baseline: above 0 is better
    verdict: str


def _contest(boot: Bootstrap, name: str, title: str, layout: str, draws: Draws, sign: int = 1) -> Measure:
    """The model is better only if it is ahead of every baseline by more than chance."""
    leads = {rival: boot.estimate(sign * (draws[MODEL] - draws[rival])) for rival in draws if rival != MODEL}
    if any(math.isnan(lead.low) for lead in leads.values()):
        verdict = UNKNOWN
    elif all(lead.low > 0 for lead in leads.values()):
        verdict = BETTER
    else:
        verdict = WORSE if any(lead.high < 0 for lead in leads.values()) else LEVEL
    return Measure(name, title, layout, {who: boot.estimate(draws[who]) for who in draws}, leads, verdict)


def band_verdict(coverage: Estimate) -> str:
    if math.isnan(coverage.low):
        return UNKNOWN
    return NARROW if coverage.high < BANDS[BAND] else WIDE if coverage.low > BANDS[BAND] else RIGHT


def measure(scores: dict[str, np.ndarray], boot: Bootstrap) -> list[Measure]:
    """Every measure that these windows allow."""
    actual, volatility = scores["actual return"], scores["actual volatility"]
    calls = {who: scores[f"{who} return"] for who in (MODEL, REVERSION)}

    def against_chance(name: str, title: str, draws: Draws, layout: str = ".3f", chance: float = 0.0) -> Measure:
        # The walks have no drift, so like the last close they call no move, and their scores are known exactly.
        no_call = dict.fromkeys((LAST_CLOSE, *WALKS), np.full(len(draws[MODEL]), chance))
        return _contest(boot, name, title, layout, {MODEL: draws[MODEL]} | no_call | draws)

    found = []
    for name, title in (("price_ic", "Price IC"), ("price_rank_ic", "Price RankIC")):
        draws = {who: boot.mean(scores[f"{who} {name}"]) for who in (*calls, ALWAYS_UP)}
        found.append(against_chance(name, title, draws))
    for name, title, correlate in (
        ("return_ic", "Return IC", boot.pearson),
        ("return_rank_ic", "Return RankIC", boot.spearman),
        ("date_rank_ic", "RankIC within a date", partial(_within_dates, boot)),
    ):
        found.append(against_chance(name, title, {who: correlate(call, actual) for who, call in calls.items()}))
    hits = {who: boot.mean(metrics.direction(call, actual)) for who, call in (calls | {ALWAYS_UP: np.ones(1)}).items()}
    found.append(against_chance("direction", "Direction", hits, ".1%", 0.5))

    volatilities = {who: scores[f"{who} volatility"] for who in (MODEL, *WALKS)}
    errors = {who: boot.mean(np.abs(values - volatility)) for who, values in volatilities.items()}
    found.append(_contest(boot, "volatility_mae", "Volatility MAE", ".3%", errors, -1))
    fits = {who: boot.r_squared(values, volatility) for who, values in volatilities.items()}
    found.append(_contest(boot, "volatility_r2", "Volatility R²", ".3f", fits))
    errors = {who: boot.mean(scores[f"{who} crps"].mean(1)) for who in (MODEL, LAST_CLOSE, *WALKS)}
    found.append(_contest(boot, "crps", "CRPS", ".3%", errors, -1))

    covers = {who: boot.estimate(boot.mean(scores[f"{who} inside"].mean(1))) for who in (MODEL, *WALKS)}
    found.append(Measure("coverage", f"{BANDS[BAND]:.0%} band covers", ".1%", covers, {}, band_verdict(covers[MODEL])))
    return [line for line in found if math.isfinite(line.scores[MODEL].value)]


def _within_dates(boot: Bootstrap, predicted: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Draws of the mean of each date's RankIC across its symbols, which is what a portfolio lives on."""
    counts = np.bincount(boot.date_of)
    groups = np.split(np.argsort(boot.date_of, kind="stable"), counts.cumsum()[:-1])
    found = [metrics.spearman(predicted[g], actual[g]) if len(g) >= _MIN_SYMBOLS else np.nan for g in groups]
    return boot.mean(np.array(found, float)[boot.date_of], 1 / counts[boot.date_of])
