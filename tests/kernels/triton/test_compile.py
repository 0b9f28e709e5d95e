"""Every kernel that the published shapes launch compiles for each GPU, and fits it."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.kernels.triton.gpus import GPUS

pytest.importorskip("triton")

PRODUCTS = {"linear", "project_heads", "attend", "embed_and_project", "project_and_score", "linear_pair"}
KERNELS = PRODUCTS | {"binarise", "unbinarise", "embed", "norm", "move", "sample"}


def compile_all(capability, sizes, precisions, folder=None):
    variables = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, variables.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "tests.kernels.triton.compiling", str(capability), sizes, precisions]
    run = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return [json.loads(line) for line in run.stdout.splitlines()]


def faults(kernel, capability):
    checks = {
        "too much shared memory": kernel["shared_memory"] > GPUS[capability].shared_memory,
        "spills": kernel["spilled"] > 0,
        "allocates at launch": kernel["scratch"] > 0,
        "multiplies in plain TF32": not kernel["half"] and kernel["tf32_products"] % 3 != 0,
        "sums in tensor memory, which Triton can get wrong": kernel["tensor_memory"],
        "loads no vectors": kernel["kernel"] in PRODUCTS and not kernel["vector_loads"],
        "does not wait exactly once for the kernel before it": kernel["waits"] != (capability >= 90),
        "stores before that wait": capability >= 90 and kernel["stores_early"],
        "loads through a cache that may be stale": kernel["cached_loads"],
    }
    return [f"sm {capability}: {kernel['kernel']} {kernel['constants']} {text}" for text, bad in checks.items() if bad]


def assert_sound(kernels, capability):
    assert {kernel["kernel"] for kernel in kernels} == KERNELS
    assert [fault for kernel in kernels for fault in faults(kernel, capability)] == []


def test_kronos_small_for_an_h100():
    kernels = compile_all(90, "small", "float32")
    assert_sound(kernels, 90)
    assert len(kernels) <= 34, "each costs a second at the first load"
    assert all(kernel["tf32_products"] for kernel in kernels if kernel["kernel"] in PRODUCTS)


@pytest.mark.exhaustive
@pytest.mark.parametrize("version", ["installed", "3.6"])
def test_every_shape_for_every_gpu(version):
    folder = os.environ.get("KRONOS_RT_OLD_TRITON") if version == "3.6" else None
    if version == "3.6" and not folder:
        pytest.skip("KRONOS_RT_OLD_TRITON is not set")
    with ThreadPoolExecutor(min(os.cpu_count(), len(GPUS))) as pool:
        found = list(
            pool.map(lambda target: compile_all(target, "mini,small,base,large", "float32,float16", folder), GPUS)
        )
    for capability, kernels in zip(GPUS, found, strict=True):
        assert_sound(kernels, capability)
        assert {kernel["constants"].get("SIZE") for kernel in kernels} == {None, 52, 64, 128, 208, 416}
        assert version == "installed" or kernels[0]["triton"].startswith(version)
