"""Which commands run on the base install, and what the others say there."""

import json
import os
import subprocess
import sys

from tests.research.markets import market

RUN_COMMANDS = """
import json, sys
from kronos_rt.cli.main import main
print(json.dumps([main(command) for command in json.loads(sys.argv[1])]))
"""


def run_without_extras(commands, folder, stub):
    """Run commands in a process where importing an optional package runs `stub`. Returns their statuses and stderr."""
    stubs = folder / "stubs"
    stubs.mkdir()
    for package in ("torch", "onnx", "onnxruntime", "distributed"):
        (stubs / f"{package}.py").write_text(stub)
    market("AB", 60).to_csv(folder / "bars.csv", index=False)
    done = subprocess.run(
        [sys.executable, "-c", RUN_COMMANDS, json.dumps(commands)],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(stubs), *sys.path])},
        input="",
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1]), done.stderr


def test_the_base_commands_import_no_optional_package(tiny_folder, tmp_path):
    model = ["--model", str(tiny_folder), "--threads", "1", "--device", "cpu"]
    small = ["bars.csv", *model, "--horizon", "2", "--lookback", "20", "--samples", "2"]
    commands = [
        ["demo", "--threads", "1", "--device", "cpu", "--horizon", "1", "--samples", "1"],
        ["forecast", *small],
        ["stream", *small],
        ["evaluate", *small, "--windows", "2"],
        ["backtest", *small, "--top", "1"],
        ["simulate", *small, "--length", "3"],
        ["bench", "20/2/1", *model, "--seconds", "0", "--runs", "1", "--no-reference"],
    ]
    # The error is no ImportError, so an import that is tried and caught fails the test too.
    statuses, messages = run_without_extras(commands, tmp_path, "raise SystemExit(f'{__name__} was imported')")
    assert statuses == [0] * len(commands), messages


def test_the_other_commands_give_the_install_command(tiny_folder, tmp_path):
    model = ["--model", str(tiny_folder)]
    cases = [
        (["train", "bars.csv", "--size", "demo", "--output", "out"], "torch"),
        (["verify", *model], "torch"),
        (["export", *model, "--output", "out"], "onnx"),
        (["export", *model, "--output", "out", "--format", "tensorrt"], "tensorrt"),
        (["evaluate", "bars.csv", *model, "--device", "cpu", "--horizon", "2", "--scheduler", "unused"], "dask"),
    ]
    commands = [command for command, _ in cases]
    statuses, messages = run_without_extras(commands, tmp_path, "raise ModuleNotFoundError(name=__name__)")
    assert statuses == [2] * len(cases)
    errors = [line for line in messages.splitlines() if ": error: " in line]
    for (_, extra), error in zip(cases, errors, strict=True):
        assert f'pip install ".[{extra}]"' in error
    assert not (tmp_path / "out").exists()
