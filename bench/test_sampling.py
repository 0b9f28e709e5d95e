"""What stratified paths cost: in a forecast and in a load. score_sampling.py has the gain."""

from unittest import mock

import pytest

import kronos_rt
from kronos_rt.benchmark.calls import random_bars
from kronos_rt.engine.job import draw_uniforms
from kronos_rt.engine.token_order import TokenOrder, token_order

KINDS = pytest.mark.parametrize("independent", [True, False], ids=["independent", "stratified"])


@pytest.mark.benchmark(group="random numbers")
@KINDS
def test_random_numbers(benchmark, independent):
    benchmark(draw_uniforms, 0, "BTCUSDT", 0, 32, 24, independent)


@pytest.mark.benchmark(group="demo forecast")
@KINDS
def test_forecast(benchmark, independent):
    """The demo model is the smallest, so the cost is the largest share of its time."""
    runtime, bars = kronos_rt.load("demo", backend="cpu", threads=1), random_bars(500)
    benchmark.pedantic(lambda: runtime.forecast(bars, independent=independent), rounds=100, warmup_rounds=2)


@pytest.mark.benchmark(group="warm load")
@pytest.mark.parametrize("order", ["ids", "prices"])
def test_load(benchmark, small_folder, order):
    def order_of_ids(checkpoint):
        return TokenOrder.identity(checkpoint.predictor_config)

    with mock.patch("kronos_rt.engine.forward.token_order", order_of_ids if order == "ids" else token_order):
        benchmark.pedantic(lambda: kronos_rt.load(small_folder, backend="cpu"), rounds=9, warmup_rounds=1)
