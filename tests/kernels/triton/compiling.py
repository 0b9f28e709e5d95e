"""Compile, with no GPU, every kernel that the published shapes launch, and print what each takes as a JSON line.

    python -m tests.kernels.triton.compiling CAPABILITY SIZES PRECISIONS

The engine's own passes are recorded, and each launch goes through Triton's own argument binding, so what is compiled
is what a GPU would be given.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from kronos_kernels.reference.memory import DTYPES
from kronos_kernels.triton import GpuInfo, TritonKernels
from kronos_kernels.triton.memory import BlasProduct
from kronos_rt.engine.core import Engine
from kronos_rt.engine.forward import Forward
from kronos_rt.engine.session import Capacity
from kronos_rt.model.checkpoint import random_checkpoint
from kronos_rt.model.config import SIZES
from tests.kernels.triton.gpus import GPUS


class Collector(TritonKernels):
    """Records as on a GPU, and runs nothing."""

    def __init__(self, gpu, half=False):
        super().__init__("cpu", half, gpu)
        self.budget = self.budget._replace(bytes=2 << 30, buckets=True)
        self.launches = []

    def zeros(self, shape, dtype):
        return torch.empty(shape, dtype=DTYPES[dtype])  # Pages that are never touched cost nothing.

    def read(self, array):
        return torch.zeros_like(array).numpy()  # Nothing has run, and the engine refuses results that aren't finite.

    def recorder(self):
        record = super().recorder()

        def collect(run):
            def run_and_collect():
                run()
                for step in self._recording.steps:
                    self.launches += [step.fused, step.epilogue] if isinstance(step, BlasProduct) else [step]

            record(run_and_collect)
            return lambda: None

        return collect


def one_layer(size):
    """A checkpoint of this size with one layer, which is enough since every layer launches the same kernels."""
    predictor, tokenizer, context = SIZES[size]
    return random_checkpoint(
        (replace(predictor, n_layers=1), replace(tokenizer, n_enc_layers=2, n_dec_layers=2), context)
    )


def pretend(capability):
    """Make Triton compile for a GPU of this capability."""
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: capability, get_current_stream=lambda device: 0
    )
    triton.runtime.driver.set_active(driver)


def compiled(launch):
    return launch.kernel.warmup(*launch.arguments, grid=launch.grid, **launch.constants)


def usage(launch, kernel):
    """What a compiled kernel takes of the GPU, and what test_compile.py looks for in its code."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        report = subprocess.check_output(command, text=True)
    registers, stack, local = (int(re.search(rf"{name}:(\d+)", report)[1]) for name in ("REG", "STACK", "LOCAL"))
    ptx = kernel.asm["ptx"]
    halves = any(getattr(value, "dtype", None) == torch.float16 for value in launch.arguments)
    return {
        "kernel": kernel.name,
        "half": halves,
        "constants": launch.constants,
        "shared_memory": kernel.metadata.shared,
        "registers": registers,
        "spilled": stack + local,
        "scratch": kernel.metadata.global_scratch_size,
        "waits": ptx.count("griddepcontrol.wait"),
        "stores_early": "st.global" in ptx.partition("griddepcontrol.wait")[0],
        "cached_loads": "ld.global.nc" in ptx,
        "vector_loads": bool(re.search(r"ld\.global\S*\.v[24]|cp\.async\.\S+ .*, 0x(10|8)", ptx)),
        "tf32_products": kernel.asm["ttir"].count("inputPrecision = tf32 "),
        "tensor_memory": "tcgen05" in ptx,
    }


def main(capability, sizes, precisions):
    pretend(capability)
    gpu, seen = GpuInfo.of(capability, GPUS[capability].multiprocessors), set()
    for size in sizes:
        checkpoint = one_layer(size)
        for precision in precisions:
            kernels = Collector(gpu, half=precision == "float16")
            engine = Engine(Forward(checkpoint, kernels), "triton")
            engine.warmup(series=3, lookback=checkpoint.context, horizon=40, paths=64)
            for variant in gpu.variants():  # The check at load launches these too.
                with kernels.tiled_for(variant):
                    engine.new_session(Capacity(slots=2, paths=3, history=100, horizon=3))
            for launch in kernels.launches:
                kernel = compiled(launch)
                if kernel.hash not in seen:
                    seen.add(kernel.hash)
                    print(json.dumps({"triton": triton.__version__, **usage(launch, kernel)}), flush=True)


if __name__ == "__main__":
    with np.errstate(all="ignore"):
        main(int(sys.argv[1]), sys.argv[2].split(","), sys.argv[3].split(","))
