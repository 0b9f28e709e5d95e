"""The least time that a float32 forecast can take: for each pass, its arithmetic or its memory traffic, at full rate.

Only what no exact method can avoid is counted: products with weights, attention, and reading weights and caches once.
"""

from collections.abc import Iterator
from typing import NamedTuple

from kronos_rt.benchmark.case import Case
from kronos_rt.engine.stages import Model, Stack

PHASES = ("encode", "prefill", "steps", "decode")


class Work(NamedTuple):
    phase: str
    operations: float
    bytes: float


def _blocks(
    model: Model, stack: Stack, series: int, paths: int, count: int, prefix_length: int, suffix: int
) -> tuple[float, float]:
    """`count` new positions for each path, after `prefix_length` of its series' and `suffix` of its suffix."""
    config, caches = model.predictor if stack == "predictor" else model.tokenizer, len(model.caches(stack))
    layers, width = caches - (stack == "predictor"), config.d_model
    weights = layers * (4 * width + 3 * config.ff_dim) * width + (caches - layers) * 2 * width**2
    keys = prefix_length + suffix + (count + 1) / 2
    operations = series * paths * count * (2 * weights + layers * 4 * width * keys)
    return operations, 4 * (weights + layers * 2 * width * series * (prefix_length + paths * suffix))


def _heads(model: Model, series: int, paths: int, prefix_length: int, suffix: int) -> tuple[float, float]:
    config = model.predictor
    weights = config.d_model * (2**config.s1_bits + config.d_model + 2**config.s2_bits)
    operations = series * paths * (2 * weights + 4 * config.d_model * (prefix_length + suffix))
    return operations, 4 * (weights + 2 * config.d_model * series * (prefix_length + paths * suffix))


def passes(model: Model, case: Case) -> Iterator[Work]:
    lookback, horizon, paths, series, interface = case
    context = model.context

    def history(stack: Stack, length: int) -> tuple[float, float]:
        new = 1 if interface == "stream" else length
        return _blocks(model, stack, series, 1, new, length - new, 0)

    yield Work("encode", *history("encoder", lookback))
    yield Work("prefill", *history("predictor", min(lookback, context)))
    for drawn in range(horizon):
        prefix_length = min(lookback, context - drawn)
        parts = [_heads(model, series, paths, prefix_length, drawn)]
        if drawn and prefix_length < lookback:
            yield Work("prefill", *history("predictor", prefix_length))
            parts.append(_blocks(model, "predictor", series, paths, drawn, prefix_length, 0))
        elif drawn:
            parts.append(_blocks(model, "predictor", series, paths, 1, prefix_length, drawn - 1))
        yield Work("steps", *map(sum, zip(*parts, strict=True)))
    decoded = min(lookback, context - horizon)
    yield Work("decode", *history("decoder", decoded))
    yield Work("decode", *_blocks(model, "decoder", series, paths, horizon, decoded, 0))


def working_set(model: Model, case: Case) -> int:
    """The bytes that are read over and over: a step's, or where there is no loop of steps, all."""
    work = list(passes(model, case))
    return int(max(one.bytes for one in work) if case.horizon > 1 else sum(one.bytes for one in work))


def floor(model: Model, case: Case, operations_a_second: float, bytes_a_second: float) -> dict[str, float]:
    """Seconds for each phase."""
    seconds = dict.fromkeys(PHASES, 0.0)
    for work in passes(model, case):
        seconds[work.phase] += max(work.operations / operations_a_second, work.bytes / bytes_a_second)
    return seconds
