"""Test and time the GPU backends in under 8 minutes, and write all results to OUTPUT/gpu-check.json.

Each test file and each job has a process of its own, so a failure, even one that poisons CUDA, stops nothing else.
All of them compile at once, since that takes most of the time. Then the jobs are timed one by one on a quiet card.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from kronos_rt.io.files import atomic

ROOT = Path(__file__).resolve().parent.parent
JOBS = ("triton", "triton-float16", "stream", "reference", "torch", "torch-compiled", "kernels")
PREPARING_S, TOTAL_S, JOB_S = 330, 455, 40
Results = dict[str, Any]


class Process:
    def __init__(self, name: str, arguments: list[str], folder: Path, variables: dict[str, str]) -> None:
        self.name, self.stem = name, folder / name
        for suffix in (".ready", ".json", ".xml"):
            self.file(suffix).unlink(missing_ok=True)
        with self.file(".log").open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, *arguments], stdin=subprocess.PIPE, stdout=log, stderr=log, cwd=ROOT, env=variables
            )

    def file(self, suffix: str) -> Path:
        return self.stem.with_suffix(suffix)

    def is_busy(self) -> bool:
        return self._process.poll() is None and not self.file(".ready").exists()

    def finish(self, seconds: float) -> str | None:
        """Let it go on for that long at most. Returns what went wrong."""
        try:
            self._process.communicate(timeout=max(seconds, 0.01))  # closing its input is the signal
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
            return "out of time"
        if self._process.returncode in (0, 5):  # pytest's 5: the whole file was skipped
            return None
        return f"exit {self._process.returncode}: {self.file('.log').read_text(errors='replace')[-1500:]}"


def test_results(process: Process) -> Results:
    results: Results = {"error": process.finish(0), "passed": 0, "skipped": {}, "failed": {}}
    if process.file(".xml").exists():
        for case in ElementTree.parse(process.file(".xml")).iter("testcase"):
            if (outcome := case.find("*[@message]")) is None:
                results["passed"] += 1
            else:
                results["skipped" if outcome.tag == "skipped" else "failed"][case.get("name")] = outcome.get("message")
    return results


def targets(jobs: Results) -> list[Results]:
    """For an H100. A figure whose job failed is null."""

    def figure(job: str, name: str) -> float | None:
        return jobs.get(job, {}).get("times", {}).get(name, {}).get("median_us")

    def ratio(slower: float | None, faster: float | None) -> float | None:
        return slower / faster if slower and faster else None

    whole, device = figure("triton", "frame to result"), figure("triton", "on the device")
    rows = [
        ("a step, us", figure("triton", "step"), "at most", 200),
        ("the forecast on the device, us", device, "at most", 7000),
        ("frame to result, us", whole, "at most", 10_000),
        ("times the reference", ratio(figure("reference", "frame to result"), whole), "at least", 25),
        (
            "times compiled torch with graphs",
            ratio(figure("torch-compiled", "graphs: on the device"), device),
            "at least",
            2,
        ),
        ("cost of 256 paths over 10", ratio(figure("triton", "many paths on the device"), device), "at most", 3),
        ("a stream's bar to forecast, us", figure("stream", "update"), "at most", 600),
    ]
    return [
        {
            "name": name,
            "measured": value,
            "target": f"{side} {limit}",
            "met": None if value is None else value <= limit if side == "at most" else value >= limit,
        }
        for name, value, side, limit in rows
    ]


def show(results: Results) -> None:
    import pandas as pd

    for name, tests in results["tests"].items():
        print(f"{name}: {tests['passed']} passed, {len(tests['failed'])} failed, {len(tests['skipped'])} skipped")
    times = {(job, name): row for job, found in results["jobs"].items() for name, row in found.get("times", {}).items()}
    kernels = {tuple(name.split(": ")): row["median_us"] for (job, name), row in times.items() if job == "kernels"}
    tables = (
        pd.Series(kernels).unstack().rename_axis("kernels, us") if kernels else pd.DataFrame(),
        pd.DataFrame({key: row for key, row in times.items() if key[0] != "kernels"}).T,
        pd.DataFrame(results["targets"]).set_index("name"),
    )
    for table in tables:
        print("", table.to_string(float_format="{:,.1f}".format), sep="\n")
    for name in failures(results):
        print(f"FAILED: {name} (see its log)")
    if results["rehearsal"]:
        print("This was a rehearsal on the CPU. Its figures mean nothing.")


def failures(results: Results) -> list[str]:
    return [name for name, found in (results["tests"] | results["jobs"]).items() if found["error"]]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True, help="a folder for the results and the logs")
    parser.add_argument(
        "--reference",
        default=os.environ.get("KRONOS_RT_REFERENCE"),
        help="the kronos-model-arch wheel, if it is not installed (or set KRONOS_RT_REFERENCE)",
    )
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU at toy size, with no time limit")
    args = parser.parse_args()
    folder, started, patience = args.output.resolve(), time.monotonic(), 20 if args.rehearse else 1
    logs = folder / "logs"
    logs.mkdir(parents=True, exist_ok=True)

    paths = [ROOT, ROOT / "kernels", ROOT / "export", args.reference and Path(args.reference).resolve()]
    variables = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, [*paths, os.environ.get("PYTHONPATH")]))),
        "TRITON_INTERPRET": str(int(args.rehearse)),
        "OMP_NUM_THREADS": "1" if args.rehearse else "2",
        "HF_HUB_OFFLINE": "1",
    }
    pytest = ["-m", "pytest", "-v", "-p", "no:cacheprovider"]
    tests = [
        Process(file.stem, [*pytest, f"--junitxml={logs / file.stem}.xml", str(file)], logs, variables)
        for file in sorted((ROOT / "tests" / "gpu").glob("test_*.py"))
    ]
    jobs = [
        Process(name, [str(ROOT / "bench" / "gpu_jobs.py"), name, str(logs / name)], logs, variables) for name in JOBS
    ]
    results: Results = {"rehearsal": args.rehearse, "tests": {}, "jobs": {}}

    def save() -> None:
        results.update(targets=targets(results["jobs"]), seconds=round(time.monotonic() - started))
        with atomic(folder / "gpu-check.json") as file:
            file.write_text(json.dumps(results, indent=1))

    try:
        while any(each.is_busy() for each in tests + jobs) and time.monotonic() < started + patience * PREPARING_S:
            time.sleep(0.2)
        results["tests"] = {process.name: test_results(process) for process in tests}
        results["jobs"] = {job.name: {"error": job.finish(0)} for job in jobs if job.is_busy()}
        save()
        for job in jobs:
            if job.name not in results["jobs"]:
                error = job.finish(min(patience * JOB_S, started + patience * TOTAL_S - time.monotonic()))
                found = json.loads(job.file(".json").read_text()) if job.file(".json").exists() else {}
                results["jobs"][job.name] = {"error": error, **found}
                save()
    finally:
        for process in tests + jobs:
            process.finish(0)
    show(results)
    print(f"Results are in {folder / 'gpu-check.json'}")
    return bool(failures(results))


if __name__ == "__main__":
    sys.exit(main())
