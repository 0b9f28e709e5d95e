"""The command's frame, `demo` and `forecast`."""

import io
import json
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import kronos_rt
from kronos_rt.cli.main import build_parser, main
from kronos_rt.forecast.settings import SamplingOptions
from kronos_rt.io import progress
from tests.data.bars import PRICES, known_bars


@pytest.fixture
def forecast(tiny_folder, tmp_path, monkeypatch, capsys):
    """Run `forecast` in a folder that holds bars.csv; returns the status, the output and the messages."""
    monkeypatch.chdir(tmp_path)
    known_bars(60).to_csv("bars.csv", index=False)

    def run(*arguments):
        defaults = {"--model": str(tiny_folder), "--threads": "1", "--horizon": "3"}
        unset = [f"{flag}={value}" for flag, value in defaults.items() if flag not in arguments]
        status = main(["forecast", *unset, *arguments])
        return status, *capsys.readouterr()

    return run


def test_a_pipe_gets_the_numbers_of_the_python_call(forecast, tiny_folder):
    status, out, err = forecast(
        "bars.csv", "--samples", "19", "--seed", "2", "--top-p", "0.8", "--quantiles", "0.05,0.95"
    )
    expected = (
        kronos_rt.load(tiny_folder).forecast(known_bars(60), 3, samples=19, seed=2, top_p=0.8).to_frame([0.05, 0.95])
    )
    assert (status, err) == (0, "")
    read = pd.read_csv(
        io.StringIO(out), parse_dates=["timestamp"], converters=dict.fromkeys(expected.columns[1:-1], float)
    )
    pd.testing.assert_frame_equal(read, expected, check_dtype=False, check_exact=True)


def test_a_terminal_gets_a_table_and_long_work_a_bar(forecast, monkeypatch):
    monkeypatch.setattr(progress, "_PATIENCE", 0)
    assert forecast("bars.csv")[2] == ""
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    _, out, err = forecast("bars.csv")
    figures = ["q10", "q50", "q90", "prob_up", "return", "std_error"]
    assert out.splitlines()[3].split() == ["timestamp", *PRICES, "volume", *figures]
    assert "Forecasting" in err


def test_outputs(forecast, tmp_path):
    files = ["--output", "out/a.json", "--paths", "b.parquet", "--health", "c.csv", "--plot", "d.png"]
    status, out, _ = forecast("bars.csv", "--summary", *files)
    assert (status, out) == (0, "")
    (summary,) = json.loads((tmp_path / "out/a.json").read_text())
    paths = pd.read_parquet("b.parquet")
    assert summary["close"] == pytest.approx(paths.groupby("path")["close"].last().mean())
    assert pd.read_csv("c.csv")["bars"].tolist() == [29]
    assert (tmp_path / "d.png").read_bytes().startswith(b"\x89PNG")


def test_files_are_written_before_a_closed_pipe_is_noticed(forecast, tmp_path, monkeypatch):
    def closed(*_):
        raise BrokenPipeError

    monkeypatch.setattr("kronos_rt.cli.forecasting.write_frame", closed)
    args = build_parser().parse_args(["demo", "--paths", "p.csv", "--health", "h.csv", "--plot", "f.svg"])
    with pytest.raises(BrokenPipeError):
        args.run(args)
    assert {"p.csv", "h.csv", "f.svg"} <= {path.name for path in tmp_path.iterdir()}


def test_a_stop_and_a_target_add_the_risk_to_the_summary(forecast, tiny_folder):
    position = ["--stop", "-0.01", "--target", "0.02", "--level", "0.9"]
    expected = kronos_rt.load(tiny_folder).forecast(known_bars(60), 3)
    risk, summary = expected.risk(-0.01, 0.02, 0.9).iloc[0], expected.summary().iloc[0]
    (row,) = json.loads(forecast("bars.csv", *position, "--format", "json")[1])
    assert row.keys() == {*risk.index, *summary.index} and list(row)[-1] == "status"
    assert row["prob_stop_first"] == risk["prob_stop_first"] and row["standard_error"] == summary["standard_error"]
    lines = [line.split() for line in forecast("bars.csv", *position, "--format", "table")[1].splitlines()]
    assert ["side", "long"] in lines and ["value_at_risk", f"{risk['value_at_risk']:.2%}"] in lines
    status, out, err = forecast("bars.csv", "--stop", "0.05", "--target", "0.08")
    assert (status, out) == (2, "") and "--stop and --target must have opposite signs" in err


def test_a_level_that_needs_more_paths_is_empty_and_is_told_once(forecast, caplog):
    status, out, err = forecast("bars.csv", "--quantiles", "0.001,0.5", "--seed", "5")
    table = pd.read_csv(io.StringIO(out))
    assert status == 0 and table["close_q0.1"].isna().all() and table["close_q50"].notna().all()
    assert "at least 999" in err + caplog.text and err.count("at least 999") <= 1


def test_standard_input_reading_options_and_future(forecast, monkeypatch, tmp_path):
    text = known_bars(60).rename(columns={"close": "Ende ä"}).to_csv(index=False)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode("cp1252"))))
    (tmp_path / "future.txt").write_text("date\n01/04/2024\n02/04/2024\n09/04/2024\n")
    reading = ["--columns", "close=Ende ä,amount=", "--encoding", "cp1252", "--timezone", "Asia/Tokyo", "--dayfirst"]
    _, out, _ = forecast("-", *reading, "--future", "future.txt", "--format", "jsonl")
    assert json.loads(out.splitlines()[2])["timestamp"] == "2024-04-09T00:00:00+09:00"


def test_a_scan_says_what_it_left_out_and_cleaned(forecast):
    bars = known_bars(60)
    ticked, infinite = bars.copy(), bars.copy()
    ticked.loc[50, PRICES] *= 10
    infinite.loc[50, "close"] = np.inf
    frames = {"TICK": ticked, "OLD\x1b[2J": bars[:50], "INF": infinite}
    pd.concat(frame.assign(ticker=name) for name, frame in frames.items()).to_csv("scan.csv")
    status, out, err = forecast("scan.csv")
    assert (status, set(pd.read_csv(io.StringIO(out))["symbol"])) == (0, {"TICK"})
    for words in ("left out INF: line 162", "left out OLD [2J: stale", "--as-of", "TICK: dropped 1 bad bar"):
        assert words in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.csv"], "absent.csv: No such file"),
        (["bars.csv", "--samples", "0"], "samples must be"),
        (["bars.csv", "--horizon", "30"], "--lookback"),
        (["bars.csv", "--quantiles", "10,90"], "quantiles must be"),
        (["bars.csv", "--columns", "close"], "--columns takes pairs"),
        (["bars.csv", "--output", "bars.csv"], "it is an input"),
        (["bars.csv", "--output", "a.csv", "--paths", "a.csv"], "another output"),
        (["bars.csv", "--output", "a.txt"], "must end in"),
        (["bars.csv", "--output", "a.csv", "--plot", "a.bmp"], "must end in"),
        (["bars.csv", "--output", "bars.csv/a.csv"], "bars.csv"),
        (["bars.csv", "--future", "absent.txt"], "absent.txt"),
        (["bars.csv", "--model", "./absent"], "no model"),
    ],
)
def test_an_error_is_one_line_and_loses_nothing(forecast, arguments, message, tmp_path):
    before = (tmp_path / "bars.csv").read_bytes()
    status, out, err = forecast(*arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"bars.csv": before}


def test_a_bad_command_line_is_one_line(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["forecast", "bars.csv"])
    assert capsys.readouterr().err.count("\n") == 1


def test_real_exports_need_no_option(forecast, test_data):
    for name in json.loads((test_data / "formats" / "expected.json").read_text(encoding="utf-8")):
        status, out, err = forecast(str(test_data / "formats" / name))
        assert status == 0, err
        last = kronos_rt.read_bars(test_data / "formats" / name)["timestamp"].max()
        assert pd.Timestamp(pd.read_csv(io.StringIO(out))["timestamp"][0]) > last


def test_every_sampling_option_has_a_flag():
    args = build_parser().parse_args(["demo"])
    assert SamplingOptions.__annotations__.keys() <= vars(args).keys()


def test_demo(capsys):
    assert main(["demo", "--threads", "1"]) == 0
    out, err = capsys.readouterr()
    frame = pd.read_csv(io.StringIO(out))
    assert (len(frame), frame["symbol"][0], frame["timestamp"][0][:10]) == (12, "GOOG", "2008-10-15")
    assert "demonstration model" in frame["note"][0]
    assert "demonstration model" in err


def test_help_has_examples_and_loads_nothing_heavy():
    code = (
        "import sys; from kronos_rt.cli.main import main; main([]); "
        "sys.exit(' '.join({'numpy', 'pandas', 'torch', 'numba', 'pyarrow'} & set(sys.modules)) or None)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    assert "examples:" in done.stdout


@pytest.mark.skipif(os.name != "posix", reason="needs EPIPE")
def test_a_reader_that_stops_early_causes_no_traceback(tiny_folder, tmp_path):
    known_bars(60).to_csv(tmp_path / "bars.csv")
    command = [
        sys.executable,
        "-m",
        "kronos_rt",
        "forecast",
        tmp_path / "bars.csv",
        "-m",
        tiny_folder,
        "--horizon",
        "2",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)
