"""A forecast as a picture. Bars are spaced evenly, so closed hours leave no gaps."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from kronos_rt.data.checks import whole_number
from kronos_rt.data.clock import DAY, MINUTE, bar_size, to_wall
from kronos_rt.data.messages import plural
from kronos_rt.data.series import CLOSE, HIGH, LOW, OPEN, VOLUME
from kronos_rt.errors import OptionError
from kronos_rt.io.files import atomic

if TYPE_CHECKING:
    from kronos_rt.forecast.result import Forecast

PICTURES = ("png", "svg", "pdf", "jpg", "jpeg", "webp")
MAX_PANELS = 12
_UP, _DOWN, _FORECAST, _MUTED = "#1b9e77", "#d95f02", "#2b5fb4", "#666666"


class Picture(Figure):
    """A figure that a notebook can show, though pyplot, with its global state, is never loaded."""

    def _repr_png_(self) -> bytes:
        from io import BytesIO

        self.savefig(data := BytesIO(), format="png")
        return data.getvalue()


def check_picture(path: str | os.PathLike[str]) -> None:
    if Path(path).suffix.lower().removeprefix(".") not in PICTURES:
        raise OptionError(f"can't draw to {os.fspath(path)}: its name must end in .{', .'.join(PICTURES)}")


def save_picture(figure: Figure, path: str | os.PathLike[str]) -> None:
    check_picture(path)
    with atomic(path) as staged:
        figure.savefig(staged)


def plot_forecast(
    forecast: "Forecast",
    path: str | os.PathLike[str] | None,
    symbol: str | Sequence[str] | None,
    history: int | None,
    paths: int,
) -> Figure:
    chosen = _choose(forecast.symbols, symbol)
    history = max(3 * forecast.settings.horizon, 60) if history is None else whole_number("history", history, 1)
    paths = whole_number("paths", paths, 0)
    figure = Picture(figsize=(11, 5.6 if len(chosen) == 1 else 4 * len(chosen)), dpi=130, layout="constrained")
    FigureCanvasAgg(figure)
    grid = figure.add_gridspec(2 * len(chosen), height_ratios=[4, 1] * len(chosen))
    bands = forecast.quantiles([0.1, 0.25, 0.5, 0.75, 0.9])
    for row, series in enumerate(chosen):
        origin = forecast.inputs[series]
        bars = origin.history.values[-history:]
        has_volume = bool(bars[:, VOLUME].any())
        prices = figure.add_subplot(grid[2 * row : 2 * row + (1 if has_volume else 2)])
        axes = [prices, figure.add_subplot(grid[2 * row + 1], sharex=prices)] if has_volume else [prices]
        _draw_candles(prices, bars)
        _draw_future(prices, origin.last_close, bands[series], forecast.paths[series, :paths, :, CLOSE])
        if has_volume:
            _draw_volume(axes[1], bars, forecast.mean[series, :, VOLUME])
            prices.tick_params(labelbottom=False)
        _label_times(
            axes[-1], np.concatenate([origin.history.instants[-history:], origin.future]), len(bars), origin.zone
        )
        _label_panel(prices, forecast, series)
        for panel in axes:
            panel.axvline(0.5, color=_MUTED, linewidth=0.7, linestyle=":")
            panel.grid(color="#e8e8e8", linewidth=0.6)
            panel.set_axisbelow(True)
            panel.spines[["top", "right"]].set_visible(False)
            panel.tick_params(labelsize=9)
    figure.axes[0].legend(loc="best", ncols=2, fontsize=9, frameon=False)
    caption = f"{forecast.label.title}, {plural(forecast.paths.shape[1], 'path')}"
    if symbol is None and len(chosen) < len(forecast.inputs):
        caption += f"; the first {len(chosen)} of {len(forecast.inputs)} symbols"
    figure.supxlabel(f"Model: {caption}", x=0.995, ha="right", fontsize=9, color=_MUTED, parse_math=False)
    if path is not None:
        save_picture(figure, path)
    return figure


def _choose(symbols: list[str | None], wanted: str | Sequence[str] | None) -> list[int]:
    if wanted is None:
        return list(range(min(len(symbols), 4)))
    names = [wanted] if isinstance(wanted, str) else list(wanted)
    if not 1 <= len(names) <= MAX_PANELS:
        raise OptionError(f"a picture holds from 1 to {MAX_PANELS} symbols, not {len(names)}")
    if absent := [name for name in names if name not in symbols]:
        raise OptionError(f"symbol {absent[0]!r} is not in this forecast")
    return [symbols.index(name) for name in names]


def _colours(bars: np.ndarray) -> list[str]:
    return [_UP if rising else _DOWN for rising in bars[:, CLOSE] >= bars[:, OPEN]]


def _boxes(axes: Axes, first: int, bottoms: np.ndarray, tops: np.ndarray, colours: list[str], alpha: float) -> None:
    """Boxes side by side, as one artist. The last bar of history is at 0."""
    xs = np.arange(first, first + len(tops))[:, None] + [-0.33, 0.33, 0.33, -0.33]
    corners = np.stack([xs, np.stack([bottoms, bottoms, tops, tops], axis=1)], axis=2)
    axes.add_collection(PolyCollection(list(corners), color=colours, linewidths=0.6, alpha=alpha))
    axes.autoscale_view()


def _draw_candles(axes: Axes, bars: np.ndarray) -> None:
    axes.vlines(np.arange(1 - len(bars), 1), bars[:, LOW], bars[:, HIGH], colors=_colours(bars), linewidth=0.8)
    _boxes(axes, 1 - len(bars), bars[:, OPEN], bars[:, CLOSE], _colours(bars), 1)
    axes.ticklabel_format(axis="y", style="plain", useOffset=False)


def _draw_future(axes: Axes, last_close: float, bands: np.ndarray, closes: np.ndarray) -> None:
    steps = np.arange(len(bands) + 1)
    q10, q25, median, q75, q90 = np.insert(bands.T, 0, last_close, axis=1)
    axes.fill_between(steps, q10, q90, color=_FORECAST, alpha=0.14, linewidth=0, label="80% band")
    axes.fill_between(steps, q25, q75, color=_FORECAST, alpha=0.26, linewidth=0, label="50% band")
    axes.plot(steps, median, color=_FORECAST, linewidth=2, label="Median close", zorder=3)
    axes.margins(y=0.1)
    axes.set_ylim(axes.get_ylim())  # one wild path must not flatten the rest
    for i, path in enumerate(np.insert(closes, 0, last_close, axis=1)):
        axes.plot(steps, path, color=_FORECAST, linewidth=0.6, alpha=0.45, label=None if i else "Sampled paths")


def _draw_volume(axes: Axes, bars: np.ndarray, expected: np.ndarray) -> None:
    _boxes(axes, 1 - len(bars), np.zeros(len(bars)), bars[:, VOLUME], _colours(bars), 0.6)
    _boxes(axes, 1, np.zeros(len(expected)), expected, [_FORECAST], 0.35)
    axes.set_ylim(bottom=0)
    axes.set_ylabel("Volume", fontsize=9)
    axes.yaxis.set_major_locator(MaxNLocator(3))
    axes.yaxis.set_major_formatter(EngFormatter(sep="") if bars[:, VOLUME].max() >= 1000 else "{x:g}")


def _label_times(axes: Axes, instants: np.ndarray, past: int, zone: str | None) -> None:
    first, last, size = 1 - past, len(instants) - past, bar_size(instants)
    ticks = [int(tick) for tick in MaxNLocator(9, integer=True).tick_values(first, last) if first <= tick <= last]
    walls = to_wall(instants, zone)[np.array(ticks) - first].view("M8[ns]")
    texts = np.datetime_as_string(walls, unit="D" if size > 0.9 * DAY else "m" if size >= MINUTE else "s")
    axes.set_xticks(ticks, ["\n".join(reversed(text.split("T"))) for text in texts])
    axes.set_xlim(first - 1, last + 1)
    if zone and size < 0.9 * DAY:
        axes.set_xlabel(zone, fontsize=9, color=_MUTED, parse_math=False)


def _label_panel(axes: Axes, forecast: "Forecast", series: int) -> None:
    symbol, horizon = forecast.symbols[series], plural(forecast.settings.horizon, "bar")
    title = f"{symbol[:40]}: the next {horizon}" if symbol else f"The next {horizon}"
    axes.set_title(title, loc="left", fontsize=12, fontweight="bold", parse_math=False)
    if forecast.reliable[series]:
        gain = forecast.expected_return[series, -1]
        outlook = f"chance of a rise {forecast.prob_up[series, -1]:.0%}"
        axes.set_title(outlook + f", expected return {gain:+.2%}" * bool(np.isfinite(gain)), loc="right", fontsize=10)
    else:
        axes.set_title("Unreliable: the model can't see this history properly", loc="right", fontsize=10, color=_DOWN)
