"""Stratified paths in a forecast, and what the forecast says about their error."""

from unittest import mock

import numpy as np
import pandas as pd
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager

import kronos_rt
from kronos_rt import OptionError
from tests.oracle import synthetic_bars

BARS = synthetic_bars(60)


def universe(symbols):
    return pd.concat(synthetic_bars(60, seed).assign(symbol=symbol) for seed, symbol in enumerate(symbols))


@pytest.fixture(scope="module")
def demo():
    return kronos_rt.load("demo", threads=1)


def test_stratified_paths_are_worth_several_independent_ones_and_know_their_error(demo):
    bars = kronos_rt.sample_bars().tail(64)
    spreads = []
    for independent in (False, True):
        forecasts = [demo.forecast(bars, 4, seed=seed, independent=independent) for seed in range(150)]
        spreads.append(np.std([forecast.expected_return[0] for forecast in forecasts], axis=0))
        ratios = np.sqrt(np.mean([forecast.standard_error[0] ** 2 for forecast in forecasts], axis=0)) / spreads[-1]
        assert ratios.min() >= 0.8 and ratios.max() <= 1.3
    assert ((spreads[1] / spreads[0]) ** 2 > 8).all()


@pytest.mark.parametrize("samples", [1, 2, 3, 5, 32])
def test_any_number_of_paths_gives_every_view(rt, samples):
    forecast = rt.forecast(BARS, 3, samples=samples)
    frame = forecast.to_frame()
    assert frame["close_q50"].notna().all() and frame["close_q10"].notna().all() == (samples >= 9)
    assert frame["standard_error"].notna().all() == (samples >= 4)
    axes = forecast.plot().axes[0]
    labels = [text.get_text() for text in axes.get_legend().get_texts()]
    assert ("80% band" in labels, "50% band" in labels) == (samples >= 9, samples >= 3)
    assert ("standard error" in axes.get_title("right")) == (samples >= 4)
    assert len(forecast.summary()) == len(forecast.risk(-0.01, 0.01)) == 1 and "<table" in forecast._repr_html_()


def test_a_longer_horizon_begins_with_the_same_paths_and_quantiles(rt):
    short, long = (rt.forecast(BARS, horizon, lookback=20, samples=11) for horizon in (2, 6))
    np.testing.assert_array_equal(short.paths, long.paths[:, :, :2])
    np.testing.assert_array_equal(short.quantiles(), long.quantiles()[:, :2])


@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_k": 1}], ids=str)
def test_greedy_sampling_computes_one_path(rt, options):
    with mock.patch.object(rt.engine, "forecast", wraps=rt.engine.forecast) as run:
        forecast = rt.forecast(BARS, 3, samples=500, **options)
    assert run.call_args.args[1].shape == (1, 1, 3, 2) and forecast.paths.shape == (1, 500, 3, 6)
    assert (forecast.paths == rt.forecast(BARS, 3, samples=1, **options).paths).all()
    assert (forecast.standard_error == 0).all()
    assert (forecast.quantiles([0, 0.0001, 1]) == forecast.paths[:, 0, :, 3, None]).all() and not forecast.notes
    streamed = rt.stream(BARS, 2, samples=5, **options).forecast().paths
    assert streamed.shape == (1, 5, 2, 6) and (streamed == streamed[:, :1]).all()


def test_a_level_that_needs_more_paths_is_nan_with_one_note(rt, caplog):
    live = rt.stream(BARS, 2, seed=77)
    for forecast in (live.forecast(), live.forecast()):
        assert np.isnan(forecast.quantiles([0.001, 0.05, 0.99])).all((0, 1)).tolist() == [True, False, True]
        forecast.to_frame([0.001, 0.05, 0.99])
    note = "with 32 paths, each quantile at 0.1%, 99% is NaN: that needs `samples` of at least 999"
    assert forecast.notes == caplog.messages == [note]
    assert np.isnan(forecast.quantiles(0, "low")).all() and "no forecast has enough" in forecast.notes[-1]


def test_a_scan_says_when_its_ranking_is_noise(demo):
    # All symbols have the same bars, so only their random numbers tell them apart.
    same = pd.concat(BARS.assign(symbol=f"S{i}") for i in range(40))
    noisy = demo.forecast(same, 2)
    assert noisy.rank_stability < 0.5 and "mostly sampling noise" in noisy.notes[1] and "`samples`" in noisy.notes[1]
    assert "may be mostly sampling noise" in demo.forecast(same, 2, samples=1).notes[1]
    greedy = demo.forecast(universe("ABCDEFGHIJKL"), 2, temperature=0)
    assert greedy.rank_stability == 1 and not any("noise" in note for note in greedy.notes)
    assert np.isnan(demo.forecast(universe("AB"), 2).rank_stability)


def test_one_symbols_forecast(rt):
    bars = pd.concat([universe("AB"), BARS.tail(3).assign(symbol="new")])
    forecast = rt.forecast(bars, 3)
    assert list(forecast) == ["A", "B"] and "B" in forecast and "new" not in forecast
    pd.testing.assert_frame_equal(forecast["B"].to_frame(), rt.forecast(bars[bars["symbol"] == "B"], 3).to_frame())
    assert forecast["B"].notes == []
    with pytest.raises(KeyError, match=r"^symbol 'new' is not in this forecast: only 3 bars"):
        forecast["new"]
    with pytest.raises(OptionError, match="symbol 0 is not"):
        forecast[0]


def test_a_notebook_gets_a_table_in_which_symbols_stay_text(demo):
    hostile = "<b>$x$&"
    forecast = demo.forecast(pd.concat([universe([hostile, "B"]), BARS.tail(3).assign(symbol="<i>")]), 2)
    for page in (forecast._repr_html_(), forecast[hostile]._repr_html_()):
        assert "<b>" not in page and "<i>" not in page and "&lt;b&gt;$x$&amp;" in page
        assert f"<td>{forecast.standard_error[0, -1]:.2%}</td>" in page and forecast.notes[0][:20] in page


@pytest.mark.filterwarnings("error")
def test_a_plot_uses_an_installed_font_that_has_the_symbol(rt, tmp_path, monkeypatch):
    builder, glyphs = FontBuilder(1000), [".notdef", "mao"]
    builder.setupGlyphOrder(glyphs)
    builder.setupCharacterMap({ord("茅"): "mao"})
    builder.setupGlyf({name: TTGlyphPen(None).glyph() for name in glyphs})
    builder.setupHorizontalMetrics(dict.fromkeys(glyphs, (1000, 0)))
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": "A Test Sans", "styleName": "Regular"})
    builder.setupOS2()
    builder.setupPost()
    builder.save(tmp_path / "test.ttf")
    monkeypatch.setattr(font_manager.fontManager, "ttflist", list(font_manager.fontManager.ttflist))
    font_manager.fontManager.addfont(tmp_path / "test.ttf")
    # A missing glyph is a warning, which fails this test.
    figure = rt.forecast(universe(["茅"]), 2).plot(tmp_path / "plot.png")
    assert figure.axes[0].get_title("left").startswith("茅")
