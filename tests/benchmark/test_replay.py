"""Latency is counted from when a bar was due. A made-up clock stands in for time."""

import itertools

import pytest

from kronos_rt.benchmark import replay
from kronos_rt.benchmark.calls import PreparedCall, Workload
from kronos_rt.benchmark.replay import Pace


class Clock:
    now = 100.0

    def perf_counter(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture
def run(monkeypatch):
    """Replay calls and refreshes that take the given seconds."""
    clock = Clock()
    monkeypatch.setattr(replay, "time", clock)

    def run(pace, calls, refreshes=()):
        refreshes = iter(refreshes)
        prepared = (PreparedCall(lambda seconds=seconds: clock.sleep(seconds), 2, 0) for seconds in calls)
        return replay.replay(Workload(prepared, lambda: clock.sleep(next(refreshes))), pace)

    return run


def test_a_stall_counts_against_every_bar_that_it_holds_up(run):
    calls = [0.25, 3, 0.25, 0.25, 0.25, 0.25]
    samples = run(Pace(0, 6, rate=1), calls)
    assert samples["due"] == [0, 1, 2, 3, 4, 5]
    assert samples["wait"] == [0, 0, 2, 1.25, 0.5, 0]
    assert samples["latency"] == [0.25, 3, 2.25, 1.5, 0.75, 0.25]
    assert run(Pace(0, 6), calls)["latency"] == calls


def test_a_refresh_delays_the_next_bar_only_if_it_overruns(run):
    pace = Pace(0, 3, rate=1, refresh=True)
    samples = run(pace, [0.25] * 3, [0.5, 1.25, 0.5])
    assert samples["latency"] == [0.25, 0.25, 0.75] and samples["refresh"] == [0.5, 1.25, 0.5]
    figures = replay.summarise(samples, pace)
    assert (figures["busy"], figures["mean_refresh"], figures["forecasts_a_second"]) == (1, 0.75, 2)
    assert run(pace._replace(rate=None), [0.25] * 3, [0.5, 1.25, 0.5])["latency"] == [0.25] * 3


def test_bars_behind_a_stall_at_the_end_are_counted(run):
    assert run(Pace(4, 1, rate=1), [0, 0, 3, 0, 0, 0])["latency"] == [0, 0, 3, 2]


def test_a_host_that_cannot_keep_up_stops(run):
    pace = Pace(4, 1, rate=1024)
    figures = replay.summarise(run(pace, itertools.repeat(1)), pace)
    assert (figures["runs"], figures["busy"], figures["median_call"]) == (8, 1024, 1)


@pytest.mark.parametrize(("runs", "shown"), [(999, []), (1000, ["p99"]), (9999, ["p99"]), (10_000, ["p99", "p99.9"])])
def test_a_percentile_needs_enough_calls(run, runs, shown):
    pace = Pace(0, runs)
    figures = replay.summarise(run(pace, range(1, runs + 1)), pace)
    given = {name: figures[name] for name in replay.PERCENTILES if figures[name] is not None}
    assert given == pytest.approx({name: runs * float(name[1:]) / 100 for name in shown}, abs=1)
    assert figures["max"] == runs
