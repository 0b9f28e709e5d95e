"""A stream against the stateless engine, and against a plain list of the bars that it was given."""

import sys
import threading
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kronos_rt
from kronos_rt.engine.session import Session
from tests.oracle import COLUMNS
from tests.stream.feeds import PRICES, assert_stateless, feed, scaled

ACTIONS = st.sampled_from(["update"] * 4 + ["replace", "refresh", "part", "amend", "split", "catch up", "restore"])


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    steps=st.lists(st.tuples(ACTIONS, st.integers(1, 40)), min_size=8, max_size=25),
    lookback=st.sampled_from([16, 40, 70, 77]),
    horizon=st.sampled_from([1, 3]),
    start=st.sampled_from([17, 90]),
)
def test_any_sequence_equals_the_stateless_forecast(rt, tmp_path_factory, steps, lookback, horizon, start):
    history, coming = feed(start, 1000)
    live, bars, unfinished = rt.stream(history, horizon, samples=3, lookback=lookback), history.to_dict("records"), None
    for action, n in steps:
        if action in ("update", "catch up"):
            new, coming = (coming[:n], coming[n:]) if action == "catch up" else (coming[:1], coming[1:])
            bars += new
            live.update_many(new)
        elif action in ("replace", "amend"):
            row = -1 if action == "replace" else -min(n, 15) - 1
            bars[row] = scaled(bars[row], 1 + n / 1e4)
            (live.update if action == "replace" else live.amend)(**bars[row])
        elif action == "split":
            live.split(2)
            bars, coming = ([scaled(scaled(bar, 0.5), 2, ["volume"]) for bar in part] for part in (bars, coming))
        elif action == "refresh":
            live.refresh()
            assert live.forecast().stats_age == 0
        elif action == "part":  # of a refresh, which goes on among the other steps
            unfinished = unfinished or live.refresh_in_steps()
            unfinished = None if next(unfinished, True) else unfinished
        else:
            path = tmp_path_factory.getbasetemp() / "contract.stream"
            live.save(path)
            before, live, unfinished = live.forecast(), rt.restore(path), None
            np.testing.assert_array_equal(live.forecast().paths, before.paths)

        forecast = live.forecast()
        assert_stateless(rt, forecast)
        (origin,), age = forecast.inputs, forecast.stats_age[0]
        expected = pd.DataFrame(bars[-min(lookback, len(bars) - age) - age :])
        np.testing.assert_array_equal(origin.history.values, expected[COLUMNS])
        assert age < 32 and len(expected) + horizon <= rt.context


def test_statistics_come_from_closed_bars_and_stay_until_32_bars_old(rt):
    history, coming = feed(60, 70, volatility=1e-3)
    bars = pd.concat([history, pd.DataFrame(coming)])[COLUMNS].to_numpy()
    live = rt.stream(history, lookback=40)
    with mock.patch("kronos_rt.stream.window.clipped", return_value=np.zeros((1, 6), bool)):
        for count, bar in enumerate(coming, 1):
            forecast, end = live.update(**bar), 60 + count // 32 * 32
            assert forecast.stats_age == count % 32
            np.testing.assert_allclose(forecast.inputs[0].stats.mean, bars[end - 40 : end - 1].mean(0))


@pytest.fixture
def positions():
    """How many positions each pass of the encoder ran."""
    with mock.patch.object(Session, "encode", autospec=True, side_effect=Session.encode) as encode:

        def since_last():
            counts = [call.args[3].shape[:2] for call in encode.call_args_list]
            encode.reset_mock()
            return counts

        yield since_last


@pytest.mark.parametrize("columns", [COLUMNS, COLUMNS[:5], PRICES], ids=len)
@pytest.mark.parametrize("given", [COLUMNS, PRICES], ids=len)
def test_a_new_or_replaced_bar_costs_one_position(rt, positions, columns, given):
    history, coming = feed()
    history = history[["timestamp", *columns]].copy()
    if "volume" in history:
        history.loc[30, "volume"] = np.nan
    live = rt.stream(history, lookback=40)
    positions()
    for bar in coming[:6]:
        bar = {name: bar[name] for name in ("timestamp", *given) if name in history}
        for version in (bar, scaled(bar, 1.001)):
            assert_stateless(rt, live.update(**version))
            assert positions()[:-1] == [(1, 1)]  # the last is the stateless forecast's


def test_a_real_jump_does_not_cost_a_refresh_for_each_clipped_bar(tiny, positions):
    rt = kronos_rt.load(tiny, backend="cpu", threads=1, max_context=512)
    history, coming = feed(400, 31, volatility=1e-4)
    live = rt.stream(history, samples=2, lookback=400)
    positions()
    coming = [scaled(coming[0], 1.08, ["high", "close"]), *(scaled(bar, 1.08) for bar in coming[1:])]
    forecasts = [live.update(**bar) for bar in coming]
    clipped = [bool(forecast.clipped[0]) for forecast in forecasts]
    assert all(clipped[:14]) and not any(clipped[22:]) and not forecasts[0].reliable[0]
    assert 1 <= sum(count > 1 for _, count in positions()) <= 3


def test_an_isolated_tick_is_doubted_and_then_dropped(rt):
    history, coming = feed()
    live, clean = rt.stream(history, lookback=40), rt.stream(history, lookback=40)
    assert not live.update(**scaled(coming[0], 10)).reliable[0]
    forecast = live.update(**coming[1])
    assert forecast.reliable[0] and forecast.health["bad_bars"][0] == 1
    np.testing.assert_array_equal(forecast.paths, clean.update(**coming[1]).paths)


def test_an_unannounced_split_is_doubted_until_the_history_can_start_after_it(rt):
    history, coming = feed()
    live, told = rt.stream(history, lookback=40), rt.stream(history, lookback=40)
    halved = [scaled(bar, 0.5) for bar in coming[:16]]
    forecasts = [live.update(**bar) for bar in halved]
    assert all("split" in forecast.notes[0] and not forecast.reliable[0] for forecast in forecasts[:15])
    assert forecasts[15].reliable[0] and forecasts[15].health["bars"][0] == 16
    told.update_many(halved[:3])
    told.split(2, effective=halved[0]["timestamp"])
    assert told.forecast().reliable[0] and told.forecast().health["bars"][0] == 40


def test_an_adjusted_history_goes_on_without_its_adjustments(rt):
    history, coming = feed()
    unadjusted = history.assign(adj_close=history["close"])
    unadjusted.loc[:45, PRICES] *= 2
    values = rt.stream(unadjusted, lookback=40).update(**coming[0]).inputs[0].history.values
    np.testing.assert_allclose(values[:-1, :4], history[PRICES][-40:])


def test_a_long_halt_holds_the_window_and_not_the_filler(rt):
    history, coming = feed(60, 700)
    live, close = rt.stream(history, samples=1, lookback=40), history["close"].iloc[-1]
    for bar in coming:
        forecast = live.update(bar["timestamp"], close, close, close, close, 0, 0)
    assert forecast.health["bars"][0] == 40 and len(live._tracks[None].instants) < 500
    assert forecast.to_frame()["timestamp"][0] > coming[-1]["timestamp"]


def test_an_interrupt_at_any_line_leaves_the_stream_as_it_was(rt):
    history, coming = feed()
    live, twin = (rt.stream(history, 2, samples=2, lookback=40) for _ in range(2))
    before, after = live.forecast().paths, twin.update(**coming[0]).paths

    def interrupt_after(lines):
        def trace(frame, event, argument):
            nonlocal lines
            if "kronos" not in frame.f_code.co_filename or live._tracks is not tracks:
                return None
            lines -= event == "line"
            if lines == 0:
                raise KeyboardInterrupt
            return trace

        return trace

    tracks, interrupted = live._tracks, 0
    for lines in range(1, 100_000, 3):
        sys.settrace(interrupt_after(lines))
        try:
            forecast = live.update(**coming[0])
            break
        except KeyboardInterrupt:
            interrupted += 1
        finally:
            sys.settrace(None)
        np.testing.assert_array_equal(live.forecast().paths, before)
        tracks = live._tracks
    assert interrupted > 100
    np.testing.assert_array_equal(forecast.paths, after)


def test_updates_go_on_while_another_thread_refreshes(rt):
    history, coming = feed(80, 60)
    live, done = rt.stream(history, samples=2, lookback=70), threading.Event()

    def keep_refreshing():
        while not done.is_set():
            live.refresh()

    thread = threading.Thread(target=keep_refreshing)
    thread.start()
    try:
        forecasts = [live.update(**bar) for bar in coming]
    finally:
        done.set()
        thread.join()
    for forecast, bar in zip(forecasts, coming, strict=True):
        assert forecast.last_close[0] == bar["close"]
        assert_stateless(rt, forecast)


def test_an_update_runs_no_pandas(rt):
    history, coming = feed()
    live, files = rt.stream(history, lookback=40), set()
    bars = [bar | {"timestamp": bar["timestamp"].isoformat()} for bar in coming[:40]]
    sys.setprofile(lambda frame, event, argument: files.add(frame.f_code.co_filename))
    try:
        for bar in bars:
            live.update(**bar).quantiles()
    finally:
        sys.setprofile(None)
    assert files and not [file for file in files if "pandas" in file or "pyarrow" in file]


def test_on_the_torch_backend(rt, tiny):
    history, coming = feed()
    other = kronos_rt.load(tiny, backend="torch", device="cpu", max_context=80)
    streams = [one.stream(history, 3, samples=2, lookback=40, temperature=0) for one in (rt, other)]
    for bar in coming[:35]:
        np.testing.assert_allclose(*(live.update(**bar).paths[..., :4] for live in streams), rtol=1e-5)
