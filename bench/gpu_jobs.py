"""The timed jobs of gpu_check.py.

`gpu_jobs.py NAME STEM` prepares the job and makes the file STEM.ready. Once its standard input ends, it times the job
and writes STEM.json.

All jobs use random weights of Kronos-small's shape, lookback 400, horizon 24 and 10 paths, in float32 unless named.
"""

import importlib.util
import json
import platform
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import triton
from gpu_timing import REPEATS, Skipped, Timed, measure
from gpu_tuning import cublas_job, kernels_job, tiles_job

import kronos_rt
from kronos_kernels.reference import ReferenceKernels
from kronos_rt.backends.opening import default_threads
from kronos_rt.engine import rollout
from kronos_rt.engine.core import Engine
from kronos_rt.engine.forward import Forward
from kronos_rt.engine.job import Sampling
from kronos_rt.engine.session import Capacity, Session
from kronos_rt.io.files import atomic
from kronos_rt.io.readers.reading import to_series
from kronos_rt.model.checkpoint import random_checkpoint
from kronos_rt.training.recipe import Recipe
from kronos_rt.training.run import train
from tests.engine.windows import uniforms, window
from tests.gpu.device import DEVICE, REHEARSAL, TOY
from tests.oracle import COLUMNS, reference_modules, synthetic_bars

SIZE, LOOKBACK, HORIZON, PATHS, MANY_PATHS = (TOY, 16, 2, 2, 3) if REHEARSAL else ("small", 400, 24, 10, 256)
THREADS = (1, 2, 4, 8, 16)


def forecasts(engine: Engine, label: str = "") -> Iterator[Timed]:
    """A whole forecast on `engine`, its part on the device, and one step. Their names start with `label`."""
    stream = engine.stages.memory.entered
    history, bars, numbers = window(LOOKBACK, HORIZON), synthetic_bars(LOOKBACK), uniforms(1, PATHS, HORIZON)
    options = {"samples": PATHS, "lookback": LOOKBACK, "progress": False}
    yield Timed(f"{label}frame to result", partial(kronos_rt.Runtime(engine).forecast, bars, HORIZON, **options))
    yield Timed(f"{label}on the device", partial(engine.forecast, [history], numbers, Sampling()), stream)

    # A step halfway through a rollout, in a session of the forecast's capacity, so that nothing compiles anew.
    session = Session(engine.stages, Capacity(1, PATHS, LOOKBACK + -LOOKBACK % 64, HORIZON))
    queue = session.queue()
    rollout.queue_histories(session, queue, [history], HORIZON)
    rollout.queue_paths(queue, [0], [LOOKBACK], history.stamps[None, LOOKBACK:], numbers, Sampling().settings())
    session.run(queue)
    for name, sampling in (("step", Sampling()), ("step with top-p", Sampling(0.6, top_p=0.9))):
        queue = session.queue()
        for _ in range(REPEATS):
            queue.step([0], [LOOKBACK], HORIZON // 2, history.stamps[None, -1:], numbers[:, :, 0], sampling.settings())
        yield Timed(label + name, partial(session.run, queue), stream, repeats=REPEATS, seconds=0.5)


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


def updates(name: str, rt: kronos_rt.Runtime, seconds: float) -> Timed:
    """A stream's update on `rt`, from a new bar to its forecast, to be timed under this `name` for some `seconds`."""
    count = 2000
    bars = synthetic_bars(LOOKBACK + count + 1)
    live = rt.stream(bars[:LOOKBACK], horizon=1, samples=PATHS, lookback=LOOKBACK)
    coming = iter(list(bars[LOOKBACK:][["timestamp", *COLUMNS]].itertuples(index=False)))
    return Timed(name, lambda: live.update(*next(coming)), seconds=seconds, most_runs=count)


def stream_job() -> Iterator[Timed]:
    """A stream's update on the Triton kernels."""
    yield updates("update", load_triton(), seconds=10)


def reference_job() -> Iterator[Timed | Skipped]:
    """A forecast by the reference implementation, if it can be imported."""
    if not all(map(importlib.util.find_spec, ["model", "einops"])):
        yield Skipped("frame to result", "the reference or einops is not installed")
        return
    from model import KronosPredictor

    checkpoint, bars = random_checkpoint(SIZE), synthetic_bars(LOOKBACK + HORIZON)
    predictor = KronosPredictor(*reference_modules(checkpoint), device=DEVICE, max_context=checkpoint.context)
    past, future = bars[:LOOKBACK], bars[LOOKBACK:]
    arguments = past[COLUMNS], past["timestamp"], future["timestamp"], HORIZON
    yield Timed("frame to result", partial(predictor.predict, *arguments, top_p=1, sample_count=PATHS, verbose=False))


def torch_job(compiled: bool) -> Iterator[Timed]:
    """Forecasts on backend "torch": with graphs and torch.compile if `compiled`, else with and without graphs."""
    for graphs in [True] if compiled else [False, True]:
        stages = Forward(random_checkpoint(SIZE), ReferenceKernels(DEVICE, graphs=graphs))
        if compiled:
            for name in ("encode", "predict", "draw", "decode"):
                backend = "eager" if REHEARSAL else "inductor"
                setattr(stages, name, torch.compile(getattr(stages, name), dynamic=False, backend=backend))
        yield from forecasts(Engine(stages, "torch"), "graphs: " if graphs else "")


def training_job() -> Iterator[Timed]:
    """A short training of a new tokenizer and predictor, in which both must learn and the model must then forecast."""
    size, context, steps = ("demo", 32, 8) if REHEARSAL else ("small", 512, 40)
    recipe = Recipe(size, context=context, steps=steps, tokenizer_steps=steps, code_steps=0, batch_tokens=8 * context)
    bars = synthetic_bars(40 * context)

    def run() -> None:
        with tempfile.TemporaryDirectory() as folder:
            record = train(to_series(bars), folder, recipe, device=DEVICE)
            assert all(stage["best_step"] > 0 for stage in record["stages"].values()), f"it did not learn: {record}"
            trained = kronos_rt.load(folder, backend="torch", device=DEVICE)
            assert np.isfinite(trained.forecast(bars, 2, samples=2, progress=False).paths).all()

    yield Timed(f"{steps} steps of each stage, saving and a forecast", run, most_runs=1)


def threads_job() -> Iterator[Timed | Skipped]:
    """A forecast and a stream's update on backend "cpu", on each number of threads that the machine has cores for."""
    checkpoint = random_checkpoint(SIZE)
    job = [window(LOOKBACK, HORIZON)], uniforms(1, PATHS, HORIZON), Sampling()
    for threads in THREADS:
        if threads > default_threads():
            yield Skipped(f"{threads} threads", f"only {default_threads()} cores may be used")
            continue
        rt = kronos_rt.load(checkpoint, backend="cpu", threads=threads)
        yield Timed(f"forecast: {threads}", partial(rt.engine.forecast, *job), seconds=1)
        yield updates(f"update: {threads}", rt, seconds=0.5)


JOBS: dict[str, Callable[[], Iterator[Timed | Skipped]]] = {
    "triton": partial(triton_job, "float32"),
    "triton-float16": partial(triton_job, "float16"),
    "stream": stream_job,
    "reference": reference_job,
    "torch": partial(torch_job, compiled=False),
    "torch-compiled": partial(torch_job, compiled=True),
    "kernels": kernels_job,
    "tiles": tiles_job,
    "cublas": cublas_job,
    "training": training_job,
    "cpu-threads": threads_job,
}


def main(name: str, stem: Path) -> int:
    """Prepare and time the job `name`, with its files at `stem`. Returns 1 if preparing failed, and otherwise 0."""
    versions = {"python": platform.python_version(), "torch": torch.__version__, "triton": triton.__version__}
    gpu = "none" if REHEARSAL else torch.cuda.get_device_name()
    results: dict[str, Any] = {"gpu": gpu, **versions, "times": {}, "skipped": {}}
    ready, failed, started = [], False, time.perf_counter()
    try:
        for timed in JOBS[name]():
            if isinstance(timed, Skipped):
                results["skipped"][timed.name] = timed.reason
            else:
                timed.run()
                ready.append(timed)
    except Exception:  # What was prepared before the failure is still timed.
        traceback.print_exc()
        failed = True
    results["preparing_s"] = round(time.perf_counter() - started)

    def save() -> None:
        with atomic(stem.with_suffix(".json")) as file:
            file.write_text(json.dumps(results))

    save()
    stem.with_suffix(".ready").touch()
    sys.stdin.read()
    for timed in ready:
        results["times"][timed.name] = measure(timed)
        save()
    return failed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], Path(sys.argv[2])))
