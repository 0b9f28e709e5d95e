"""`forecast.onnx`: the stages in one graph, from prices to sampled prices, within the context limit."""

from collections.abc import Mapping

import numpy as np

from kronos_export.onnx import scaling
from kronos_export.onnx.kernels import OnnxCache
from kronos_export.onnx.stages import Rotaries, SymbolicForward
from kronos_export.onnx.values import Value, concat, constant, loop, op, where, zeros
from kronos_kernels.api import CALENDAR_SIZES, NO_TOKEN, Span
from kronos_rt.backends.bundle.manifest import Limits
from kronos_rt.data.series import CLOSE, MIN_BARS
from kronos_rt.engine.stages import Stack, State


def _all(condition: Value) -> Value:
    return condition.cast(np.float32).reshape(-1).reduce("Min", 0) > 0


def _checked_zero(rules: Mapping[str, Value]) -> Value:
    """Return 0 as int64 [1], from nodes that fail unless all `rules` hold.

    ONNX can't raise an error. So each rule has a Gather node that is named for it, whose index is out of range when the
    rule is broken.
    """
    zero = constant([0], np.int64)
    for rule, holds in rules.items():
        zero = op("Gather", zero, op("Not", holds).cast(np.int64), label=f"kronos-rt: {rule}")
    return zero


def _input_rules(inputs: Mapping[str, Value], context: int, limits: Limits) -> dict[str, Value]:
    """Return whether each rule on the inputs holds, by its wording."""
    bars, calendar, uniforms, sampling = (inputs[name] for name in ("bars", "calendar", "uniforms", "sampling"))
    series, lookback, paths, horizon = bars.size(0), bars.size(1), uniforms.size(1), uniforms.size(2)
    temperature, top_k, top_p = sampling.split(0, 3)

    def equal(one: Value, other: Value) -> Value:
        return op("Equal", one, other, dtype=bool)

    return {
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


def _settings(sampling: Value) -> Value:
    """Return the graph's `sampling` input as `Sampling.settings` would give it."""
    temperature, top_k, top_p = sampling.split(0, 3)
    return where(temperature > 0, concat([temperature, top_k, where(top_k > 0, 1, top_p)], 0), 1)


def forecast_graph(
    forward: SymbolicForward, rotaries: Rotaries, limits: Limits, inputs: Mapping[str, Value]
) -> dict[str, Value]:
    """Return the outputs of `forecast.onnx` by name.

    Args:
        forward: the forward pass.
        rotaries: each stack's table of rotary cosines and sines.
        limits: the graph refuses a call that asks for more.
        inputs: the graph's inputs, by the names in its signature.
    """
    # Slicing from this 0 changes nothing, but makes all other nodes depend on the checks, so that those run first.
    checked_zero = _checked_zero(_input_rules(inputs, forward.model.context, limits))
    bars, calendar, uniforms = (inputs[name].slice(0, checked_zero) for name in ("bars", "calendar", "uniforms"))
    series, lookback, paths, horizon = bars.size(0), bars.size(1), uniforms.size(1), uniforms.size(2)
    settings = _settings(inputs["sampling"])

    def per_series(number: Value) -> Value:
        return number.cast(np.int32).expand(series)

    def empty_state(stack: Stack, paths: Value | int, prefix: list[OnnxCache] | None = None) -> State:
        caches = [
            forward.kernels.growing_cache(series, paths, heads, head_size, exact=stack == "encoder")
            for heads, head_size in forward.model.caches(stack)
        ]
        return State(rotaries[stack], caches, prefix)

    # Read the history.
    zero, prefix_length, stats = zeros(np.int32, series), per_series(lookback), scaling.statistics(bars)
    past_stamps, future_stamps = calendar.slice(1, 0, lookback), calendar.slice(1, lookback)
    history_span = Span(None, zero, zero)
    tokens = forward.encode(scaling.normalise(bars, stats).unsqueeze(1), empty_state("encoder", 1), history_span)
    predictor, decoder = empty_state("predictor", 1), empty_state("decoder", 1)
    hidden = forward.predict(tokens, past_stamps, prefix_length - 1, predictor, history_span).expand(1, paths, 1, 1)
    rebuilt_last_bar = forward.decode(tokens, decoder, history_span).gather(0, 1).slice(1, -1)

    # Draw each path's first token from the history's hidden state, and the others in a loop.
    paths_state, paths_span = empty_state("predictor", paths, predictor.suffix), Span(None, prefix_length, zero)
    first_tokens = forward.draw(hidden, uniforms.gather(0, 2), settings, paths_state, paths_span)[0]

    def step(index: Value, carried: list[Value]) -> list[Value]:
        """Read token number `index`, and draw the next. The loop carries the tokens so far, then the caches."""
        drawn, *cache_tensors = carried
        caches = [
            cache._replace(keys=keys, values=values, capacity=index.unsqueeze(0))
            for cache, keys, values in zip(paths_state.suffix, cache_tensors[::2], cache_tensors[1::2], strict=True)
        ]
        state, stamps = paths_state._replace(suffix=caches), future_stamps.gather(index.unsqueeze(0), 1)
        hidden = forward.predict(drawn.slice(2, -1), stamps, None, state, Span(None, prefix_length, per_series(index)))
        numbers = uniforms.gather(index + 1, 2)
        new_tokens = forward.draw(hidden, numbers, settings, state, Span(None, prefix_length, per_series(index + 1)))[0]
        return [concat([drawn, new_tokens], 2), *_cache_tensors(state.suffix)]

    drawn = loop(horizon - 1, [first_tokens, *_cache_tensors(paths_state.suffix)], step)[0]
    drawn = drawn.slice(0, _checked_zero({"the model's logits must be finite": _all(drawn > NO_TOKEN)}))

    # Turn the tokens into prices.
    sampled = forward.decode(drawn, empty_state("decoder", paths, decoder.suffix), paths_span)
    last_close, rebuilt_close = scaling.column(bars.slice(1, -1), CLOSE), scaling.column(rebuilt_last_bar, CLOSE)
    return {
        "paths": scaling.finish_paths(sampled, stats, last_close, rebuilt_close),
        "clipped": scaling.last_close_clipped(bars, stats),
    }


def _cache_tensors(caches: list[OnnxCache]) -> list[Value]:
    return [tensor for cache in caches for tensor in (cache.keys, cache.values)]
