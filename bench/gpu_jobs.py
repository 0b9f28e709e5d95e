"""The timed jobs of gpu_check.py: `gpu_jobs.py NAME STEM` prepares, makes STEM.ready, and times once its input ends.

All use random weights of Kronos-small's shape, lookback 400, horizon 24 and 10 paths, in float32 unless named.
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
REPEATS = 1 if REHEARSAL else 20  # of a step or a kernel in one timing, so that starting it doesn't count


class Timed(NamedTuple):
    name: str
    run: Callable[[], object]
    stream: Callable[[], Any] | None = None  # what to time on with CUDA events; None for the host's clock
    each: int = 1
    seconds: float = 1.5
    most: int = 200


def measure(timed: Timed) -> dict[str, float]:
    times, end = [], time.perf_counter() + timed.seconds
    while len(times) < (1 if REHEARSAL else 3) or (
        len(times) < timed.most and time.perf_counter() < end and not REHEARSAL
    ):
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
            timed.run()  # each of these ends by reading its result
            times.append((time.perf_counter() - start) * 1e6)
    median, p99, most = np.percentile(times, [50, 99, 100]) / timed.each
    return {"median_us": median, "p99_us": p99, "max_us": most, "runs": len(times)}


class GraphedTorch(ReferenceKernels):
    """Backend "torch" with each pass replayed as a CUDA graph: the rival."""

    def recorder(self) -> Recorder:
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
    stream = getattr(engine.stages.memory, "entered", contextlib.nullcontext)
    history, bars = window(LOOKBACK, HORIZON), synthetic_bars(LOOKBACK)
    options = {"samples": PATHS, "lookback": LOOKBACK, "progress": False}
    yield Timed(f"{label}frame to result", partial(kronos_rt.Runtime(engine).forecast, bars, HORIZON, **options))
    forecast = partial(engine.forecast, [history], uniforms(1, PATHS, HORIZON))
    yield Timed(f"{label}on the device", partial(forecast, Sampling()), stream)

    # A step halfway through a rollout, in the room that the forecast had, so that nothing compiles anew.
    session = Session(engine.stages, Capacity(1, PATHS, LOOKBACK + -LOOKBACK % 64, HORIZON))
    slots, lengths, numbers = np.zeros(1, int), np.array([LOOKBACK]), uniforms(1, PATHS, HORIZON)
    engine._run(session, [history], numbers, PATHS, Sampling(), None)
    rollout.prefill_window(session, slots, lengths, [history.stamps])
    step = partial(session.step, slots, lengths, HORIZON // 2, history.stamps[None, -1:], numbers[:, :, 0])
    for name, sampling in (("step", Sampling()), ("step with top-p", Sampling(0.6, top_p=0.9))):
        yield Timed(label + name, partial(repeat, partial(step, sampling.settings())), stream, REPEATS, 0.5)


def repeat(run: Callable[[], Any]) -> Any:
    for _ in range(REPEATS - 1):
        run()
    return run()


def load_triton(precision: str = "float32") -> kronos_rt.Runtime:
    return kronos_rt.load(random_checkpoint(SIZE), backend="triton", device=DEVICE, precision=precision)


def triton_job(precision: str) -> Iterator[Timed]:
    rt = load_triton(precision)
    rt.warmup(lookback=LOOKBACK, horizon=HORIZON, samples=PATHS)
    yield from forecasts(rt.engine)
    for name, series, paths in (("many paths", 1, MANY_PATHS), ("many series", 2 if REHEARSAL else 100, PATHS)):
        job = [window(LOOKBACK, HORIZON)] * series, uniforms(series, paths, HORIZON), Sampling()
        engine = Engine(rt.engine.stages, "triton")  # its own, so that it keeps its session
        yield Timed(f"{name} on the device", partial(engine.forecast, *job), rt.engine.stages.memory.entered)


def stream_job() -> Iterator[Timed]:
    count = 2000
    bars = synthetic_bars(LOOKBACK + count + 1)
    live = load_triton().stream(bars[:LOOKBACK], horizon=1, samples=PATHS, lookback=LOOKBACK)
    coming = iter(list(bars[LOOKBACK:][["timestamp", *COLUMNS]].itertuples(index=False)))
    yield Timed("update", lambda: live.update(*next(coming)), seconds=10, most=count)


def reference_job() -> Iterator[Timed]:
    from model import KronosPredictor

    checkpoint, bars = random_checkpoint(SIZE), synthetic_bars(LOOKBACK + HORIZON)
    predictor = KronosPredictor(*reference_modules(checkpoint), device=DEVICE, max_context=checkpoint.context)
    past, future = bars[:LOOKBACK], bars[LOOKBACK:]
    arguments = past[COLUMNS], past["timestamp"], future["timestamp"], HORIZON
    yield Timed("frame to result", partial(predictor.predict, *arguments, top_p=1, sample_count=PATHS, verbose=False))


def torch_job(compiled: bool) -> Iterator[Timed]:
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
    """Each case in a graph, with its weights in L2. The last columns try other rules than tiling.py's."""
    many_rows = partial(linear, rows=(16, 1, 512), inputs=512, outputs=1024, norm=True, gated=True)
    cases = {"down": CASES["linear-residual"]} if REHEARSAL else BENCHMARKS | {"swiglu-8192-rows": many_rows}
    ours = TritonKernels(DEVICE)
    deep = {name: getattr(tiling, name)._replace(PARTS=8, num_warps=8) for name in ("FEW", "FEW_NARROW")}
    sets = {
        "torch": (GraphedTorch(DEVICE), {}),
        "triton": (ours, {}),
        "float16": (TritonKernels(DEVICE, half=True), {}),
        "no cuBLAS": (TritonKernels(DEVICE, card=ours.card._replace(blas_rows=None)), {}),
        "all cuBLAS": (TritonKernels(DEVICE, card=ours.card._replace(blas_rows=1)), {}),
        "no overlap": (TritonKernels(DEVICE, card=ours.card._replace(capability=min(ours.card.capability, 89))), {}),
        "8 warps": (TritonKernels(DEVICE), deep),
    }
    for name, case in cases.items():
        times = 1 if "steps" in name else REPEATS
        for label, (kernels, tiles) in sets.items():
            if label in ("torch", "triton", "float16") or case.func is linear:
                with mock.patch.dict(vars(tiling), tiles):
                    replay = recorded(
                        kernels, case if times == 1 else lambda k, rng, c=case: partial(repeat, c(k, rng))
                    )
                stream = getattr(kernels, "entered", contextlib.nullcontext)
                yield Timed(f"{name}: {label}", replay, stream, times, 0.1, 30)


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
    versions = {"python": platform.python_version(), "torch": torch.__version__, "triton": triton.__version__}
    card = "none" if REHEARSAL else torch.cuda.get_device_name()
    results: dict[str, Any] = {"card": card, **versions, "times": {}}
    ready, failed, started = [], False, time.perf_counter()
    try:
        for timed in JOBS[name]():
            timed.run()
            ready.append(timed)
    except Exception:  # what was prepared before it is still timed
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
