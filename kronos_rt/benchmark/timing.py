"""Time one case. `main` does so in a process of its own, whose start and memory are then the case's alone."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from kronos_rt.backends.opening import default_threads
from kronos_rt.benchmark import calls, floor
from kronos_rt.benchmark.case import Case
from kronos_rt.engine.core import Engine
from kronos_rt.engine.session import Session
from kronos_rt.errors import KronosError
from kronos_rt.runtime import load

_ROUNDS = 5  # of timing, with the ceilings measured between them, since a shared machine's speed drifts
_LARGEST_PROBE = 512 << 20
_PASSES = {
    "encode": "encode",
    "prefill": "prefill",
    "step": "steps",
    "decode_history": "decode",
    "decode_paths": "decode",
}


def resident_memory(field: str = "VmHWM") -> int | None:
    """Bytes, on Linux: the peak, or with "VmRSS" the present. getrusage would count the parent's memory too."""
    status = Path("/proc/self/status")
    return int(status.read_text().split(f"{field}:")[1].split()[0]) << 10 if status.exists() else None


def ceilings_of(engine: Engine, case: Case, threads: int | None) -> Callable[[], tuple[float, float]]:
    """A function that measures float32 operations and bytes a second, on the engine's device."""
    size = min(floor.working_set(engine.model, case), _LARGEST_PROBE)
    if str(device := getattr(engine.stages.memory, "device", "cpu")) == "cpu":
        from kronos_kernels.cpu.ceilings import Ceilings

        return Ceilings(threads or default_threads(), size).measure
    import torch

    square, data = torch.ones(4096, 4096, device=str(device)), torch.ones(size // 4, device=str(device))

    def rate(operation: Callable[[], torch.Tensor], amount: float) -> float:
        operation().sum().item()
        started = time.perf_counter()
        for _ in range(19):
            operation()
        operation().sum().item()
        return 20 * amount / (time.perf_counter() - started)

    return lambda: (rate(lambda: square @ square, 2 * 4096**3), rate(data.sum, size))


@contextmanager
def _phase_clock() -> Iterator[dict[str, float]]:
    """Adds up each phase's seconds. It waits for the device after each pass, so these runs give no latency."""
    seconds, originals = dict.fromkeys(floor.PHASES, 0.0), {name: getattr(Session, name) for name in _PASSES}

    def timed(name: str) -> Callable[..., None]:
        def run(session: Session, *arguments: Any) -> None:
            started = time.perf_counter()
            originals[name](session, *arguments)
            session.memory.read(session.hidden[:1])
            seconds[_PASSES[name]] += time.perf_counter() - started

        return run

    for name in _PASSES:
        setattr(Session, name, timed(name))
    try:
        yield seconds
    finally:
        for name, original in originals.items():
            setattr(Session, name, original)


def _repeat(call: calls.Call, between: calls.Call, seconds: float, least: int) -> list[float]:
    times, end = list[float](), time.perf_counter() + seconds
    while len(times) < least or time.perf_counter() < end:
        between()
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return times


def _predictor(package: Any, folder: str, context: int, device: str) -> Any:
    modules = package.Kronos.from_pretrained(folder), package.KronosTokenizer.from_pretrained(f"{folder}/tokenizer")
    return package.KronosPredictor(*(module.eval() for module in modules), device=device, max_context=context)


def measure(case: Case, options: dict[str, Any], seconds: float, runs: int, started: float) -> dict[str, Any]:
    """`options` are those of `load`, and `started` is when this process was launched."""
    between: calls.Call = list  # nothing
    if case.interface == "compat":
        from kronos_rt import compat
        from kronos_rt.backends.modules import engine_for

        predictor = _predictor(compat, options["model"], options["max_context"], options.get("device"))  # type: ignore[arg-type]
        call, engine = (
            calls.predictor_call(predictor, case),
            engine_for(predictor.model, predictor.tokenizer, predictor.max_context),
        )
    elif case.interface == "stream":
        runtime = load(**options)
        (call, between), engine = calls.stream_calls(runtime, case), runtime.engine
    else:
        runtime = load(**options)
        call, engine = calls.forecast_call(runtime, case), runtime.engine
    call()
    cold_start, memory = time.time() - started, resident_memory()

    measure_ceilings, times = ceilings_of(engine, case, options.get("threads")), list[float]()
    ceilings = [measure_ceilings()]
    while len(times) < runs or (len(ceilings) <= _ROUNDS and sum(times) < seconds):
        if not times or times[-1] < 0.05:
            _repeat(call, between, 0, 1)  # the probe has emptied the caches, which only a short call feels
        times += _repeat(call, between, seconds / _ROUNDS, -(-runs // _ROUNDS))
        time.sleep(0.01)  # our threads stop spinning
        ceilings.append(measure_ceilings())
    operations, bandwidth = np.median(ceilings, axis=0).tolist()

    between()
    with _phase_clock() as phases:
        whole = _repeat(call, list, 0 if case.interface == "stream" else seconds / 10, 1)
    phases = {name: total / len(whole) for name, total in phases.items()}
    model = engine.model
    return {
        "case": str(case),
        "backend": engine.backend,
        "device": str(getattr(engine.stages.memory, "device", "cpu")),
        "runs": len(times),
        **dict(zip(("p25", "p50", "p75", "p99", "max"), np.percentile(times, [25, 50, 75, 99, 100]), strict=True)),
        "forecasts_a_second": case.series / float(np.mean(times)),
        "phases": phases | {"python": float(np.mean(whole)) - sum(phases.values())},
        "floor": floor.floor(model, case, operations, bandwidth),
        "operations_a_second": operations,
        "bytes_a_second": bandwidth,
        "peak_memory": memory,
        "cold_start": cold_start,
        "shape": [vars(model.predictor), vars(model.tokenizer), model.context],
    }


def measure_reference(case: Case, folder: str, context: int, device: str, threads: int | None) -> dict[str, Any]:
    """The authors' package is imported here alone, and only to be timed."""
    import model as reference
    import torch

    torch.set_num_threads(threads or default_threads())
    predictor = _predictor(reference, folder, context, device)
    calls.predictor_call(predictor, case._replace(horizon=1, samples=1, series=1))()
    return {"reference": float(np.median(_repeat(calls.predictor_call(predictor, case), list, 3, 1)))}


def main() -> None:
    request = json.loads(sys.argv[1])
    function = measure_reference if "folder" in request else measure
    try:
        print(json.dumps(function(**request | {"case": Case(*request["case"])})))
    except KronosError as error:
        print(json.dumps({"error": str(error)}))


if __name__ == "__main__":
    main()
