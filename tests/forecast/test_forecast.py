"""From a frame to a forecast, on a tiny random model."""

import json
import logging
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import kronos_rt
from kronos_rt import DataError, OptionError
from kronos_rt.model.checkpoint import load_checkpoint
from tests.data.bars import PRICES, known_bars
from tests.oracle import reference_greedy, synthetic_bars

COLUMNS = [*PRICES, "volume", "amount"]


@pytest.fixture(scope="module")
def rt(tiny_folder):
    return kronos_rt.load(tiny_folder, max_context=96, threads=1)


def universe(**frames):
    return pd.concat([bars.assign(symbol=symbol) for symbol, bars in frames.items()], ignore_index=True)


def assert_valid(bars):
    assert np.isfinite(bars).all()
    assert (bars[..., 1] == bars[..., :4].max(-1)).all()
    assert (bars[..., 2] == bars[..., :4].min(-1)).all()
    assert (bars[..., 4:] >= 0).all()


def test_defaults(rt):
    bars = synthetic_bars(300)
    fc = rt.forecast(bars)
    assert (fc.paths.shape, fc.paths.dtype) == ((1, 32, 24, 6), np.float64)
    assert_valid(fc.paths)
    frame = fc.to_frame()
    assert list(frame) == [
        "timestamp",
        *COLUMNS,
        "close_q10",
        "close_q50",
        "close_q90",
        "prob_up",
        "expected_return",
        "standard_error",
        "status",
    ]
    assert frame["timestamp"].tolist() == pd.date_range(bars["timestamp"].iloc[-1], periods=25, freq="h")[1:].tolist()
    health = fc.health.iloc[0]
    assert (health["status"], health["bars"], health["last_timestamp"]) == ("ok", 96 - 24, bars["timestamp"].iloc[-1])
    assert fc.notes == []


def test_raw_greedy_paths_are_the_references(tiny_folder):
    bars = synthetic_bars(34, freq="95min", start="2024-02-28", price=5000)
    history, future = bars[:28], bars["timestamp"][28:]
    fc = kronos_rt.load(tiny_folder, threads=1).forecast(
        history, future=future, lookback=28, top_k=1, samples=1, raw=True
    )
    expected = reference_greedy(load_checkpoint(tiny_folder), history, future)
    spread = history[COLUMNS].to_numpy().std(0)
    np.testing.assert_allclose(fc.paths[0, 0] / spread, np.asarray(expected) / spread, rtol=1e-5, atol=1e-4)


def test_figures_follow_from_the_paths(rt):
    bars = synthetic_bars(100)
    fc, last = rt.forecast(bars, 5, samples=41, independent=True), bars["close"].iloc[-1]
    closes, levels = fc.paths[0, ..., 3], [0.025, 0.3, 0.5, 0.97]
    np.testing.assert_allclose(fc.mean[0], fc.paths[0].mean(0))
    np.testing.assert_allclose(fc.quantiles(levels)[0].T, np.quantile(closes, levels, axis=0, method="weibull"))
    np.testing.assert_allclose(fc.quantiles(0.5, "high")[0, :, 0], np.median(fc.paths[0, ..., 1], axis=0))
    np.testing.assert_array_equal(fc.prob_up[0], (closes > last).mean(0))
    np.testing.assert_allclose(fc.expected_return[0], closes.mean(0) / last - 1)
    np.testing.assert_allclose(fc.standard_error[0], closes.std(0, ddof=1) / np.sqrt(41) / last)
    returns = np.diff(np.log(np.insert(closes, 0, last, axis=1)))
    assert fc.summary()["volatility"][0] == pytest.approx(np.linalg.norm(returns, axis=1).mean())
    np.testing.assert_array_equal(fc.to_frame([0.025])["close_q2.5"], fc.quantiles(0.025)[0, :, 0])
    np.testing.assert_array_equal(fc.paths_frame().query("path == 3")[COLUMNS], fc.paths[0, 3])
    corrected = replace(fc, correction=lambda _, levels, values: values + levels)
    np.testing.assert_allclose(corrected.to_frame()["close_q90"], fc.to_frame()["close_q90"] + 0.9)


def test_a_seed_repeats_and_a_symbols_paths_do_not_depend_on_the_others(rt):
    a, b = synthetic_bars(100, 1), synthetic_bars(100, 2)[60:]
    both = rt.forecast(universe(B=b, A=a), 4)
    assert both.symbols == ["B", "A"]
    np.testing.assert_array_equal(both.paths[1], rt.forecast(universe(A=a), 4).paths[0])
    assert not np.array_equal(both.paths, rt.forecast(universe(B=b, A=a), 4, seed=1).paths)
    np.testing.assert_array_equal(both.to_frame().query("symbol == 'A'")[COLUMNS], both.mean[1])


def test_every_kind_of_input_gives_the_same_paths(rt, tmp_path):
    bars = known_bars(100)
    bars[::-1].to_csv(tmp_path / "bars.csv", sep=";", decimal=",")
    before, expected = bars.copy(), rt.forecast(bars, 3).paths
    for source in (
        bars.set_index("timestamp"),
        pl.from_pandas(bars),
        pa.Table.from_pandas(bars),
        tmp_path / "bars.csv",
    ):
        np.testing.assert_array_equal(rt.forecast(source, 3).paths, expected)
    pd.testing.assert_frame_equal(bars, before)


def test_the_model_sees_the_wall_clock(rt):
    naive = synthetic_bars(60)
    tokyo = naive.assign(timestamp=naive["timestamp"].dt.tz_localize("Asia/Tokyo"))
    greedy = [
        rt.forecast(bars, 6, temperature=0, samples=1)
        for bars in (naive, tokyo, kronos_rt.read_bars(tokyo, timezone="UTC"))
    ]
    np.testing.assert_array_equal(greedy[0].paths, greedy[1].paths)
    assert not np.array_equal(greedy[0].paths, greedy[2].paths)
    np.testing.assert_array_equal(greedy[1].timestamps[0], greedy[0].to_frame()["timestamp"])
    assert str(greedy[1].to_frame()["timestamp"].dt.tz) == "Asia/Tokyo"


def test_presets_yield_to_options(rt):
    bars = synthetic_bars(50)
    np.testing.assert_array_equal(
        rt.forecast(bars, 3, preset="price", top_p=0.5).paths,
        rt.forecast(bars, 3, temperature=0.6, top_p=0.5, samples=10).paths,
    )


@pytest.mark.parametrize("scale", [1e-7, 1e5])
def test_any_price_level_gives_the_same_forecast(rt, scale):
    bars = synthetic_bars(80).drop(columns="amount")
    scaled = rt.forecast(bars.assign(**{name: bars[name] * scale for name in PRICES}), 4)
    np.testing.assert_allclose(scaled.paths[..., :4] / scale, rt.forecast(bars, 4).paths[..., :4], rtol=1e-6)


def test_flat_dry_negative_and_collapsing_series(rt):
    bars = synthetic_bars(80)
    flat = rt.forecast(bars.assign(**dict.fromkeys(PRICES, 0.3)), 4)
    assert (flat.paths[..., :4] == 0.3).all()
    assert (flat.expected_return == 0).all() and (flat.prob_up == 0).all() and flat.volatility == 0 and flat.reliable

    dry = rt.forecast(bars[["timestamp", *PRICES]], 4)
    assert not dry.paths[..., 4:].any()

    negative = rt.forecast(bars.assign(**{name: bars[name] - 200 for name in PRICES}), 4)
    assert (negative.paths[..., :4] < 0).all() and negative.volatility > 0
    assert (np.sign(negative.expected_return) == np.sign(negative.mean[..., 3] - negative.last_close)).all()

    collapsing = rt.forecast(bars.assign(**{name: bars[name] * 0.93**bars.index for name in PRICES}), 4)
    assert (collapsing.paths[..., :4] > 0).all()
    for fc in (flat, dry, negative, collapsing):
        assert_valid(fc.paths)
        assert_valid(fc.mean)


def test_cleaning_is_reported_and_gives_the_clean_forecast(rt):
    bars = known_bars(80)
    spoilt = bars.copy()
    spoilt.loc[60, PRICES] *= 10
    spoilt.loc[65, COLUMNS] = np.nan
    fc = rt.forecast(spoilt, 4)
    np.testing.assert_array_equal(fc.paths, rt.forecast(bars.drop([60, 65]), 4).paths)
    assert fc.health["bad_bars"][0] == 1
    assert fc.notes == ["dropped 1 row without prices", "dropped 1 bad bar (zero prices or isolated ticks)"]
    assert rt.forecast(spoilt, 4, clean=False).health[["bad_bars", "clipped_bars"]].values.tolist() == [[0, 1]]


def test_a_clipped_last_close_is_unreliable(rt):
    bars = known_bars(80)
    bars.loc[79, ["close", "high"]] *= 1.6
    fc = rt.forecast(bars, 4)
    assert set(fc.to_frame()["status"]) == set(fc.health["status"]) == {"unreliable"}
    assert "unreliable" in repr(fc)


def test_a_scan_lists_what_it_leaves_out(rt, caplog):
    good = known_bars(80)
    infinite, holed, split = good.copy(), good.copy(), good.copy()
    infinite.loc[70, "high"], holed.loc[70, "low"] = np.inf, np.nan
    split.loc[75:, PRICES] /= 2
    halted = good.copy()
    halted.loc[77:, PRICES], halted.loc[77:, "volume"] = 1500, 0
    twice = pd.concat([good, good.tail(1).assign(open=good["low"].iloc[-1] - 1)])
    bars = universe(
        INF=infinite, OK=good, NAN=holed, SHORT=good[70:], OLD=good[:79], SPLIT=split, HALT=halted, TWICE=twice
    )
    with caplog.at_level(logging.WARNING):
        fc = rt.forecast(bars, 3)
    assert (fc.symbols, caplog.messages) == (["OK"], ["left out 7 of 8 symbols"])
    reasons = fc.health.query("status == 'left out'").set_index("symbol")["reason"]
    words = {"INF": "row 70, column 'high'", "NAN": "column 'low'", "SHORT": "only 10 bars", "OLD": "stale"}
    words |= {"SPLIT": "jump of -50%", "HALT": "stale", "TWICE": "different bars"}
    assert {symbol: words[symbol] in reason for symbol, reason in reasons.items()} == dict.fromkeys(words, True)

    earlier = rt.forecast(bars, 3, as_of=good["timestamp"][69])
    assert [symbol.symbol for symbol in earlier.left_out] == ["SHORT"]
    with pytest.raises(DataError, match="none of the 2 symbols"):
        rt.forecast(universe(A=good[:5], B=infinite), 3)


def test_a_closed_or_thin_market_is_not_stale(rt):
    coin, stock = known_bars(61, start="2024-01-03"), known_bars(45, start="2024-01-01", freq="B")
    assert rt.forecast(universe(COIN=coin, STOCK=stock), 2).symbols == ["COIN", "STOCK"]  # on a Sunday
    busy = synthetic_bars(200, freq="5min")
    thin = busy[:198].sample(frac=0.5, random_state=0)
    assert rt.forecast(universe(BUSY=busy, THIN=thin, OLD=busy[:198]), 2).symbols == ["BUSY", "THIN"]


def test_as_of_uses_no_later_bar(rt):
    bars = synthetic_bars(100)
    later = bars.copy()
    later.loc[72:, PRICES] *= 3
    expected = rt.forecast(bars[:72], 3).paths
    for as_of in ("2024-01-03", pd.Timestamp("2024-01-03").date(), "2024-01-03T23:30", bars["timestamp"][71]):
        np.testing.assert_array_equal(
            rt.forecast(later.assign(adj_close=bars["close"]), 3, as_of=as_of).paths, expected
        )


def test_future_and_calendar(rt):
    bars = known_bars(60, freq="B", start="2024-04-11")  # to the 3rd of July
    assert str(rt.forecast(bars, 1).to_frame()["timestamp"][0].date()) == "2024-07-04"
    assert str(rt.forecast(bars, 1, calendar="XNYS").to_frame()["timestamp"][0].date()) == "2024-07-05"
    future = pd.to_datetime(["2024-07-06", "2024-08-01"])
    for given in (
        future,
        future.to_series(),
        future.to_numpy(),
        list(future),
        ["2024-07-06", "2024-08-01"],
        pl.Series(future),
        pa.array(future),
    ):
        assert rt.forecast(bars, future=given, calendar="XNYS").to_frame()["timestamp"].tolist() == future.tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"horizon": value}, "horizon must be") for value in (0, 97, 2.5, True, "3", 10**12)),
        *(({"samples": value}, "samples must be") for value in (0, 10**9)),
        *(({"lookback": value}, "lookback must be") for value in (15, 16.5)),
        *(({"temperature": value}, "temperature") for value in (-1, float("nan"), float("inf"), "hot")),
        *(({"top_p": value}, "top_p") for value in (0, 1.1)),
        ({"top_k": -1}, "top_k"),
        ({"seed": 1.5}, "seed"),
        ({"preset": "best"}, "preset"),
        ({"horizon": 90}, "leaves 6 bars"),
        ({"as_of": "31/01/2024"}, "as_of"),
        ({"calendar": "NOPE"}, "calendar"),
        ({"future": "2030-01-01"}, "future must be a sequence"),
        ({"future": ["2030-01-01"], "horizon": 2}, "future has 1 timestamps"),
        ({"future": ["2030-01-02", "2030-01-01"]}, "future must increase"),
        ({"future": ["2024-01-01"]}, "not after the last bar"),
    ],
)
def test_bad_options_are_named(rt, options, message):
    with pytest.raises(OptionError, match=message):
        rt.forecast(synthetic_bars(40), **options)


def test_too_large_a_result_is_refused_before_any_work(rt):
    with pytest.raises(OptionError, match="at most 20,000,000"):
        rt.forecast(universe(**dict.fromkeys("ABC", synthetic_bars(20))), 80, samples=100_000)


def test_a_single_series_that_cannot_be_forecast_is_an_error(rt):
    bars = synthetic_bars(40)
    for source, options, message in (
        (bars[:15], {}, "only 15 bars"),
        (bars[:0], {}, "no bars"),
        (bars.assign(close=bars["close"].mask(bars.index == 7)), {}, "row 7, column 'close'.*NaN"),
        (bars.assign(volume=bars["volume"].mask(bars.index == 7, np.inf)), {}, "row 7, column 'volume'.*infinite"),
        (bars.assign(timestamp=bars["timestamp"].mask(bars.index == 7)), {}, "row 7, column 'timestamp'.*missing"),
        (bars.assign(volume=1e200), {}, "above 1e100"),
        (bars.drop(columns="low"), {}, "no low column"),
        (bars, {"as_of": "2020-01-01"}, "after `as_of`"),
        (bars, {"as_of": "2025-01-01"}, "stale"),
    ):
        with pytest.raises(DataError, match=message):
            rt.forecast(source, 2, **options)


def test_embed(rt):
    a, b = synthetic_bars(200, 1), synthetic_bars(30, 2)
    both = rt.embed(universe(A=a, B=b))
    assert (both.shape, both.dtype) == ((2, 72), np.float32)
    np.testing.assert_array_equal(both, np.concatenate([rt.embed(a[-96:]), rt.embed(b)]))
    with pytest.raises(DataError, match="B: only 5 bars"):
        rt.embed(universe(A=a, B=b[:5]))


def test_warmup_changes_no_result(rt):
    before = rt.forecast(synthetic_bars(50), 3).paths
    rt.warmup(series=2, lookback=40, horizon=5, samples=4)
    np.testing.assert_array_equal(rt.forecast(synthetic_bars(50), 3).paths, before)


def test_files_keep_every_digit_and_symbols_stay_text(rt, tmp_path):
    bars = synthetic_bars(40, price=1e-5)
    fc = rt.forecast(universe(**{"=1+1": bars.assign(timestamp=bars["timestamp"].dt.tz_localize("Asia/Tokyo"))}), 3)
    for name in ("a.csv", "a.json", "a.parquet"):
        fc.save(tmp_path / name)
    table = pd.read_csv(tmp_path / "a.csv", converters=dict.fromkeys(COLUMNS, float))
    records = pd.DataFrame(json.loads((tmp_path / "a.json").read_text()))
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "a.parquet"), fc.to_frame())
    for read in (table, records):
        np.testing.assert_array_equal(read[COLUMNS], fc.mean[0])
        assert read["timestamp"][0] == "2024-01-02T16:00:00+09:00"
    assert (table["symbol"][0], records["symbol"][0]) == ("'=1+1", "=1+1")
    with pytest.raises(OptionError, match="must end in"):
        fc.save(tmp_path / "a.doc")


def test_the_plot_has_no_gaps_and_takes_no_symbol_for_markup(rt, tmp_path):
    bars = known_bars(70, freq="B")
    fc = rt.forecast(universe(**{r"$\bad$": bars, "DRY": bars.assign(volume=0)}), 5)
    figure = fc.plot(tmp_path / "a.svg", history=30, paths=3)
    prices, _, _ = figure.axes  # the second symbol has no volume to draw
    wicks = np.array(prices.collections[0].get_segments())
    np.testing.assert_array_equal(wicks[:, 0, 0], np.arange(-29, 1))
    np.testing.assert_array_equal(wicks[:, :, 1], bars[["low", "high"]].tail(30))
    np.testing.assert_array_equal(prices.lines[0].get_ydata()[1:], fc.quantiles(0.5)[0, :, 0])
    assert (tmp_path / "a.svg").stat().st_size
    with pytest.raises(OptionError, match="'XYZ'"):
        fc.plot(symbol="XYZ")


def test_all_that_the_demo_model_outputs_says_what_it_is():
    rt = kronos_rt.load("demo", threads=1)
    fc = rt.forecast(synthetic_bars(100), 3)
    frames = (fc.to_frame(), fc.summary(), fc.paths_frame(), fc.health)
    for text in (repr(rt), repr(fc), fc.plot().get_supxlabel(), *(frame.to_csv() for frame in frames)):
        assert "demonstration model" in text
