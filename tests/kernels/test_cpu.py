"""The CPU kernel set, against the reference set."""

import os
import pickle
import platform
import re
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

from kronos_kernels.cpu import CpuKernels
from kronos_kernels.cpu.linear import LinearCall
from kronos_kernels.reference import ReferenceKernels
from tests.kernels.cases import (
    CACHE_TOLERANCE,
    CASES,
    INTEGER_TOLERANCES,
    assert_matches,
    evaluate,
    ints,
    matrix,
    normal,
)


@pytest.fixture(scope="module")
def kernels():
    return CpuKernels(3)


@pytest.mark.parametrize("name", CASES)
def test_equals_the_reference_set(kernels, name):
    assert_matches(evaluate(kernels, CASES[name]), evaluate(ReferenceKernels(), CASES[name]))


@pytest.mark.parametrize("name", CASES)
def test_threads_change_no_bit(kernels, name):
    assert_matches(evaluate(kernels, CASES[name]), evaluate(CpuKernels(1), CASES[name]), tolerance=0)


ALL_CASES = """
import pickle, sys
from numba.core.codegen import JITCPUCodegen
from tests.kernels.cases import CASES, evaluate

# The kernels take their vector width from the real features plus those in argv, but compile for the real target.
real = JITCPUCodegen.magic_tuple
JITCPUCodegen.magic_tuple = lambda self: (*real(self)[:2], real(self)[2] + sys.argv[1])
from kronos_kernels.cpu import CpuKernels, vector
results = {name: evaluate(CpuKernels(2), case) for name, case in CASES.items()}
rounded = {
    (precision, name): evaluate(CpuKernels(2, precision), CASES[name])
    for precision, name in [("int16", "linear-swiglu"), ("int16", "attention-52"), ("int8", "linear-swiglu")]
}
pickle.dump((vector.LANES, results, rounded), sys.stdout.buffer)
"""

TARGETS = {
    4: ({"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": "+sse2"}, ""),
    8: ({"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c"}, ""),
    16: ({}, ",+avx512f"),  # LLVM splits the vectors where the CPU has no such registers.
}


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="the targets are x86")
@pytest.mark.parametrize("lanes", TARGETS)
def test_other_vector_widths(lanes):
    from kronos_kernels.cpu.vector import LANES

    if lanes == LANES or (lanes == 8 and LANES == 4):
        pytest.skip("this CPU's own width, or one that it can't run")
    variables, features = TARGETS[lanes]
    command = [sys.executable, "-c", ALL_CASES, features]
    width, results, rounded = pickle.loads(subprocess.check_output(command, env=os.environ | variables))
    assert width == lanes
    for name, case in CASES.items():
        assert_matches(results[name], evaluate(ReferenceKernels(), case))
    # These CPUs can't multiply bytes, or keep other caches, so each rounds in its own way.
    for (precision, name), result in rounded.items():
        tolerance = CACHE_TOLERANCE if name == "attention-52" else INTEGER_TOLERANCES[precision]
        assert_matches(result, evaluate(ReferenceKernels(), CASES[name]), tolerance)


def test_compiled_code_is_cached_on_disk(kernels):
    script = "from kronos_kernels.cpu.runner import entry_point; print(sum(entry_point().stats.cache_hits.values()))"
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert (run.stdout, run.stderr) == ("1\n", "")


def test_the_products_loops_stay_rolled():
    from numba import boolean, float32, int64

    from kronos_kernels.cpu.numba_internals import Pointer, jit
    from kronos_kernels.cpu.product import TILE, multiply

    floats, fresh = Pointer(float32), jit(multiply.py_func)
    fresh.compile((floats, int64, int64, floats, int64, floats, int64, boolean, floats))
    (code,) = fresh.inspect_llvm().values()
    assert len(re.findall(r"call .*@llvm\.fmuladd", code)) == sum(2 * rows for rows in range(1, TILE + 1))


ASSEMBLY = """
import sys
from llvmlite import binding
from numba.core.codegen import JITCPUCodegen

# The product is written for the target in argv. Only LLVM sees the result, so this CPU need not be able to run it.
triple, cpu, features = sys.argv[1:]
JITCPUCodegen.magic_tuple = lambda self: (triple, cpu, features)
from llvmlite import ir
from kronos_kernels.cpu import product

count, bytes_ = ir.IntType(64), ir.IntType(8).as_pointer()
kinds = [bytes_, count, bytes_, count, ir.FloatType().as_pointer(), count, ir.IntType(1), bytes_, count]
function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), kinds), "tile")
builder = ir.IRBuilder(function.append_basic_block())
product._emit_tile(builder, 3, product._TileOperands(*function.args))
builder.ret_void()
binding.initialize_all_targets()
binding.initialize_all_asmprinters()
machine = binding.Target.from_triple(triple).create_target_machine(cpu=cpu, features=features)
print(product.MULTIPLIES_BYTES, machine.emit_assembly(binding.parse_assembly(str(function.module))))
"""


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="another LLVM may lack these targets")
@pytest.mark.parametrize(
    ("machine", "cpu", "features", "instruction"),
    [
        ("x86_64", "alderlake", "+avx,+avx2,+avxvnni", "vpdpbusd"),
        ("x86_64", "cascadelake", "+avx512f,+avx512vnni", "vpdpbusd"),
        ("aarch64", "neoverse-n1", "+neon,+dotprod", "sdot"),
    ],
)
def test_bytes_are_multiplied_by_one_instruction(machine, cpu, features, instruction):
    command = [sys.executable, "-c", ASSEMBLY, f"{machine}-unknown-linux-gnu", cpu, features]
    code = subprocess.check_output(command, text=True)
    assert code.startswith("True") and code.count(instruction) == 3 * 2


def test_copies_of_one_path_are_multiplied_once_and_give_the_same_bits(kernels):
    def case(k, rng):
        hidden, weights = normal(rng, 3, 1, 2, 40), matrix(k, rng, 70, 40)
        one, copies = k.constant(hidden), k.constant(hidden.repeat(5, axis=1))
        slots, first = ints(k, [2, 0]), ints(k, [1, 0])
        return lambda: [k.linear(k.take(buffer, slots, first, 5, 1), weights, norm=True) for buffer in (one, copies)]

    with mock.patch.object(kernels, "_record", wraps=kernels._record) as record:
        shared, separate = evaluate(kernels, case)
    np.testing.assert_array_equal(shared, separate, strict=True)
    assert [call.args[0].rows for call in record.call_args_list if isinstance(call.args[0], LinearCall)] == [2, 10]


def test_a_paths_cache_is_not_padded_to_a_panel(kernels):
    assert kernels.cache(1, 1, 1, 10, 64, is_suffix=True).entries.size == 12 * 2 * 64


def test_large_activations_saturate(kernels):
    def case(k, rng):
        x = k.constant(np.array([-1e4, -100, -1, 0, 1, 100, 1e4], np.float32).reshape(1, 7, 1, 1))
        weights = k.matrix(np.ones((2, 1), np.float32), gated=True)
        return lambda: [k.linear(x, weights)]

    assert_matches(evaluate(kernels, case), evaluate(ReferenceKernels(), case))
