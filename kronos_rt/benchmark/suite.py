"""Run cases, each in a fresh process, and keep the results as JSON."""

import importlib.metadata
import importlib.util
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
from kronos_rt.io.versioned import StoredFormat
from kronos_rt.model.checkpoint import load_checkpoint, random_checkpoint, save_checkpoint
from kronos_rt.model.config import PredictorConfig, TokenizerConfig

FORMAT_NAME = "kronos-rt bench"
FORMAT = StoredFormat(1, OptionError)
LONGEST_REFERENCE = 600  # seconds
Report = dict[str, Any]


def has_reference() -> bool:
    """Return whether the authors' implementation is installed, with the PyTorch that it needs."""
    # It is found by its distribution, since a user's own module may well be called `model` too.
    installed = any(importlib.metadata.distributions(name="kronos-model-arch"))
    return installed and importlib.util.find_spec("torch") is not None


def _in_subprocess(timeout: float | None = None, **request: Any) -> dict[str, Any]:
    command = [sys.executable, "-P", "-m", "kronos_rt.benchmark.timing", json.dumps(request)]
    process = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=timeout)
    if process.returncode:
        raise BackendError(f"timing {request['case']} ended with status {process.returncode}")
    result = json.loads(process.stdout.splitlines()[-1])
    if "error" in result:
        raise OptionError(f"{request['case']}: {result['error']}")
    return result


def time_reference(case: Case, folder: str, context: int, device: str, threads: int | None = None) -> float:
    """Return the seconds that the authors' implementation takes, in a fresh process.

    Args:
        case: the size of the call.
        folder: a checkpoint folder of ours.
        context: the model's context.
        device: where it runs.
        threads: PyTorch's number of threads, or None for our default.

    Raises:
        BackendError: if the process fails, as when it runs out of memory.
        subprocess.TimeoutExpired: after `LONGEST_REFERENCE` seconds.
    """
    where = {"folder": folder, "context": context, "device": device, "threads": threads}
    return _in_subprocess(LONGEST_REFERENCE, case=case, **where)["reference"]


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    if info.exists():
        for line in info.read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _saved_to(folder: str, options: dict[str, Any], shape: str | None) -> dict[str, Any]:
    """Save the model as a checkpoint folder, and return the options of `load` that open it there.

    With a folder, the cold start includes reading a checkpoint, and `compat` has something to load.
    """
    source = {key: options[key] for key in ("model", "tokenizer", "revision") if key in options}
    checkpoint = random_checkpoint(shape) if shape else load_checkpoint(**source)
    save_checkpoint(replace(checkpoint, is_demo=False), folder)
    others = {key: value for key, value in options.items() if key not in source}
    return {"model": folder, "max_context": checkpoint.context} | others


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
    """Time each case in a fresh process.

    Args:
        cases: what to time.
        options: the options of `load`.
        shape: the name of a model size. Random weights of that size then replace the model of `options`.
        seconds: how long to time each case.
        runs: the least number of calls for each case.
        reference: whether to time the authors' implementation too, if it is installed.
        say: it is called with a line of progress before each slow part.

    Returns:
        The report that `save` writes. Its times are in seconds.

    Raises:
        OptionError: if the model can't be loaded with these options, or can't run a case.
        BackendError: if a case's process fails.
    """
    name, results = f"{shape} (random weights)" if shape else options["model"], []
    with tempfile.TemporaryDirectory(prefix="kronos-rt-bench.") as scratch:
        if shape or any(case.interface == "compat" for case in cases):
            options = _saved_to(str(Path(scratch) / "model"), options, shape)
        for case in cases:
            say(f"timing {case}")
            result = _in_subprocess(case=case, options=options, seconds=seconds, runs=runs, started=time.time())
            predictor, tokenizer, context = result.pop("shape")
            if reference and has_reference():
                say(f"timing the reference on {case}, which can take minutes; --no-reference skips it")
                # It gets random weights, because any of the same shape take as long, and it can't read a bundle's.
                folder = str(Path(scratch) / "reference")
                save_checkpoint(random_checkpoint((PredictorConfig(**predictor), TokenizerConfig(**tokenizer))), folder)
                try:
                    threads = options.get("threads")
                    result["reference"] = time_reference(case, folder, context, result["device"], threads)
                except (subprocess.TimeoutExpired, BackendError):
                    say(f"the reference did not finish {case}: it ran out of memory, or past {LONGEST_REFERENCE} s")
            results.append(result)
    return FORMAT.stamp(
        {
            "format": FORMAT_NAME,
            "release": kronos_rt.__version__,
            "model": name,
            "precision": options.get("precision", "float32"),
            "processor": _processor(),
            "threads": options.get("threads") or default_threads(),
            "results": results,
        }
    )


def save(report: Report, path: str | os.PathLike[str]) -> None:
    """Write `report` to `path` as JSON, atomically."""
    with atomic(path) as staged:
        staged.write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")


def read(path: str | os.PathLike[str]) -> Report:
    """Return the report that `save` wrote to `path`.

    Raises:
        OptionError: if the file is damaged, is no report, or was written by a later release.
        OSError: if it can't be read.
    """
    unusable = OptionError(f"{path} is damaged, or is not what `kronos-rt bench --output` writes")
    try:
        report = json.loads(user_path(path).read_bytes())
    except ValueError:
        raise unusable from None
    if not isinstance(report, dict) or report.get("format") != FORMAT_NAME:
        raise unusable
    FORMAT.check(report, path)
    if not _is_comparable(report):
        raise unusable
    return report


def _is_comparable(report: Report) -> bool:
    """Whether it has results, each with its case and with the positive times that a comparison divides by."""
    try:
        results = report["results"]
        times = [result[key] for result in results for key in ("p25", "p50", "p75")]
        floors = [sum(result["floor"].values()) for result in results]
        return all(result["case"] for result in results) and min(times + floors) > 0
    except (ValueError, TypeError, KeyError, AttributeError):
        return False
