"""The user's bars become histories and arrivals."""

import pandas as pd
import pytest

import kronos_rt
from kronos_rt.benchmark import calls
from kronos_rt.benchmark.case import Case
from kronos_rt.benchmark.feed import choose_bars, feed_for, random_bars
from kronos_rt.errors import DataError
from kronos_rt.io.readers.reading import read_table

CASE = Case(16, 1, 2, 1, "stream")
NEEDED = 39 + 320  # the bars that choose a window at this lookback, and those that cleaning reads


@pytest.fixture(scope="module")
def bars():
    rows = {"first": slice(0, 800), "later": slice(20, 800), "ends": slice(0, 500), "too late": slice(400, 800)}
    return pd.concat(random_bars(800, i)[own].assign(symbol=name) for i, (name, own) in enumerate(rows.items()))


def test_every_bar_after_the_history_arrives_once_and_in_order(bars):
    feed = feed_for(CASE, choose_bars(read_table(bars), CASE))
    lengths = {series.symbol: len(series.instants) for series in feed.histories}
    assert lengths == {"first": NEEDED + 20, "later": NEEDED, "ends": NEEDED + 20}
    groups = list(feed.arrivals)
    assert [len(group) for group in groups] == [3] * (480 - NEEDED) + [2] * 300
    closes = [bar.values[3] for group in groups for bar in group if bar.position == 1]
    assert closes == list(bars[bars["symbol"] == "later"]["close"][NEEDED:])


def test_the_replay_gives_the_forecasts_of_a_stream_of_those_bars(bars, tiny):
    rt, zoned = kronos_rt.load(tiny, backend="cpu", threads=1), kronos_rt.read_bars(bars, timezone="Asia/Tokyo")
    feed = feed_for(CASE, choose_bars(read_table(zoned), CASE))
    prepared = next(calls.stream_workload(rt, CASE, feed).calls)
    known = zoned[zoned["timestamp"] <= pd.Timestamp(prepared.instant, tz="UTC")]
    assert (prepared.call().paths == rt.stream(known, samples=2, lookback=16).forecast().paths).all()


def test_symbols_are_copied_to_make_up_a_number(bars):
    own = choose_bars(read_table(bars), CASE)
    assert [series.symbol for series in own.with_symbols(2).series] == ["first", "later"]
    assert len({series.symbol for series in own.with_symbols(7).series}) == 7


def test_a_forecast_reads_to_the_end_or_to_as_of(bars):
    case = CASE._replace(interface="forecast")
    for as_of, rows in ((None, 800), ("2024-01-01", 288)):
        assert len(feed_for(case, choose_bars(read_table(bars), case, as_of)).histories[0].instants) == rows


@pytest.mark.parametrize("as_of", ["2024-01-01", "2024-01-03T18:00"])
def test_too_few_bars_on_either_side_of_as_of_are_refused(bars, as_of):
    with pytest.raises(DataError, match=f"needs {NEEDED} bars of history and at least 32 after it"):
        choose_bars(read_table(bars), CASE, as_of)
