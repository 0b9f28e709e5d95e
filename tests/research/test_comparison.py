"""Two models on the same windows, and the scores of each window."""

import json

import numpy as np
import pandas as pd
import pytest

import kronos_rt
from kronos_rt import OptionError
from kronos_rt.model.checkpoint import random_checkpoint
from kronos_rt.research import evaluate, shards
from kronos_rt.research.bootstrap import Bootstrap
from kronos_rt.research.scoring import paired
from tests.oracle import TINY
from tests.research.markets import SMALL, give_foresight, market

BARS = market("ABCDE", 110)


@pytest.fixture(scope="module")
def other():
    return kronos_rt.load(random_checkpoint(TINY, seed=1), threads=1)


def test_a_model_does_not_differ_from_itself_at_all(rt):
    report = evaluate(rt, BARS, against=rt, **SMALL)
    assert [measure.leads["against"] for measure in report.comparison] == [(0, 0, 0)] * 10
    assert (
        report.verdict[-1] == f"There is no clear difference between this model and the other {rt.name} on any measure."
    )


def test_each_model_has_the_scores_that_it_has_alone(rt, other):
    report = evaluate(rt, BARS, against=other, **SMALL)
    own, others = (evaluate(model, BARS, **SMALL).measures for model in (rt, other))
    assert report.measures == own
    assert [measure.scores["against"] for measure in report.comparison] == [one.scores["model"] for one in others]

    crps, windows = report.comparison[-2], report.window_scores()
    assert crps.leads["against"].value == pytest.approx((windows["against_crps"] - windows["model_crps"]).mean())
    stored = json.loads(report.to_json())["against"]["measures"]["crps"]
    row = report.to_frame().set_index(["measure", "forecaster"]).loc["crps", "against"]
    assert stored["verdict"] == row["verdict"] == crps.verdict
    assert stored["leads"]["against"]["low"] == row["lead_low"] == crps.leads["against"].low


def test_the_model_that_sees_the_future_is_better_from_either_side(rt, other, monkeypatch):
    give_foresight(monkeypatch, BARS, {rt.engine: 1, other.engine: -3})
    for first, second, verdict in ((rt, other, "better"), (other, rt, "worse")):
        report = evaluate(first, BARS, against=second, **SMALL)
        assert [measure.verdict for measure in report.comparison] == [verdict] * 10
        assert f"is {verdict} than" in report.verdict[-1] and "with the same windows and random numbers" in str(report)


def test_pairing_resolves_what_a_lower_precision_costs(rt, tiny_folder):
    report = evaluate(kronos_rt.load(tiny_folder, precision="int8", threads=1), BARS, against=rt, **SMALL)
    crps = report.comparison[-2]
    lead, score = crps.leads["against"], crps.scores["model"]
    assert 0 < lead.high - lead.low < (score.high - score.low) / 2
    assert f"{rt.name} (int8) against {rt.name} (float32)" in str(report)


def test_equal_models_seldom_differ_on_any_of_ten_measures():
    rng, bootstrap, separately, together = np.random.default_rng(0), Bootstrap(np.arange(100)), [], []
    for _ in range(200):
        leads = [bootstrap.mean(values) for values in rng.normal(size=(10, 100))]
        for found, stretch in ((separately, 1.0), (together, bootstrap.joint_stretch(leads))):
            intervals = [bootstrap.estimate(lead, stretch) for lead in leads]
            found.append(any(one.low > 0 or one.high < 0 for one in intervals))
    assert np.mean(separately) > 0.3
    assert np.mean(together) < 0.08  # 5%, and two standard errors of 200 trials.


def test_only_windows_that_both_models_forecast_are_kept():
    own = {"symbol": np.array(["A", "A", "B"]), "cutoff": np.array([1, 2, 1]), "model crps": np.array([1, 2, 3])}
    others = {"symbol": np.array(["A", "B", "B"]), "cutoff": np.array([2, 1, 2]), "model crps": np.array([4, 5, 6])}
    both = paired(own, others)
    assert (both["model crps"].tolist(), both["against crps"].tolist()) == ([2, 3], [4, 5])


def test_both_models_resume_from_one_folder(rt, other, tmp_path, monkeypatch):
    run = SMALL | {"windows": 3, "resume": tmp_path}
    first = evaluate(rt, BARS, against=other, **run).to_json()
    monkeypatch.setattr(shards.ShardTask, "run", None)
    assert evaluate(rt, BARS, against=other, **run).to_json() == first
    assert len(pd.read_parquet(tmp_path)) == 15
    with pytest.raises(OptionError, match="its model"):
        evaluate(rt, BARS, against=rt, **run)


def test_a_name_in_place_of_a_runtime_is_refused(rt):
    with pytest.raises(OptionError, match="`against` must be a runtime"):
        evaluate(rt, BARS, against="demo", **SMALL)
