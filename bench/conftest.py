"""The model that the benchmarks share, and the comparison with the floor and the reference."""

import pytest

import kronos_rt
from kronos_rt.benchmark import floor, suite, timing
from kronos_rt.model.checkpoint import random_checkpoint, save_checkpoint


@pytest.fixture(scope="session")
def small_folder(tmp_path_factory):
    """Random weights of Kronos-small's shape."""
    folder = tmp_path_factory.mktemp("models") / "small"
    save_checkpoint(random_checkpoint("small"), folder)
    return folder


@pytest.fixture(scope="session")
def small(small_folder):
    return kronos_rt.load(small_folder, backend="cpu")


@pytest.fixture
def beside(benchmark, small, small_folder, capsys):
    """Print a finished benchmark's median over its floor and, if asked, the reference's time over it."""

    def report(case, reference=True):
        median = benchmark.stats["median"]
        measure_ceilings = timing.ceilings_of(small.engine, case, None)
        least = sum(floor.floor(small.engine.model, case, *measure_ceilings()).values())
        benchmark.extra_info |= {"over floor": round(median / least, 2)}
        if reference:
            benchmark.extra_info["speed-up"] = round(suite.time_reference(case, str(small_folder), 512, "cpu") / median)
        with capsys.disabled():
            print(f"\n{case}: {1000 * median:.1f} ms, {benchmark.extra_info}")

    return report
