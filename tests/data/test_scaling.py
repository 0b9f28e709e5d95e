import numpy as np
import pytest

from kronos_rt.data.scaling import clipped, finish_paths, normalise, statistics
from tests.oracle import synthetic_bars

VALUES = synthetic_bars(200).drop(columns="timestamp").to_numpy()


@pytest.mark.parametrize("scale", [1e-7, 1, 1e5])
def test_scores_do_not_depend_on_the_scale(scale):
    expected = np.clip((VALUES - VALUES.mean(0)) / VALUES.std(0), -5, 5)
    np.testing.assert_allclose(normalise(VALUES * scale, statistics(VALUES * scale)), expected, atol=1e-6)


def test_statistics_are_the_same_to_the_bit_in_any_layout():
    layouts = statistics(np.ascontiguousarray(VALUES)), statistics(np.asfortranarray(VALUES))
    assert all(np.array_equal(a, b) for a, b in zip(*layouts, strict=True))


def test_a_column_that_varies_only_by_rounding_is_flat():
    values = np.full((50, 6), 0.3)
    values[::2] = 0.1 + 0.2
    stats = statistics(values)
    assert not normalise(values, stats).any()
    assert not clipped(values, stats).any()
    assert clipped(values + 0.01, stats).all()
    np.testing.assert_allclose(finish_paths(np.ones((2, 3, 6), np.float32), stats, 0.3, 0, raw=True), 0.3)


def test_the_shift_puts_the_rebuilt_close_on_the_last_close():
    paths = np.full((1, 1, 6), 0.7, np.float32)
    assert finish_paths(paths, statistics(VALUES), 123.0, paths[0, 0, 3])[0, 0, 3] == pytest.approx(123.0, abs=1e-12)


@pytest.mark.parametrize("offset", [0, -200])
def test_wild_samples_become_valid_candles(offset):
    values = VALUES + np.array([offset] * 4 + [0, 0])
    paths = np.random.default_rng(0).normal(0, 60, (64, 20, 6)).astype(np.float32)
    bars = finish_paths(paths, statistics(values), values[-1, 3], 0.0)
    assert (bars[..., 1] == bars[..., :4].max(-1)).all()
    assert (bars[..., 2] == bars[..., :4].min(-1)).all()
    assert (bars[..., 4:] >= 0).all()
    assert (bars[..., :4] > 0).all() == (offset == 0)
