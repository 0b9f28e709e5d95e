"""The shared table of cases on a real GPU. Under TRITON_INTERPRET=1 a few are rehearsed on the CPU."""

import pytest

from kronos_kernels.reference import ReferenceKernels
from tests.gpu.device import DEVICE, REHEARSAL, needs_triton
from tests.kernels.cases import BENCHMARKS, CASES, assert_matches, evaluate, recorded
from tests.kernels.triton.cases import HUGE_ACTIVATIONS, STEPS

pytestmark = needs_triton
ALL = {name: CASES[name] for name in ("linear-norm", "attention-one-bar")} if REHEARSAL else CASES | BENCHMARKS | STEPS


def kernels_of(half=False):
    from kronos_kernels.triton import TritonKernels

    return TritonKernels(DEVICE, half)


@pytest.mark.parametrize("name", ALL)
def test_equals_the_reference_set_on_the_cpu(name):
    kernels, expected = kernels_of(), evaluate(ReferenceKernels(), ALL[name])
    for variant in kernels.gpu.variants():
        with kernels.tiled_for(variant):
            assert_matches(evaluate(kernels, ALL[name]), expected, 5e-5)


@pytest.mark.parametrize("name", ["linear-norm"] if REHEARSAL else BENCHMARKS | HUGE_ACTIVATIONS)
def test_in_float16(name):
    case = (ALL | HUGE_ACTIVATIONS)[name]
    assert_matches(evaluate(kernels_of(half=True), case), evaluate(ReferenceKernels(), case), 1e-2)


@pytest.mark.parametrize("name", ["attention-one-bar"] if REHEARSAL else ["attention-24-steps", "fine-24-steps"])
def test_every_replay_gives_the_same_bits(name):
    """A result that changes shows a race, either between the splits of an attention or between kernels that overlap."""
    kernels = kernels_of()
    replay = recorded(kernels, ALL[name])
    first = [kernels.read(result) for result in replay()]
    for _ in range(1 if REHEARSAL else 200):
        assert_matches([kernels.read(result) for result in replay()], first, tolerance=0)
