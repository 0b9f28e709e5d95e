"""No study scores a model on its training dates by accident."""

import json
from dataclasses import replace

import pandas as pd
import pytest

import kronos_rt
from kronos_rt.model.manifest import TrainingDates
from kronos_rt.research import backtest, evaluate
from tests.research.markets import SMALL, give_foresight, market

BARS = market("ABCDE", 130)  # From 2024-01-01 to 2024-06-28.
RULES = {"top": 1, "drop": 1, "hold": 1}


@pytest.fixture
def trained(tiny):
    def trained(last, first="2020-01-01"):
        return kronos_rt.load(replace(tiny, training_dates=TrainingDates(first, f"{last}T23:59:59")), threads=1)

    return trained


def test_with_no_start_a_study_begins_after_the_training_dates(trained, caplog):
    model = trained("2024-03-15")
    report, result = evaluate(model, BARS, **SMALL), backtest(model, BARS, **SMALL | RULES)
    assert report.window_scores()["cutoff"].min() == pd.Timestamp("2024-03-20")
    assert result.to_frame()["timestamp"][0] == pd.Timestamp("2024-03-18")
    for study in (report, result):
        assert not study.in_sample and any("begin after 2024-03-15" in note for note in study.notes)
    assert model.walk_forward(BARS, **SMALL)["cutoff"].min() == pd.Timestamp("2024-03-20")
    assert "begin after 2024-03-15" in caplog.text


@pytest.mark.parametrize(("last", "options"), [("2024-06-14", {}), ("2024-03-15", {"start": "2024-02-01"})])
def test_on_training_dates_a_study_says_so_first_and_is_never_better(rt, trained, monkeypatch, caplog, last, options):
    model = trained(last)
    give_foresight(monkeypatch, BARS, {rt.engine: 1, model.engine: 1})
    for run in (evaluate, lambda *given, **more: backtest(*given, end="2024-06-21", cost=0, **RULES, **more)):
        unmarked, marked = (run(one, BARS, **SMALL | options) for one in (rt, model))
        assert '"better"' in unmarked.to_json() and "IN-SAMPLE" not in str(unmarked)
        assert '"better"' not in marked.to_json() and "beats" not in str(marked)
        assert str(marked).startswith(f"IN-SAMPLE: {model.name} was trained on these dates up to {last}")
        assert json.loads(marked.to_json())["in_sample"] is True
    model.walk_forward(BARS, **SMALL | options)
    assert "IN-SAMPLE" in caplog.text


def test_the_count_of_windows_decides_where_it_is_given(trained):
    model = trained("2024-06-14")
    assert [evaluate(model, BARS, windows=count, **SMALL).in_sample for count in (2, 3)] == [False, True]


@pytest.mark.parametrize("dates", [("2023-12-31", "2020-01-01"), ("2026-01-01", "2025-01-01")])
def test_training_on_other_dates_changes_nothing(rt, trained, dates):
    report, plain = (evaluate(model, BARS, **SMALL) for model in (trained(*dates), rt))
    assert (report.in_sample, report.notes, report.measures) == (False, plain.notes, plain.measures)


def test_a_comparison_avoids_the_training_dates_of_both_models(rt, trained, monkeypatch):
    tuned = trained("2024-03-15")
    give_foresight(monkeypatch, BARS, {tuned.engine: 1, rt.engine: -3})
    assert evaluate(rt, BARS, against=tuned, **SMALL).window_scores()["cutoff"].min() == pd.Timestamp("2024-03-20")
    for first, second in ((rt, tuned), (tuned, rt)):
        report = evaluate(first, BARS, against=second, start="2024-02-01", **SMALL)
        assert str(report).startswith("IN-SAMPLE") and {one.verdict for one in report.comparison} == {"in-sample"}
