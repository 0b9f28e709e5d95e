import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import kronos_rt
from kronos_rt import DataError, OptionError
from kronos_rt.forecast.calibration import Calibration, conformal_widths
from kronos_rt.model.checkpoint import random_checkpoint
from kronos_rt.research import evaluate
from tests.oracle import TINY
from tests.research.markets import PRICES, SMALL, market

FIXTURE = Path(__file__).parent / "fixtures" / "calibration-1.json"
BARS = market("ABCDEFGH", 1240)
MIDDLE = BARS["timestamp"][631]


@pytest.fixture(scope="module")
def calibration(rt):
    return evaluate(rt, BARS, end=MIDDLE, step=4, **SMALL).calibration()


def test_a_width_is_the_order_statistic_with_the_finite_sample_correction():
    scores = np.random.default_rng(0).permutation(np.arange(1.0, 25))[:, None] * [1, 10]
    np.testing.assert_array_equal(
        conformal_widths(scores, np.array([0, 500, 800, 960])), [[0, 13, 20, 24], [0, 130, 200, 240]]
    )
    draws = np.random.default_rng(1).exponential(size=(10, 40_000))  # nine to learn from, and a new one
    assert (draws[9] <= conformal_widths(draws[:9], np.array([800]))[:, 0]).mean() == pytest.approx(0.8, abs=0.01)


def test_the_80_percent_band_covers_80_percent_of_later_dates(rt, calibration):
    whole = evaluate(rt, BARS, step=4, **SMALL)
    later = evaluate(rt, BARS, step=4, calibration=calibration, **SMALL)
    assert later.scores["cutoff"].min() == MIDDLE.value
    assert whole.measures[-1].scores["model"].value < 0.7
    assert 0.77 <= later.measures[-1].scores["model"].value <= 0.83
    assert later.measures[-1].scores["model"].value == pytest.approx(whole.held_out_coverage().value)
    np.testing.assert_allclose(later.scores["model inside"].mean(0), 0.8, atol=0.05)
    np.testing.assert_allclose(later.scores["model bands"].mean(0), [0.2, 0.4, 0.6, 0.8, 0.9], atol=0.04)


def test_a_study_cannot_use_a_calibration_that_has_seen_its_outcomes(rt, calibration):
    with pytest.raises(DataError, match="up to which the calibration has seen the outcomes"):
        rt.walk_forward(BARS, end=MIDDLE, calibration=calibration, **SMALL)


def test_forecasts_walks_and_streams_apply_a_saved_one(rt, calibration, tmp_path):
    calibration.save(file := tmp_path / "bands.json")
    bars = BARS[BARS["timestamp"] <= BARS["timestamp"][1235]]
    plain, corrected = (rt.forecast(bars, calibration=given, **SMALL) for given in (None, file))
    np.testing.assert_array_equal(plain.paths, corrected.paths)
    assert not np.allclose(plain.quantiles(0.9), corrected.quantiles(0.9))
    walked = rt.walk_forward(BARS, windows=1, calibration=calibration, **SMALL)
    np.testing.assert_array_equal(walked["close_q90"], corrected.quantiles(0.9).ravel())
    plain, corrected = (rt.stream(bars, calibration=given, **SMALL).forecast() for given in (None, file))
    np.testing.assert_array_equal(corrected.quantiles(), replace(plain, correction=calibration.correct).quantiles())


@pytest.mark.parametrize("shift", [0, -150])
def test_quantiles_rise_with_their_level_at_any_price(rt, calibration, shift):
    bars = market("AB")
    bars[PRICES] += shift
    forecast = rt.forecast(bars, calibration=calibration, **SMALL | {"horizon": 3})
    quantiles = forecast.quantiles(np.linspace(0.001, 0.999, 999))
    assert (np.diff(quantiles) >= 0).all() and ((quantiles > 0).all() or shift)
    np.testing.assert_allclose(quantiles[..., 499], np.median(forecast.paths[..., 3], axis=1), rtol=1e-3)
    with pytest.raises(OptionError, match=r"gives `quantiles` from 0\.0005 to 0\.9995 only"):
        forecast.quantiles(1.0)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"temperature": 0.6}, "`temperature` 1.0, not 0.6"),
        ({"top_p": 0.9}, "`top_p`"),
        ({"top_k": 5}, "`top_k`"),
        ({"samples": 5}, "`samples` 10, not 5"),
        ({"raw": True}, "`raw`"),
        ({"independent": True}, "`independent` False, not True"),
        ({"horizon": 5}, "reaches `horizon` 4"),
    ],
)
def test_other_settings_are_refused(rt, calibration, options, words):
    with pytest.raises(OptionError, match=words):
        rt.forecast(market(), calibration=calibration, **SMALL | options)


def test_a_much_longer_lookback_is_refused(tiny, calibration):
    with pytest.raises(OptionError, match="`lookback` 24, not 60"):
        kronos_rt.load(tiny, max_context=80).forecast(market(), **SMALL | {"lookback": 60}, calibration=calibration)


def test_another_model_or_bar_size_is_refused(rt, calibration):
    with pytest.raises(OptionError, match="another model"):
        kronos_rt.load(random_checkpoint(TINY, seed=1), threads=1).forecast(market(), calibration=calibration, **SMALL)
    with pytest.raises(OptionError, match="another bar size: 1d, not 5m"):
        rt.forecast(market(freq="5min"), calibration=calibration, **SMALL)


def test_too_few_windows_make_none(rt):
    with pytest.raises(DataError, match="at least 20 scored forecasts, and there are 6"):
        evaluate(rt, market(), windows=2, **SMALL).calibration()


@pytest.mark.parametrize(("version", "independent"), [(1, False), (1, True), (2, False)])
def test_each_version_opens_and_means_what_it_did(rt, version, independent):
    stored = replace(
        Calibration.load(FIXTURE.with_name(f"calibration-{version}.json")), fingerprint=rt.engine.model.fingerprint
    )
    bars = market("A", 24).assign(**dict.fromkeys(PRICES, 100 * np.exp(0.01 * (np.arange(24) % 2 - 1))))
    forecast = rt.forecast(bars, 2, lookback=24, samples=3, calibration=stored, independent=independent)
    forecast.paths[0, :, :, 3] = 100 * np.exp([[-0.03], [0], [0.03]])
    spread = (0.02 * np.sqrt(np.pi / 2) + 0.01 * np.sqrt([1, 2])) / 2
    np.testing.assert_allclose(forecast.quantiles([0.1, 0.75])[0], 100 * np.exp(spread * [[-1.5, -2], [0.7, 1]]).T)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 3}, "format version 3; this release reads 2"),
        ({"format": "other"}, "not a calibration"),
        ({"widths": [[0, 2, 1]]}, "damaged"),
        ({"widths": [[0, 1]]}, "damaged"),
        ({"widths": 3}, "damaged"),
        ({"lookback": "24"}, "damaged"),
    ],
)
def test_a_newer_or_damaged_file_is_refused(tmp_path, change, words):
    (file := tmp_path / "bands.json").write_text(json.dumps(json.loads(FIXTURE.read_text()) | change))
    with pytest.raises(OptionError, match=words):
        Calibration.load(file)
