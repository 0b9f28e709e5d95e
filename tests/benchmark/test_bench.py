"""`kronos-rt bench` reports what it should. No test here asserts a time."""

import io
import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import kronos_rt
from kronos_rt.backends.opening import open_engine
from kronos_rt.benchmark import calls, floor, report, results, timing
from kronos_rt.benchmark.case import Case
from kronos_rt.benchmark.feed import OwnBars, feed_for, random_bars
from kronos_rt.benchmark.replay import Pace
from kronos_rt.cli.main import main
from kronos_rt.engine import rollout
from kronos_rt.errors import OptionError
from kronos_rt.io.readers.reading import to_series
from tests.oracle import reference_modules

VERSION_1 = Path(__file__).parent / "fixtures" / "version-1.json"
VERSION_2 = VERSION_1.with_name("version-2.json")


def test_the_command_writes_a_table_json_and_a_plot(tiny_folder, tmp_path, capsys):
    files = ["--output", tmp_path / "new.json", "--plot", tmp_path / "new.png", "--compare", VERSION_1]
    options = ["--model", tiny_folder, "--device", "cpu", "--threads", 1, "--seconds", 0, *files]
    assert main(["bench", "30/4/3/2", *map(str, options)]) == 0
    text, (result,) = capsys.readouterr().out, results.read(tmp_path / "new.json")["results"]
    assert all(word in text for word in ("p99 ms", "over floor", "speed-up", "cold start", "prefill", "new case"))
    assert result["runs"] >= 3 and 0 < result["p50"] <= result["max"] and result["reference"] > 0
    assert result["p99"] is None and "p99 needs --runs 1000" in text
    assert min(result["phases"].values()) > 0 and min(result["floor"].values()) > 0
    assert (tmp_path / "new.png").read_bytes().startswith(b"\x89PNG")


def test_a_sweep_on_the_users_bars_saves_its_files_though_the_pipe_is_closed(tiny_folder, tmp_path, monkeypatch):
    class ClosedPipe(io.StringIO):
        def write(self, text):
            raise BrokenPipeError

    bars = pd.concat(random_bars(450, seed).assign(symbol=name) for seed, name in enumerate("AB"))
    monkeypatch.chdir(tmp_path)
    bars.rename(columns={"close": "fin"}).to_csv("bars.csv", index=False)
    reading = "--bars bars.csv --columns close=fin --timezone Asia/Tokyo --as-of 2024-01-02T09:00"
    timed = "16/1/2 --interface stream --rate 2000 --runs 500 --threads 1 --precision float32,int8 --no-reference"
    files = "--output new.json --latencies calls.parquet --plot new.svg"
    monkeypatch.setattr(sys, "stdout", ClosedPipe())
    assert main(["bench", "--model", str(tiny_folder), "--device", "cpu", *f"{reading} {timed} {files}".split()]) == 141

    saved, table = results.read("new.json"), pd.read_parquet("calls.parquet")
    exact, reduced = saved["results"]
    assert (exact["case"], exact["kl"], reduced["precision"]) == ("stream 16/1/2/2", None, "int8")
    assert 0 < reduced["kl"] < 0.1 and f"{reduced['kl']:.1e}" in report.as_text(saved)
    assert "bars.csv, 2000 a second" in report.as_text(saved) and "never calls refresh()" in report.as_text(saved)
    own = table[table["precision"] == "int8"]
    assert len(own) == reduced["runs"] and own["latency"].max() == reduced["max"] and set(own["symbols"]) == {2}
    assert list(own["timestamp"]) == list(bars["timestamp"].tail(len(own)).dt.tz_localize("Asia/Tokyo"))
    assert Path("new.svg").stat().st_size


def test_a_sweep_keeps_its_results_when_a_later_case_fails(tiny_folder, tmp_path, capsys):
    options = ["--model", tiny_folder, "--threads", 1, "--seconds", 0, "--no-reference", "-o", tmp_path / "new.json"]
    assert main(["bench", "16/1/1", "16/600/1", "--symbols", "2", *map(str, options)]) == 2
    assert "horizon must be" in capsys.readouterr().err
    assert [result["case"] for result in results.read(tmp_path / "new.json")["results"]] == ["16/1/1/2"]


def test_the_command_needs_no_torch(tmp_path):
    # Through sitecustomize, torch is also missing in the processes that the command starts.
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['torch'] = None\n")
    paths = [str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])]
    command = [sys.executable, "-m", "kronos_rt", "bench", "20/2/2", "--shape", "demo", "--seconds", "0"]
    run = partial(
        subprocess.run, env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)}, capture_output=True, text=True
    )
    plain = run([*command, "--threads", "1", "--precision", "int8"])
    assert plain.returncode == 0, plain.stderr
    assert "KL" in plain.stdout and "reference" not in plain.stdout + plain.stderr
    through_compat = run([*command, "--interface", "compat"])
    assert through_compat.returncode == 2 and 'pip install ".[torch]"' in through_compat.stderr


@pytest.mark.parametrize("interface", ["stream", "compat"])
def test_other_interfaces(tiny_folder, interface):
    options = {"model": str(tiny_folder), "max_context": 64, "device": "cpu"}
    result = timing.measure(Case(16, 2, 2, 2, interface), options, Pace(0, 40), started=0)
    assert result["case"] == f"{interface} 16/2/2/2" and result["runs"] == 40 and result["phases"]["steps"] > 0


@pytest.mark.parametrize("refresh", [False, True])
def test_a_stream_is_refreshed_only_when_asked(tiny_folder, monkeypatch, refresh):
    refreshes = []
    monkeypatch.setattr("kronos_rt.stream.stream.Stream.refresh", lambda live: refreshes.append(live))
    options = {"model": str(tiny_folder), "backend": "cpu", "threads": 1}
    result = timing.measure(Case(16, 1, 1, 1, "stream"), options, Pace(0, 5, refresh=refresh), started=0)
    assert result["refresh"] is refresh and bool(refreshes) is refresh


@pytest.mark.parametrize("days", [None, "D", "B"], ids=["random", "every day", "weekdays"])
def test_the_floor_of_an_update_counts_the_rows_that_a_stream_computes(tiny, monkeypatch, days):
    rt = kronos_rt.load(tiny, backend="cpu", threads=1, max_context=256)
    case, own, updates, rows = Case(160, 1, 1, 1, "stream"), None, 320, []
    if days:
        (series,) = to_series(random_bars(900).assign(timestamp=pd.date_range("2020-01-01", periods=900, freq=days)))
        own = OwnBars([series], series.instants[-updates - 1])
    feed = feed_for(case, own)
    workload = calls.stream_workload(rt, case, feed)
    queue_rows = rollout.queue_rows

    def counted(session, queue, slots, starts, windows):
        rows.append(sum(len(window.bars) for window in windows) - sum(starts))
        queue_rows(session, queue, slots, starts, windows)

    monkeypatch.setattr(rollout, "queue_rows", counted)
    for _ in range(updates):
        next(workload.calls).call()
    ahead = floor.rows_built_ahead(rt.engine.model, case, feed.histories[0])
    assert sum(rows) / updates == pytest.approx(1 + ahead, rel=0.1)
    plain, refreshed = (floor.floor(rt.engine.model, case, 1, 1e30, count) for count in (ahead, 0))
    assert plain["steps"] == refreshed["steps"] and 1 + ahead / 2 < plain["prefill"] / refreshed["prefill"] < 1 + ahead


def test_the_floor_counts_the_products_that_torch_counts(tiny):
    model, (_, tokenizer) = open_engine(tiny, backend="cpu").model, reference_modules(tiny)
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        for block in tokenizer.encoder:
            block(torch.zeros(1, 20, tokenizer.d_model))
    products = sum(count for op, count in counter.get_flop_counts()["Global"].items() if "mm" in str(op))
    attention = len(tokenizer.encoder) * 4 * tokenizer.d_model * sum(range(21))
    assert floor.floor(model, Case(20, 1, 1), 1, 1e30)["encode"] == products + attention
    inside, past = (floor.floor(model, Case(32, horizon, 1), 1, 1e30)["prefill"] for horizon in (1, 3))
    assert 2.7 * inside < past < 3 * inside


@pytest.mark.parametrize(
    ("time", "machine", "spread", "expected"),
    [
        (1.04, 1, 0, "within noise"),
        (1.2, 1, 0.3, "within noise"),
        (1.2, 1, 0, "slower"),
        (0.8, 1, 0, "faster"),
        (1.2, 1.2, 0, "slower, as is the machine"),
    ],
)
def test_what_counts_as_a_change(time, machine, spread, expected):
    old = {"p25": 1, "p50": 1, "p75": 1, "refresh": False, "floor": {"steps": 0.5}}
    new = {"p25": time, "p50": time, "p75": time * (1 + spread), "refresh": False, "floor": {"steps": 0.5 * machine}}
    assert report.verdict(old, new) == expected


@pytest.mark.parametrize("file", [VERSION_1, VERSION_2], ids=["1", "2"])
def test_every_version_opens_whole(file):
    old, stored = results.read(file), json.loads(file.read_text())
    assert all(one.items() <= read.items() for one, read in zip(stored["results"], old["results"], strict=True))
    assert stored["results"][0]["case"] in report.as_text(old)
    assert report.comparison(old, old).count("within noise") == len(stored["results"])


def test_a_comparison_pairs_like_settings_and_names_the_others(tmp_path):
    new = results.read(VERSION_2)
    assert "had" not in report.comparison(new | {"results": new["results"][::-1]}, new)
    stored = json.loads(VERSION_1.read_text())
    stored["results"][0]["case"] = new["results"][0]["case"]
    results.save(stored, tmp_path / "old.json")
    assert "2 threads, no rate, refresh()" in report.comparison(results.read(tmp_path / "old.json"), new)


@pytest.mark.parametrize(
    "change", [{"version": "1"}, {"format": "other"}, {"results": []}, {"results": [{"case": "1/1/1"}]}], ids=str
)
@pytest.mark.parametrize("file", [VERSION_1, VERSION_2], ids=["1", "2"])
def test_a_damaged_report_is_refused(file, change, tmp_path):
    results.save(json.loads(file.read_text()) | change, tmp_path / "old.json")
    with pytest.raises(OptionError, match="is damaged"):
        results.read(tmp_path / "old.json")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["400/24"], "lookback/horizon/samples"),
        (["--shape", "mini", "--model", "demo"], "not both"),
        (["--output", "x.csv"], ".json"),
        (["--seconds", "nan"], "--seconds"),
        (["--compare", __file__], "damaged"),
        (["--compare", "newer.json"], "this release reads 2"),
        (["--rate", "0"], "--rate must be"),
        (["--refresh"], "needs --interface stream"),
        (["--as-of", "2024-01-01"], "needs --bars"),
        (["--precision", "float32,int4"], "not 'int4'"),
        (["--threads", "1,999"], "--threads must be"),
        (["--against", "demo"], "only for a bundle"),
        (["16/1/1/2", "--symbols", "3"], "not both"),
        (["--bars", "bars.csv", "--latencies", "bars.csv"], "it is an input"),
        (["--bars", "bars.csv", "--interface", "stream"], "needs 735 bars of history"),
        (["--interface", "compat", "--threads", "1"], "no --backend"),
        (["16/600/1", "--shape", "demo"], "horizon must be"),
    ],
)
def test_bad_options_are_named(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("newer.json").write_text(json.dumps(results.read(VERSION_1) | {"version": 3}))
    random_bars(50).to_csv("bars.csv", index=False)
    assert main(["bench", *arguments]) == 2
    assert message in capsys.readouterr().err
