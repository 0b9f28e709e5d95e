import json

import numpy as np
import pandas as pd
import pytest
import scoringrules
from scipy import stats

from kronos_rt import DataError
from kronos_rt.research import evaluate, evaluation
from kronos_rt.research.bootstrap import Bootstrap
from tests.research.markets import PRICES, SMALL, give_foresight, market, split


def values(report, forecaster="model"):
    return {
        measure.name: measure.scores[forecaster].value for measure in report.measures if forecaster in measure.scores
    }


def test_measures_are_those_of_the_forecasts_worked_out_again(rt):
    bars = market("ABCDEF", 60)
    options = SMALL | {"independent": True}  # The usual estimators of CRPS and of quantiles assume such paths.
    report = evaluate(rt, bars, windows=5, **options)
    rows = []
    for end in range(40, 60, 4):
        forecast = rt.forecast(bars[bars["timestamp"] < bars["timestamp"][end]], **options)
        for i, (_, series) in enumerate(bars.groupby("symbol")):
            last, actual = series["close"].iloc[end - 1], series[PRICES].to_numpy()[end : end + 4]
            mean, paths, closes = forecast.paths[i].mean(0), forecast.paths[i, :, :, 3], actual[:, 3]
            low, high = np.quantile(paths, [0.1, 0.9], axis=0, method="weibull")
            rows.append(
                {
                    "end": end,
                    "price_ic": np.mean([stats.pearsonr(mean[:, c], actual[:, c])[0] for c in range(4)]),
                    "price_rank_ic": np.mean([stats.spearmanr(mean[:, c], actual[:, c])[0] for c in range(4)]),
                    "crps": scoringrules.crps_ensemble(closes, paths.T, estimator="fair", backend="numpy").mean()
                    / last,
                    "coverage": ((low <= closes) & (closes <= high)).mean(),
                    "predicted": mean[-1, 3] / last - 1,
                    "actual": closes[-1] / last - 1,
                    "expected": np.linalg.norm(np.diff(np.log(paths), prepend=np.log(last)), axis=1).mean(),
                    "realised": np.linalg.norm(np.diff(np.log(closes), prepend=np.log(last))),
                    "back": series["close"].iloc[end - 24 : end].mean() / last - 1,
                    "stay": np.abs(closes / last - 1).mean(),
                }
            )
    f = pd.DataFrame(rows)
    expected = dict(f[["price_ic", "price_rank_ic", "crps", "coverage"]].mean()) | {
        "return_ic": stats.pearsonr(f.predicted, f.actual)[0],
        "return_rank_ic": stats.spearmanr(f.predicted, f.actual)[0],
        "date_rank_ic": np.mean([stats.spearmanr(g.predicted, g.actual)[0] for _, g in f.groupby("end")]),
        "direction": (f.predicted * f.actual > 0).mean(),
        "volatility_mae": (f.expected - f.realised).abs().mean(),
        "volatility_r2": 1 - np.square(f.expected - f.realised).mean() / f.realised.var(ddof=0),
    }
    assert values(report) == pytest.approx(expected)
    assert values(report, "last close")["crps"] == pytest.approx(f.stay.mean())
    assert values(report, "reversion")["return_ic"] == pytest.approx(stats.pearsonr(f.back, f.actual)[0])
    assert values(report, "always up")["direction"] == pytest.approx((f.actual > 0).mean())
    windows = report.window_scores().sort_values(["cutoff", "symbol"])
    assert windows["cutoff"].tolist() == bars["timestamp"][f.end - 1].tolist()
    saved = windows[["model_crps", "model_inside", "model_return", "actual_return", "last_close_crps"]]
    np.testing.assert_allclose(saved, f[["crps", "coverage", "predicted", "actual", "stay"]])
    assert "5 dates cannot tell skill from luck" in str(report)


def test_random_weights_lose_to_walks_whose_bands_are_about_right(rt):
    report = evaluate(rt, market("ABCDE", 280), **SMALL)
    assert "Volatility MAE, Volatility R² and CRPS." in report.verdict[1]
    assert "of the closes: too narrow." in str(report)
    assert 0.72 < values(report, "EWMA")["coverage"] < 0.86
    assert 0.72 < values(report, "random walk")["coverage"] < 0.86
    stored, frame = json.loads(report.to_json()), report.to_frame().set_index(["measure", "forecaster"])
    assert stored["measures"]["crps"]["verdict"] == frame.loc[("crps", "model"), "verdict"] == "worse"
    assert stored["measures"]["crps"]["leads"]["EWMA"]["high"] == frame.loc[("crps", "EWMA"), "lead_high"] < 0


def test_mean_reversion_on_random_walks_is_not_taken_for_skill():
    """Its IC is above 0 by more than chance in some 15% of such samples, where a fair test allows 2.5%."""
    rng, dates, lookback, horizon = np.random.default_rng(0), 60, 240, 12
    bootstrap, ends = Bootstrap(np.arange(dates)), lookback + horizon * np.arange(dates)
    above_zero, above_both = [], []
    for _ in range(300):
        prices = pd.Series(rng.normal(size=lookback + (dates + 1) * horizon).cumsum())
        actual = prices.diff(horizon).to_numpy()[ends + horizon]
        calls = ((prices.rolling(bars).mean() - prices).to_numpy()[ends] for bars in (lookback // 2, lookback))
        model, reversion = (bootstrap.pearson(call, actual) for call in calls)
        above_zero.append(bootstrap.estimate(model).low > 0)
        above_both.append(above_zero[-1] and bootstrap.estimate(model - reversion).low > 0)
    assert np.mean(above_zero) > 0.08
    assert np.mean(above_both) < 0.035


@pytest.mark.parametrize(
    ("sight", "verdicts", "words"),
    [
        (1, ["better"] * 9 + ["too wide"], "The model beats every baseline on Price IC, Price RankIC, "),
        (-3, ["worse"] * 9 + ["too narrow"], "The model does not beat the baselines on any measure."),
    ],
)
def test_a_model_that_sees_the_future_wins_and_a_contrary_one_loses(rt, monkeypatch, sight, verdicts, words):
    bars = market("ABCDE", 160)
    give_foresight(monkeypatch, bars, {rt.engine: sight})
    report = evaluate(rt, bars, **SMALL)
    assert [measure.verdict for measure in report.measures] == verdicts
    assert report.verdict[0].startswith(words)


def test_no_score_of_a_window_sees_past_its_horizon(rt):
    bars = market("AB", 80)
    changed = bars.copy()
    changed.loc[bars["timestamp"] > bars["timestamp"][59], PRICES] *= 1.1
    before, after = (evaluate(rt, frame, **SMALL).scores for frame in (bars, changed))
    early = before["until"] <= bars["timestamp"][59].value
    assert 0 < early.sum() < len(early)
    for name in before:
        np.testing.assert_array_equal(before[name][early], after[name][early], name)


def test_a_split_inside_a_window_is_no_return(rt):
    bars = market("AB", 60)
    bars.loc[57, "open"] = bars["close"][56]
    plain, halved = (evaluate(rt, frame, **SMALL) for frame in (bars, split(bars, "A", 57, 0.5)))
    assert values(halved) == pytest.approx(values(plain))
    assert any("in 1 window an opening gap was taken for a split" in note for note in halved.notes)


def test_by_default_a_long_history_is_sampled_from_end_to_end(rt, monkeypatch):
    monkeypatch.setattr(evaluation, "_DEFAULT_FORECASTS", 100)
    report = evaluate(rt, market("A", 2450, freq="h"), **SMALL)
    assert (report.step, report.bootstrap.dates) == (29, 84)


@pytest.mark.parametrize("options", [{"horizon": 1}, {"samples": 1}, {"samples": 1, "temperature": 0}, {"windows": 1}])
@pytest.mark.filterwarnings("error")
def test_the_smallest_studies_give_valid_reports(rt, options):
    flat = market("Z", 60).assign(**dict.fromkeys(PRICES, 5.0))
    report = evaluate(rt, pd.concat([market("A", 60), flat]), **SMALL | options)
    assert "nan" not in str(report)
    assert json.loads(report.to_json(), parse_constant=pytest.fail)["symbols"] == 2


def test_a_band_that_needs_more_paths_is_not_scored_as_a_miss(rt, caplog):
    report = evaluate(rt, market("AB", 100), against=rt, **SMALL | {"samples": 8})
    assert report.measures[-1].verdict == "too few paths" and "it needs at least 9 paths" in str(report)
    assert "coverage" not in [measure.name for measure in report.comparison] and not caplog.text
    assert json.loads(report.to_json(), parse_constant=pytest.fail)["coverage_by_step"] == [None] * 4


def test_a_thinly_traded_symbol_has_the_bar_size_of_the_rest(rt):
    thin = market("C", 160).sample(frac=0.2, random_state=0)
    assert "bars of 1d" in str(evaluate(rt, pd.concat([market("AB", 160), thin]), windows=3, **SMALL))


def test_bars_that_cannot_be_scored_are_refused(rt):
    with pytest.raises(DataError, match="B has bars of 1h and A has bars of 1d"):
        evaluate(rt, pd.concat([market("A"), market("B", freq="h")]), **SMALL)
    spread = market("A")
    spread[PRICES] -= 200
    with pytest.raises(DataError, match="prices above zero"):
        evaluate(rt, spread, **SMALL)
