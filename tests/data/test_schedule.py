"""Future timestamps: cut a timetable, and predict what follows."""

import exchange_calendars
import numpy as np
import pandas as pd
import pytest

from kronos_rt import DataError, OptionError
from kronos_rt.data.clock import format_instant, from_wall, to_instant, to_wall
from kronos_rt.data.schedule import infer_schedule, timetable_instants
from kronos_rt.data.stamps import calendar_fields
from kronos_rt.io.readers.reading import to_series
from tests.data.bars import PRICES, instants, known_bars

NEW_YORK = "America/New_York"


def sessions(hours, freq, days=None, zone=None):
    days = pd.bdate_range("2024-01-08", "2024-12-20") if days is None else days
    times = np.concatenate([pd.timedelta_range(f"{start}:00", f"{end}:00", freq=freq) for start, end in hours])
    return pd.DatetimeIndex((days.to_numpy()[:, None] + times).ravel()).tz_localize(zone)


def forex(freq):
    """From Sunday to Friday, 17:00 in New York."""
    times = pd.date_range("2023-09-03", "2024-12-20", freq=freq, tz=NEW_YORK)
    return times[(times.tz_localize(None) + pd.Timedelta(hours=7)).day_of_week < 5]


# Each with the bars of history that it needs.
TIMETABLES = {
    "seconds": (pd.date_range("2024-01-01", periods=3000, freq="s"), 16),
    "round the clock": (pd.date_range("2024-01-01", periods=3000, freq="15min"), 16),
    "seven minutes": (pd.date_range("2024-01-01", periods=3000, freq="7min"), 16),
    "round the clock, with summer time": (pd.date_range("2024-03-01", "2024-11-10", freq="h", tz=NEW_YORK), 16),
    "every day": (pd.date_range("2023-01-01", "2024-12-01"), 16),
    "local midnights": (pd.date_range("2023-01-01", "2024-12-01", tz="Europe/Berlin"), 16),
    "local midnights, in UTC": (pd.bdate_range("2023-01-01", "2024-12-01", tz=NEW_YORK).tz_convert("UTC"), 200),
    "weekdays": (pd.bdate_range("2023-01-01", "2024-12-01"), 16),
    "Sunday to Thursday": (pd.bdate_range("2023-01-01", "2024-12-01", freq="C", weekmask="Sun Mon Tue Wed Thu"), 16),
    "three days": (pd.date_range("2023-01-01", "2024-12-01", freq="3D"), 16),
    "trading hours": (sessions([("09:30", "15:55")], "5min"), 100),
    "trading hours, with a zone": (sessions([("09:30", "15:30")], "h", zone=NEW_YORK), 16),
    "trading hours, in UTC": (sessions([("09:30", "15:30")], "h", zone=NEW_YORK).tz_convert("UTC"), 350),
    "two bars a day": (sessions([("09:30", "13:30")], "4h"), 16),
    "lunch break": (sessions([("09:35", "11:30"), ("13:05", "15:00")], "5min"), 60),
    "uneven lunch break": (sessions([("10:30", "11:30"), ("14:00", "15:00")], "h"), 16),
    "forex": (forex("h"), 200),
    "forex, in UTC": (forex("h").tz_convert("UTC"), 1500),
    "forex, on a broker's clock": (forex("15min").tz_localize(None) + pd.Timedelta(hours=7), 600),
    "futures, with a daily break": (forex("30min")[forex("30min").hour != 17], 400),
    **{
        freq: (pd.date_range("2005-01-01", periods=130, freq=freq), 16)
        for freq in ("W-MON", "W-FRI", "W-SUN", "2W-FRI")
    },
    **{
        freq: (pd.date_range("1980-01-01", periods=130, freq=freq), 16)
        for freq in ("MS", "ME", "BMS", "BME", "QE", "YS")
    },
    "the 15th": (pd.date_range("1990-01-01", periods=130, freq="MS") + pd.Timedelta(days=14), 16),
}


def is_suffix(times, cut, count, calendar=None):
    """Whether the timestamps after a cut are predicted from those before it."""
    known, zone = instants(times), times.tz and str(times.tz)
    predicted = infer_schedule(known[:cut], zone, calendar).after(known[cut - 1], count)
    return np.array_equal(predicted, known[cut : cut + count])


@pytest.mark.parametrize("name", TIMETABLES)
def test_timetables(name):
    times, least = TIMETABLES[name]
    count = min(len(times) // 4, 300)
    cuts = [*range(least, least + 9), *np.linspace(least, len(times) - count, 40, dtype=int)]
    assert [str(times[cut - 1]) for cut in cuts if not is_suffix(times, cut, count)] == []


def test_a_weekday_market_repeats_the_hour_when_clocks_go_back():
    times = pd.date_range("2023-09-01", "2023-11-10", freq="15min", tz="Africa/Cairo")  # on a Thursday night
    times = times[times.day_of_week < 5]
    night = int(np.flatnonzero(times.tz_localize(None).duplicated())[0])
    assert all(is_suffix(times, cut, count) for cut in range(night - 24, night + 5) for count in (1, 3, 20))


def test_holidays_and_missing_bars_in_the_history_do_not_recur():
    times = sessions([("09:30", "15:55")], "5min")
    keep = (np.random.default_rng(0).random(len(times)) > 0.05) & (times.normalize() != "2024-02-19")
    cut = times.searchsorted("2024-02-23 12:00")
    keep[cut - 1 :] = True
    assert is_suffix(times[keep], keep[:cut].sum(), 500)


def test_the_filler_of_closed_hours_is_no_part_of_the_timetable():
    bars = known_bars(24 * 26, freq="h", start="2024-01-01")
    weekend = bars["timestamp"].dt.day_of_week >= 5
    bars[PRICES] = bars[PRICES].mask(weekend, bars["close"].mask(weekend).ffill(), axis=0)
    bars.loc[weekend, "volume"] = 0
    known = timetable_instants(to_series(bars)[0])
    assert format_instant(infer_schedule(known).after(known[-1], 1)[0], None) == "2024-01-29T00:00:00"


@pytest.mark.parametrize("zone", [None, NEW_YORK, "UTC"])
def test_a_calendar_adds_holidays_and_half_days(zone):
    nyse = exchange_calendars.get_calendar("XNYS", start="2023-01-01", end="2024-12-31")
    days = nyse.sessions
    assert all(is_suffix(days.tz_localize(zone), cut, 100, "XNYS") for cut in range(20, 400, 19))
    assert not is_suffix(days, 200, 100)
    weeks = pd.DatetimeIndex(days.to_series().groupby(days.to_period("W")).max())[:-1]
    assert is_suffix(weeks, 20, 60, "XNYS")
    bars = nyse.trading_index("2024-10-01", "2024-12-31", "5min", intervals=False, closed="left").tz_convert(NEW_YORK)
    bars = bars.tz_convert(zone) if zone else bars.tz_localize(None)
    assert all(is_suffix(bars, cut, 4000, "XNYS") for cut in (20, 78, 100, 900))


def test_a_calendar_reads_daily_epochs_on_the_exchanges_clock():
    days = exchange_calendars.get_calendar("XHKG", start="2023-01-01", end="2023-12-31").sessions
    assert is_suffix(days.tz_localize("Asia/Hong_Kong").tz_convert("UTC"), 50, 150, "XHKG")


@pytest.mark.parametrize(("start", "end"), [("2024-01-01", "2024-12-31"), ("2025-09-01", "2026-04-30")])
def test_a_calendar_has_the_weekend_of_each_year(start, end):
    days = exchange_calendars.get_calendar("XTAE", start=start, end=end).sessions
    assert is_suffix(days, 40, 100, "XTAE")


@pytest.mark.parametrize("name", ["us_futures", "US_FUTURES"])
def test_a_futures_session_begins_on_the_evening_before(name):
    futures = exchange_calendars.get_calendar("us_futures", start="2023-10-01", end="2024-04-30")
    assert is_suffix(futures.sessions, 30, 100, name)
    bars = futures.trading_index("2023-11-01", "2024-02-28", "1h", intervals=False, closed="left").tz_convert(NEW_YORK)
    assert all(is_suffix(bars, cut, 1200, name) for cut in (16, 500))


def test_bad_calendars_and_far_futures_are_errors():
    days = instants(pd.bdate_range("2024-01-01", periods=30))
    with pytest.raises(OptionError, match="unknown calendar 'NOPE'"):
        infer_schedule(days, None, "NOPE")
    with pytest.raises(OptionError, match="knows holidays up to"):
        infer_schedule(days, None, "XNYS").after(days[-1], 9000)
    years = instants(pd.date_range("2000-01-01", periods=20, freq="YS"))
    with pytest.raises(DataError, match="2262"):
        infer_schedule(years).after(years[-1], 500)


# The share of cuts after which all of the next 12 timestamps are right. The rest meet a holiday, a missing bar,
# or a change of the clocks that the history has not yet shown.
REAL = {
    "formats/binance_spot_1m_ms.csv": (None, 1),
    "formats/tradingview_btcusdt_1h.csv": (None, 1),
    "formats/investing_btc_daily.csv": (None, 1),
    "formats/yahoo_daily_adjclose.csv": ("XNYS", 1),
    "formats/baostock_daily.csv": ("XSHG", 1),
    "formats/yfinance_three_row_header_1h.csv": ("XNYS", 1),
    "formats/mt5_gbpusd_1h.csv": (None, 1),
    "formats/dukascopy_eurusd_1h.csv": (None, 0.9),
    "corpus/cn_600977_5m.parquet": (None, 1),
    "corpus/fx_mt5_1h.parquet": (None, 0.95),
    "corpus/fx_cfd_dukascopy_1h.parquet": (None, 0.85),
}


@pytest.mark.parametrize("name", REAL)
def test_real_files(name, test_data):
    calendar, least = REAL[name]
    series = to_series(test_data / name)[0]
    right = []
    for cut in np.linspace(200, len(series.instants) - 12, 100, dtype=int):
        schedule = infer_schedule(timetable_instants(series.cut(0, cut)), series.zone, calendar)
        right.append(np.array_equal(schedule.after(series.instants[cut - 1], 12), series.instants[cut : cut + 12]))
    assert np.mean(right) >= least


@pytest.mark.parametrize("zone", [NEW_YORK, "Australia/Lord_Howe", "Africa/Casablanca", "+05:45", "UTC"])
def test_the_clock_agrees_with_pandas(zone):
    times = pd.date_range("1965-01-01", "2040-01-01", freq="1171min", tz="UTC").tz_convert(zone)
    known = instants(times)
    fields = np.stack([times.minute, times.hour, times.day_of_week, times.day, times.month], axis=1)
    np.testing.assert_array_equal(calendar_fields(known, zone), fields)
    first, last, exists = from_wall(to_wall(known, zone), zone)
    assert (exists & ((first == known) | (last == known))).all()


def test_one_timestamp_in_any_form():
    time = pd.Timestamp("2024-07-01 09:30", tz=NEW_YORK)
    naive = time.tz_localize(None)
    for when in (time, time.to_pydatetime(), "2024-07-01T13:30Z", "2024-07-01 09:30", naive, naive.to_datetime64()):
        assert to_instant(when, NEW_YORK) == time.as_unit("ns").value
    assert to_instant(time, None) == naive.as_unit("ns").value
    for when in ("soon", None, pd.NaT, np.datetime64("NaT"), 5):
        with pytest.raises(DataError):
            to_instant(when, None)
