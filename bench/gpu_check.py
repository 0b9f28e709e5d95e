"""Test and time the GPU backends in under 8 minutes, and write all results to OUTPUT/gpu-check.json.

Each test file and each job has a process of its own, so a failure, even one that poisons CUDA, stops nothing else.
All of them compile at once, since that takes most of the time. Then the jobs are timed one by one on an idle GPU.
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

ROOT = Path(__file__).resolve().parent.parent
PACKAGE_FOLDERS = [str(folder) for folder in (ROOT, ROOT / "kernels", ROOT / "export")]
# They are timed in this order, so that the targets come first if time runs out.
JOBS = (
    *("triton", "stream", "torch-compiled", "reference", "tiles", "cublas"),
    *("triton-float16", "torch", "kernels", "cpu-threads", "training"),
)
PREPARING_S = 320  # for the tests, and for the jobs to compile
JOB_S = 40  # for timing one job
TOTAL_S = 455
PYTEST_FOUND_NOTHING = 5  # pytest's exit code when a whole file is skipped
Results = dict[str, Any]


class Process:
    """Python started with `arguments` and the environment `variables`. Its files are named `folder`/`name`.*."""

    def __init__(self, name: str, arguments: list[str], folder: Path, variables: dict[str, str]) -> None:
        self.name, self.stem = name, folder / name
        for suffix in (".ready", ".json", ".xml"):
            self.file(suffix).unlink(missing_ok=True)
        with self.file(".log").open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, *arguments], stdin=subprocess.PIPE, stdout=log, stderr=log, cwd=ROOT, env=variables
            )

    def file(self, suffix: str) -> Path:
        """The path of its file with this `suffix`."""
        return self.stem.with_suffix(suffix)

    def is_busy(self) -> bool:
        """Whether it is still running and has not yet said that it is ready to be timed."""
        return self._process.poll() is None and not self.file(".ready").exists()

    def finish(self, seconds: float) -> str | None:
        """Tell it to go on, and kill it after `seconds`. Returns what went wrong, or None."""
        try:
            self._process.communicate(timeout=max(seconds, 0.01))  # Closing its input is the signal.
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
            return "out of time"
        if self._process.returncode in (0, PYTEST_FOUND_NOTHING):
            return None
        return f"exit {self._process.returncode}: {self.file('.log').read_text(errors='replace')[-1500:]}"


def test_results(process: Process) -> Results:
    """End a `process` of pytest, and return how many tests passed and why the others failed or were skipped."""
    results: Results = {"error": process.finish(0), "passed": 0, "skipped": {}, "failed": {}}
    if process.file(".xml").exists():
        for case in ElementTree.parse(process.file(".xml")).iter("testcase"):
            outcome = case.find("*[@message]")
            if outcome is None:
                results["passed"] += 1
            else:
                results["skipped" if outcome.tag == "skipped" else "failed"][case.get("name")] = outcome.get("message")
    return results


def targets(jobs: Results) -> list[Results]:
    """Compare the results of the `jobs` with the targets for an H100. A figure whose job failed is None."""

    def figure(job: str, name: str) -> float | None:
        return jobs.get(job, {}).get("times", {}).get(name, {}).get("median_us")

    def ratio(slower: float | None, faster: float | None) -> float | None:
        return slower / faster if slower and faster else None

    def is_met(value: float | None, side: str, limit: float) -> bool | None:
        if value is None:
            return None
        return value <= limit if side == "at most" else value >= limit

    whole, device = figure("triton", "frame to result"), figure("triton", "on the device")
    compiled_torch = figure("torch-compiled", "graphs: on the device")
    rows = [
        ("a step, us", figure("triton", "step"), "at most", 150),
        ("the forecast on the device, us", device, "at most", 5000),
        ("frame to result, us", whole, "at most", 10_000),
        ("times the reference", ratio(figure("reference", "frame to result"), whole), "at least", 25),
        ("times compiled torch with graphs", ratio(compiled_torch, device), "at least", 2),
        ("cost of 256 paths over 10", ratio(figure("triton", "many paths on the device"), device), "at most", 3),
        ("a stream's bar to forecast, us", figure("stream", "update"), "at most", 400),
    ]
    return [
        {"name": name, "measured": value, "target": f"{side} {limit}", "met": is_met(value, side, limit)}
        for name, value, side, limit in rows
    ]


def by_case(jobs: Results, job: str) -> dict[str, dict[str, float]]:
    """The median times of one `job` of the `jobs`, whose names are "case: choice", by case and then by choice."""
    medians: dict[str, dict[str, float]] = {}
    for name, row in jobs.get(job, {}).get("times", {}).items():
        case, choice = name.split(": ")
        medians.setdefault(case, {})[choice] = row["median_us"]
    return medians


def conclusions(jobs: Results) -> Results:
    """What the results of the `jobs` say of the tiles, of cuBLAS, and of the CPU's threads."""
    tiles = {}
    for case, times in by_case(jobs, "tiles").items():
        winner = min(times, key=times.__getitem__)
        tiles[case] = {"winner": winner, "us": times[winner], "default_us": times["default"]}
    threshold = None  # the fewest rows from which cuBLAS wins at every size
    for rows, times in by_case(jobs, "cublas").items():
        if "cuBLAS" not in times or times["cuBLAS"] >= times["triton"]:
            threshold = None
        elif threshold is None:
            threshold = int(rows)
    speedups = {
        case: {threads: times["1"] / median for threads, median in times.items()}
        for case, times in by_case(jobs, "cpu-threads").items()
    }
    return {"tiles": tiles, "cublas_from_rows": threshold, "cpu_speedups": speedups}


def show(results: Results) -> None:
    """Print the `results` as tables."""
    import pandas as pd

    for name, tests in results["tests"].items():
        print(f"{name}: {tests['passed']} passed, {len(tests['failed'])} failed, {len(tests['skipped'])} skipped")
    jobs = results["jobs"]
    times = {
        (job, name): row
        for job, found in jobs.items()
        if job not in ("kernels", "tiles", "cublas", "cpu-threads")
        for name, row in found.get("times", {}).items()
    }
    tables = {
        "Kernels, us": pd.DataFrame(by_case(jobs, "kernels")).T,
        "The fastest tiles": pd.DataFrame(results["tiles"]).T,
        "A product of so many rows, us": pd.DataFrame(by_case(jobs, "cublas")).T,
        "The CPU backend on so many threads, times the speed of one": pd.DataFrame(results["cpu_speedups"]),
        "Times": pd.DataFrame(times).T,
        "Targets": pd.DataFrame(results["targets"]).set_index("name"),
    }
    for title, table in tables.items():
        if not table.empty:
            print("", title, table.to_string(float_format="{:,.2f}".format), sep="\n")
    print()
    if results["cublas_from_rows"]:
        print(f"cuBLAS is faster from {results['cublas_from_rows']} rows on.")
    elif by_case(jobs, "cublas"):
        print("cuBLAS is not faster at the most rows that were timed.")
    for job, found in jobs.items():
        for name, reason in found.get("skipped", {}).items():
            print(f"Skipped in {job}: {name} ({reason})")
    for name in failures(results):
        print(f"FAILED: {name} (see its log)")
    if results["rehearsal"]:
        print("This was a rehearsal on the CPU. Its figures mean nothing.")


def failures(results: Results) -> list[str]:
    """The names of the test files and jobs that failed in these `results`."""
    return [name for name, found in (results["tests"] | results["jobs"]).items() if found["error"]]


def main() -> int:
    """Run the check. Returns 1 if a test or a job failed, and otherwise 0."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default="gpu-check", help="a folder for the results and the logs")
    parser.add_argument(
        "--reference",
        default=os.environ.get("KRONOS_RT_REFERENCE"),
        help="the kronos-model-arch wheel, if it is not installed (or set KRONOS_RT_REFERENCE)",
    )
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU at toy size, with no time limit")
    args = parser.parse_args()
    sys.path[:0] = PACKAGE_FOLDERS  # The project need not be installed.
    from kronos_rt.io.files import atomic

    folder, started = args.output.resolve(), time.monotonic()
    slowdown = 20 if args.rehearse else 1  # The interpreter is slow, so a rehearsal gets more time.
    logs = folder / "logs"
    logs.mkdir(parents=True, exist_ok=True)

    paths = list(PACKAGE_FOLDERS)
    if args.reference:
        paths.append(str(Path(args.reference).resolve()))
    if os.environ.get("PYTHONPATH"):
        paths.append(os.environ["PYTHONPATH"])
    variables = os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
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
        results.update(conclusions(results["jobs"]))
        results.update(targets=targets(results["jobs"]), seconds=round(time.monotonic() - started))
        with atomic(folder / "gpu-check.json") as file:
            file.write_text(json.dumps(results, indent=1))

    try:
        while any(each.is_busy() for each in tests + jobs) and time.monotonic() < started + slowdown * PREPARING_S:
            time.sleep(0.2)
        results["tests"] = {process.name: test_results(process) for process in tests}
        # A job that is still preparing has run out of time.
        results["jobs"] = {job.name: {"error": job.finish(0)} for job in jobs if job.is_busy()}
        save()
        for job in jobs:
            if job.name not in results["jobs"]:
                error = job.finish(min(slowdown * JOB_S, started + slowdown * TOTAL_S - time.monotonic()))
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
