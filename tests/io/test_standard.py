"""A frame in the standard form is read with no guessing, and to the same result as with it."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from kronos_rt import DataError, read_bars
from kronos_rt.io.readers import parsing, times
from kronos_rt.io.readers.reading import read_table
from tests.data.bars import assert_read, known_bars


@pytest.fixture
def forbid_guessing(monkeypatch):
    """Return a function after whose call any guess of a role, a decimal mark or a date's form fails the test."""

    def guessed(*_):
        pytest.fail("a standard frame was guessed at")

    def forbid():
        monkeypatch.setattr(parsing, "guess_columns", guessed)
        monkeypatch.setattr(times.TimeReader, "_from_text", guessed)
        monkeypatch.setattr(times.TimeReader, "_from_numbers", guessed)

    return forbid


STANDARD = {
    "plain": lambda bars: bars,
    "prices only": lambda bars: bars.drop(columns=["volume", "amount"]),
    "amount only": lambda bars: bars.drop(columns="volume"),
    "all columns": lambda bars: bars.assign(symbol="A", pre_close=bars["open"], adj_close=bars["close"] / 2),
    "other order": lambda bars: bars.iloc[::-1, ::-1],
    "filtered": lambda bars: bars[bars["close"] > bars["open"]],
    "index": lambda bars: bars.set_index("timestamp"),
    "unnamed index": lambda bars: bars.set_index("timestamp").rename_axis(None),
    "symbols in the index": lambda bars: bars.assign(symbol=["B", "A"] * 20).set_index(["symbol", "timestamp"]),
    "zoned": lambda bars: bars.assign(timestamp=bars["timestamp"].dt.tz_localize("Asia/Tokyo")),
    "narrow types": lambda bars: bars.astype({"close": "float32", "volume": "int64"}),
    "nullable": lambda bars: bars.convert_dtypes(),
    "gaps and duplicates": lambda bars: pd.concat([bars, bars[:3], bars[5:6].assign(close=np.nan)]),
    "arrow": pa.Table.from_pandas,
    "polars dates": lambda bars: pl.from_pandas(bars).with_columns(pl.col("timestamp").dt.date()),
}


@pytest.mark.parametrize("zones", [{}, {"source_timezone": "UTC", "timezone": "America/New_York"}])
@pytest.mark.parametrize("form", STANDARD)
def test_the_short_path_gives_what_guessing_gives(form, zones, forbid_guessing):
    frame = STANDARD[form](known_bars())
    guessed = read_bars(frame, columns={"close": "close"}, **zones)
    forbid_guessing()
    pd.testing.assert_frame_equal(read_bars(frame, **zones), guessed, check_exact=True)


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("close", np.inf, "row 7, column 'close': the value is infinite"),
        ("timestamp", pd.NaT, "row 7, column 'timestamp': the timestamp is missing"),
        ("timestamp", pd.Timestamp("2024-01-10"), "row 0 and row 7 are different bars"),
        ("symbol", None, "row 7, column 'symbol': the symbol is missing"),
    ],
)
def test_the_short_path_still_checks_rows(column, value, message, forbid_guessing):
    forbid_guessing()
    bars = known_bars().assign(symbol="A")
    bars.loc[7, column] = value
    with pytest.raises(DataError, match=message):
        read_bars(bars)


def test_a_missing_price_is_a_fault_of_its_symbol_alone(forbid_guessing):
    forbid_guessing()
    bars = known_bars().assign(symbol=["A", "B"] * 20)
    bars.loc[7, "low"] = np.nan
    table = read_table(bars)
    assert list(table.faults) == [1]
    assert table.explain(table.faults[1]).startswith("row 7, column 'low': the price is NaN")


def test_a_further_column_is_not_overlooked():
    bars = known_bars(freq="h")
    assert read_bars(bars.assign(Ticker="A"))["symbol"].unique().tolist() == ["A"]
    assert read_bars(bars.assign(adj_factor=0.5))["adj_close"].equals(bars["close"] / 2)
    split = bars.assign(timestamp=bars["timestamp"].dt.normalize(), time=bars["timestamp"].dt.time)
    assert_read(read_bars(split), bars, amount=True)
    with pytest.raises(DataError, match="could both be the close"):
        read_bars(pd.concat([bars, bars[["close"]] + 1], axis=1))
