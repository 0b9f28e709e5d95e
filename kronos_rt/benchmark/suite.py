"""Run cases, each in a fresh process, and gather the results in a report."""

import importlib.metadata
import importlib.util
import json
import pickle
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import kronos_rt
from kronos_rt.backends.native.folder import native_folder
from kronos_rt.benchmark.accuracy import kl_from_float32
from kronos_rt.benchmark.case import Case
from kronos_rt.benchmark.feed import OwnBars
from kronos_rt.benchmark.replay import Pace, Samples
from kronos_rt.benchmark.results import FORMAT, FORMAT_NAME, CaseResult, Report
from kronos_rt.data.messages import plural
from kronos_rt.errors import BackendError, KronosError, OptionError
from kronos_rt.model.checkpoint import Checkpoint, load_checkpoint, random_checkpoint, save_checkpoint
from kronos_rt.model.config import PredictorConfig, TokenizerConfig
from kronos_rt.runtime import load

LONGEST_REFERENCE = 600  # seconds


class Trial(NamedTuple):
    """One result to measure.

    Attributes:
        case: what to time.
        swept: its `threads` and `precision`, where they are not the defaults.
        own: the user's bars, or None for random ones.
    """

    case: Case
    swept: dict[str, Any]
    own: OwnBars | None = None

    def __str__(self) -> str:
        return ", ".join([str(self.case), *(f"{name} {value}" for name, value in self.swept.items())])


def has_reference() -> bool:
    """Return whether the authors' implementation is installed, with the PyTorch that it needs."""
    # It is found by its distribution, since a user's own module may well be called `model` too.
    installed = any(importlib.metadata.distributions(name="kronos-model-arch"))
    return installed and importlib.util.find_spec("torch") is not None


def _in_subprocess(timeout: float | None = None, **request: Any) -> dict[str, Any]:
    command = [sys.executable, "-P", "-m", "kronos_rt.benchmark.timing"]
    process = subprocess.run(command, input=pickle.dumps(request), stdout=subprocess.PIPE, timeout=timeout)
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


def _reference_seconds(trial: Trial, result: CaseResult, scratch: Path, say: Callable[[str], None]) -> float | None:
    say(f"timing the reference on {trial.case}, which can take minutes; --no-reference skips it")
    # It gets random weights, because any of the same shape take as long, and it can't read an export's.
    folder, (predictor, tokenizer, context) = str(scratch / "reference"), result["shape"]
    save_checkpoint(random_checkpoint((PredictorConfig(**predictor), TokenizerConfig(**tokenizer))), folder)
    try:
        return time_reference(trial.case, folder, context, result["device"], result["threads"])
    except (subprocess.TimeoutExpired, BackendError):
        say(f"the reference did not finish {trial.case}: it ran out of memory, or past {LONGEST_REFERENCE} s")
        return None


def _kl(trial: Trial, options: dict[str, Any], original: Callable[[], Checkpoint] | None) -> float:
    options = options | trial.swept
    if original is None:
        reduced = load(**options)
        options["precision"] = "float32"
        exact = load(**options)
    else:
        checkpoint = original()
        exact = load(checkpoint, backend="cpu")
        # The library gives no logits. It runs the same kernels as backend `cpu`, which stands in for it.
        is_library = native_folder(options["model"])
        reduced = load(checkpoint, backend="cpu", **trial.swept) if is_library else load(**options)
    return kl_from_float32(reduced, exact, trial.case, trial.own)


def run(
    trials: Sequence[Trial],
    options: dict[str, Any],
    pace: Pace,
    shape: str | None = None,
    *,
    bars: str | None = None,
    original: Callable[[], Checkpoint] | None = None,
    reference: bool = True,
    say: Callable[[str], None] = lambda line: None,
) -> tuple[Report, list[Samples]]:
    """Time each trial in a fresh process.

    Args:
        trials: what to time.
        options: the options of `load` that they share. The model may also be a native export.
        pace: how the calls are made.
        shape: the name of a model size. Random weights of that size then replace the model of `options`.
        bars: the name of the user's bars, for the report.
        original: if the model is an export, a function that returns the checkpoint that it came from.
        reference: whether to time the authors' implementation too, if it is installed.
        say: it is called with a line of progress before each slow part, and with each note.

    Returns:
        The report, whose times are in seconds, and the raw samples of each of its results. A trial after the first
        that fails has no result, and its error goes to `say`.

    Raises:
        OptionError: if the model can't be loaded with these options, or can't run the first trial.
        BackendError: if the first trial's process fails.
    """
    name = f"{shape} (random weights)" if shape else options["model"]
    results: list[CaseResult] = []
    timed, samples = [], []
    references: dict[tuple[Case, int], float | None] = {}
    with tempfile.TemporaryDirectory(prefix="kronos-rt-bench.") as scratch:
        if shape or any(trial.case.interface == "compat" for trial in trials):
            options = _saved_to(str(Path(scratch) / "model"), options, shape)
        for trial in trials:
            say(f"timing {trial}")
            try:
                result = _in_subprocess(
                    case=trial.case, options=options | trial.swept, pace=pace, started=time.time(), own=trial.own
                )
            except KronosError as error:
                if not results:
                    raise
                say(f"note: {error}")  # A sweep that outgrows the memory keeps what it has measured.
                continue
            if result["runs"] < pace.runs:
                say(f"note: the bars ended after {plural(result['runs'], 'timed call')}")
            key = trial.case, result["threads"]
            if reference and has_reference() and key not in references:
                references[key] = _reference_seconds(trial, result, Path(scratch), say)
            if seconds := references.get(key):
                result["reference"] = seconds
            del result["shape"]
            samples.append(result.pop("samples"))
            results.append(result)
            timed.append(trial)

        # The errors are measured last, so that this process holds no model while another is timed.
        errors: dict[tuple[str, int], float | None] = {}
        for trial, result in zip(timed, results, strict=True):
            kind = result["precision"], trial.case.lookback
            if result["precision"] != "float32" and kind not in errors:
                say(f"comparing {result['precision']} with float32")
                try:
                    errors[kind] = _kl(trial, options, original)
                except KronosError as error:
                    say(f"note: the error of {result['precision']} is not shown. {error}")
                    errors[kind] = None
            result["kl"] = errors.get(kind)
    about = {"release": kronos_rt.__version__, "model": name, "processor": _processor(), "bars": bars}
    return FORMAT.stamp({"format": FORMAT_NAME, **about, "results": results}), samples
