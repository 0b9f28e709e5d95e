"""The timed jobs of gpu_check.py.

`gpu_jobs.py NAME STEM` prepares the job and makes the file STEM.ready. Once its standard input ends, it times the job
and writes STEM.json.

All jobs use random weights of Kronos-small's shape, lookback 400, horizon 24 and 10 paths, in float32 unless named.
"""

import contextlib
import copy
import json
import platform
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import triton

import kronos_rt
from kronos_kernels.api import Recorder, Replay
from kronos_kernels.reference import ReferenceKernels
from kronos_kernels.triton import TritonKernels, tiling
from kronos_rt.engine import rollout
from kronos_rt.engine.core import Engine
from kronos_rt.engine.forward import Forward
from kronos_rt.engine.job import Sampling
from kronos_rt.engine.session import Capacity, Session
from kronos_rt.io.files import atomic
from kronos_rt.model.checkpoint import random_checkpoint
from tests.engine.windows import uniforms, window
from tests.gpu.device import DEVICE, REHEARSAL, TOY
from tests.kernels.cases import BENCHMARKS, CASES, linear, recorded
from tests.oracle import COLUMNS, reference_modules, synthetic_bars

SIZE, LOOKBACK, HORIZON, PATHS, MANY_PATHS = (TOY, 16, 2, 2, 3) if REHEARSAL else ("small", 400, 24, 10, 256)
REPEATS = 1 if REHEARSAL else 20  # A step or a kernel runs this often in one timing, to hide the cost of starting.


class Timed(NamedTuple):
    """One thing to time."""

    name: str
    run: Callable[[], object]
    stream: Callable[[], Any] | None = None  # Enters the stream to time with CUDA events. None takes the host's clock.
    repeats: int = 1  # how often `run` does the thing
    seconds: float = 1.5  # Timing stops after this long, or after `most_runs`.
    most_runs: int = 200


def measure(timed: Timed) -> dict[str, float]:
    """Run `timed` many times, and return its median, 99th percentile and worst time, and the number of runs."""
    least_runs, most_runs = (1, 1) if REHEARSAL else (3, timed.most_runs)
    times, end = [], time.perf_counter() + timed.seconds
    while len(times) < least_runs or (len(times) < most_runs and time.perf_counter() < end):
        if timed.stream and not REHEARSAL:
            before, after = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            with timed.stream():
                before.record()
                timed.run()
                after.record()
            after.synchronize()
            times.append(before.elapsed_time(after) * 1e3)
        else:
            start = time.perf_counter()
            timed.run()  # These all end by reading their result, so the GPU has finished.
            times.append((time.perf_counter() - start) * 1e6)
    median, p99, worst = np.percentile(times, [50, 99, 100]) / timed.repeats
    return {"median_us": median, "p99_us": p99, "max_us": worst, "runs": len(times)}


class GraphedTorch(ReferenceKernels):
    """Backend "torch" with each pass replayed as a CUDA graph, which is the baseline for the Triton kernels."""

    def recorder(self) -> Recorder:
        """See `Memory.recorder`."""
        eager = super().recorder()

        def record(run: Callable[[], None]) -> Replay:
            once = eager(run)
            once()
            if REHEARSAL:
                return once
            once()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                once()
            return graph.replay

        return record


def forecasts(engine: Engine, label: str = "") -> Iterator[Timed]:
    """A whole forecast on `engine`, its part on the device, and one step. Their names start with `label`."""
    stream = getattr(engine.stages.memory, "entered", contextlib.nullcontext)
    history, bars = window(LOOKBACK, HORIZON), synthetic_bars(LOOKBACK)
    options = {"samples": PATHS, "lookback": LOOKBACK, "progress": False}
    yield Timed(f"{label}frame to result", partial(kronos_rt.Runtime(engine).forecast, bars, HORIZON, **options))
    forecast = partial(engine.forecast, [history], uniforms(1, PATHS, HORIZON))
    yield Timed(f"{label}on the device", partial(forecast, Sampling()), stream)

    # A step halfway through a rollout, in a session of the forecast's capacity, so that nothing compiles anew.
    session = Session(engine.stages, Capacity(1, PATHS, LOOKBACK + -LOOKBACK % 64, HORIZON))
    slots, lengths, numbers = np.zeros(1, int), np.array([LOOKBACK]), uniforms(1, PATHS, HORIZON)
    engine._run(session, [history], numbers, PATHS, Sampling(), None)
    rollout.prefill_window(session, slots, lengths, [history.stamps])
    step = partial(session.step, slots, lengths, HORIZON // 2, history.stamps[None, -1:], numbers[:, :, 0])
    for name, sampling in (("step", Sampling()), ("step with top-p", Sampling(0.6, top_p=0.9))):
        yield Timed(
            label + name, partial(repeat, partial(step, sampling.settings())), stream, repeats=REPEATS, seconds=0.5
        )


def repeat(run: Callable[[], Any]) -> Any:
    """Call `run` REPEATS times, and return its last result."""
    for _ in range(REPEATS - 1):
        run()
    return run()


def repeated_case(case: Callable[..., Any], kernels: Any, rng: np.random.Generator) -> Callable[[], Any]:
    """The pass of a kernel `case` on these `kernels`, REPEATS times in a row."""
    return partial(repeat, case(kernels, rng))


def load_triton(precision: str = "float32") -> kronos_rt.Runtime:
    """A runtime on the Triton kernels in this `precision`."""
    return kronos_rt.load(random_checkpoint(SIZE), backend="triton", device=DEVICE, precision=precision)


def triton_job(precision: str) -> Iterator[Timed]:
    """Forecasts on the Triton kernels in this `precision`, also of many paths and of many series."""
    rt = load_triton(precision)
    rt.warmup(lookback=LOOKBACK, horizon=HORIZON, samples=PATHS)
    yield from forecasts(rt.engine)
    for name, series, paths in (("many paths", 1, MANY_PATHS), ("many series", 2 if REHEARSAL else 100, PATHS)):
        job = [window(LOOKBACK, HORIZON)] * series, uniforms(series, paths, HORIZON), Sampling()
        engine = Engine(rt.engine.stages, "triton")  # With an engine of its own, the job keeps its session.
        yield Timed(f"{name} on the device", partial(engine.forecast, *job), rt.engine.stages.memory.entered)


def stream_job() -> Iterator[Timed]:
    """A stream's update, from a new bar to its forecast."""
    count = 2000
    bars = synthetic_bars(LOOKBACK + count + 1)
    live = load_triton().stream(bars[:LOOKBACK], horizon=1, samples=PATHS, lookback=LOOKBACK)
    coming = iter(list(bars[LOOKBACK:][["timestamp", *COLUMNS]].itertuples(index=False)))
    yield Timed("update", lambda: live.update(*next(coming)), seconds=10, most_runs=count)


def reference_job() -> Iterator[Timed]:
    """A forecast by the reference implementation."""
    from model import KronosPredictor

    checkpoint, bars = random_checkpoint(SIZE), synthetic_bars(LOOKBACK + HORIZON)
    predictor = KronosPredictor(*reference_modules(checkpoint), device=DEVICE, max_context=checkpoint.context)
    past, future = bars[:LOOKBACK], bars[LOOKBACK:]
    arguments = past[COLUMNS], past["timestamp"], future["timestamp"], HORIZON
    yield Timed("frame to result", partial(predictor.predict, *arguments, top_p=1, sample_count=PATHS, verbose=False))


def torch_job(compiled: bool) -> Iterator[Timed]:
    """Forecasts on backend "torch", without and with CUDA graphs, and through torch.compile if `compiled`."""
    stages = Forward(random_checkpoint(SIZE), ReferenceKernels(DEVICE))
    if compiled:
        for name in ("encode", "predict", "draw", "decode"):
            backend = "eager" if REHEARSAL else "inductor"
            setattr(stages, name, torch.compile(getattr(stages, name), dynamic=False, backend=backend))
    yield from forecasts(Engine(stages, "torch"))
    graphed = copy.copy(stages)
    graphed.memory = GraphedTorch(DEVICE)
    yield from forecasts(Engine(graphed, "torch"), "graphs: ")


def kernels_job() -> Iterator[Timed]:
    """Each kernel case in a graph, with its weights in L2. The products also try other rules than tiling.py's."""
    many_rows = partial(linear, rows=(16, 1, 512), inputs=512, outputs=1024, norm=True, gated=True)
    cases = {"down": CASES["linear-residual"]} if REHEARSAL else BENCHMARKS | {"swiglu-8192-rows": many_rows}
    ours = TritonKernels(DEVICE)
    deep = {name: getattr(tiling, name)._replace(SPLIT_K=8, num_warps=8) for name in ("FEW", "FEW_NARROW")}
    sets = {
        "torch": (GraphedTorch(DEVICE), {}),
        "triton": (ours, {}),
        "float16": (TritonKernels(DEVICE, half=True), {}),
        "no cuBLAS": (TritonKernels(DEVICE, gpu=ours.gpu._replace(blas_rows=None)), {}),
        "all cuBLAS": (TritonKernels(DEVICE, gpu=ours.gpu._replace(blas_rows=1)), {}),
        "no overlap": (TritonKernels(DEVICE, gpu=ours.gpu._replace(capability=min(ours.gpu.capability, 89))), {}),
        "8 warps": (TritonKernels(DEVICE), deep),
    }
    for name, case in cases.items():
        times = 1 if "steps" in name else REPEATS
        timed_case = case if times == 1 else partial(repeated_case, case)
        for label, (kernels, tiles) in sets.items():
            if label in ("torch", "triton", "float16") or case.func is linear:
                with mock.patch.dict(vars(tiling), tiles):
                    replay = recorded(kernels, timed_case)
                stream = getattr(kernels, "entered", contextlib.nullcontext)
                yield Timed(f"{name}: {label}", replay, stream, repeats=times, seconds=0.1, most_runs=30)


JOBS: dict[str, Callable[[], Iterator[Timed]]] = {
    "triton": partial(triton_job, "float32"),
    "triton-float16": partial(triton_job, "float16"),
    "stream": stream_job,
    "reference": reference_job,
    "torch": partial(torch_job, compiled=False),
    "torch-compiled": partial(torch_job, compiled=True),
    "kernels": kernels_job,
}


def main(name: str, stem: Path) -> int:
    """Prepare and time the job `name`, with its files at `stem`. Returns 1 if preparing failed, and otherwise 0."""
    versions = {"python": platform.python_version(), "torch": torch.__version__, "triton": triton.__version__}
    gpu = "none" if REHEARSAL else torch.cuda.get_device_name()
    results: dict[str, Any] = {"gpu": gpu, **versions, "times": {}}
    ready, failed, started = [], False, time.perf_counter()
    try:
        for timed in JOBS[name]():
            timed.run()
            ready.append(timed)
    except Exception:  # What was prepared before the failure is still timed.
        traceback.print_exc()
        failed = True
    results["preparing_s"] = round(time.perf_counter() - started)
    stem.with_suffix(".ready").touch()
    sys.stdin.read()
    for timed in ready:
        results["times"][timed.name] = measure(timed)
        with atomic(stem.with_suffix(".json")) as file:
            file.write_text(json.dumps(results))
    return failed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], Path(sys.argv[2])))
