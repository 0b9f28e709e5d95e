"""The pages that `evaluate` and `backtest` draw."""

import os
import textwrap
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from kronos_rt.data.clock import to_wall
from kronos_rt.forecast.plot import Picture, save_picture
from kronos_rt.model.label import ModelLabel
from kronos_rt.research.scoring import BAND, BANDS, EWMA, LAST_CLOSE, MODEL, RANDOM_WALK, WALKS

if TYPE_CHECKING:
    from kronos_rt.research.backtesting import Backtest
    from kronos_rt.research.evaluation import Evaluation

_COLOURS = {MODEL: "#2b5fb4", LAST_CLOSE: "#666666", RANDOM_WALK: "#d95f02", EWMA: "#1b9e77"}
_GUIDE = {"color": "black", "linewidth": 0.8, "linestyle": ":"}
_MOST_POINTS = 3000
_GROUPS = 10

Path = str | os.PathLike[str] | None


def _page(heading: str, verdict: list[str], label: ModelLabel, size: tuple[float, float]) -> Figure:
    figure = Picture(figsize=size, dpi=120, layout="constrained")
    figure.suptitle("\n".join([heading, *label.notes]), x=0.01, ha="left", fontsize=11, parse_math=False)
    words = "\n".join(textwrap.fill(line, int(12 * size[0])) for line in verdict)
    figure.supxlabel(words, x=0.01, ha="left", fontsize=10, parse_math=False)
    return figure


def _finish(figure: Figure, path: Path) -> Figure:
    for axes in figure.axes:
        axes.grid(color="#e8e8e8", linewidth=0.6)
        axes.set_axisbelow(True)
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=8)
        if axes.get_legend_handles_labels()[0]:
            axes.legend(fontsize=8, frameon=False)
    if path is not None:
        save_picture(figure, path)
    return figure


def _label(axes: Axes, title: str, x: str = "", y: str = "", percent: str = "y") -> None:
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
    axes.set_xlabel(x, fontsize=9)
    axes.set_ylabel(y, fontsize=9)
    for name in percent:
        getattr(axes, f"{name}axis").set_major_formatter(PercentFormatter(1))


def _dated(axes: Axes, instants: np.ndarray, zone: str | None) -> np.ndarray:
    """Make the x axis one of dates, and return these instants' places on it."""
    axes.xaxis.set_major_locator(locator := AutoDateLocator(minticks=3, maxticks=8))
    axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))
    return to_wall(instants, zone).view("M8[ns]")


def _scatter(axes: Axes, predicted: np.ndarray, actual: np.ndarray) -> None:
    """Some of the windows, and the mean outcome of each tenth of the forecasts."""
    shown = slice(None, None, -(-len(actual) // _MOST_POINTS))
    axes.scatter(predicted[shown], actual[shown], s=5, alpha=0.25, color=_COLOURS[MODEL], linewidths=0)
    groups = np.array_split(np.argsort(predicted), min(_GROUPS, len(actual)))
    means = np.array([(predicted[group].mean(), actual[group].mean()) for group in groups])
    axes.plot(*means.T, "o-", color="black", markersize=3, linewidth=1, label="mean of each tenth")
    for values, limit in ((predicted, axes.set_xlim), (actual, axes.set_ylim)):
        low, high = np.quantile(values, [0.005, 0.995])
        if high > low:
            limit(low - (high - low) / 20, high + (high - low) / 20)
    axes.axline((0, 0), slope=1, label="perfect", **_GUIDE)  # type: ignore[arg-type]


def plot_evaluation(report: "Evaluation", path: Path) -> Figure:
    scores = report.scores
    figure = _page(report.heading, report.verdict, report.walk.runtime.label, (13, 8.5))
    (errors, lead, returns), (steps, bands, volatility) = figure.subplots(2, 3)
    ahead = np.arange(1, report.walk.settings.horizon + 1)
    for who, colour in _COLOURS.items():
        style = {"color": colour, "label": who, "marker": "o", "markersize": 3, "linewidth": 2 if who == MODEL else 1}
        errors.plot(ahead, scores[f"{who} crps"].mean(0), **style)
        if who != LAST_CLOSE:
            steps.plot(ahead, scores[f"{who} inside"].mean(0), **style)
            bands.plot(BANDS, scores[f"{who} bands"].mean(0), **style)
    steps.axhline(BANDS[BAND], **_GUIDE)
    steps.set_ylim(0, 1)
    bands.plot([0, 1], [0, 1], **_GUIDE)
    for axes in (errors, steps):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    _label(errors, "CRPS (lower is better)", "bars ahead", "of the last close")
    _label(steps, f"What the {BANDS[BAND]:.0%} band covers", "bars ahead")
    _label(bands, "What each band covers", "claimed", "covered", "xy")

    dates, own = _dated(lead, np.unique(scores["cutoff"]), report.walk.market.zone), scores[f"{MODEL} crps"].mean(1)
    for who in WALKS:
        rival = scores[f"{who} crps"].mean(1)
        gains = np.bincount(report.boot.date_of, rival - own).cumsum() / (rival.sum() or 1)
        lead.plot(dates, gains, color=_COLOURS[who], label=f"over {who}")
    lead.axhline(0, **_GUIDE)
    _label(lead, "The model's CRPS lead as it builds up", y="of the baseline's whole CRPS")

    _scatter(returns, scores[f"{MODEL} return"], scores["actual return"])
    _label(returns, "Return over the horizon", "forecast", "actual", "xy")
    _scatter(volatility, scores[f"{MODEL} volatility"], scores["actual volatility"])
    _label(volatility, "Realised volatility", "forecast", "actual", "xy")
    return _finish(figure, path)


def plot_backtest(result: "Backtest", path: Path) -> Figure:
    figure = _page(result.heading, [result.verdict], result.walk.runtime.label, (10, 8))
    equity, excess, fall = figure.subplots(3, sharex=True, height_ratios=[2, 1, 1])
    frame, dates = result.to_frame(), _dated(fall, result.timeline, result.walk.market.zone)
    equity.plot(dates, frame["equity"], color=_COLOURS[MODEL], linewidth=2, label="portfolio, after costs")
    equity.plot(dates, frame["benchmark"], color=_COLOURS[LAST_CLOSE], label="benchmark")
    excess.plot(dates, frame["equity"] / frame["benchmark"] - 1, color=_COLOURS[MODEL])
    excess.axhline(0, **_GUIDE)
    fall.fill_between(dates, frame["drawdown"], color=_COLOURS[RANDOM_WALK], alpha=0.5, linewidth=0)
    _label(equity, "Equity", percent="")
    _label(excess, "Ahead of the benchmark")
    _label(fall, "Drawdown")
    return _finish(figure, path)
