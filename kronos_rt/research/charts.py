"""The pages that `evaluate` and `backtest` draw."""

import math
import os
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from kronos_rt.data.clock import to_wall
from kronos_rt.forecast.plot import Picture, save_picture
from kronos_rt.model.label import ModelLabel
from kronos_rt.research.controls import Controls
from kronos_rt.research.portfolio import drawdown
from kronos_rt.research.scoring import (
    AGAINST,
    BANDS,
    EWMA,
    GARCH,
    LAST_CLOSE,
    MODEL,
    RANDOM_WALK,
    REPORTED_BAND,
    Scores,
)

_COLOURS = {
    MODEL: "#2b5fb4",
    LAST_CLOSE: "#666666",
    RANDOM_WALK: "#d95f02",
    EWMA: "#1b9e77",
    GARCH: "#7570b3",
    AGAINST: "#e7298a",
}
_CONTROL_COLOURS = ("#d95f02", "#1b9e77", "#7570b3")
_GUIDE_LINE: dict[str, Any] = {"color": "black", "linewidth": 0.8, "linestyle": ":"}
_MOST_POINTS = 3000
_DECILES = 10
_CHARACTERS_PER_INCH = 12


class Captions(NamedTuple):
    """A page's text: the heading and the model's notes go above the plots, and the verdict goes below."""

    heading: str
    label: ModelLabel
    verdict: Sequence[str]


def plot_evaluation(
    captions: Captions, scores: Scores, zone: str | None, path: str | os.PathLike[str] | None
) -> Figure:
    """Draw the page of `Evaluation.plot`.

    Args:
        captions: the page's text.
        scores: each window's scores.
        zone: the bars' time zone.
        path: a file to save the page to, or None.

    Returns:
        The figure.
    """
    figure = _new_page(captions, width=13, height=8.5)
    (crps, lead, returns), (coverage, bands, volatility) = figure.subplots(2, 3)
    steps = np.arange(1, scores[f"{MODEL} crps"].shape[1] + 1)
    colours = {forecaster: colour for forecaster, colour in _COLOURS.items() if f"{forecaster} crps" in scores}
    for forecaster, colour in colours.items():
        width = 2 if forecaster == MODEL else 1
        style = {"color": colour, "label": _legend(forecaster), "marker": "o", "markersize": 3, "linewidth": width}
        crps.plot(steps, scores[f"{forecaster} crps"].mean(0), **style)
        if forecaster != LAST_CLOSE:
            coverage.plot(steps, scores[f"{forecaster} inside"].mean(0), **style)
            bands.plot(BANDS, scores[f"{forecaster} bands"].mean(0), **style)
    coverage.axhline(REPORTED_BAND, **_GUIDE_LINE)
    coverage.set_ylim(0, 1)
    bands.plot([0, 1], [0, 1], **_GUIDE_LINE)
    for axes in (crps, coverage):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    _set_labels(crps, "CRPS (lower is better)", x="bars ahead", y="of the last close")
    _set_labels(coverage, f"What the {REPORTED_BAND:.0%} band covers", x="bars ahead")
    _set_labels(bands, "What each band covers", x="claimed", y="covered", percent_axes="xy")

    _plot_cumulative_lead(lead, scores, [name for name in colours if name not in (MODEL, LAST_CLOSE)], zone)
    _set_labels(lead, "The model's CRPS lead as it builds up", y="of the baseline's whole CRPS")
    _scatter(returns, scores[f"{MODEL} return"], scores["actual return"])
    _set_labels(returns, "Return over the horizon", x="forecast", y="actual", percent_axes="xy")
    _scatter(volatility, scores[f"{MODEL} volatility"], scores["actual volatility"])
    _set_labels(volatility, "Realised volatility", x="forecast", y="actual", percent_axes="xy")
    return _finish(figure, path)


def plot_backtest(
    captions: Captions, frame: pd.DataFrame, controls: Controls, path: str | os.PathLike[str] | None
) -> Figure:
    """Draw the page of `Backtest.plot`.

    Args:
        captions: the page's text.
        frame: the result of `Backtest.to_frame`.
        controls: what the same rules made of other signals.
        path: a file to save the page to, or None.

    Returns:
        The figure.
    """
    figure = _new_page(captions, width=10, height=8)
    equity, excess, falls = figure.subplots(3, sharex=True, height_ratios=[2, 1, 1])
    _use_date_ticks(falls)
    dates = frame["timestamp"].dt.tz_localize(None).to_numpy()
    equity.plot(dates, frame["equity"], color=_COLOURS[MODEL], linewidth=2, label="portfolio, after costs")
    equity.plot(dates, frame["benchmark"], color=_COLOURS[LAST_CLOSE], label="benchmark")
    for (name, values), colour in zip(controls.plain.items(), _CONTROL_COLOURS, strict=True):
        equity.plot(dates, values, color=colour, linewidth=0.9, label=name)
    random_ends = np.full(len(controls.random), dates[-1]), 1 + controls.random
    equity.plot(*random_ends, "_", color="black", alpha=0.3, markersize=12, label="where each random signal ends")
    excess.plot(dates, frame["equity"] / frame["benchmark"] - 1, color=_COLOURS[MODEL])
    excess.axhline(0, **_GUIDE_LINE)
    falls.fill_between(dates, frame["drawdown"], color=_COLOURS[MODEL], alpha=0.4, linewidth=0, label="portfolio")
    falls.plot(dates, drawdown(frame["benchmark"].to_numpy()), color=_COLOURS[LAST_CLOSE], label="benchmark")
    _set_labels(equity, "Equity", percent_axes="")
    _set_labels(excess, "Ahead of the benchmark")
    _set_labels(falls, "Drawdown")
    return _finish(figure, path)


def _plot_cumulative_lead(axes: Axes, scores: Scores, baselines: list[str], zone: str | None) -> None:
    """Plot the model's CRPS lead over each of `baselines`, summed up to each date."""
    cutoffs, date_of = np.unique(scores["cutoff"], return_inverse=True)
    dates = to_wall(cutoffs, zone).view("M8[ns]")
    _use_date_ticks(axes)
    model_crps = scores[f"{MODEL} crps"].mean(1)
    for baseline in baselines:
        baseline_crps = scores[f"{baseline} crps"].mean(1)
        lead = np.bincount(date_of, baseline_crps - model_crps).cumsum() / (baseline_crps.sum() or 1)
        axes.plot(dates, lead, color=_COLOURS[baseline], label=f"over {_legend(baseline)}")
    axes.axhline(0, **_GUIDE_LINE)


def _legend(forecaster: str) -> str:
    return "the other model" if forecaster == AGAINST else forecaster


def _scatter(axes: Axes, predicted: np.ndarray, actual: np.ndarray) -> None:
    """Plot some of the windows, and the mean outcome of each decile of the forecasts."""
    stride = math.ceil(len(actual) / _MOST_POINTS)
    axes.scatter(predicted[::stride], actual[::stride], s=5, alpha=0.25, color=_COLOURS[MODEL], linewidths=0)
    deciles = np.array_split(np.argsort(predicted), min(_DECILES, len(actual)))
    means = np.array([(predicted[windows].mean(), actual[windows].mean()) for windows in deciles])
    axes.plot(*means.T, "o-", color="black", markersize=3, linewidth=1, label="mean of each tenth")
    # The limits leave out the extremes, which would squeeze all other points together.
    for values, set_limits in ((predicted, axes.set_xlim), (actual, axes.set_ylim)):
        low, high = np.quantile(values, [0.005, 0.995])
        if high > low:
            margin = (high - low) / 20
            set_limits(low - margin, high + margin)
    axes.axline((0, 0), slope=1, label="perfect", **_GUIDE_LINE)


def _new_page(captions: Captions, width: float, height: float) -> Figure:
    figure = Picture(figsize=(width, height), dpi=120, layout="constrained")
    heading = "\n".join([captions.heading, *captions.label.notes])
    figure.suptitle(heading, x=0.01, ha="left", fontsize=11, parse_math=False)
    verdict = "\n".join(textwrap.fill(line, int(_CHARACTERS_PER_INCH * width)) for line in captions.verdict)
    figure.supxlabel(verdict, x=0.01, ha="left", fontsize=10, parse_math=False)
    return figure


def _finish(figure: Figure, path: str | os.PathLike[str] | None) -> Figure:
    """Give all the plots one style, and save the page if there is a path."""
    for axes in figure.axes:
        axes.grid(color="#e8e8e8", linewidth=0.6)
        axes.set_axisbelow(True)
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=8)
        handles, _ = axes.get_legend_handles_labels()
        if handles:
            axes.legend(fontsize=8, frameon=False)
    if path is not None:
        save_picture(figure, path)
    return figure


def _set_labels(axes: Axes, title: str, x: str = "", y: str = "", percent_axes: str = "y") -> None:
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
    axes.set_xlabel(x, fontsize=9)
    axes.set_ylabel(y, fontsize=9)
    if "x" in percent_axes:
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    if "y" in percent_axes:
        axes.yaxis.set_major_formatter(PercentFormatter(1))


def _use_date_ticks(axes: Axes) -> None:
    locator = AutoDateLocator(minticks=3, maxticks=8)
    axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))
