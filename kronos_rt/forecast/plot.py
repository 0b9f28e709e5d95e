"""A forecast as a picture. Bars are spaced evenly, so closed hours leave no gaps."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib import font_manager, rcParams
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
from kronos_rt.forecast.inputs import ForecastInput
from kronos_rt.io.files import atomic

PICTURES = ("png", "svg", "pdf", "jpg", "jpeg", "webp")
MAX_PANELS = 12
_UP, _DOWN, _FORECAST, _MUTED = "#1b9e77", "#d95f02", "#2b5fb4", "#666666"


class ForecastPanel(NamedTuple):
    """What the picture shows of one series."""

    series: ForecastInput
    paths: np.ndarray  # [samples, horizon, 6]
    bands: np.ndarray  # [horizon, 5]: the 10, 25, 50, 75 and 90% quantiles of close; NaN for too few paths
    outlook: str | None  # the figures beside the title; None if the forecast is unreliable


class Picture(Figure):
    """A figure that a notebook can show without pyplot, which has global state."""

    def _repr_png_(self) -> bytes:
        from io import BytesIO

        self.savefig(data := BytesIO(), format="png")
        return data.getvalue()


def check_picture(path: str | os.PathLike[str]) -> None:
    """Raise OptionError unless the path ends in the extension of a picture format."""
    if Path(path).suffix.lower().removeprefix(".") not in PICTURES:
        raise OptionError(f"can't draw to {os.fspath(path)}: its name must end in .{', .'.join(PICTURES)}")


def save_picture(figure: Figure, path: str | os.PathLike[str]) -> None:
    """Save a figure atomically, in the format of the path's extension. Raises OptionError for any other."""
    check_picture(path)
    with atomic(path) as staged:
        figure.savefig(staged)


def fonts_for(text: str) -> list[str]:
    """Return font families for `text`: the default, and then installed ones with the characters that it lacks.

    Matplotlib's default font has no Chinese, Japanese or Korean, and it tries only the fonts that it is given.
    """

    def lacking(characters: set[str], file: str) -> set[str]:
        font = font_manager.get_font(file)
        return {character for character in characters if not font.get_char_index(ord(character))}

    families = list(rcParams["font.family"])
    missing = lacking(set(filter(str.isprintable, text)), font_manager.findfont(font_manager.FontProperties()))
    for entry in sorted(font_manager.fontManager.ttflist, key=lambda entry: ("Sans" not in entry.name, entry.name)):
        if not missing:
            break
        # The "Last Resort" font has a placeholder for every character. Matplotlib's list may name a removed file.
        if not entry.name.startswith("Last Resort") and Path(entry.fname).exists():
            still_missing = lacking(missing, entry.fname)
            if still_missing != missing:
                families.append(entry.name)
            missing = still_missing
    return families


def plot_forecast(
    panels: Sequence[ForecastPanel], caption: str, path: str | os.PathLike[str] | None, history: int | None, paths: int
) -> Figure:
    """Draw `panels` one above another with a `caption`, and return the figure. `Forecast.plot` gives the options."""
    horizon = len(panels[0].bands)
    history = max(3 * horizon, 60) if history is None else whole_number("history", history, 1)
    paths = whole_number("paths", paths, 0)
    figure = Picture(figsize=(11, 5.6 if len(panels) == 1 else 4 * len(panels)), dpi=130, layout="constrained")
    FigureCanvasAgg(figure)
    grid = figure.add_gridspec(2 * len(panels), height_ratios=[4, 1] * len(panels))
    for row, panel in enumerate(panels):
        past, future = panel.series.history, panel.series.future
        bars = past.values[-history:]
        has_volume = bool(bars[:, VOLUME].any())
        prices = figure.add_subplot(grid[2 * row : 2 * row + (1 if has_volume else 2)])
        stacked = [prices, figure.add_subplot(grid[2 * row + 1], sharex=prices)] if has_volume else [prices]
        _draw_candles(prices, bars)
        _draw_future(prices, panel.series.last_close, panel.bands, panel.paths[:paths, :, CLOSE])
        if has_volume:
            _draw_volume(stacked[1], bars, panel.paths[..., VOLUME].mean(0))
            prices.tick_params(labelbottom=False)
        _label_times(stacked[-1], np.concatenate([past.instants[-history:], future]), len(bars), panel.series.zone)
        _label_panel(prices, panel)
        for axes in stacked:
            axes.axvline(0.5, color=_MUTED, linewidth=0.7, linestyle=":")
            axes.grid(color="#e8e8e8", linewidth=0.6)
            axes.set_axisbelow(True)
            axes.spines[["top", "right"]].set_visible(False)
            axes.tick_params(labelsize=9)
    figure.axes[0].legend(loc="best", ncols=2, fontsize=9, frameon=False)
    figure.supxlabel(
        caption, x=0.995, ha="right", fontsize=9, color=_MUTED, fontfamily=fonts_for(caption), parse_math=False
    )
    if path is not None:
        save_picture(figure, path)
    return figure


def choose_series(symbols: list[str | None], wanted: str | Sequence[str] | None) -> list[int]:
    """Return the positions of the `wanted` symbols, or the first four. Raises OptionError if one is absent."""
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
    for low, high, alpha, label in ((q10, q90, 0.14, "80% band"), (q25, q75, 0.26, "50% band")):
        if np.isfinite(low).all():
            axes.fill_between(steps, low, high, color=_FORECAST, alpha=alpha, linewidth=0, label=label)
    axes.plot(steps, median, color=_FORECAST, linewidth=2, label="Median close", zorder=3)
    axes.margins(y=0.1)
    if np.isfinite(bands).all():
        axes.set_ylim(axes.get_ylim())  # One wild path must not flatten the bands.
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


def _label_panel(axes: Axes, panel: ForecastPanel) -> None:
    symbol, horizon = panel.series.symbol, plural(len(panel.bands), "bar")
    title = f"{symbol[:40]}: the next {horizon}" if symbol else f"The next {horizon}"
    axes.set_title(title, loc="left", fontsize=12, fontweight="bold", fontfamily=fonts_for(title), parse_math=False)
    if panel.outlook is None:
        axes.set_title("Unreliable: the model can't see this history properly", loc="right", fontsize=10, color=_DOWN)
    else:
        axes.set_title(panel.outlook, loc="right", fontsize=10)
