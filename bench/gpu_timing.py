"""How the jobs of gpu_check.py time things."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from tests.gpu.device import REHEARSAL
from tests.kernels.cases import recorded

REPEATS = 1 if REHEARSAL else 20  # A step or a kernel runs this often in one timing, to hide the cost of starting.
Case = Callable[..., Callable[[], Any]]  # as in tests/kernels/cases.py


class Timed(NamedTuple):
    """One thing to time."""

    name: str
    run: Callable[[], Any]
    stream: Callable[[], Any] | None = None  # Enters the stream to time with CUDA events. None takes the host's clock.
    repeats: int = 1  # how often `run` does the thing
    seconds: float = 1.5  # Timing stops after this long, or after `most_runs`.
    most_runs: int = 200


class Skipped(NamedTuple):
    """Something that can't be timed, which is no failure of the job."""

    name: str
    reason: str


def measure(timed: Timed) -> dict[str, float]:
    """Run `timed` many times, and return its median, 99th percentile and worst time, and the number of runs."""
    most_runs = 1 if REHEARSAL else timed.most_runs
    times, end = [], time.perf_counter() + timed.seconds
    while len(times) < most_runs and (len(times) < 3 or time.perf_counter() < end):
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


def _repeated(case: Case, repeats: int, kernels: Any, rng: np.random.Generator) -> Callable[[], Any]:
    run = case(kernels, rng)

    def run_often() -> Any:
        for _ in range(repeats - 1):
            run()
        return run()

    return run_often


def timed_case(name: str, kernels: Any, case: Case, repeats: int = REPEATS) -> Timed:
    """Record a `case` on these `kernels`, so many `repeats` in one graph. Its `run` returns the case's results."""
    replay = recorded(kernels, partial(_repeated, case, repeats))
    return Timed(name, replay, kernels.entered, repeats, seconds=0.1, most_runs=30)
