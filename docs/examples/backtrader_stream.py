"""Trade one symbol on a stream in backtrader's engine: python backtrader_stream.py BARS [MODEL]

The strategy makes the calls that it would make live. Its signals equal `rt.walk_forward(bars, live=True, **OPTIONS)`.
"""

import sys
from datetime import UTC

import backtrader
import pandas as pd

import kronos_rt
from kronos_rt.stream.stream import Stream

OPTIONS = {"horizon": 1, "samples": 10}
FIELDS = ("open", "high", "low", "close", "volume", "amount", "adj_close", "pre_close")


class Bars(backtrader.feeds.PandasData):
    """A feed with the columns that a stream reads and backtrader lacks. One that the frame lacks too is NaN."""

    lines = ("amount", "adj_close", "pre_close")
    params = tuple((name, -1) for name in lines)


class FollowForecast(backtrader.Strategy):
    """Holds the symbol while its next close is expected to be higher."""

    def __init__(self, stream: Stream, has_zone: bool) -> None:
        self.stream, self.has_zone = stream, has_zone
        self.expected_returns: list[float] = []

    def next(self) -> None:
        """Send the bar that has just closed to the stream. An order fills at the next open."""
        when = self.data.datetime.datetime()
        if self.has_zone:
            when = when.replace(tzinfo=UTC)  # backtrader gives zoned times in UTC, and drops the zone.
        forecast = self.stream.update(when, **{name: getattr(self.data, name)[0] for name in FIELDS})
        self.expected_returns.append(forecast.expected_return[0, -1])

        is_wanted = forecast.reliable[0] and self.expected_returns[-1] > 0
        if is_wanted and not self.position:
            self.buy(size=0.9 * self.broker.cash / self.data.close[0])
        elif self.position and not is_wanted:
            self.close()


def run(file: str, model: str = "demo") -> pd.Series:
    """Trade the last 100 bars of `file` with `model`, print the result, and return the signal of each bar."""
    bars = kronos_rt.read_bars(file)
    history, feed = bars[:-100], bars[-100:].set_index("timestamp")
    stream = kronos_rt.load(model).stream(history, **OPTIONS)

    engine = backtrader.Cerebro(stdstats=False)
    engine.adddata(Bars(dataname=feed))
    engine.addstrategy(FollowForecast, stream, feed.index.tz is not None)
    engine.broker.setcommission(commission=0.001)
    (strategy,) = engine.run()
    gain = engine.broker.getvalue() / engine.broker.startingcash - 1
    print(f"total return {gain:.2%} over {len(feed)} bars", *stream.forecast().notes, sep="\n")
    return pd.Series(strategy.expected_returns, feed.index)


if __name__ == "__main__":
    run(*sys.argv[1:])
