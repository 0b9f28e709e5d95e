import json
import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import kronos_rt
from kronos_rt.cli.main import main
from tests.stream.feeds import feed, scaled

HISTORY, COMING = feed()
COMING = [bar | {"timestamp": bar["timestamp"].isoformat()} for bar in COMING]


@pytest.fixture(scope="module")
def rt(tiny):
    return kronos_rt.load(tiny, backend="cpu", threads=1, max_context=80)


@pytest.fixture
def command(tiny_folder, tmp_path):
    HISTORY.to_parquet(tmp_path / "bars.parquet")
    model = ["--model", str(tiny_folder), "--max-context", "80", "--threads", "1", "--device", "cpu"]
    return ["stream", *model, "--snapshot", str(tmp_path / "live.stream")]


def start(*arguments):
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-m", "kronos_rt", *map(str, arguments)], **pipes)


def ask(process, message):
    """Waits for the answer with the input still open, so an answer that isn't flushed never comes."""
    process.stdin.write((message if isinstance(message, bytes) else json.dumps(message).encode()) + b"\r\n")
    process.stdin.flush()
    return json.loads(process.stdout.readline())


def test_each_line_gets_its_answer_and_a_bad_one_stops_nothing(rt, command, tmp_path):
    twin = rt.stream(HISTORY, 2, lookback=40)
    with start(*command, tmp_path / "bars.parquet", "--lookback", 40, "--horizon", 2, "--paths") as process:
        bad = [b"{", b"\xff", b"[" * 10**5, b"7", b"x" * (17 << 20), {"op": "sell"}, {"op": "split"}, {"close": 1}]
        bad += [
            {"op": "add", "bars": str(tmp_path / "bars.parquet")},
            {"op": "remove", "symbol": [1]},
            COMING[0] | {"low": float("nan")},
        ]
        for number, line in enumerate(bad, 1):
            answer = ask(process, line)
            assert answer.keys() == {"line", "error"} and answer["line"] == number
        for message, expected in [
            (COMING[0], twin.update(**COMING[0])),
            (COMING[1:4], twin.update_many(COMING[1:4])),
            ({"op": "retract", "timestamp": COMING[2]["timestamp"]}, twin.retract(COMING[2]["timestamp"])),
            ({"op": "amend", **COMING[2]}, twin.amend(**COMING[2])),
            ({"op": "amend", **scaled(COMING[1], 1.001)}, twin.amend(**scaled(COMING[1], 1.001))),
        ]:
            (answer,) = ask(process, message)["forecasts"]
            np.testing.assert_array_equal(answer["paths"], expected.paths[0])
            np.testing.assert_array_equal(answer["close_q90"], expected.quantiles(0.9)[0, :, 0])
            assert (answer["stats_age"], answer["clipped"]) == (expected.stats_age[0], False)
            assert answer["missing_bars"] == expected.missing_bars[0]
        assert answer["timestamp"] == [COMING[4]["timestamp"], COMING[5]["timestamp"]]
        assert ask(process, {"op": "split", "ratio": 2})["ok"]
    assert process.returncode == 0
    twin.split(2)
    np.testing.assert_array_equal(rt.restore(tmp_path / "live.stream").forecast().paths, twin.forecast().paths)


@pytest.mark.skipif(os.name != "posix", reason="no handler runs on SIGTERM")
def test_it_restores_and_saves_when_stopped(rt, command, tmp_path):
    twin = rt.stream(HISTORY.assign(symbol="A"), lookback=40)
    twin.save(tmp_path / "live.stream")
    with start(*command, "--restore", tmp_path / "live.stream", "--refresh-after", 2) as process:
        for bar in COMING[:12]:
            assert ask(process, bar)["forecasts"][0]["close"] == twin.update(**bar).mean[0, :, 3].tolist()
        assert ask(process, {"op": "add", "bars": [bar | {"symbol": "B"} for bar in COMING[:20]]})["ok"]
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 130
    assert rt.restore(tmp_path / "live.stream").symbols == ["A", "B"]


def test_options_that_would_be_ignored_or_destroy_a_file_are_refused(command, tmp_path, capsys):
    assert main([*command, "--restore", "any", "--seed", "0"]) == 2
    assert main([*command[:-2], str(tmp_path / "bars.parquet"), "--snapshot", str(tmp_path / "bars.parquet")]) == 2
    first, second = capsys.readouterr().err.splitlines()
    assert "--seed can't go with --restore" in first and "destroy" in second


def test_the_example_replays_a_file(tmp_path, capsys):
    feed(120)[0].to_csv(tmp_path / "bars.csv", index=False)
    example = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "examples" / "replay.py"))
    example["replay"](str(tmp_path / "bars.csv"), "demo", str(tmp_path / "replay.stream"))
    assert capsys.readouterr().out.count("next close") == 50 and (tmp_path / "replay.stream").exists()
