"""Time one case. `main` does so in a process of its own, so that the start and the memory are the case's alone."""

import json
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from kronos_rt.backends.opening import default_threads
from kronos_rt.benchmark import calls, floor
from kronos_rt.benchmark.case import Case
from kronos_rt.engine.buckets import PassName
from kronos_rt.engine.core import Engine
from kronos_rt.errors import KronosError, needs_extra
from kronos_rt.runtime import load

_ROUNDS = 5  # The ceilings are measured between the rounds of timing, since a shared machine's speed drifts.
_LARGEST_PROBE = 512 << 20  # bytes
_SHORT_CALL = 0.05  # seconds
_GPU_PROBE_WIDTH, _GPU_PROBE_REPEATS = 4096, 20
_PHASE_OF_PASS: dict[PassName, str] = {
    "encode": "encode",
    "prefill": "prefill",
    "step": "steps",
    "decode_history": "decode",
    "decode_paths": "decode",
}


def resident_memory(field: str = "VmHWM") -> int | None:
    """Return this process's peak memory in bytes, or with the `field` "VmRSS" its present memory. None off Linux."""
    status = Path("/proc/self/status")  # getrusage would count the parent process's memory too.
    if not status.exists():
        return None
    kilobytes = status.read_text().split(f"{field}:")[1].split()[0]
    return int(kilobytes) * 1024


def _device(engine: Engine) -> str:
    return str(getattr(engine.stages.memory, "device", "cpu"))


def ceilings_of(engine: Engine, case: Case, threads: int | None) -> Callable[[], tuple[float, float]]:
    """Return a function that measures the peak float32 operations a second, and the peak bytes read a second.

    Args:
        engine: its device is measured.
        case: the bandwidth is measured over as much memory as this case reads.
        threads: the number of CPU threads, or None for the default.

    Raises:
        MissingExtraError: for a GPU, if PyTorch is not installed.
    """
    size, device = min(floor.working_set(engine.model, case), _LARGEST_PROBE), _device(engine)
    if device == "cpu":
        from kronos_kernels.cpu.ceilings import Ceilings

        return Ceilings(threads or default_threads(), size).measure
    with needs_extra("torch", "benchmarking a GPU"):
        import torch

    square, data = torch.ones(_GPU_PROBE_WIDTH, _GPU_PROBE_WIDTH, device=device), torch.ones(size // 4, device=device)

    def rate(operation: Callable[[], torch.Tensor], amount: float) -> float:
        operation().sum().item()  # Reading a value waits for the device.
        started = time.perf_counter()
        for _ in range(_GPU_PROBE_REPEATS - 1):
            operation()
        operation().sum().item()
        return _GPU_PROBE_REPEATS * amount / (time.perf_counter() - started)

    return lambda: (rate(lambda: square @ square, 2 * _GPU_PROBE_WIDTH**3), rate(data.sum, size))


def _do_nothing() -> None:
    pass


def _repeat(call: calls.Call, seconds: float, least: int, between: calls.Call = _do_nothing) -> list[float]:
    """Return the times of at least `least` calls over at least `seconds`. `between` runs untimed before each."""
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < least or time.perf_counter() < end:
        between()
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return times


def _phase_seconds(engine: Engine, call: calls.Call, seconds: float) -> dict[str, float]:
    """Return a call's mean seconds in each phase, and outside them all as "python".

    The engine waits for the device after each pass here, so these calls don't count towards the latency.
    """
    totals = dict.fromkeys(floor.PHASES, 0.0)

    def add(name: PassName, pass_seconds: float) -> None:
        totals[_PHASE_OF_PASS[name]] += pass_seconds

    with engine.observed_by(add):
        times = _repeat(call, seconds, 1)
    totals["python"] = sum(times) - sum(totals.values())
    return {phase: total / len(times) for phase, total in totals.items()}


def _predictor(package: Any, folder: str, context: int, device: str | None) -> Any:
    """A KronosPredictor of `package`, which is the reference or `compat`."""
    model = package.Kronos.from_pretrained(folder).eval()
    tokenizer = package.KronosTokenizer.from_pretrained(f"{folder}/tokenizer").eval()
    return package.KronosPredictor(model, tokenizer, device=device, max_context=context)


def _open(case: Case, options: dict[str, Any]) -> tuple[Engine, calls.Call, calls.Call]:
    """Load the model. Return its engine, the call to time, and what to do between calls."""
    if case.interface == "compat":
        with needs_extra("torch", "--interface compat"):
            from kronos_rt import compat
            from kronos_rt.backends.modules import engine_for

        predictor = _predictor(compat, options["model"], options["max_context"], options.get("device"))
        engine = engine_for(predictor.model, predictor.tokenizer, predictor.max_context)
        return engine, calls.predictor_call(predictor, case), _do_nothing
    runtime = load(**options)
    if case.interface == "stream":
        update, between = calls.stream_calls(runtime, case)
        return runtime.engine, update, between
    return runtime.engine, calls.forecast_call(runtime, case), _do_nothing


def measure(case: Case, options: dict[str, Any], seconds: float, runs: int, started: float) -> dict[str, Any]:
    """Time a case in this process.

    Args:
        case: what to time.
        options: the options of `load`.
        seconds: how long to time it.
        runs: the least number of calls.
        started: when this process was launched, by `time.time`.

    Returns:
        One entry of a report's results. It also has the model's "shape", with which the reference can be timed.

    Raises:
        KronosError: if the model can't be loaded, or can't run the case.
    """
    engine, call, between = _open(case, options)
    call()
    cold_start, memory = time.time() - started, resident_memory()

    measure_ceilings = ceilings_of(engine, case, options.get("threads"))
    ceilings = [measure_ceilings()]
    times: list[float] = []
    while len(times) < runs or (len(ceilings) <= _ROUNDS and sum(times) < seconds):
        if not times or times[-1] < _SHORT_CALL:
            # Measuring the ceilings has emptied the processor's caches, which matters only to a short call.
            between()
            call()
        times += _repeat(call, seconds / _ROUNDS, math.ceil(runs / _ROUNDS), between)
        time.sleep(0.01)  # This lets our worker threads stop spinning.
        ceilings.append(measure_ceilings())
    operations, bandwidth = np.median(ceilings, axis=0).tolist()

    # A stream gets one update only, because a later one might have to refresh, and that would count in its phases.
    between()
    phases = _phase_seconds(engine, call, 0 if case.interface == "stream" else seconds / 10)
    percentiles = {"p25": 25, "p50": 50, "p75": 75, "p99": 99, "max": 100}
    model = engine.model
    return {
        "case": str(case),
        "backend": engine.backend,
        "device": _device(engine),
        "runs": len(times),
        **{name: np.percentile(times, percent) for name, percent in percentiles.items()},
        "forecasts_a_second": case.series / float(np.mean(times)),
        "phases": phases,
        "floor": floor.floor(model, case, operations, bandwidth),
        "operations_a_second": operations,
        "bytes_a_second": bandwidth,
        "peak_memory": memory,
        "cold_start": cold_start,
        "shape": [vars(model.predictor), vars(model.tokenizer), model.context],
    }


def measure_reference(case: Case, folder: str, context: int, device: str, threads: int | None) -> dict[str, Any]:
    """Time the authors' implementation in this process, and return its median seconds under the key "reference".

    The arguments are those of `suite.time_reference`. The authors' package is imported only here, and only to be timed.
    """
    with needs_extra("torch", "timing the reference"):
        import torch
    import model as reference

    torch.set_num_threads(threads or default_threads())
    predictor = _predictor(reference, folder, context, device)
    warm_up = calls.predictor_call(predictor, case._replace(horizon=1, samples=1, series=1))
    warm_up()
    times = _repeat(calls.predictor_call(predictor, case), seconds=3, least=1)
    return {"reference": float(np.median(times))}


def main() -> None:
    """Run the JSON request in the first argument, and print its result, or our error, as one line of JSON."""
    request = json.loads(sys.argv[1])
    request["case"] = Case(*request["case"])
    function = measure_reference if "folder" in request else measure
    try:
        print(json.dumps(function(**request)))
    except KronosError as error:
        print(json.dumps({"error": str(error)}))


if __name__ == "__main__":
    main()
