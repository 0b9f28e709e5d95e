"""Where names don't decide, the values do. Each guess is told, and one that the values contradict is an error."""

import io
import logging

import numpy as np
import pandas as pd
import pytest

from kronos_rt import DataError, read_bars
from kronos_rt.io.readers.reading import read_table
from kronos_rt.io.readers.sheet import ReadOptions
from kronos_rt.io.writers import save_table
from tests.data.bars import PRICES, assert_read, known_bars

BARS = known_bars(60)
PLAIN = BARS.drop(columns="amount")
CHANGE = (BARS["close"] - BARS["open"]).round(2)


def read(frame, header=True, **options):
    """The bars and the notes of `frame`, saved as CSV."""
    table = read_table(io.StringIO(frame.to_csv(index=False, header=header)), ReadOptions(**options))
    assert not table.faults
    return table.to_frame(), "; ".join(table.notes)


def test_a_plain_file_has_no_note():
    assert read(BARS.rename(columns=str.title))[1] == ""


def test_all_notes_are_logged_in_one_line(tmp_path, caplog):
    bars = BARS[["timestamp", *PRICES]].assign(open=BARS["open"].mask(BARS.index == 3))
    bars.to_csv(path := tmp_path / "bars.csv", index=False, header=False)
    with caplog.at_level(logging.WARNING):
        read_bars(path)
    assert caplog.messages == [
        f"{path}: there is no header, so took the columns as timestamp=0, open=1, high=2, low=3, close=4 "
        "(`columns` sets others); found no volume; dropped 1 row without prices"
    ]


@pytest.mark.parametrize("name", ["date", "bar_time_kst"])
@pytest.mark.parametrize(("freq", "unit"), [("3min", "ms"), ("1min", "s"), ("D", "s")])
def test_the_time_on_a_regular_grid_beats_the_last_trade(freq, unit, name):
    bars = known_bars(60, freq=freq)
    delays = pd.to_timedelta(np.random.default_rng(0).uniform(0, 59, 60), "s")
    last_trades = (bars["timestamp"] + delays).dt.as_unit(unit).astype("int64")
    frame = bars.rename(columns={"timestamp": name}).assign(timestamp=last_trades)[::-1]
    found, notes = read(frame)
    assert_read(found, bars, amount=True)
    assert notes == f"took {name!r} as the timestamp, since 'timestamp' is on no regular grid"
    assert read(frame, columns={"timestamp": "timestamp"})[0]["timestamp"].dt.second.any()


def test_irregular_bars_keep_their_times_beside_their_dates():
    times = BARS["timestamp"][0] + pd.to_timedelta(np.random.default_rng(0).integers(1, 9000, 60).cumsum(), "s")
    assert_read(read(PLAIN.assign(timestamp=times, date=times.date))[0], PLAIN.assign(timestamp=times))


def test_with_no_header_a_change_is_not_the_volume():
    frame = BARS[["timestamp", "volume", "amount", *PRICES]].assign(change=CHANGE, trades=range(100, 160))
    assert_read(read(frame, header=False)[0], BARS, amount=True)
    found, notes = read(frame.drop(columns="amount"), header=False)
    assert_read(found, BARS, volume=False)
    assert "found no volume: if it is one of the unused columns '1', '6', '7'" in notes


def test_a_missing_volume_is_told_with_the_unused_columns():
    frame = PLAIN.rename(columns={"volume": "Capacity"}).assign(Change=CHANGE)
    assert "unused columns 'Capacity', 'Change', name it in `columns`" in read(frame)[1]
    assert read(frame, columns={"volume": None})[1] == read(frame, columns={"volume": "Capacity"})[1] == ""
    for bars in (PLAIN.drop(columns="volume"), PLAIN.assign(volume=np.nan), PLAIN.assign(volume=0)):
        assert read_table(bars).notes == [read(bars)[1]] == ["found no volume"]


def test_what_a_spreadsheet_adds_is_skipped_and_told():
    cells = PLAIN.astype(str)
    cells.loc[3, "close"] = "#DIV/0!"
    summary = PLAIN.drop(columns="timestamp").agg(["sum", "max"]).assign(timestamp=["Total", "Highest"])
    found, notes = read(pd.concat([cells, summary]))
    assert_read(found, PLAIN.drop(3))
    assert notes == "skipped 2 rows below the bars, from 'Total' on; dropped 1 row without prices"


@pytest.mark.parametrize("multiplier", [0.2, 1, 300])
def test_a_volume_that_is_money_is_the_amount(multiplier):
    bars = BARS.assign(amount=(BARS["amount"] * multiplier).round(2))
    found, notes = read(bars.rename(columns={"amount": "Volume", "volume": "Quantidade"}))
    assert_read(found, bars, amount=True)
    assert "'Quantidade' as the volume and 'Volume' as the amount" in notes


def test_a_choice_of_bids_is_told():
    quotes = {f"{side}_{name}": BARS[name] + spread for side, spread in (("ask", 1), ("bid", 0)) for name in PRICES}
    assert "took 'bid_close' as the close" in read(BARS[["timestamp", "volume"]].assign(**quotes))[1]


@pytest.mark.parametrize(
    ("role", "name", "values", "message"),
    [
        ("volume", "Vol", CHANGE, "'Vol' is often negative.*`columns`"),
        ("close", "Price", BARS["close"] / 2, "'Price' is outside 'low' to 'high'.*`columns`"),
    ],
)
def test_a_name_that_the_values_contradict_is_an_error(role, name, values, message):
    frame = PLAIN.drop(columns=role).assign(**{name: values})
    with pytest.raises(DataError, match=message):
        read(frame)
    assert read(frame, columns={role: name})[0][role].tolist() == values.tolist()


def with_era(bars, offset, layout):
    return bars.assign(timestamp=[layout.format(t=time, year=time.year + offset) for time in bars["timestamp"]])


@pytest.mark.parametrize(
    ("offset", "layout", "era"),
    [
        (-1911, "{year}/{t:%m/%d}", "China"),
        (-1911, "{year}年{t:%m}月{t:%d}日", "China"),
        (543, "{t:%d/%m}/{year}", "Buddh"),
    ],
)
def test_years_of_another_era(offset, layout, era):
    bars = known_bars(60, start="2010-12-01")  # The year 99 turns into 100.
    found, notes = read(with_era(bars, offset, layout))
    assert_read(found, bars, amount=True)
    assert era in notes


def test_with_no_header_unreadable_dates_are_an_error_about_them():
    frame = with_era(BARS, -1911, "{year}/{t:%m/%d}")[["timestamp", "volume", *PRICES]]
    frame["volume"] = (frame["volume"] * 10**8).astype("int64")
    with pytest.raises(DataError, match=r"column 0 looks like the dates, but '113/01/10'.*`columns`"):
        read(frame, header=False)
    assert read(frame, header=False, columns={"timestamp": 0})[0]["timestamp"].tolist() == BARS["timestamp"].tolist()


def test_volumes_are_not_epochs():
    shares = np.random.default_rng(0).integers(10**8, 10**9, 60)
    with pytest.raises(DataError, match="can't tell the timestamp column"):
        read(BARS[PRICES].assign(shares=shares)[["shares", *PRICES]], header=False)


def test_short_years_and_zones_are_told():
    assert read(BARS.assign(timestamp=BARS["timestamp"].dt.strftime("%y/%m/%d")))[1] == "read '24/01/10' as 2024-01-10"
    spring = known_bars(60, start="2024-03-01")
    spring["timestamp"] = spring["timestamp"].dt.tz_localize("Europe/Paris")
    assert "the zone Europe/Berlin" in read(spring)[1]
    assert read(spring, timezone="Europe/Paris")[1] == ""


@pytest.mark.parametrize("delimiter", ["\t", ";", "   "])
def test_a_header_with_another_delimiter_than_its_rows(delimiter):
    names = ["timestamp", "amount", *PRICES, "volume"]
    text = "A title\n" + delimiter.join(names) + "\n" + BARS[names].to_csv(index=False, header=False)
    table = read_table(io.StringIO(text))
    assert_read(table.to_frame(), BARS, amount=True)
    assert table.notes == []


@pytest.mark.parametrize(
    "names",
    [
        "Data Abertura Maxima Minima Fechamento",
        "DATUM EROFFNUNG HOCHSTKURS TIEF SCHLUSS",
        "Data Otwarcie Najwyższy Najniższy Zamknięcie",
    ],
)
def test_accents_do_not_matter(names):
    assert_read(read(BARS[["timestamp", *PRICES]].set_axis(names.split(), axis=1))[0], BARS, volume=False)


@pytest.mark.parametrize("step", [1, -1])
def test_a_zoned_last_row_among_dates_keeps_its_date(step):
    times = BARS["timestamp"].dt.strftime("%F")
    times.iloc[-1] += " 21:00:00-04:00"
    found, notes = read(BARS.assign(timestamp=times)[::step])
    assert_read(found, BARS, amount=True)
    assert "ignored the time '21:00:00-04:00'" in notes
    times.iloc[:-1] += " 09:30"
    with pytest.raises(DataError, match=r"this row has (an offset from UTC|no time zone), but the first has"):
        read(BARS.assign(timestamp=times)[::step])


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("changes", [{"volume": 17}, {"volume": -17}, {"volume": 5, "high": 1, "close": 1}])
def test_a_later_copy_of_a_bar_replaces_it(changes, step):
    later = PLAIN.copy()
    later.loc[59, list(changes)] += list(changes.values())
    found, notes = read(pd.concat([PLAIN, later[59:]])[::step])
    assert_read(found, later)
    assert notes.startswith("replaced 1 row by a later copy")


@pytest.mark.parametrize("changes", [{"close": 0.01}, {"volume": 5, "open": 0.01}, {"volume": 5, "high": -0.01}])
def test_a_copy_that_more_trades_do_not_explain_is_an_error(changes):
    later = PLAIN[59:].copy()
    later.loc[59, list(changes)] += list(changes.values())
    with pytest.raises(DataError, match=r"different bars.*remove the wrong one"):
        read_bars(pd.concat([PLAIN, later]))


@pytest.mark.parametrize("form", ["csv", "tsv", "json"])
def test_our_own_output_keeps_its_symbols(form, tmp_path):
    symbols = ["@ES#", "=A1", "+CL", "-X", "O'NEIL", "'Q"]
    save_table(pd.concat(BARS[:2].assign(symbol=symbol) for symbol in symbols), path := tmp_path / f"bars.{form}")
    assert read_bars(path)["symbol"].unique().tolist() == symbols
    assert ("'@ES#" in path.read_text()) == (form != "json")
