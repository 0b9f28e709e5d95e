"""Many symbols, and bars that are wrong."""

import numpy as np
import pandas as pd
import pytest

from kronos_rt.errors import DataError, OptionError
from tests.stream.feeds import assert_stateless, feed

OPTIONS = {"horizon": 2, "samples": 3, "lookback": 40}


def named(symbol, history=60):
    bars, coming = feed(history, seed=ord(symbol))
    return bars.assign(symbol=symbol), [bar | {"symbol": symbol} for bar in coming]


def test_symbols_join_leave_and_miss_bars_as_if_each_were_alone(rt):
    feeds = {symbol: named(symbol, 20 + 9 * i) for i, symbol in enumerate("ABCDEFG")}
    alone = {symbol: rt.stream(history, **OPTIONS) for symbol, (history, _) in feeds.items()}
    live, rng = rt.stream(pd.concat([feeds[symbol][0] for symbol in "ABC"]), **OPTIONS), np.random.default_rng(0)
    for step in range(45):
        if step == 5:
            live.remove("B")
            assert live.add(pd.concat([feeds[symbol][0] for symbol in "DEFG"])) == []
        bars = [feeds[symbol][1][step] for symbol in rng.permutation(live.symbols) if rng.random() < 0.8]
        forecast = live.update_many(pd.DataFrame(bars) if step % 2 else bars)
        assert forecast.symbols == [bar["symbol"] for bar in bars]
        for paths, bar in zip(forecast.paths, bars, strict=True):
            np.testing.assert_array_equal(paths, alone[bar["symbol"]].update(**bar).paths[0])
    assert live.symbols == list("ACDEFG")
    live.refresh()
    assert_stateless(rt, live.forecast())


@pytest.mark.parametrize("form", [list, pd.DataFrame])
def test_one_bad_symbol_does_not_stop_the_rest(rt, form):
    feeds = [named(symbol) for symbol in "ABC"]
    live = rt.stream(pd.concat([history for history, _ in feeds] + [named("S", 5)[0]]), **OPTIONS)
    assert [one.symbol for one in live.left_out] == ["S"]
    before, (a, b, c) = live.forecast("B").paths, (coming for _, coming in feeds)
    forecast = live.update_many(form([a[0], b[0], b[1] | {"close": np.inf}, c[0], c[0] | {"symbol": "Z"}]))
    assert forecast.symbols == ["A", "C"]
    assert {one.symbol for one in forecast.left_out} == {"B", "Z"}
    np.testing.assert_array_equal(live.forecast("B").paths, before)
    with pytest.raises(DataError, match="needs its symbol"):
        live.update(**a[1] | {"symbol": None})


def test_more_paths_than_the_budget_holds(rt, monkeypatch):
    history, coming = feed()
    monkeypatch.setattr(rt.engine, "budget", 400_000)
    assert_stateless(rt, rt.stream(history, 3, samples=50, lookback=40).update(**coming[0]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"timestamp": "2024-01-02"}, "out of order"),
        ({"timestamp": "2204-01-02"}, "more than a year"),
        ({"timestamp": "soon"}, "not a timestamp"),
        ({"timestamp": pd.NaT}, "not a timestamp"),
        ({"timestamp": 1704283200}, "no zone"),
        ({"timestamp": None}, "no timestamp"),
        ({"close": np.nan}, "close must be a finite"),
        ({"high": -np.inf}, "high must be a finite"),
        ({"low": "n/a"}, "low must be a finite"),
        ({"open": True}, "open must be a finite"),
        ({"open": 10**400}, "open must be a finite"),
        ({"volume": -1}, "negative"),
        ({"amount": [1]}, "amount must be a finite"),
        ({"symbol": "X"}, "no symbol 'X'"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_bar_raises_and_changes_nothing(rt, change, message):
    history, coming = feed()
    live, twin = rt.stream(history, **OPTIONS), rt.stream(history, **OPTIONS)
    for call in (lambda bar: live.update(**bar), lambda bar: live.update_many([bar])):
        with pytest.raises(DataError, match=message):
            call(coming[0] | change)
    np.testing.assert_array_equal(live.update(**coming[1]).paths, twin.update(**coming[1]).paths)


def test_other_mistakes_are_named(rt):
    history, coming = feed()
    live = rt.stream(history, **OPTIONS)
    for call, message in [
        (lambda: live.update_many([coming[0] | {"vol": 3}]), "no field 'vol'"),
        (lambda: live.update_many([5]), "a mapping or a tuple"),
        (lambda: live.update_many([]), "no bars"),
        (lambda: live.amend(**coming[0]), "no bar at"),
        (lambda: live.split(0), "ratio"),
        (lambda: live.split(np.nan), "ratio"),
        (lambda: live.add(named("A")[0]), "no symbol column"),
        (lambda: rt.stream(history[:9]), "only 9 bars"),
        (lambda: rt.stream(history, 5, lookback=76), "lookback"),
        (lambda: rt.stream(history, 70), "horizon"),
    ]:
        with pytest.raises((DataError, OptionError), match=message):
            call()
    assert live.symbols == [None]


def test_every_way_to_write_an_instant(rt):
    history, coming = feed()
    history = history.assign(timestamp=history["timestamp"].dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"))
    live, values = rt.stream(history, **OPTIONS), [str(coming[0][name]) for name in ("open", "high", "low", "close")]
    when = coming[0]["timestamp"].tz_localize("UTC")
    ways = [when, when.to_pydatetime(), when.isoformat(), str(when.tz_convert("Asia/Tokyo").tz_localize(None))]
    for way in [*ways, when.timestamp(), *(when.value // unit for unit in (10**9, 10**6, 10**3, 1))]:
        forecast = live.update(way, *values)
        assert forecast.stats_age == 1 and forecast.inputs[0].history.instants[-1] == when.value


def test_both_bars_of_the_hour_that_clocks_repeat_are_kept(rt):
    history, coming = feed(start="2024-10-31T17:00", history=60)
    history = history.assign(timestamp=history["timestamp"].dt.tz_localize("UTC").dt.tz_convert("America/New_York"))
    live = rt.stream(history, **OPTIONS)
    with pytest.raises(DataError, match="twice"):
        live.update(**coming[0] | {"timestamp": "2024-11-03T01:00"})
    live.update(**coming[0] | {"timestamp": "2024-11-03T01:00-04:00"})
    assert live.update(**coming[1] | {"timestamp": "2024-11-03T01:00-05:00"}).stats_age == 2
