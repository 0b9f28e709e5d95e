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
    run = subprocess.run([sys.executable, SCRIPT, "--output", tmp_path, "--rehearse"], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    results = json.loads((tmp_path / "gpu-check.json").read_text())
    assert results["rehearsal"] and all(target["measured"] > 0 for target in results["targets"])
    assert results["tests"]["test_triton_engine"]["passed"] == 3


def test_it_goes_on_past_failures(tmp_path, monkeypatch, capsys):
    spec = importlib.util.spec_from_file_location("gpu_check", SCRIPT)
    check = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(check)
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
open(stem + ".json", "w").write('{"times": {"update": {"median_us": 500}}}')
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
