"""Run cases, each in a fresh process, and keep the results as JSON."""

import importlib.metadata
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import kronos_rt
from kronos_rt.backends.opening import default_threads
from kronos_rt.benchmark.case import Case
from kronos_rt.errors import BackendError, OptionError
from kronos_rt.io.files import atomic, user_path
from kronos_rt.model.checkpoint import load_checkpoint, random_checkpoint, save_checkpoint
from kronos_rt.model.config import PredictorConfig, TokenizerConfig

FORMAT, FORMAT_VERSION = "kronos-rt bench", 1
LONGEST_REFERENCE = 600  # seconds
Report = dict[str, Any]


def has_reference() -> bool:
    """By its distribution, since a user's own module may well be called `model` too."""
    return any(importlib.metadata.distributions(name="kronos-model-arch"))


def _in_process(timeout: float | None = None, **request: Any) -> dict[str, Any]:
    command = [sys.executable, "-P", "-m", "kronos_rt.benchmark.timing", json.dumps(request)]
    process = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=timeout)
    if process.returncode:
        raise BackendError(f"timing {request['case']} ended with status {process.returncode}")
    result = json.loads(process.stdout.splitlines()[-1])
    if "error" in result:
        raise OptionError(f"{request['case']}: {result['error']}")
    return result


def time_reference(case: Case, folder: str, context: int, device: str, threads: int | None = None) -> float:
    """Seconds for the authors' code on a checkpoint folder of ours."""
    where = {"folder": folder, "context": context, "device": device, "threads": threads}
    return _in_process(LONGEST_REFERENCE, case=case, **where)["reference"]


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if line.startswith("model name")] if info.exists() else []
    return names[0].partition(":")[2].strip() if names else platform.processor() or platform.machine()


def run(
    cases: Sequence[Case],
    options: dict[str, Any],
    shape: str | None = None,
    *,
    seconds: float = 5,
    runs: int = 3,
    reference: bool = True,
    say: Callable[[str], None] = lambda line: None,
) -> Report:
    """`options` are those of `load`; a `shape` stands in for its model, with random weights. Times are in seconds."""
    name, results = f"{shape} (random weights)" if shape else options["model"], []
    with tempfile.TemporaryDirectory(prefix="kronos-rt-bench.") as scratch:
        folder = str(Path(scratch) / "model")
        if shape or any(case.interface == "compat" for case in cases):
            # Through a folder, so that the cold start includes reading a checkpoint.
            source = {key: options[key] for key in ("model", "tokenizer", "revision") if key in options}
            checkpoint = random_checkpoint(shape) if shape else load_checkpoint(**source)
            save_checkpoint(replace(checkpoint, is_demo=False), folder)
            running = {key: value for key, value in options.items() if key not in source}
            options = {"model": folder, "max_context": checkpoint.context} | running
            del checkpoint
        for case in cases:
            say(f"timing {case}")
            result = _in_process(case=case, options=options, seconds=seconds, runs=runs, started=time.time())
            predictor, tokenizer, context = result.pop("shape")
            if reference and has_reference():
                say(f"timing the reference on {case}, which can take minutes; --no-reference skips it")
                # Any weights of the same shape take as long, and a bundle has none that the reference reads.
                save_checkpoint(
                    random_checkpoint((PredictorConfig(**predictor), TokenizerConfig(**tokenizer))), f"{folder}-2"
                )
                try:
                    where = f"{folder}-2", context, result["device"], options.get("threads")
                    result["reference"] = time_reference(case, *where)
                except (subprocess.TimeoutExpired, BackendError):
                    say(f"the reference did not finish {case}: it ran out of memory, or past {LONGEST_REFERENCE} s")
            results.append(result)
    return {
        "format": FORMAT,
        "version": FORMAT_VERSION,
        "release": kronos_rt.__version__,
        "model": name,
        "precision": options.get("precision", "float32"),
        "processor": _processor(),
        "threads": options.get("threads") or default_threads(),
        "results": results,
    }


def save(report: Report, path: str | os.PathLike[str]) -> None:
    with atomic(path) as staged:
        staged.write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")


def read(path: str | os.PathLike[str]) -> Report:
    try:
        report = json.loads(user_path(path).read_bytes())
        if report["format"] == FORMAT and report["version"] > FORMAT_VERSION:
            raise OptionError(f"{path} has format {report['version']}; this release reads {FORMAT_VERSION}")
        times = [result[key] for result in report["results"] for key in ("p25", "p50", "p75")]
        floors = [sum(result["floor"].values()) for result in report["results"] if result["case"]]
        if report["format"] == FORMAT and min(times + floors) > 0:
            return report
    except OptionError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError):
        pass
    raise OptionError(f"{path} is damaged, or is not what `kronos-rt bench --output` writes")
