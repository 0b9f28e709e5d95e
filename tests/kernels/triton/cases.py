"""Cases in the form of tests/kernels/cases.py, for what only the Triton kernels do."""

from functools import partial

import numpy as np

from kronos_kernels.api import CALENDAR_SIZES, NO_TOKEN, Embedding, Span
from tests.kernels.cases import ints, lookup_table, matrix, normal


def step(k, rng, series, paths, heads, size, vocabulary, wrong_operands=False):
    """A step with one attention, which returns every result on the way.

    With `wrong_operands` the operations come in the same order, but don't take each other's results.
    """
    width = heads * size
    ids = rng.integers(0, vocabulary, (series + 1, paths + 1, 4, 2))
    ids[series, 0] = NO_TOKEN
    source, target = ints(k, ids), k.zeros(ids.shape, np.int32)
    stamps = ints(k, rng.integers(0, CALENDAR_SIZES, (series, 1, 5)))
    table_rows = (vocabulary, vocabulary, sum(CALENDAR_SIZES))
    tables = Embedding(*(lookup_table(k, rng, rows, width) for rows in table_rows))
    qkv, kv, square = (matrix(k, rng, times * width, width) for times in (3, 2, 1))
    coarse_head, fine_head = matrix(k, rng, vocabulary, width), matrix(k, rng, vocabulary, width)
    gain, rotary = k.constant(normal(rng, width)), k.constant(normal(rng, 9, 2, size // 2, scale=0.3))
    caches = [k.cache(series + 1, paths + 1, heads, 2, size, is_suffix=True) for _ in range(2)]
    slots, first = ints(k, np.arange(series, 0, -1)), ints(k, np.arange(series) % 3 + 1)
    span = Span(slots, first, ints(k, [0] * series))
    uniforms, settings = k.constant(rng.random((series, paths, 2), np.float32)), k.constant(np.float32([1, 0, 1]))
    order, other = ints(k, rng.permutation(vocabulary)), k.constant(normal(rng, series, paths, 1, width))

    def operand(result):
        return other if wrong_operands else result

    def run():
        tokens = k.take(source, slots, first, paths, 1)
        x = k.embed(tokens, stamps, tables)
        queries, cache = k.qkv(operand(x), qkv, rotary, caches[0], span)
        mixed = k.attention(queries, cache, None, span)
        cache = k.kv(x, kv, caches[1], span)
        hidden = k.norm(operand(x), gain)
        coarse_logits = k.linear(hidden, coarse_head)
        coarse = k.sample(coarse_logits, uniforms, settings, order)
        values = k.attention(queries, cache, None, span)
        y = k.linear(values, square, residual=hidden)
        fine_logits = k.linear(operand(y), fine_head, norm=True)
        drawn = k.sample(fine_logits, uniforms, settings, order, coarse)
        buffer = k.put(target, slots, first, tokens if wrong_operands else drawn)
        return [tokens, x, queries, mixed, hidden, coarse_logits, values, y, fine_logits, drawn, buffer]

    return run


def huge_activation(k, rng, rows, norm):
    """One row has values far beyond float16. Without the norm they meet small weights, so all results are near 1."""
    values, weight = normal(rng, 1, rows, 1, 80), normal(rng, 48, 80, scale=0.1)
    values[0, 1, 0, [3, 70]] = 7e4, -3e6
    if not norm:
        weight[:, [3, 70]] = 2.0**-14, 2.0**-20
    x, weights = k.constant(values), k.matrix(weight)
    return lambda: [k.linear(x, weights, norm=norm)]


STEPS = {
    "step": partial(step, series=1, paths=10, heads=2, size=32, vocabulary=64),
    "step-odd-sizes": partial(step, series=3, paths=7, heads=3, size=14, vocabulary=37),
}
HUGE_ACTIVATIONS = {
    "huge-few-rows": partial(huge_activation, rows=3, norm=False),
    "huge-few-rows-norm": partial(huge_activation, rows=3, norm=True),
    "huge-many-rows": partial(huge_activation, rows=70, norm=False),
    "huge-many-rows-norm": partial(huge_activation, rows=70, norm=True),
}
