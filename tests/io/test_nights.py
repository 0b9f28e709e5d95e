"""Night sessions that are dated by trading day get their calendar dates, and no other bars are moved."""

import itertools

import numpy as np
import pandas as pd
import pytest

from kronos_rt import read_bars
from kronos_rt.io.readers.reading import read_table
from tests.data.bars import PRICES, assert_read

# The hours of the night, counted on from the midnight before its evening, and those of the day session.
MARKETS = {
    "until 23:00": (np.arange(21, 23, 0.5), np.r_[9:11.5:0.5, 13.5:15:0.5]),
    "past midnight": (np.arange(21, 26.5, 0.5), np.r_[9:11.5:0.5, 13.5:15:0.5]),
    "afternoon to dawn": (np.arange(15, 29, 0.25), np.arange(8.75, 13.75, 0.25)),
    "round the clock": (np.arange(18, 33, 1.0), np.arange(9, 17, 1.0)),
}


def sessions(market, days=20, seed=0):
    """Bars on their calendar dates, and the same bars labelled by trading day. One Wednesday is a holiday."""
    night, day = (pd.to_timedelta(hours, "h") for hours in MARKETS[market])
    dates = pd.bdate_range("2024-05-31", periods=days + 2).delete(min(8, days + 1))
    true, labels = [], []
    for before, date in itertools.pairwise(dates):
        eve = date - pd.Timedelta(days=1) if market == "round the clock" else before
        true += [*(eve + night), *(date + day)]
        labels += [*(date + night % pd.Timedelta(days=1)), *(date + day)]
    generator = np.random.default_rng(seed)
    closes = 3600 + generator.normal(0, 8, len(true)).cumsum().round()
    opens = np.r_[3600, closes[:-1]] + generator.normal(0, 2, len(true)).round()
    prices = dict(zip(PRICES, (opens, np.maximum(opens, closes), np.minimum(opens, closes), closes), strict=True))
    bars = pd.DataFrame({"timestamp": true, **prices, "volume": 100.0})
    return bars, bars.assign(timestamp=labels)


ORDERS = {
    "true order": lambda bars: bars,
    "newest first": lambda bars: bars[::-1],
    "sorted by label": lambda bars: bars.sort_values("timestamp"),
    "shuffled": lambda bars: bars.sample(frac=1, random_state=0),
    "overlapping downloads": lambda bars: pd.concat([bars[:150], bars[100:]]),
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("market", MARKETS)
def test_night_bars_get_their_calendar_dates(market, order):
    bars, labelled = sessions(market)
    table = read_table(ORDERS[order](labelled))
    assert_read(table.to_frame(), bars)
    assert len(table.notes) == 1 and "dated by trading day" in table.notes[0]

    table = read_table(ORDERS[order](bars))
    assert_read(table.to_frame(), bars)
    assert table.notes == []


def test_one_trading_day_and_tonight_are_enough():
    bars, labelled = sessions("until 23:00", days=2)
    assert_read(read_bars(labelled[:14], timezone="Asia/Shanghai"), read_bars(bars[:14], timezone="Asia/Shanghai"))


@pytest.mark.parametrize("by", ["true", "timestamp"])
def test_each_symbol_has_its_own_hours(by):
    pairs = {market: sessions(market, seed=seed) for seed, market in enumerate(MARKETS)}
    daytime = pairs["until 23:00"][0].query("timestamp.dt.hour < 16")
    pairs["stock"] = daytime, daytime
    rows = pd.concat(labelled.assign(symbol=name, true=bars["timestamp"]) for name, (bars, labelled) in pairs.items())
    read = read_bars(rows.sort_values(by).drop(columns="true"))
    for name, (bars, _) in pairs.items():
        assert_read(read[read["symbol"] == name], bars)


def test_one_misplaced_evening_is_only_sorted():
    bars, _ = sessions("until 23:00")
    assert_read(read_bars(bars.iloc[np.r_[0:4, 12:16, 4:12, 16 : len(bars)]]), bars)
