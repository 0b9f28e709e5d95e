import tracemalloc

import numpy as np
import pandas as pd
import pytest

from kronos_rt import DataError, OptionError
from kronos_rt.research import shards
from kronos_rt.research.study import Study
from tests.oracle import COLUMNS, synthetic_bars
from tests.research.markets import PRICES, SMALL, market, rescaled, rows_of

ACTUAL = [f"actual_{name}" for name in ("timestamp", *COLUMNS)]


def eventful():
    """A holiday for all, a split with its factor, one without, a bad print, a halt and a late listing."""
    bars = market("ABCDE", 90)
    bars["adj_close"] = bars["close"].where(bars["symbol"] == "A")
    bars = rescaled(rescaled(bars, "A", 50, 0.5), "B", 45, 0.5)
    bars.loc[rows_of(bars, "C", 53, 54), ["low", "close"]] = 1.0
    halt = rows_of(bars, "D", 55, 62)
    bars.loc[halt, PRICES], bars.loc[halt, "volume"] = bars["close"][halt[0] - 1], 0
    bars = bars.drop(rows_of(bars, "E", 0, 40))
    return bars[bars["timestamp"] != bars["timestamp"][70]].reset_index(drop=True)


@pytest.mark.parametrize("zone", [None, "Asia/Shanghai"])
def test_each_row_is_the_forecast_from_the_bars_known_then(rt, zone, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_WINDOWS", 7)
    bars = eventful()
    bars["timestamp"] = bars["timestamp"].dt.tz_localize(zone)
    walked = rt.walk_forward(bars, step=2, seed=3, quantiles=[0.2], **SMALL)
    assert walked["cutoff"].nunique() > 25
    for cutoff, rows in walked.groupby("cutoff"):
        expected = rt.forecast(bars[bars["timestamp"] <= cutoff], seed=3, **SMALL).to_frame([0.2])
        pd.testing.assert_frame_equal(rows[expected.columns].reset_index(drop=True), expected, check_exact=True)


def test_windows_count_back_from_the_last_bar(rt):
    bars = synthetic_bars(100)
    walked = rt.walk_forward(bars, windows=3, step=8, **SMALL)
    assert list(walked) == ["cutoff", *rt.forecast(bars, **SMALL).to_frame(), *ACTUAL]
    assert walked["cutoff"].unique().tolist() == bars["timestamp"][[79, 87, 95]].tolist()
    ahead = bars.iloc[np.r_[80:84, 88:92, 96:100]]
    assert walked["timestamp"].tolist() == walked["actual_timestamp"].tolist() == ahead["timestamp"].tolist()
    np.testing.assert_array_equal(walked[ACTUAL[1:]], ahead[COLUMNS])
    np.testing.assert_array_equal(walked["close"][-4:], rt.forecast(bars[:96], **SMALL).mean[0, :, 3])


@pytest.mark.parametrize("change", ["noise", "split", "dividend", "halt", "delisting"])
@pytest.mark.parametrize("live", [False, True])
def test_changing_later_bars_changes_nothing_before(rt, change, live):
    bars = eventful()
    day = bars["timestamp"][60]
    changed, later = bars.copy(), bars["timestamp"] > day
    if change == "noise":
        changed.loc[later, COLUMNS] *= np.random.default_rng(0).lognormal(0, 1, (later.sum(), 1))
    elif change == "split":
        changed.loc[later, PRICES] /= 10
    elif change == "dividend":  # a vendor restates every earlier adjusted close
        changed["adj_close"] /= 2
        changed.loc[later & (bars["symbol"] == "A"), PRICES] /= 2
    elif change == "halt":
        changed.loc[later & (bars["symbol"] != "A"), [*PRICES, "volume"]] = [50.0] * 4 + [0]
    else:
        changed = changed[~later | (bars["symbol"] == "A")]
    options = SMALL | {"step": 1, "start": "2024-03-01", "live": live}
    before, after = (rt.walk_forward(frame, **options) for frame in (bars, changed))
    assert not before.equals(after)
    before, after = (frame[frame["cutoff"] <= day].reset_index(drop=True) for frame in (before, after))
    pd.testing.assert_frame_equal(before.drop(columns=ACTUAL), after.drop(columns=ACTUAL), check_exact=True)
    past = before["actual_timestamp"] <= day
    pd.testing.assert_frame_equal(before[past], after[past], rtol=1e-14, atol=0)  # adjusting for a split rounds


def test_an_unforeseen_holiday_and_a_delisting_show_in_the_actual_timestamps(rt):
    bars = market("AB", 40)
    days = bars["timestamp"][:40]
    bars = bars.drop([37, 77, 79])
    a, b = (rows for _, rows in rt.walk_forward(bars, windows=1, **SMALL).groupby("symbol"))
    assert a["timestamp"].tolist() == days[35:39].tolist()
    assert a["actual_timestamp"].tolist() == days[[35, 36, 38, 39]].tolist()
    assert b["actual_close"].isna().tolist() == b["actual_timestamp"].isna().tolist() == [False] * 3 + [True]


def test_start_and_end_take_in_their_whole_dates(rt):
    walked = rt.walk_forward(synthetic_bars(200), step=1, start="2024-01-03", end="2024-01-04", **SMALL)
    assert str(walked["cutoff"].min()) == "2024-01-03 00:00:00"
    assert str(walked["actual_timestamp"].max()) == "2024-01-04 23:00:00"


def test_what_is_left_out_is_said(rt, caplog):
    bars = rescaled(market("ABC"), "A", 70, 0.5)
    walked = rt.walk_forward(bars.drop(rows_of(bars, "C", 30)), windows=3, **SMALL)
    assert walked.groupby("symbol")["cutoff"].nunique().to_dict() == {"A": 1, "B": 3}
    assert "1 symbol with no history at any cutoff: C" in caplog.text
    assert "skipped 2 windows, such as A: at 2024-04-09, only 2 bars since an opening jump" in caplog.text


def test_files_are_symbols_and_a_symbol_may_span_files(rt, tmp_path):
    bars = market("AB")
    whole = rt.walk_forward(bars, windows=2, **SMALL)
    for name, rows in bars.groupby("symbol"):
        rows.drop(columns="symbol").to_parquet(tmp_path / f"{name}.parquet")
    assert rt.walk_forward(sorted(tmp_path.iterdir()), windows=2, **SMALL).equals(whole)
    early = bars["timestamp"] < "2024-04-01"
    assert rt.walk_forward([bars[~early], bars[early]], windows=2, **SMALL).equals(whole)
    assert rt.walk_forward([bars, bars[early]], windows=2, **SMALL).equals(whole)
    with pytest.raises(DataError, match="two files hold different bars of A at 2024-01-0"):
        rt.walk_forward([bars, bars[early].assign(volume=1.0)], **SMALL)
    with pytest.raises(DataError, match="different time zones"):
        rt.walk_forward([bars, market("C").assign(timestamp=lambda f: f["timestamp"].dt.tz_localize("UTC"))], **SMALL)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"windows": 17}, OptionError, "hold 16 windows at a `step` of 4, not 17"),
        ({"windows": 0}, OptionError, "windows must be"),
        ({"step": 1.5}, OptionError, "step must be"),
        ({"start": "2030-01-01"}, DataError, "0 windows .* from `start` on"),
        ({"start": "soon"}, OptionError, "`start` must be written like"),
        ({"end": "2020-01-01"}, DataError, "no bars up to `end`"),
        ({"end": "2024-01-10"}, DataError, "16 bars of history and 4 ahead"),
        ({"price_limit": 10}, OptionError, "must be a fraction"),
        ({"quantiles": [2]}, OptionError, "quantiles must be"),
        ({"scheduler": 8786}, OptionError, "an address or a distributed.Client"),
    ],
)
def test_bad_options_name_their_cause(rt, options, error, words):
    if "scheduler" in options:
        pytest.importorskip("distributed")
    with pytest.raises(error, match=words):
        rt.walk_forward(market(), **SMALL, **options)


def test_batches_are_full_and_working_memory_does_not_grow_with_the_cutoffs(rt, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_WINDOWS", 16)
    study, sizes, peaks = Study(rt, market("ABC", 150), **SMALL | {"samples": 32}), [], []

    def count(shard):
        sizes.append(len(shard.cutoffs))
        return shards.pa.table({"cutoff": shard.cutoffs})

    for windows in (11, 11, 110):
        sizes.clear()
        tracemalloc.start()
        study.run(study.cutoff_positions(windows, 1), "count", count)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert sizes == [16] * 20 + [10]
    assert peaks[2] < 1.25 * peaks[1]
