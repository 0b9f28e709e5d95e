"""`evaluate`, `backtest` and `simulate`, and the calibration that passes from one command to the next."""

import io
import json
import sys
from pathlib import Path

import pandas as pd
import pytest

from kronos_rt import load
from kronos_rt.cli.main import main
from kronos_rt.research import backtest, evaluate, simulate
from tests.research.markets import SMALL, market

BARS = market(["A", "=B", "$C^$"], 100)
FILES = ["bars.parquet", "--horizon", "4", "--lookback", "24", "--samples", "10"]


@pytest.fixture
def run(tiny_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    BARS.to_parquet("bars.parquet")

    def run(command, *arguments):
        return main([command, "--model", str(tiny_folder), "--threads", "1", *arguments]), *capsys.readouterr()

    return run


def test_evaluate_reports_draws_and_calibrates(run, rt):
    status, out, _ = run("evaluate", *FILES, "-o", "report.json", "--plot", "page.svg", "--save-calibration", "b.json")
    report = evaluate(rt, BARS, **SMALL)
    assert (status, out) == (0, f"{report}\n")
    assert json.loads(Path("report.json").read_text(encoding="utf-8")) == json.loads(report.to_json())
    assert report.verdict[-1] in Path("page.svg").read_text(encoding="utf-8")

    expected = rt.forecast(BARS, calibration=report.calibration(), **SMALL).to_frame()
    out = run("forecast", *FILES, "--calibration", "b.json")[1]
    assert pd.read_csv(io.StringIO(out))["close_q10"].tolist() == pytest.approx(expected["close_q10"].tolist())
    status, _, err = run("forecast", *FILES, "--calibration", "b.json", "--top-p", "0.5")
    assert status == 2 and "another sampling setting: --top-p 1.0, not 0.5" in err


def test_backtest_writes_all_that_is_asked(run, rt):
    outputs = ["-o", "equity.csv", "--signals", "pred.parquet", "--trades", "trades.csv", "--plot", "equity.png"]
    status, out, _ = run("backtest", *FILES, "--top", "2", "--cost", "0.001", "--format", "json", *outputs)
    result = backtest(rt, BARS, top=2, cost=0.001, **SMALL)
    assert (status, json.loads(out)) == (0, json.loads(result.to_json()))
    assert pd.read_csv("equity.csv")["equity"].tolist() == pytest.approx(result.ledger.equity.tolist())
    assert pd.read_parquet("pred.parquet").equals(result.signals())
    assert set(pd.read_csv("trades.csv")["symbol"]) == {"A", "'=B", "$C^$"}
    assert Path("equity.png").read_bytes().startswith(b"\x89PNG")
    assert "Information ratio" in str(result)


def test_backtest_trades_its_own_signals_again_with_no_model(run, capsys):
    first = run("backtest", *FILES, "--top", "2", "--live", "--signals", "pred.csv", "-o", "first.csv")[1]
    assert main(["backtest", "bars.parquet", "--top", "2", "--from-signals", "pred.csv", "-o", "again.csv"]) == 0
    assert capsys.readouterr().out.splitlines()[2:] == first.splitlines()[2:-1]
    assert Path("again.csv").read_bytes() == Path("first.csv").read_bytes() and "a stream's signals" in first
    assert main(["backtest", "bars.parquet"]) == 2
    assert "give either --model or --from-signals" in capsys.readouterr().err


def test_evaluate_compares_two_models_and_saves_each_windows_scores(run, rt, tiny_folder):
    against = ["--against", str(tiny_folder), "--against-precision", "int8"]
    status, out, _ = run("evaluate", *FILES, *against, "--live", "--scores", "windows.parquet", "--plot", "page.svg")
    report = evaluate(rt, BARS, against=load(tiny_folder, precision="int8", threads=1), live=True, **SMALL)
    assert (status, out) == (0, f"{report}\n")
    pd.testing.assert_frame_equal(pd.read_parquet("windows.parquet"), report.window_scores())
    assert "over the other model" in Path("page.svg").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("arguments", "outputs"),
    [
        (["evaluate", *FILES], ["-o", "a.json", "--scores", "b.csv", "--save-calibration", "c.json"]),
        (["backtest", *FILES, "--top", "1"], ["-o", "a.json", "--signals", "b.csv", "--trades", "c.csv"]),
        (["simulate", "bars.parquet", "--length", "3", "--format", "csv"], ["-o", "a.csv"]),
    ],
)
def test_every_file_is_written_before_anything_is_printed(run, monkeypatch, arguments, outputs):
    were_written = []
    monkeypatch.setattr(
        sys.stdout, "write", lambda _: were_written.extend(Path(name).exists() for name in outputs[1::2])
    )
    assert run(*arguments, *outputs)[0] == 0
    assert were_written and all(were_written)


def test_simulate_writes_bars(run, rt):
    assert run("simulate", "bars.parquet", "--length", "30", "--seed", "2", "-o", "made.parquet")[0] == 0
    assert pd.read_parquet("made.parquet").equals(simulate(rt, BARS, 30, seed=2))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["evaluate", *FILES, "-o", "bars.parquet"], "it is an input"),
        (["evaluate", *FILES, "--save-calibration", "b.csv"], "must end in .json"),
        (["evaluate", *FILES, "--calibration", "bars.parquet"], "not a calibration"),
        (["evaluate", "absent.csv", *FILES], "absent.csv"),
        (["evaluate", *FILES, "--against-precision", "int8"], "--against-precision needs --against"),
        (["backtest", *FILES, "--from-signals", "pred.csv"], "give either --model or --from-signals"),
        (["backtest", *FILES], "--top is 50, and the bars hold only 3 symbols"),
        (["backtest", *FILES, "--top", "1", "--benchmark", "bars.parquet"], "--benchmark must be one symbol"),
        (["simulate", "bars.parquet", "--length", "0"], "length must be"),
    ],
)
def test_bad_input_is_one_line(run, arguments, words):
    status, out, err = run(*arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert words in err
