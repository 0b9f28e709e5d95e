"""`forecast.onnx`: the stages in one graph, from prices to sampled prices, within the context limit."""

from collections.abc import Mapping
from copy import copy

import numpy as np

from kronos_export.onnx import scaling
from kronos_export.onnx.kernels import Cache, OnnxKernels
from kronos_export.onnx.stages import Rotaries
from kronos_export.onnx.values import Value, concat, constant, loop, op, where, zeros
from kronos_kernels.api import CALENDAR_SIZES, Span
from kronos_rt.backends.bundle.manifest import Limits
from kronos_rt.data.series import CLOSE, MIN_BARS
from kronos_rt.engine.forward import Forward
from kronos_rt.engine.stages import Stack, State


class GrowingKernels(OnnxKernels):
    """Caches that start empty and are appended to. A loop copies what it carries, so they are kept short."""

    def write(self, cache: Cache, keys: Value, values: Value, start: Value, count: Value) -> Cache:
        keys, values = concat([cache.keys, keys], 2), concat([cache.values, values], 2)
        return cache._replace(keys=keys, values=values, capacity=cache.capacity + count)


def _all(condition: Value) -> Value:
    return condition.cast(np.float32).reshape(-1).reduce("Min", 0) > 0


def _checked(inputs: Mapping[str, Value], context: int, limits: Limits) -> Value:
    """0 as int64 [1], if the inputs are sound. ONNX can't raise, so a node named for a broken rule fails."""
    bars, calendar, uniforms, sampling = (inputs[name] for name in ("bars", "calendar", "uniforms", "sampling"))
    series, lookback, paths, horizon = bars.size(0), bars.size(1), uniforms.size(1), uniforms.size(2)
    temperature, top_k, top_p = sampling.split(0, 3)

    def equal(one: Value, other: Value) -> Value:
        return op("Equal", one, other, dtype=bool)

    rules = {
        "bars, calendar and uniforms must have the same number of series, at least 1": (
            equal(series, calendar.size(0)) & equal(series, uniforms.size(0)) & (series > 0)
        ),
        f"there must be at least {MIN_BARS} bars": lookback >= MIN_BARS,
        f"lookback + horizon must be at most the context, {context}": lookback + horizon <= context,
        f"the horizon must be from 1 to {limits.horizon}": (horizon > 0) & (horizon <= limits.horizon),
        f"there must be from 1 to {limits.paths} paths": (paths > 0) & (paths <= limits.paths),
        "calendar must have a row for each bar, past and future": equal(calendar.size(1), lookback + horizon),
        "bars must be finite, and at most 1e100": _all(op("Abs", bars) <= 1e100),
        "calendar must hold minute 0-59, hour 0-23, weekday 0-6, day 1-31 and month 1-12": _all(
            (calendar >= [0, 0, 0, 1, 1]) & (calendar < CALENDAR_SIZES)
        ),
        "uniforms must be at least 0 and below 1": _all((uniforms >= 0) & (uniforms < 1)),
        "the temperature must be 0 or from 1e-6 to 1e6": (
            ((temperature >= 1e-6) & (temperature <= 1e6)) | (op("Abs", temperature) <= 0)
        ),
        "top-k must be a whole number, at least 0": (top_k >= 0) & (top_k <= op("Floor", top_k)),
        "top-p must be above 0 and at most 1": (top_p > 0) & (top_p <= 1),
    }
    zero = constant([0], np.int64)
    for rule, holds in rules.items():
        zero = op("Gather", zero, op("Not", holds).cast(np.int64), label=f"kronos-rt: {rule}")
    return zero


def _settings(sampling: Value) -> Value:
    """As `Sampling.settings`."""
    temperature, top_k, top_p = sampling.split(0, 3)
    return where(temperature > 0, concat([temperature, top_k, where(top_k > 0, 1, top_p)], 0), 1)


def forecast_graph(
    forward: Forward, rotaries: Rotaries, limits: Limits, precision: str, inputs: Mapping[str, Value]
) -> dict[str, Value]:
    forward = copy(forward)  # the same weights
    kernels = GrowingKernels(precision)
    vars(forward)["kernels"] = kernels
    # Everything else depends on the checks, so they run first.
    passed = _checked(inputs, forward.model.context, limits)
    bars, calendar, uniforms = (inputs[name].slice(0, passed) for name in ("bars", "calendar", "uniforms"))
    series, lookback, paths, horizon = bars.size(0), bars.size(1), uniforms.size(1), uniforms.size(2)
    settings = _settings(inputs["sampling"])

    def each(number: Value) -> Value:
        return number.cast(np.int32).expand(series)

    def empty(stack: Stack, paths: Value | int, prefix: list[Cache] | None = None) -> State:
        sizes, exact = forward.model.caches(stack), stack == "encoder"
        caches = [kernels.cache(series, paths, heads, 0, size, exact=exact) for heads, size in sizes]
        return State(rotaries[stack], caches, prefix)

    zero, prefix_length, stats = zeros(np.int32, series), each(lookback), scaling.statistics(bars)
    past, future, history = calendar.slice(1, 0, lookback), calendar.slice(1, lookback), Span(None, zero, zero)
    tokens = forward.encode(scaling.normalise(bars, stats).unsqueeze(1), empty("encoder", 1), history)
    predictor, decoder = empty("predictor", 1), empty("decoder", 1)
    hidden = forward.predict(tokens, past, prefix_length - 1, predictor, history).expand(1, paths, 1, 1)
    rebuilt = forward.decode(tokens, decoder, history).gather(0, 1).slice(1, -1)

    state, after_history = empty("predictor", paths, predictor.suffix), Span(None, prefix_length, zero)
    first = forward.draw(hidden, uniforms.gather(0, 2), settings, state, after_history)[0]

    def tensors(caches: list[Cache]) -> list[Value]:
        return [part for cache in caches for part in (cache.keys, cache.values)]

    def step(turn: Value, carried: list[Value]) -> list[Value]:
        drawn, *parts = carried
        suffix = [
            cache._replace(keys=keys, values=values, capacity=turn.unsqueeze(0))
            for cache, keys, values in zip(state.suffix, parts[::2], parts[1::2], strict=True)
        ]
        now, stamps = state._replace(suffix=suffix), future.gather(turn.unsqueeze(0), 1)
        hidden = forward.predict(drawn.slice(2, -1), stamps, None, now, Span(None, prefix_length, each(turn)))
        new = forward.draw(
            hidden, uniforms.gather(turn + 1, 2), settings, now, Span(None, prefix_length, each(turn + 1))
        )[0]
        return [concat([drawn, new], 2), *tensors(suffix)]

    drawn = loop(horizon - 1, [first, *tensors(state.suffix)], step)[0]
    sampled = forward.decode(drawn, empty("decoder", paths, decoder.suffix), after_history)
    closes = (scaling.column(last, CLOSE) for last in (bars.slice(1, -1), rebuilt))
    return {"paths": scaling.finish_paths(sampled, stats, *closes), "clipped": scaling.last_close_clipped(bars, stats)}
