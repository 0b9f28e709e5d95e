"""Each operation of `kronos_kernels.api.Kernels` as one launch."""

import math
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from triton import next_power_of_2

from kronos_kernels.api import CALENDAR_SIZES, Embedding, Span
from kronos_kernels.triton import attention, product, sampling, tiling, tokens
from kronos_kernels.triton.memory import BlasProduct, TritonMemory
from kronos_kernels.triton.tiling import HEAD_CHUNK, GpuInfo, parts

_SMALL = 32  # a matrix with no more inputs or outputs than this has nothing to gain from float16
_TOKEN_ROWS, _TOKEN_COLUMNS = 16, 64


class Matrix(NamedTuple):
    weight: Tensor  # [outputs, inputs], float32 or float16
    bias: Tensor
    gated: bool


def _rows(x: Tensor) -> int:
    return math.prod(x.shape[:-1])


class TritonKernels(TritonMemory):
    """A cache is [slots, heads, paths, capacity, 2, size]: each key, then its value.

    With `half`, weights and caches that needn't be exact are float16. Activations and sums are always float32.
    """

    def __init__(self, device: str | torch.device = "cpu", half: bool = False, card: GpuInfo | None = None) -> None:
        super().__init__(device, card)
        self.half = half
        self._calendar_firsts = self.constant(np.array([0, *accumulate(CALENDAR_SIZES)], np.int32))

    def matrix(
        self, weight: np.ndarray, bias: np.ndarray | None = None, *, gated: bool = False, exact: bool = False
    ) -> Matrix:
        if self.half and not exact and min(weight.shape) > _SMALL:
            weight = weight.astype(np.float16)
        return Matrix(
            self.constant(weight), self.constant(np.zeros(len(weight), np.float32) if bias is None else bias), gated
        )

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
    ) -> Tensor:
        return self.zeros(
            (slots, heads, paths, capacity, 2, size), np.float16 if self.half and not exact else np.float32
        )

    def _product(
        self, kernel: Any, x: Tensor, matrix: Matrix, norm: bool, paired: bool, *rest: Any, **constants: Any
    ) -> None:
        weight, bias, _ = matrix
        rows, (outputs, inputs), half = _rows(x), weight.shape, weight.dtype == torch.float16

        def launch(tile: tiling.ProductTile, ready: Tensor | None) -> Any:
            grid = (parts(rows, tile.ROWS) * parts(outputs, tile.COLUMNS),)
            arguments = x, weight, bias, ready, rows, inputs, outputs, norm, *rest
            return self._prepared(kernel, grid, *arguments, **constants, **tile._asdict())

        step = launch(tiling.product_tile(self.card, rows, inputs, outputs, paired, half), None)
        if rows >= (self.card.blas_rows or math.inf) and not half and min(weight.shape) > _SMALL:
            ready = self._empty((rows, outputs))
            step = BlasProduct(
                x.detach().view(rows, inputs), weight, ready.detach(), launch(tiling.FINISH, ready), step
            )
        self._recording.steps.append(step)

    def linear(self, x: Tensor, matrix: Matrix, *, norm: bool = False, residual: Tensor | None = None) -> Tensor:
        out = self._empty((*x.shape[:-1], len(matrix.weight) // (1 + matrix.gated)))
        added = out if residual is None else residual, residual is not None
        self._product(product.linear, x, matrix, norm, matrix.gated, out, *added, GATED=matrix.gated)
        return out

    def norm(self, x: Tensor, gain: Tensor) -> Tensor:
        out, width = self._empty(x.shape), x.shape[-1]
        self._launch(tokens.norm, (_rows(x),), x, gain, out, width, COLUMNS=next_power_of_2(width))
        return out

    def qkv(self, x: Tensor, matrix: Matrix, rotary: Tensor, cache: Tensor, span: Span) -> tuple[Tensor, Tensor]:
        queries = self._empty((*x.shape[:-1], len(matrix.weight) // 3))
        self._heads(x, matrix, queries, rotary, cache, span, rotates=True)
        return queries, cache

    def kv(self, x: Tensor, matrix: Matrix, cache: Tensor, span: Span) -> Tensor:
        self._heads(x, matrix, x, x, cache, span, rotates=False)  # any array stands for one that is not used
        return cache

    def _heads(
        self, x: Tensor, matrix: Matrix, queries: Tensor, rotary: Tensor, cache: Tensor, span: Span, rotates: bool
    ) -> None:
        _, heads, cache_paths, capacity, _, size = cache.shape
        unit = math.gcd(size // 2, 4)
        counts = *x.shape[1:3], heads, size // 2 // unit, cache_paths, capacity, rotates
        self._product(product.project_heads, x, matrix, True, True, queries, rotary, cache, *span, *counts, UNIT=unit)

    def attention(self, q: Tensor, suffix: Tensor, prefix: Tensor | None, span: Span) -> Tensor:
        return self._attend(q, None, suffix, prefix, span)

    def fine_attention(self, table: Tensor, coarse: Tensor, suffix: Tensor, prefix: Tensor, span: Span) -> Tensor:
        return self._attend(table, coarse, suffix, prefix, span)

    def _attend(self, queries: Tensor, ids: Tensor | None, suffix: Tensor, prefix: Tensor | None, span: Span) -> Tensor:
        series, paths, count, _ = (queries if ids is None else ids).shape
        _, heads, own_paths, capacity, _, size = suffix.shape
        tile = tiling.attention_tile(self.card, series * heads, paths, count, size, suffix.dtype == torch.float16)
        tiles = series * heads * parts(paths * count, tile.ROWS) * parts(size, HEAD_CHUNK)
        splits = tiling.attention_splits(self.card, tile, tiles)
        out = sums = scales = self._empty((series, paths, count, heads * size))
        if splits > 1:
            sums, scales = (self._empty((tiles, splits, tile.ROWS, width)) for width in (HEAD_CHUNK, 2))
        arrays = queries, span.start if ids is None else ids, suffix, suffix if prefix is None else prefix, *span
        results = out, sums, scales, self._recording.arrivals
        prefix_entries = 0 if prefix is None else prefix.shape[2] * prefix.shape[3]
        counts = paths, count, heads, own_paths, capacity, prefix_entries, ids is not None
        constants = {"SIZE": size, "SPAN": max(next_power_of_2(2 * size), 16), **tile._asdict()}
        self._launch(attention.attend, (tiles, splits), *arrays, *results, *counts, **constants)
        return out

    def binarise(self, x: Tensor, matrix: Matrix, coarse_bits: int) -> Tensor:
        out, rows, (bits, inputs) = self._empty((*x.shape[:-1], 2), np.int32), _rows(x), matrix.weight.shape
        arguments = x, matrix.weight, matrix.bias, out, rows, inputs, bits, coarse_bits
        self._launch(tokens.binarise, (parts(rows, _TOKEN_ROWS),), *arguments, ROWS=_TOKEN_ROWS)
        return out

    def unbinarise(self, ids: Tensor, matrix: Matrix, coarse_bits: int) -> Tensor:
        width, bits = matrix.weight.shape
        out = self._empty((*ids.shape[:-1], width))
        self._by_tiles(
            tokens.unbinarise, out, ids, matrix.weight, matrix.bias, out, _rows(out), width, bits, coarse_bits
        )
        return out

    def embed(self, ids: Tensor, stamps: Tensor, tables: Embedding) -> Tensor:
        out = self._empty((*ids.shape[:-1], tables.coarse.shape[1]))
        arguments = ids, stamps, *tables, self._calendar_firsts, out, _rows(out), *out.shape[1:]
        self._by_tiles(tokens.embed, out, *arguments, FIELDS=len(CALENDAR_SIZES))
        return out

    def _by_tiles(self, kernel: Any, out: Tensor, *arguments: Any, **constants: Any) -> None:
        grid = parts(_rows(out), _TOKEN_ROWS), parts(out.shape[-1], _TOKEN_COLUMNS)
        self._launch(kernel, grid, *arguments, ROWS=_TOKEN_ROWS, COLUMNS=_TOKEN_COLUMNS, **constants)

    def sample(self, logits: Tensor, uniforms: Tensor, settings: Tensor, coarse: Tensor | None = None) -> Tensor:
        vocabulary, half = logits.shape[-1], coarse is not None
        out, padded = self._empty((*logits.shape[:-1], 1 + half), np.int32), next_power_of_2(vocabulary)
        arguments = logits, uniforms, settings, coarse if half else out, out, half
        warps = min(max(padded // 256, 1), 16)
        self._launch(
            sampling.sample, (_rows(logits),), *arguments, VOCABULARY=vocabulary, TOKENS=padded, num_warps=warps
        )
        return out
