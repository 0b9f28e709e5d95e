"""Results that another platform must reproduce. `python -m tests.platforms.expected FILE` computes them on the host."""

import os
import pickle
import sys
from functools import cache
from pathlib import Path

import kronos_rt
from kronos_rt.io.samples import sample_bars
from tests.kernels.cases import CASES, evaluate


def demo_paths():
    """The demo model's paths from a forecast and from a stream's update.

    There are few draws, because on another CPU rounding now and then tips one, and that path then goes its own way.
    """
    runtime, bars = kronos_rt.load("demo", backend="cpu", threads=2), sample_bars()
    options = {"horizon": 2, "lookback": 48, "samples": 2, "seed": 7}
    live = runtime.stream(bars[:-1], **options)
    return {"forecast": runtime.forecast(bars, **options).paths, "stream": live.update_many(bars[-1:]).paths}


@cache
def host_results():
    """What this module wrote to the file that KRONOS_RT_HOST_RESULTS names."""
    return pickle.loads(Path(os.environ["KRONOS_RT_HOST_RESULTS"]).read_bytes())


if __name__ == "__main__":
    from kronos_kernels.reference import ReferenceKernels  # this needs torch, which the other platform may lack

    kernels = {name: evaluate(ReferenceKernels(), case) for name, case in CASES.items()}
    Path(sys.argv[1]).write_bytes(pickle.dumps({"kernels": kernels, "paths": demo_paths()}))
