"""`make gpu-check`, rehearsed with no GPU."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[3] / "bench" / "gpu_check.py"


@pytest.mark.exhaustive
def test_a_rehearsal_measures_every_target(tmp_path):
    pytest.importorskip("triton")
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    command = [sys.executable, SCRIPT, "--output", tmp_path, "--rehearse"]
    run = subprocess.run(command, env=variables, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    results = json.loads((tmp_path / "gpu-check.json").read_text())
    assert results["rehearsal"] and all(target["measured"] > 0 for target in results["targets"])
    assert results["tests"]["test_triton_engine"]["passed"] == 3
    assert len(results["tiles"]) == 5 and not results["jobs"]["tiles"]["skipped"]
    assert len(results["jobs"]["cublas"]["times"]) == 4 and results["jobs"]["training"]["times"]
    assert results["cpu_speedups"]["forecast"]["1"] == 1


@pytest.mark.exhaustive
def test_without_the_reference_its_job_is_skipped(tmp_path):
    pytest.importorskip("triton")
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['model'] = None\n")
    variables = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    command = [sys.executable, SCRIPT.with_name("gpu_jobs.py"), "reference", tmp_path / "job"]
    subprocess.run(command, env=variables, stdin=subprocess.DEVNULL, check=True)
    assert list(json.loads((tmp_path / "job.json").read_text())["skipped"]) == ["frame to result"]


@pytest.fixture
def check(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))  # The script adds to it.
    spec = importlib.util.spec_from_file_location("gpu_check", SCRIPT)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_its_conclusions(check):
    medians = {
        "tiles": {"down: default": 4, "down: DEPTH=64": 3, "down: COLUMNS=32": 5},
        "cublas": {f"{rows}: triton": 10 for rows in (128, 256, 512, 1024)}
        | {"128: cuBLAS": 9, "256: cuBLAS": 11, "512: cuBLAS": 9, "1024: cuBLAS": 8},
        "cpu-threads": {"forecast: 1": 90, "forecast: 4": 30},
    }
    jobs = {job: {"times": {name: {"median_us": us} for name, us in times.items()}} for job, times in medians.items()}
    assert check.conclusions(jobs) == {
        "tiles": {"down": {"winner": "DEPTH=64", "us": 3, "default_us": 4}},
        "cublas_from_rows": 512,
        "cpu_speedups": {"forecast": {"1": 1, "4": 3}},
    }


def test_it_goes_on_past_failures(check, tmp_path, monkeypatch, capsys):
    for folder in ("bench", "tests/gpu"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "tests/gpu/test_two.py").write_text("def test_good(): pass\ndef test_bad(): assert 1 == 2\n")
    (tmp_path / "bench/gpu_jobs.py").write_text(
        """import os, sys, time
name, stem = sys.argv[1:]
if name == "triton": os._exit(9)
open(stem + ".ready", "w").close()
sys.stdin.read()
if name == "torch": time.sleep(600)
open(stem + ".json", "w").write('{"times": {"update": {"median_us": 300}}}')
"""
    )
    finish = check.Process.finish
    monkeypatch.setattr(check.Process, "finish", lambda self, s: finish(self, 0 if self.name == "torch" else s))
    monkeypatch.setattr(check, "ROOT", tmp_path)
    monkeypatch.setattr(check, "JOBS", ("triton", "torch", "stream"))
    monkeypatch.setattr(sys, "argv", ["gpu_check.py", "--output", os.fspath(tmp_path / "out"), "--rehearse"])
    assert check.main()
    results = json.loads((tmp_path / "out" / "gpu-check.json").read_text())
    assert results["tests"]["test_two"]["passed"] == 1 and list(results["tests"]["test_two"]["failed"]) == ["test_bad"]
    assert [job["error"] for job in results["jobs"].values()] == ["exit 9: ", "out of time", None]
    assert [target["met"] for target in results["targets"]] == [None] * 6 + [True]
    assert "FAILED: triton" in capsys.readouterr().out
