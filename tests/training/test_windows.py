"""What reaches the model in training, and what must not."""

import numpy as np
import pandas as pd
import pytest

from kronos_rt.errors import DataError
from kronos_rt.io.readers.reading import to_series
from kronos_rt.training.windows import VOLUME_DROPOUT, WindowSampler, WindowShape, split_by_date
from tests.oracle import COLUMNS, synthetic_bars

PRICES = COLUMNS[:4]


def series_of(*frames):
    return [one for frame in frames for one in to_series(frame)]


def draws(sampler, count=60, **options):
    rng = np.random.default_rng(0)
    return [sampler.draw(rng, 512, **options) for _ in range(count)]


def daily(rows, seed=0, start="2023-01-01"):
    return synthetic_bars(rows, seed, freq="D", start=start)


def month_days(stamps):
    return stamps[..., 4].astype(int) * 100 + stamps[..., 3]


def test_statistics_come_from_the_lookback_alone():
    bars = synthetic_bars(48)
    changed = bars.copy()
    changed.loc[40:, COLUMNS] *= 1.02
    before, after = (
        draws(WindowSampler(series_of(frame), WindowShape(48, 40, 8)), 1)[0].bars[0] for frame in (bars, changed)
    )
    np.testing.assert_array_equal(before[:40], after[:40])
    assert (before[40:] != after[40:]).any()
    history = bars[COLUMNS][:40]
    np.testing.assert_allclose(before, ((bars[COLUMNS] - history.mean()) / history.std(ddof=0)).clip(-5, 5), atol=1e-6)


def test_one_date_splits_all_files():
    files = series_of(daily(200), daily(300, 1, "2023-03-01"), daily(100, 2, "2023-09-01"))
    split = split_by_date(files, WindowShape(64), None, None)
    cutoff = pd.Timestamp(split.cutoff)
    assert sum((one.instants >= cutoff.value).sum() for one in files) == 60
    boundary = cutoff.month * 100 + cutoff.day
    assert max(month_days(batch.stamps).max() for batch in draws(split.training, 300)) == boundary - 1
    assert min(month_days(batch.stamps[:, batch.lookback :]).min() for batch in draws(split.validation)) == boundary


def test_a_date_is_one_instant_in_every_zone():
    bars = synthetic_bars(400)
    frames = [
        bars.assign(timestamp=bars["timestamp"].dt.tz_localize("UTC").dt.tz_convert(zone))
        for zone in ("Asia/Tokyo", "America/New_York")
    ]
    np.testing.assert_array_equal(
        *np.split(split_by_date(series_of(*frames), WindowShape(64), "2024-01-14", None)[0].values, 2)
    )


def test_nothing_after_the_cutoff_changes_a_training_batch():
    bars = daily(400)
    bars.loc[::7, "volume"] = np.nan  # filled with a median, which must not take in later bars
    other = bars.copy()
    other.loc[300:, COLUMNS] = daily(400, seed=1).loc[300:, COLUMNS] * 3
    cutoff = str(bars["timestamp"][300].date())
    first, second = (split_by_date(series_of(frame), WindowShape(64), cutoff, None) for frame in (bars, other))
    np.testing.assert_equal(draws(first.training), draws(second.training))


def test_bars_from_until_on_are_never_seen():
    split = split_by_date(series_of(daily(360)), WindowShape(64), "2023-09-01", "2023-11-01")
    assert month_days(split.validation.stamps).max() == 1031


def test_no_window_spans_a_jump_a_stagnant_stretch_or_two_symbols():
    bars = daily(360)
    bars.loc[100:, PRICES] /= 2  # an unadjusted split
    bars.loc[200:219, PRICES] = bars["close"][200]  # trades at one price
    bars.loc[300, PRICES] *= 10  # a bad tick
    sampler = WindowSampler(series_of(bars, daily(50, 1)), WindowShape(512))
    assert (sampler.stops - sampler.starts).tolist() == [100, 100, 139, 50]
    assert sampler.values[100:339, :4].max() < 80
    for batch in draws(sampler, 200):
        days = month_days(batch.stamps)
        assert (np.diff(days) > 0).all()
        assert not any(((days[:, 0] < edge) & (days[:, -1] >= edge)).any() for edge in (411, 720))


def test_windows_run_from_short_to_the_whole_context():
    batches = draws(WindowSampler(series_of(synthetic_bars(2000)), WindowShape(256)), 200)
    lengths = [batch.bars.shape[1] for batch in batches]
    assert min(lengths) < 40 and max(lengths) == 256
    assert all(16 <= batch.lookback < batch.bars.shape[1] for batch in batches)


@pytest.mark.parametrize(
    "shape", [WindowShape(17), WindowShape(64, 60), WindowShape(64, None, 40), WindowShape(64, 20, 3)], ids=str
)
def test_a_given_lookback_or_horizon_is_kept(shape):
    for sampler in split_by_date(series_of(daily(700), daily(70)), shape, None, None)[:2]:
        for batch in draws(sampler):
            length = batch.bars.shape[1]
            assert batch.lookback < length <= shape.context
            assert shape.lookback in (None, batch.lookback) and shape.horizon in (None, length - batch.lookback)


def test_volume_and_amount_are_dropped_together_in_one_window_of_twenty():
    sampler = WindowSampler(series_of(synthetic_bars(500)), WindowShape(32, 16, 16))
    bars = sampler.draw(np.random.default_rng(0), 32 * 4000, VOLUME_DROPOUT).bars
    silent = ~bars[..., 4:].any(1)
    assert (silent[:, 0] == silent[:, 1]).all() and 0.04 < silent.mean() < 0.06
    assert sampler.draw(np.random.default_rng(0), 32 * 400).bars[..., 4:].any(1).all()


def test_a_mirrored_window_is_that_of_the_negated_prices():
    bars = synthetic_bars(32)
    upside_down = bars.assign(
        **{a: 500 - bars[b] for a, b in zip(PRICES, ["open", "low", "high", "close"], strict=True)}
    )
    plain, flipped = (
        draws(WindowSampler(series_of(frame), WindowShape(32, 24, 8)), 1)[0].bars[0] for frame in (bars, upside_down)
    )
    windows = draws(WindowSampler(series_of(bars), WindowShape(32, 24, 8)), 1, mirror=True)[0].bars
    kinds = [np.isclose(windows, kind, atol=1e-5).all((1, 2)) for kind in (plain, flipped)]
    assert (kinds[0] ^ kinds[1]).all() and kinds[0].any() and kinds[1].any()


@pytest.mark.parametrize(
    "bars, dates, cause",
    [
        (daily(100), (None, None), "Too little data to train on: of 100 bars, 74 before"),
        (daily(300), ("2030-01-01", None), "Too little data to validate on.* 0 from 2030-01-01"),
        (daily(300), (None, "2000-01-01"), "no bars to train on before 2000-01-01"),
        (daily(300).assign(open=5.0, high=5.0, low=5.0, close=5.0), (None, None), " 0 before .* moving"),
    ],
)
def test_too_little_data_is_refused_with_the_count(bars, dates, cause):
    with pytest.raises(DataError, match=cause):
        split_by_date(series_of(bars), WindowShape(64), *dates)
