"""The jobs of gpu_check.py that time single kernels, and that try other choices than those of tiling.py.

Each thing that they time is named "case: choice". The shapes are Kronos-small's, and the weights lie in L2.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

from gpu_timing import REPEATS, Case, Skipped, Timed, timed_case

from kronos_kernels.reference import ReferenceKernels
from kronos_kernels.triton import TritonKernels, tiling
from tests.gpu.device import DEVICE, REHEARSAL
from tests.kernels.cases import BENCHMARKS, CASES, assert_matches, attention, linear
from tests.kernels.triton.cases import STEPS, step

BLAS_ROWS = (70, 140) if REHEARSAL else (128, 256, 512, 1024, 2048, 4096, 8192, 16_384)


def swiglu(rows: int) -> Case:
    """The case of a block's widest product, for so many `rows`."""
    width = 40 if REHEARSAL else 512
    return partial(linear, rows=(1, 1, rows), inputs=width, outputs=2 * width, norm=True, gated=True)


class Trial(NamedTuple):
    """Candidates for the tile of one kernel."""

    case: Case
    rule: str  # the function of tiling.py that chooses the tile
    changes: list[dict[str, int]]  # Each candidate is that function's choice with some fields changed.
    repeats: int = REPEATS


_EIGHT_WARPS = {"SPLIT_K": 8, "num_warps": 8, "DEPTH": 64}
_FEW_ROWS = [_EIGHT_WARPS, {"DEPTH": 64}, {"COLUMNS": 32, "DEPTH": 64}]
_MEDIUM = [{"DEPTH": 64}, {"COLUMNS": 64}, {"ROWS": 32, "DEPTH": 64}]
_STEP = [{"KEYS": 32}, {"KEYS": 128, "num_warps": 8}, {"SPLITS": 8}, {"num_stages": 1}]
_TOKENS = [{"ROWS": 32}, {"num_warps": 2}]
_PREFILLS = partial(attention, heads=8, size=64, lengths=[400] * 8, paths=1, counts=[])
_FUSED = partial(step, series=1, paths=10, heads=8, size=64, vocabulary=1024)

TRIALS = {
    "qkv-10-rows": Trial(BENCHMARKS["qkv-10-rows"], "product_tile", [*_FEW_ROWS, {"COLUMNS": 8}]),
    "swiglu-10-rows": Trial(BENCHMARKS["swiglu-10-rows"], "product_tile", _FEW_ROWS),
    "down-10-rows": Trial(BENCHMARKS["down-10-rows"], "product_tile", [*_FEW_ROWS, _EIGHT_WARPS | {"DEPTH": 128}]),
    "swiglu-400-rows": Trial(BENCHMARKS["swiglu-400-rows"], "product_tile", _MEDIUM),
    "down-400-rows": Trial(BENCHMARKS["down-400-rows"], "product_tile", _MEDIUM),
    "swiglu-8192-rows": Trial(swiglu(8192), "product_tile", [{"ROWS": 64, "num_warps": 4}, {"COLUMNS": 128}]),
    "fused": Trial(_FUSED, "fused_tile", _FEW_ROWS),
    "attention-24-steps": Trial(BENCHMARKS["attention-24-steps"], "attention_tile", _STEP, repeats=1),
    "fine-24-steps": Trial(BENCHMARKS["fine-24-steps"], "attention_tile", [{"KEYS": 64}, {"SPLITS": 8}], repeats=1),
    "attention-8-prefills": Trial(_PREFILLS, "attention_tile", [{"KEYS": 64}, {"num_stages": 3}, {"num_warps": 8}]),
    **{name: Trial(BENCHMARKS[name], "token_tile", _TOKENS) for name in ("binarise", "unbinarise", "embed")},
    **{
        name: Trial(BENCHMARKS[name], "sample_tile", [{"num_warps": 1}, {"num_warps": 2}, {"num_warps": 8}])
        for name in ("sample", "sample-top-p")
    },
}
# Smaller cases, which between them take every rule.
REHEARSED_TRIALS = {
    "down": Trial(CASES["linear-residual"], "product_tile", _FEW_ROWS[:1]),
    "fused": Trial(STEPS["step"], "fused_tile", _FEW_ROWS[2:]),
    "attention": Trial(CASES["attention-one-bar"], "attention_tile", _STEP[:1]),
    "embed": Trial(CASES["embed"], "token_tile", _TOKENS[:1]),
    "sample": Trial(CASES["sample-top-p-tiny"], "sample_tile", [{"num_warps": 2}]),
}


def kernels_job() -> Iterator[Timed]:
    """Each kernel case in plain PyTorch and in Triton: in both precisions, and without the overlap of launches."""
    ours = TritonKernels(DEVICE)
    sets = {
        "torch": ReferenceKernels(DEVICE, graphs=True),
        "triton": ours,
        "float16": TritonKernels(DEVICE, half=True),
        "no overlap": TritonKernels(DEVICE, gpu=ours.gpu._replace(capability=min(ours.gpu.capability, 89))),
    }
    for name, case in ({"down": CASES["linear-residual"]} if REHEARSAL else BENCHMARKS).items():
        for label, kernels in sets.items():
            if label != "no overlap" or case.func is linear:
                yield timed_case(f"{name}: {label}", kernels, case, 1 if "steps" in name else REPEATS)


def tiles_job() -> Iterator[Timed | Skipped]:
    """Each trial with the default tile and with its candidates. One that fails or gives other results is skipped."""
    kernels = TritonKernels(DEVICE, gpu=TritonKernels(DEVICE).gpu._replace(blas_rows=None))
    for case_name, trial in (REHEARSED_TRIALS if REHEARSAL else TRIALS).items():
        default = timed_case(f"{case_name}: default", kernels, trial.case, trial.repeats)
        expected = [kernels.read(result) for result in default.run()]
        yield default
        for change in trial.changes:
            name = f"{case_name}: " + " ".join(f"{field}={value}" for field, value in change.items())
            try:
                with mock.patch.object(tiling, trial.rule, partial(_changed, getattr(tiling, trial.rule), change)):
                    candidate = timed_case(name, kernels, trial.case, trial.repeats)
                assert_matches([kernels.read(result) for result in candidate.run()], expected, 5e-5)
            except Exception as error:  # The errors of compilers and of CUDA have no common base class.
                yield Skipped(name, f"{type(error).__name__}: {' '.join(str(error).split())[:300]}")
            else:
                yield candidate


def _changed(rule: Any, change: dict[str, int], *arguments: Any, **named: Any) -> Any:
    return rule(*arguments, **named)._replace(**change)


def cublas_job() -> Iterator[Timed]:
    """One product at each number of rows, by our kernel and by cuBLAS."""
    gpu = TritonKernels(DEVICE).gpu
    for label, blas_rows in (("triton", None), ("cuBLAS", 1)):
        kernels = TritonKernels(DEVICE, gpu=gpu._replace(blas_rows=blas_rows))
        for rows in BLAS_ROWS:
            yield timed_case(f"{rows}: {label}", kernels, swiglu(rows))
