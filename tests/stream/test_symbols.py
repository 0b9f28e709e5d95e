"""Many symbols, and bars that are wrong."""

import numpy as np
import pandas as pd
import pytest

from kronos_rt.errors import DataError, OptionError
from tests.stream.feeds import PRICES, assert_same, assert_stateless, feed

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
        ({"timestamp": "2024-01-03T14:05Z"}, "no zone"),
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
        (lambda: live.retract(coming[0]["timestamp"]), "no bar at"),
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
        assert forecast.inputs[0].history.instants[-2:].tolist() == [when.value - 3600 * 10**9, when.value]


def test_both_bars_of_the_hour_that_clocks_repeat_are_kept(rt):
    history, coming = feed(start="2024-10-31T17:00", history=60)
    history = history.assign(timestamp=history["timestamp"].dt.tz_localize("UTC").dt.tz_convert("America/New_York"))
    live = rt.stream(history, **OPTIONS)
    with pytest.raises(DataError, match="twice"):
        live.update(**coming[0] | {"timestamp": "2024-11-03T01:00"})
    live.update(**coming[0] | {"timestamp": "2024-11-03T01:00-04:00"})
    stamps = live.update(**coming[1] | {"timestamp": "2024-11-03T01:00-05:00"}).inputs[0].window().stamps
    assert stamps[-4:, 1].tolist() == [1, 1, 2, 3]


def at_offset(offset, start="2024-03-06T00:00"):
    """Hourly bars that are all written with one offset from UTC, as a file from one season has them."""
    history, coming = feed(start=start)
    return history.assign(timestamp=history["timestamp"].dt.strftime(f"%Y-%m-%dT%H:%M{offset}")), coming[0]


def last_hour(forecast):
    series = forecast.inputs[0]
    return series.window().stamps[len(series.history.instants) - 1, 1]


def test_a_fixed_offset_gives_way_to_a_change_of_the_clocks(rt, tmp_path):
    history, bar = at_offset("-05:00")
    live, summer = rt.stream(history, **OPTIONS), bar | {"timestamp": "2024-03-11T09:30-04:00"}
    forecast = live.update(**summer)
    assert last_hour(forecast) == 9 and forecast.inputs[0].zone == "America/New_York"
    live.save(tmp_path / "live.stream")
    later = rt.restore(tmp_path / "live.stream").update(**bar | {"timestamp": "2024-03-11T14:30Z"})
    assert last_hour(later) == 10


@pytest.mark.parametrize(
    ("offset", "start", "timestamp", "hour"),
    [
        ("-05:00", "2024-03-06", "2024-03-09T14:30Z", 9),
        ("-05:00", "2024-03-06", "2024-03-11T09:30-05:00", 9),
        ("-05:00", "2024-03-06", "2024-03-11T13:30Z", None),
        ("-05:00", "2024-03-06", 1710163800, None),
        ("+09:00", "2024-03-06", "2024-03-11T00:30Z", 9),
        ("+00:00", "2024-03-06", "2024-03-11T09:30-04:00", 13),
        ("+00:00", "2024-03-27", "2024-04-02T08:00+01:00", None),
    ],
)
def test_a_bar_on_another_clock_is_converted_or_refused(rt, offset, start, timestamp, hour):
    history, bar = at_offset(offset, start)
    live = rt.stream(history, **OPTIONS)
    if hour is None:
        with pytest.raises(DataError, match="`timezone`"):
            live.update(**bar | {"timestamp": timestamp})
    else:
        assert last_hour(live.update(**bar | {"timestamp": timestamp})) == hour


def test_a_frame_of_epochs_needs_a_history_with_a_zone(rt):
    history, coming = feed()
    epochs = pd.DataFrame(coming[:3]).assign(timestamp=[bar["timestamp"].value // 10**6 for bar in coming[:3]])
    with pytest.raises(DataError, match="no zone"):
        rt.stream(history, **OPTIONS).update_many(epochs)


def test_a_gap_is_flagged_until_the_missed_bars_are_inserted(rt):
    history, coming = feed()
    live = rt.stream(history, **OPTIONS)
    assert live.update(**coming[0]).missing_bars == [0]
    assert live.update(**coming[3]).missing_bars == [2]
    forecast = live.update(**coming[4])
    assert "2 recent bars" in forecast.notes[-1] and forecast.health["missing_bars"][0] == 2
    assert live.amend(**coming[2]).missing_bars == [1]
    assert live.amend(**coming[1]).missing_bars == [0]


def test_a_weekend_is_no_gap(rt):
    history, coming = feed(freq="B")
    live = rt.stream(history, **OPTIONS)
    assert not any(live.update(**bar).missing_bars[0] for bar in coming[:12])


@pytest.mark.parametrize("form", [list, pd.DataFrame])
def test_a_new_bar_s_pre_close_shows_a_split(rt, form):
    history, coming = feed(freq="B")
    bars = pd.concat([history, pd.DataFrame(coming[:2])], ignore_index=True)
    bars["pre_close"] = bars["close"].shift()
    unsplit = bars[PRICES].to_numpy(copy=True)
    bars.loc[60:, [*PRICES, "pre_close"]] *= 0.8
    forecast = rt.stream(bars[:60], **OPTIONS).update_many(form(bars[60:].to_dict("records")))
    used = forecast.inputs[0].history.values[:, :4]
    np.testing.assert_allclose(used, 0.8 * unsplit[-len(used) :])


def test_a_row_of_read_bars_with_no_amount_is_taken(rt):
    history, coming = feed()
    live, twin = rt.stream(history, **OPTIONS), rt.stream(history, **OPTIONS)
    assert_same(live.update(**coming[0] | {"amount": np.nan}), twin.update(**coming[0] | {"amount": None}))


def test_a_symbol_far_behind_the_others_is_unreliable(rt):
    old = named("A")[0].assign(timestamp=lambda bars: bars["timestamp"] - pd.Timedelta(days=425))
    live = rt.stream(pd.concat([old, named("B")[0]]), **OPTIONS)
    assert live.forecast().reliable.tolist() == [False, True]
    assert "A: unreliable: stale" in live.forecast("A").notes[0]
