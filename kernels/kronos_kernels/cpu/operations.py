"""Each operation of `kronos_kernels.api.Kernels`, as calls of the compiled kernels."""

import math
from typing import Any, NamedTuple

import numpy as np

from kronos_kernels.api import Embedding, Span
from kronos_kernels.cpu.attention import Attend, Store
from kronos_kernels.cpu.linear import INT16_LENGTH, Linear, NormCall
from kronos_kernels.cpu.memory import CpuMemory
from kronos_kernels.cpu.native import ceil_div, round_up
from kronos_kernels.cpu.product import PANEL, TILE
from kronos_kernels.cpu.sampling import Sample
from kronos_kernels.cpu.tokens import Bits, Embed
from kronos_kernels.cpu.vector import LANES

PRECISIONS = {"float32": 32, "int16": 16, "int8": 8}
_BLOCK_FLOATS = 48 << 10  # of a linear layer's input that a worker keeps in its L2 cache
_QUERY_BLOCK = 4 * TILE


class Matrix(NamedTuple):
    weight: np.ndarray
    bias: np.ndarray
    steps: np.ndarray
    inputs: int
    outputs: int
    gated: bool
    bits: int


class Cache(NamedTuple):
    entries: np.ndarray
    heads: int
    paths: int
    capacity: int
    size: int
    is_suffix: bool


def _even_block(rows: int, most: int) -> int:
    """Rows in a block, so that blocks are whole tiles of about one size."""
    return min(rows, round_up(ceil_div(rows, ceil_div(rows, most)), TILE))


def _by_heads(shape: tuple[int, ...], suffix: Cache, span: Span) -> tuple[tuple[Any, ...], int, int]:
    """The arguments that Store and Attend end with, their number of tasks, and the rows in one."""
    series, paths, count = shape[:3]
    block = _even_block(paths * count, _QUERY_BLOCK)
    blocks = ceil_div(paths * count, block)
    arguments = (*span, paths, count, suffix.heads, suffix.size, block, blocks)
    return (
        (*arguments, suffix.entries, suffix.paths, suffix.capacity, suffix.is_suffix),
        series * suffix.heads * blocks,
        block,
    )


class CpuKernels(CpuMemory):
    """`precision` is that of the linear layers; attention, the caches and the residual stream are always float32."""

    def __init__(self, threads: int, precision: str = "float32") -> None:
        super().__init__(threads)
        self._bits = PRECISIONS[precision]

    def matrix(
        self, weight: np.ndarray, bias: np.ndarray | None = None, *, gated: bool = False, exact: bool = False
    ) -> Matrix:
        parts, bits = 2 if gated else 1, 32 if exact else self._bits
        (rows, inputs), columns = weight.shape, PANEL // parts
        outputs, steps = rows // parts, np.ones(rows, np.float32)

        def pack(words: np.ndarray) -> np.ndarray:
            words = words.reshape(parts, outputs, -1)
            if outputs % columns:
                words = np.pad(words, ((0, 0), (0, -outputs % columns), (0, 0)))
            return self.constant(words.reshape(parts, -1, columns, words.shape[2]).transpose(1, 3, 0, 2))

        if bits < 32:
            reach = np.linalg.norm(weight, axis=1) / INT16_LENGTH if bits == 16 else np.abs(weight).max(1) / 127
            steps = np.maximum(reach, np.float32(1e-30))
            whole = np.rint(weight / steps[:, None]).astype(f"int{bits}")
            weight = np.pad(whole, ((0, 0), (0, inputs % 2))).view(f"int{2 * bits}")  # a pair is one element
        bias = np.zeros(rows, np.float32) if bias is None else bias
        return Matrix(pack(weight), pack(bias), pack(steps), inputs, outputs, gated, bits)

    def cache(
        self,
        slots: int,
        paths: int,
        heads: int,
        capacity: int,
        size: int,
        *,
        exact: bool = False,
        is_suffix: bool = False,
    ) -> Cache:
        capacity = round_up(capacity, 4 if is_suffix else PANEL)  # four keys of 52 or 64 end on a cache line
        entries = self.zeros((slots, heads, paths, capacity * (size + round_up(size, PANEL))), np.float32)
        return Cache(entries, heads, paths, capacity, size, is_suffix)

    def linear(
        self, x: np.ndarray, matrix: Matrix, *, norm: bool = False, residual: np.ndarray | None = None
    ) -> np.ndarray:
        weight, bias, steps, inputs, outputs, gated, bits = matrix
        rows, panels = math.prod(x.shape[:-1]), len(weight)
        out = self._empty((*x.shape[:-1], outputs))
        block = _even_block(rows, min(max(_BLOCK_FLOATS // inputs, 6 * TILE), 24 * TILE))
        arguments = Linear(
            x, weight, bias, steps, residual, out, rows, inputs, outputs, panels, block, norm, gated, bits
        )
        self._call(arguments, ceil_div(rows, block) * panels, block * (PANEL + 1 + round_up(inputs, LANES) // 2))
        return out

    def norm(self, x: np.ndarray, gain: np.ndarray) -> np.ndarray:
        out = self._empty(x.shape)
        self._call(NormCall(x, gain, out, x.shape[-1]), math.prod(x.shape[:-1]))
        return out

    def qkv(
        self, x: np.ndarray, matrix: Matrix, rotary: np.ndarray, cache: Cache, span: Span
    ) -> tuple[np.ndarray, Cache]:
        queries = self._empty((*x.shape[:-1], cache.heads * cache.size))
        self._store(self.linear(x, matrix, norm=True), queries, rotary, cache, span)
        return queries, cache

    def kv(self, x: np.ndarray, matrix: Matrix, cache: Cache, span: Span) -> Cache:
        self._store(self.linear(x, matrix, norm=True), None, None, cache, span)
        return cache

    def _store(
        self, projected: np.ndarray, queries: np.ndarray | None, rotary: np.ndarray | None, cache: Cache, span: Span
    ) -> None:
        rest, tasks, _ = _by_heads(projected.shape, cache, span)
        self._call(Store(projected, queries, rotary, *rest), tasks, cache.size)

    def attention(self, q: np.ndarray, suffix: Cache, prefix: Cache | None, span: Span) -> np.ndarray:
        return self._attend(q, None, suffix, prefix, span)

    def fine_attention(
        self, table: np.ndarray, coarse: np.ndarray, suffix: Cache, prefix: Cache, span: Span
    ) -> np.ndarray:
        return self._attend(table, coarse, suffix, prefix, span)

    def _attend(
        self, queries: np.ndarray, ids: np.ndarray | None, suffix: Cache, prefix: Cache | None, span: Span
    ) -> np.ndarray:
        out = self._empty((*(queries if ids is None else ids).shape[:3], suffix.heads * suffix.size))
        entries, capacity = (None, 0) if prefix is None else (prefix.entries, prefix.capacity)
        # An odd number of panels spreads rows over the cache's sets.
        stride = (capacity + round_up(suffix.capacity, PANEL)) | PANEL
        rest, tasks, block = _by_heads(out.shape, suffix, span)
        work_floats = block * (stride + round_up(suffix.size, PANEL) + suffix.size + 1)
        self._call(Attend(queries, ids, out, entries, capacity, stride, *rest), tasks, work_floats)
        return out

    def binarise(self, x: np.ndarray, matrix: Matrix, coarse_bits: int) -> np.ndarray:
        tokens = self._empty((*x.shape[:3], 2), np.int32)
        self._convert_bits(tokens, self.linear(x, matrix), coarse_bits, pack=True)
        return tokens

    def unbinarise(self, tokens: np.ndarray, matrix: Matrix, coarse_bits: int) -> np.ndarray:
        latent = self._empty((*tokens.shape[:3], matrix.inputs))
        self._convert_bits(tokens, latent, coarse_bits, pack=False)
        return self.linear(latent, matrix)

    def _convert_bits(self, tokens: np.ndarray, latent: np.ndarray, coarse_bits: int, pack: bool) -> None:
        series, paths, count, bits = latent.shape
        self._call(Bits(tokens, latent, count, bits, coarse_bits, pack), series * paths)

    def embed(self, tokens: np.ndarray, stamps: np.ndarray, tables: Embedding) -> np.ndarray:
        series, paths, count, _ = tokens.shape
        width = tables.coarse.shape[1]
        out = self._empty((series, paths, count, width))
        self._call(Embed(tokens, stamps, *tables, out, paths, count, width), series * paths)
        return out

    def sample(
        self, logits: np.ndarray, uniforms: np.ndarray, settings: np.ndarray, coarse: np.ndarray | None = None
    ) -> np.ndarray:
        series, paths, _, vocabulary = logits.shape
        out = self._empty((series, paths, 1, 1 if coarse is None else 2), np.int32)
        arguments = Sample(logits, uniforms, settings, coarse, out, vocabulary)
        self._call(arguments, series * paths, 2 * round_up(vocabulary, LANES) + 1)
        return out
