"""From the windows' scores to measures with intervals, and to a verdict on each."""

import math
from dataclasses import dataclass

import numpy as np

from kronos_rt.research import metrics
from kronos_rt.research.bootstrap import Bootstrap, Estimate
from kronos_rt.research.scoring import ALWAYS_UP, BAND, BANDS, EWMA, LAST_CLOSE, MODEL, RANDOM_WALK, WALKS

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
    predicted, actual, volatility = scores[f"{MODEL} return"], scores["actual return"], scores["actual volatility"]

    def against_chance(name: str, title: str, model: np.ndarray, up: np.ndarray | None = None) -> Measure:
        # The walks have no drift, so like the last close they call no move, and their scores are known exactly.
        layout, chance = (".1%", 0.5) if name == "direction" else (".3f", 0.0)
        draws = {MODEL: model} | dict.fromkeys((LAST_CLOSE, RANDOM_WALK, EWMA), np.full(len(model), chance))
        return _contest(boot, name, title, layout, draws if up is None else draws | {ALWAYS_UP: up})

    found = []
    for name, title in (("price_ic", "Price IC"), ("price_rank_ic", "Price RankIC")):
        found.append(against_chance(name, title, *(boot.mean(scores[f"{who} {name}"]) for who in (MODEL, ALWAYS_UP))))
    found.append(against_chance("return_ic", "Return IC", boot.pearson(predicted, actual)))
    found.append(against_chance("return_rank_ic", "Return RankIC", boot.spearman(predicted, actual)))
    across = boot.mean(*_across_symbols(predicted, actual, boot.date_of))
    found.append(against_chance("date_rank_ic", "RankIC within a date", across))
    calls = (boot.mean(metrics.direction(call, actual)) for call in (predicted, np.ones(1)))
    found.append(against_chance("direction", "Direction", *calls))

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


def _across_symbols(predicted: np.ndarray, actual: np.ndarray, date_of: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each window its date's RankIC, which is what a portfolio lives on, and weights that count a date once."""
    counts = np.bincount(date_of)
    groups = np.split(np.argsort(date_of, kind="stable"), counts.cumsum()[:-1])
    found = [metrics.spearman(predicted[g], actual[g]) if len(g) >= _MIN_SYMBOLS else np.nan for g in groups]
    return np.array(found, float)[date_of], 1 / counts[date_of]
