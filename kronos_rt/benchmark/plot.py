"""A benchmark's results as a picture: the distribution of the latencies, and where the time goes."""

import os
from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, NullLocator

from kronos_rt.benchmark.floor import PHASES
from kronos_rt.benchmark.replay import Samples
from kronos_rt.benchmark.report import conditions, heading, milliseconds, names, over_floor
from kronos_rt.benchmark.results import CaseResult, Report
from kronos_rt.forecast.plot import fonts_for, save_picture

_TICKS = {1: "min", 2: "p50", 10: "p90", 100: "p99", 1_000: "p99.9", 10_000: "p99.99", 100_000: "p99.999"}
_SINGLE_CALLS = 10
_LINE_STYLES = ("-", "--", ":", "-.")


def plot(report: Report, samples: Sequence[Samples], path: str | os.PathLike[str]) -> None:
    """Draw `report`, and the `samples` of each of its results, to the file `path`."""
    results, labels = report["results"], names(report)
    heights = max(4, 0.25 * len(results)), 1.2 + 0.35 * len(results)
    figure = Figure(figsize=(11, sum(heights) + 0.6), layout="constrained")
    grid = figure.add_gridspec(2, 1, height_ratios=heights)
    _draw_distribution(figure.add_subfigure(grid[0]).subplots(), samples, labels)
    _draw_phases(figure.add_subfigure(grid[1]).subplots(), results, labels)
    title = f"{heading(report)}\n{conditions(report)}"
    figure.suptitle(title, x=0.01, ha="left", size="medium", family=fonts_for(title), parse_math=False)
    save_picture(figure, path)


def _draw_distribution(axes: Axes, samples: Sequence[Samples], labels: Sequence[str]) -> None:
    """Draw latency against its percentile, on an axis that gives each further nine of the tail the same room."""
    colours = colormaps["tab10"]
    for i, (own, label) in enumerate(zip(samples, labels, strict=True)):
        count = len(own["latency"])
        places, latencies = count / np.arange(count, 0, -1), 1000 * np.sort(own["latency"])
        colour, style = colours(i % colours.N), _LINE_STYLES[i // colours.N % len(_LINE_STYLES)]
        # The line ends where too few calls are left to give a percentile, as the table does.
        line_end = max(count - _SINGLE_CALLS, 0)
        axes.plot(places[:line_end], latencies[:line_end], color=colour, linestyle=style, label=label)
        axes.plot(places[line_end:], latencies[line_end:], ".", color=colour)
    end = 1.3 * max(2, *(len(own["latency"]) for own in samples))
    ticks = {place: name for place, name in _TICKS.items() if place < end}
    axes.set(xscale="log", yscale="log", xlim=(1, end), ylabel="latency, ms")
    axes.set_xlabel("percentile of the calls; the dots are the ten slowest calls")
    axes.set_xticks(list(ticks), list(ticks.values()))
    axes.xaxis.set_minor_locator(NullLocator())
    low, high = axes.get_ylim()
    axes.set_ylim(low / 1.3, high * 1.3)
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high > 10 * low else (1, 1.5, 2, 3, 5, 7)))
    axes.yaxis.set_major_formatter("{x:,g}")
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def _draw_phases(axes: Axes, results: Sequence[CaseResult], labels: Sequence[str]) -> None:
    """Draw a bar for each result, cut into its phases, in units of its floor."""
    # The library has no phases to show, since nothing can look inside its calls.
    times = [result["phases"] or {"library": 1} for result in results]
    phases = (*PHASES, "python") if results[0]["phases"] else ("library",)
    rows, left = range(len(results)), np.zeros(len(results))
    for i, phase in enumerate(phases):
        widths = [own[phase] / sum(own.values()) * over_floor(one) for own, one in zip(times, results, strict=True)]
        bars = axes.barh(rows, widths, 0.6, left=left, label=phase, color=colormaps["Set2"](i))
        left = left + widths
    axes.bar_label(bars, [_bar_label(result) for result in results], padding=4)
    axes.axvline(1, color="black", linewidth=1, zorder=0)
    axes.set_yticks(rows, labels)
    axes.set(xlim=(0, 1.5 * max(1, *left)), ylim=(len(results) - 0.5, -0.5))
    axes.set_xlabel("median call over its float32 floor")
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=len(phases), frameon=False)


def _bar_label(result: CaseResult) -> str:
    label = f"{milliseconds(result['median_call'])} ms"
    if result["kl"] is not None:
        label += f", KL {result['kl']:.1e}"
    if "reference" in result:
        label += f", {result['reference'] / result['median_call']:,.0f}x the reference"
    return label
