"""A kernel set whose operations are ONNX nodes: running the forward pass over it writes the graph.

A graph's caches hold exactly the call's series and paths, so `Span.slots` is not read. Attention is written out,
since TensorRT builds the `Attention` operator neither in float32 nor at a head size of 52.
"""

from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from kronos_export.onnx.values import (
    WEIGHT,
    Operand,
    Value,
    arange,
    concat,
    constant,
    minimum,
    op,
    top_values,
    vector,
    where,
    zeros,
)
from kronos_kernels.api import CALENDAR_SIZES, NO_TOKEN, NORM_EPSILON, Embedding, Span
from kronos_rt.errors import OptionError

_MASKED = -1e30  # This is added to a score that must get no weight.


class OnnxMatrix(NamedTuple):
    """A linear layer. Its `weight` is [inputs, outputs], and a `gated` one is SwiGLU."""

    weight: Value
    bias: Value | None
    gated: bool
    inputs: int
    outputs: int


class OnnxCache(NamedTuple):
    """One layer's keys and values.

    Attributes:
        keys: [S, heads * N, capacity, size]. All paths of one head lie together.
        values: of the same shape.
        heads: the number of heads.
        size: the size of a head.
        capacity: int64 [1]. It is the same value for all of a stack's caches, so that they share their masks.
        is_growing: whether new positions are concatenated to it. Otherwise they are written into it.
    """

    keys: Value
    values: Value
    heads: int
    size: int
    capacity: Value
    is_growing: bool = False


def _positions(first: Value, count: Value) -> Value:
    """Return int64 [S, count], whose row s is first[s], first[s] + 1, and so on."""
    return first.cast(np.int64).unsqueeze(1) + arange(count)


def _mask(cache: OnnxCache, visible: Value) -> Value:
    """Return [S, 1, T, capacity] to add to the scores, which hides all but the first visible[S, T] keys."""
    return where(arange(cache.capacity) < visible.unsqueeze(1, 3), constant(0, np.float32), _MASKED)


def _by_head(x: Value, cache: OnnxCache, count: Value) -> Value:
    """Rearrange [S, N, T, width] as [S, heads * N, T, size], in the cache's type."""
    heads = x.cast(cache.keys.dtype).reshape(0, -1, cache.heads, cache.size).transpose(0, 2, 1, 3)
    return heads.reshape(0, -1, count, cache.size)


def _scores(q: Value, cache: OnnxCache) -> Value:
    return (q @ cache.keys.transpose(0, 1, 3, 2)).cast(np.float32)


def _shaped_like(x: Value, like: Value) -> Value:
    """Return `x` with the `shape` of `like`, which has the same series, paths and positions."""
    return replace(x, shape=like.shape)


def _with_shape(x: Value) -> Value:
    """Return `x` [S, N, T, width] with S, N and T in its `shape`. Later layers pass these on and reuse them."""
    return x if x.shape else replace(x, shape=(x.size(0), x.size(1), x.size(2)))


class OnnxKernels:
    """`Operations` that return a graph's values instead of computing them.

    Args:
        precision: "float32" or "float16". In float16, products and caches are float16, while the residual stream,
            norms, softmax and sampling stay float32.
    """

    def __init__(self, precision: str = "float32") -> None:
        self._dtype = np.dtype(precision)

    def constant(self, values: np.ndarray) -> Value:
        """See `Operations.constant`. The values are stored in the file of weights."""
        return constant(values, kind=WEIGHT)

    def take(self, buffer: Value, slots: None, first: Value, paths: Any, count: int) -> Value:
        """See `Operations.take`. The forward pass takes only one position of every path, so only that is traced."""
        assert slots is None and count == 1
        index = first.cast(np.int64).unsqueeze(1, 2, 3).expand(1, paths, 1, buffer.size(3))
        return op("GatherElements", buffer, index, axis=2)

    def matrix(
        self, weight: np.ndarray, bias: np.ndarray | None = None, *, gated: bool = False, exact: bool = False
    ) -> OnnxMatrix:
        """See `Operations.matrix`. A weight that is too large for the precision raises an OptionError."""
        dtype = np.dtype(np.float32) if exact else self._dtype
        largest = np.abs(weight).max()
        if largest > np.finfo(dtype).max:
            raise OptionError(f"this model has a weight of {largest:.3g}, too large for {dtype}: export it in float32")
        packed = constant(weight.T, dtype, WEIGHT)
        return OnnxMatrix(packed, None if bias is None else self.constant(bias), gated, *weight.T.shape)

    def cache(
        self,
        slots: Operand,
        paths: Operand,
        heads: int,
        capacity: Operand,
        size: int,
        *,
        exact: bool = False,
        is_suffix: bool = False,
    ) -> OnnxCache:
        """See `Operations.cache`. A length may also be a graph's value."""
        empty = zeros(np.float32 if exact else self._dtype, slots, paths * heads, capacity, size)
        return OnnxCache(empty, empty, heads, size, vector(capacity))

    def growing_cache(self, slots: Operand, paths: Operand, heads: int, size: int, *, exact: bool) -> OnnxCache:
        """Return a `cache` that starts with no positions, and grows as they are appended.

        An ONNX loop copies all that it carries at each iteration, so its caches must be no longer than needed.
        """
        return self.cache(slots, paths, heads, 0, size, exact=exact)._replace(is_growing=True)

    def linear(self, x: Value, matrix: OnnxMatrix, *, norm: bool = False, residual: Value | None = None) -> Value:
        """See `Operations.linear`."""
        y = self.norm(x, constant(np.ones(matrix.inputs, np.float32))) if norm else x
        y = (y.cast(matrix.weight.dtype) @ matrix.weight).cast(np.float32)
        if matrix.bias is not None:
            y += matrix.bias
        if matrix.gated:
            gate, up = y.split(3, 2)
            y = gate * op("Sigmoid", gate) * up
        return _shaped_like(y if residual is None else residual + y, _with_shape(x))

    def norm(self, x: Value, gain: Value) -> Value:
        """See `Operations.norm`."""
        return _shaped_like(op("RMSNormalization", x, gain, axis=-1, epsilon=NORM_EPSILON), x)

    def qkv(self, x: Value, matrix: OnnxMatrix, rotary: Value, cache: OnnxCache, span: Span) -> tuple[Value, OnnxCache]:
        """See `Operations.qkv`."""
        x = _with_shape(x)
        _, paths, count = x.shape
        q, k, v = self.linear(x, matrix, norm=True).reshape(0, -1, matrix.outputs).split(2, 3)
        positions = _positions(span.prefix_length + span.start, count).unsqueeze(1).expand(1, paths, 1).reshape(0, -1)
        cos, sin = (rotary.gather(positions).gather(half, 2) for half in range(2))
        q, k = (op("RotaryEmbedding", part, cos, sin, num_heads=cache.heads) for part in (q, k))
        q = _shaped_like(q.reshape(0, paths, count, matrix.outputs // 3), x)
        return q, _append(cache, k, v, span, count)

    def kv(self, x: Value, matrix: OnnxMatrix, cache: OnnxCache, span: Span) -> OnnxCache:
        """See `Operations.kv`."""
        k, v = self.linear(x, matrix, norm=True).split(3, 2)
        return _append(cache, k, v, span, _with_shape(x).shape[2])

    def attention(self, q: Value, suffix: OnnxCache, prefix: OnnxCache | None, span: Span) -> Value:
        """See `Operations.attention`."""
        return _attend(_with_shape(q), suffix, prefix, span, span.start + 1)

    def fine_attention(self, table: Value, coarse: Value, suffix: OnnxCache, prefix: OnnxCache, span: Span) -> Value:
        """See `Operations.fine_attention`."""
        return _attend(_with_shape(table.gather(coarse.gather(0, 3))), suffix, prefix, span, span.start)

    def binarise(self, x: Value, matrix: OnnxMatrix, coarse_bits: int) -> Value:
        """See `Operations.binarise`."""
        bits = (self.linear(x, matrix) > 0).cast(np.int32) * _bit_values(coarse_bits, matrix.outputs)
        halves = bits.split(3, [coarse_bits, matrix.outputs - coarse_bits])
        return concat([half.reduce("Sum", 3) for half in halves], 3)

    def unbinarise(self, tokens: Value, matrix: OnnxMatrix, coarse_bits: int) -> Value:
        """See `Operations.unbinarise`."""
        # The bits are unpacked by integer division, since TensorRT has no bitwise operators.
        subtoken_of_bit = np.arange(matrix.inputs) >= coarse_bits
        shifted = tokens.gather(subtoken_of_bit, 3) / _bit_values(coarse_bits, matrix.inputs)
        bits = shifted - shifted / 2 * 2
        signs = (bits * 2 - 1).cast(np.float32)
        return self.linear(_shaped_like(signs, _with_shape(tokens)), matrix)

    def embed(self, tokens: Value, stamps: Value, tables: Embedding) -> Value:
        """See `Operations.embed`."""
        first_rows = list(accumulate(CALENDAR_SIZES[:-1], initial=0))  # of each calendar field's table
        fields = tables.calendar.gather(stamps + first_rows)
        x = tables.coarse.gather(tokens.gather(0, 3)) + tables.fine.gather(tokens.gather(1, 3))
        return _shaped_like(x + fields.reduce("Sum", 2, keep=False).unsqueeze(1), _with_shape(tokens))

    def sample(
        self, logits: Value, uniforms: Value, settings: Value, order: Value, coarse: Value | None = None
    ) -> Value:
        """See `Operations.sample`. ONNX reads an index of NO_TOKEN as a table's last row, so it is in bounds."""
        is_finite = op("Abs", logits) <= np.finfo(np.float32).max
        logits = where(is_finite, logits, 0).gather(order, 3)  # The order of NaN in a sort is not defined.
        temperature, top_k, top_p = settings.split(0, 3)
        vocabulary, last_axis = logits.size(3), constant(3, np.int64)
        # Sorting costs more than all the rest, so we rank only as many tokens as the filter needs.
        everything = vocabulary.cast(np.float32)
        rank_count = where(top_k > 0, minimum(top_k, everything), where(top_p < 1, everything, 1))
        ranked = top_values(logits, rank_count.cast(np.int64))
        best = ranked.slice(3, 0, 1)

        # Both filters keep the tokens whose logit reaches a threshold.
        mass = op("CumSum", op("Exp", (ranked - best) / temperature), last_axis)
        within_p = (mass <= mass.slice(3, -1) * top_p).cast(np.float32).reduce("Sum", 3)
        last_kept = minimum(where(top_k > 0, top_k - 1, within_p), rank_count - 1)
        threshold = op("GatherElements", ranked, last_kept.cast(np.int64), axis=3)
        kept = logits >= where((top_k > 0) | (top_p < 1), threshold, _MASKED)

        weights = op("Exp", (logits - best) / temperature) * kept.cast(np.float32)
        cdf = op("CumSum", weights, last_axis)
        target = uniforms.gather(0 if coarse is None else 1, 2).unsqueeze(2, 3) * cdf.slice(3, -1)
        # If rounding puts the target past the end of the CDF, the last token with any weight is drawn.
        ranks, possible = arange(vocabulary).cast(np.float32), weights > 0
        last = (ranks * possible.cast(np.float32)).reduce("Max", 3)
        rank = where((cdf > target) & possible, ranks, last).reduce("Min", 3).cast(np.int32)
        drawn = where(is_finite.cast(np.float32).reduce("Min", 3) > 0, order.gather(rank), NO_TOKEN)
        return drawn if coarse is None else concat([coarse, drawn], 3)


def _append(cache: OnnxCache, keys: Value, values: Value, span: Span, count: Value) -> OnnxCache:
    """Return the cache with `count` new positions from `span.start` on."""
    keys, values = _by_head(keys, cache, count), _by_head(values, cache, count)
    if cache.is_growing:
        keys, values = concat([cache.keys, keys], 2), concat([cache.values, values], 2)
        return cache._replace(keys=keys, values=values, capacity=cache.capacity + count)
    # TensorScatter works in place if the host binds one buffer as both its input and its output.
    start = span.start.cast(np.int64)
    keys, values = op("TensorScatter", cache.keys, keys, start), op("TensorScatter", cache.values, values, start)
    return cache._replace(keys=keys, values=values)


def _attend(q: Value, suffix: OnnxCache, prefix: OnnxCache | None, span: Span, visible: Value) -> Value:
    """Attend to the prefix and the suffix. The first query sees `visible` keys of the suffix, and the next one more."""
    _, paths, count = q.shape
    heads, size, dtype = suffix.heads, suffix.size, suffix.keys.dtype
    queries = _by_head(q, suffix, count)
    scores, mask = _scores(queries, suffix), _mask(suffix, _positions(visible, count))
    if prefix is None:
        mixed = (op("Softmax", scores + mask).cast(dtype) @ suffix.values).reshape(0, heads, -1, size)
    else:
        # The queries of all of a series' paths are multiplied with its prefix in one product.
        prefix_scores = _scores(queries.reshape(0, heads, -1, size), prefix).reshape(0, -1, count, prefix.capacity)
        prefix_mask = _mask(prefix, span.prefix_length.cast(np.int64).unsqueeze(1).expand(1, count))
        mask = concat([prefix_mask, mask], 3)
        weights = op("Softmax", concat([prefix_scores, scores], 3) + mask).cast(dtype)
        prefix_weights, suffix_weights = weights.split(3, [prefix.capacity, suffix.capacity])
        mixed = prefix_weights.reshape(0, heads, -1, prefix.capacity) @ prefix.values
        mixed += (suffix_weights @ suffix.values).reshape(0, heads, -1, size)
    return _shaped_like(mixed.transpose(0, 2, 1, 3).reshape(0, paths, count, heads * size).cast(np.float32), q)


def _bit_values(coarse_bits: int, bits: int) -> np.ndarray:
    """Return what each bit is worth in its subtoken."""
    return 2 ** np.concatenate([np.arange(coarse_bits), np.arange(bits - coarse_bits)])
