"""`kronos-rt bench` reports what it should. No test here asserts a time."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from kronos_rt.backends.opening import open_engine
from kronos_rt.benchmark import floor, report, suite, timing
from kronos_rt.benchmark.case import Case
from kronos_rt.cli.main import main
from kronos_rt.errors import OptionError
from tests.oracle import reference_modules

VERSION_1 = Path(__file__).parent / "fixtures" / "version-1.json"


def test_the_command_writes_a_table_json_and_a_plot(tiny_folder, tmp_path, capsys):
    files = ["--output", tmp_path / "new.json", "--plot", tmp_path / "new.png", "--compare", VERSION_1]
    options = ["--model", tiny_folder, "--device", "cpu", "--threads", 1, "--seconds", 0, *files]
    assert main(["bench", "30/4/3/2", *map(str, options)]) == 0
    text, (result,) = capsys.readouterr().out, suite.read(tmp_path / "new.json")["results"]
    assert all(word in text for word in ("p99 ms", "over floor", "speed-up", "cold start", "prefill", "new case"))
    assert result["runs"] >= 3 and 0 < result["p50"] <= result["p99"] <= result["max"] and result["reference"] > 0
    assert min(result["phases"].values()) > 0 and min(result["floor"].values()) > 0
    assert (tmp_path / "new.png").read_bytes().startswith(b"\x89PNG")


def test_the_command_needs_no_torch(tmp_path):
    # Through sitecustomize, torch is also missing in the processes that the command starts.
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['torch'] = None\n")
    paths = [str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])]
    command = [sys.executable, "-m", "kronos_rt", "bench", "20/2/2", "--shape", "demo", "--seconds", "0"]
    run = partial(
        subprocess.run, env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)}, capture_output=True, text=True
    )
    plain = run([*command, "--threads", "1"])
    assert plain.returncode == 0, plain.stderr
    assert "over floor" in plain.stdout and "reference" not in plain.stdout + plain.stderr
    through_compat = run([*command, "--interface", "compat"])
    assert through_compat.returncode == 2 and 'pip install ".[torch]"' in through_compat.stderr


@pytest.mark.parametrize("interface", ["stream", "compat"])
def test_other_interfaces(tiny_folder, interface):
    options = {"model": str(tiny_folder), "max_context": 64, "device": "cpu"}
    result = timing.measure(Case(16, 2, 2, 2, interface), options, seconds=0, runs=40, started=0)
    assert result["case"] == f"{interface} 16/2/2/2" and result["runs"] == 40 and result["phases"]["steps"] > 0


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
    old = {"p25": 1, "p50": 1, "p75": 1, "floor": {"steps": 0.5}}
    new = {"p25": time, "p50": time, "p75": time * (1 + spread), "floor": {"steps": 0.5 * machine}}
    assert report.verdict(old, new) == expected


def test_version_1_opens():
    old = suite.read(VERSION_1)
    assert "400/24/10" in report.as_text(old) and "within noise" in report.comparison(old, old)


@pytest.mark.parametrize(
    "change", [{"version": "1"}, {"format": "other"}, {"results": []}, {"results": [{"case": "1/1/1"}]}], ids=str
)
def test_a_damaged_report_is_refused(change, tmp_path):
    suite.save(suite.read(VERSION_1) | change, tmp_path / "old.json")
    with pytest.raises(OptionError, match="is damaged"):
        suite.read(tmp_path / "old.json")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["400/24"], "lookback/horizon/samples"),
        (["--shape", "mini", "--model", "demo"], "not both"),
        (["--output", "x.csv"], ".json"),
        (["--seconds", "nan"], "--seconds"),
        (["--compare", __file__], "damaged"),
        (["--compare", "newer.json"], "this release reads 1"),
        (["--interface", "compat", "--threads", "1"], "no --backend"),
        (["16/600/1", "--shape", "demo"], "horizon must be"),
    ],
)
def test_bad_options_are_named(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("newer.json").write_text(json.dumps(suite.read(VERSION_1) | {"version": 2}))
    assert main(["bench", *arguments]) == 2
    assert message in capsys.readouterr().err
