"""Which sessions an engine keeps between calls, and who is told of their passes."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Barrier

import pytest

from kronos_rt.engine.core import Engine
from kronos_rt.engine.forward import Forward
from kronos_rt.engine.job import Sampling
from kronos_rt.engine.pool import MAX_IDLE_SESSIONS, PoolPolicy
from kronos_rt.engine.prefix_cache import PrefixCache
from kronos_rt.engine.session import Capacity
from tests.engine.counting import CountingKernels
from tests.engine.windows import uniforms, window

# None of these fits in the session of another.
WIDE, LONG, DEEP = Capacity(1, 12, 64, 2), Capacity(1, 2, 128, 2), Capacity(1, 2, 64, 12)


def engine_of(checkpoint, policy=None):
    return Engine(Forward(replace(checkpoint, context=4096), CountingKernels(1)), "cpu", policy)


def sessions_built(engine, *jobs, progress=None):
    before = engine.stages.memory.sessions
    for series, paths, lookback, horizon in jobs:
        engine.forecast([window(lookback, horizon)] * series, uniforms(series, paths, horizon), Sampling(), progress)
    return engine.stages.memory.sessions - before


def test_shapes_in_turn_build_one_session_each(tiny):
    assert sessions_built(engine_of(tiny), *[WIDE, LONG, DEEP] * 3) == 3


def test_the_least_recently_used_session_is_evicted(tiny):
    engine = engine_of(tiny)
    engine.budget = sum(map(engine.planner.session_bytes, (WIDE, LONG, DEEP))) - 1
    assert sessions_built(engine, WIDE, LONG, WIDE, DEEP) == 3
    assert sessions_built(engine, WIDE, DEEP) == 0
    assert sessions_built(engine, LONG) == 1
    assert engine.pool.capacities == [DEEP, LONG]


def test_idle_sessions_and_a_new_one_allocate_within_the_budget(tiny):
    engine = engine_of(tiny)
    kernels, engine.budget = engine.stages.memory, 4 << 20
    weights = kernels.live_bytes
    sessions_built(engine, *(Capacity(1, 3 * size, 64 * (7 - size), 2) for size in range(1, 7)))
    assert 1 < len(engine.pool.capacities) < 6
    assert kernels.peak_bytes - weights <= engine.budget


def test_a_session_larger_than_the_budget_is_kept_alone(tiny):
    engine = engine_of(tiny)
    engine.budget = 1
    assert sessions_built(engine, DEEP, LONG, LONG) == 2
    assert engine.pool.capacities == [LONG._replace(paths=1)]


def test_a_growing_history_leaves_one_session(tiny):
    engine = engine_of(tiny)
    assert sessions_built(engine, *(Capacity(1, 2, lookback, 2) for lookback in (50, 60, 70, 140, 50))) == 3
    assert engine.pool.capacities == [Capacity(1, 2, 192, 2)]


def test_the_number_of_idle_sessions_is_limited(tiny):
    engine = engine_of(tiny)
    sessions_built(engine, *(Capacity(1, size, 8, 12 - size) for size in range(1, 12)))
    assert len(engine.pool.capacities) == MAX_IDLE_SESSIONS


def test_a_backend_can_ask_for_sessions_of_the_same_lengths(tiny):
    engine = engine_of(tiny, PoolPolicy(same_lengths=True))
    assert sessions_built(engine, DEEP, DEEP._replace(paths=1)) == 1
    assert sessions_built(engine, DEEP._replace(horizon=3), DEEP) == 1


def test_caches_of_a_fixed_length_count_at_that_length(tiny):
    engine = engine_of(tiny, PoolPolicy(min_history=4096))
    engine.budget = 2 * sum(map(engine.planner.session_bytes, (WIDE, DEEP)))
    sessions_built(engine, WIDE, DEEP)
    assert engine.pool.capacities == [DEEP]


def test_calls_at_the_same_time_get_a_session_each_and_keep_it(tiny):
    engine, together = engine_of(tiny), Barrier(3, timeout=60)
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda _: sessions_built(engine, WIDE, WIDE, progress=lambda _: together.wait()), range(3)))
    assert engine.pool.capacities == [WIDE] * 3


def test_the_session_of_a_failed_call_is_dropped(tiny):
    engine = engine_of(tiny)
    with pytest.raises(ZeroDivisionError):
        sessions_built(engine, WIDE, progress=lambda _: 1 / 0)
    assert engine.pool.capacities == []


def test_an_observer_sees_the_passes_of_older_sessions_inside_its_block_only(tiny):
    engine, names = engine_of(tiny), []
    cache = PrefixCache(engine, 20, 2, 2)
    cache.keep(["A"])
    job = [window(9, 2)], uniforms(1, 2, 2), Sampling()
    engine.forecast(*job)
    with engine.observed_by(lambda name, seconds: names.append(name)):
        engine.forecast(*job)
        cache.forecast({"A": job[0][0]}, {}, *job[1:])
    engine.forecast(*job)
    assert names == ["encode", "prefill", "decode_history", "step", "step", "decode_paths"] * 2
