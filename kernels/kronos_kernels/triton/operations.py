"""Each operation of `kronos_kernels.api.Kernels` as one launch.

An optional array is passed as a flag and a pointer, so that it needs no kernel of its own. When the array is missing,
any other array of its type stands in for it, and the kernel makes no use of it.
"""

import math
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from kronos_kernels.api import CALENDAR_SIZES, Embedding, Span
from kronos_kernels.triton import attention, product, sampling, tiling, tokens
from kronos_kernels.triton.launch import Launch
from kronos_kernels.triton.memory import BlasProduct, TritonMemory
from kronos_kernels.triton.tiling import HEAD_CHUNK, GpuInfo

_SMALL = 32  # A matrix with no more inputs or outputs than this gains nothing from float16 or from cuBLAS.


class TritonMatrix(NamedTuple):
    """The weights of a linear layer."""

    weight: Tensor  # [outputs, inputs], float32 or float16
    bias: Tensor
    gated: bool


def row_count(x: Tensor) -> int:
    """The number of rows of `x`, whose last dimension is its width."""
    return math.prod(x.shape[:-1])


def head_arguments(x: Tensor, cache: Tensor, span: Span) -> dict[str, Any]:
    """The arguments that tell a kernel where in the `cache` the keys and values of `x` go, given their `span`."""
    _, heads, cache_paths, capacity, _, size = cache.shape
    unit = math.gcd(size // 2, 4)
    return {
        "cache": cache,
        "slots": span.slots,
        "start": span.start,
        "paths": x.shape[1],
        "heads": heads,
        "units": size // 2 // unit,
        "cache_paths": cache_paths,
        "capacity": capacity,
        "UNIT": unit,
    }


def _token_tiles(out: Tensor) -> dict[str, Any]:
    """The grid and the tile of a kernel of tokens.py that fills `out`."""
    tile = tiling.token_tile()
    return {"grid": (cdiv(row_count(out), tile.ROWS), cdiv(out.shape[-1], tile.COLUMNS)), **tile._asdict()}


class TritonOperations(TritonMemory):
    """`TritonKernels` without the fusion of neighbouring operations. It takes the same arguments."""

    def __init__(self, device: str | torch.device = "cpu", half: bool = False, gpu: GpuInfo | None = None) -> None:
        super().__init__(device, gpu)
        self.half = half
        self._calendar_offsets = self.constant(np.array([0, *accumulate(CALENDAR_SIZES)], np.int32))

    def matrix(
        self, weight: np.ndarray, bias: np.ndarray | None = None, *, gated: bool = False, exact: bool = False
    ) -> TritonMatrix:
        """See `Kernels.matrix`."""
        if self.half and not exact and min(weight.shape) > _SMALL:
            weight = weight.astype(np.float16)
        if bias is None:
            bias = np.zeros(len(weight), np.float32)
        return TritonMatrix(self.constant(weight), self.constant(bias), gated)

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
        """See `Kernels.cache`. The layout is [slots, heads, paths, capacity, 2, size]: each key, then its value."""
        dtype = np.float16 if self.half and not exact else np.float32
        return self.zeros((slots, heads, paths, capacity, 2, size), dtype)

    def _record_product(self, kernel: Any, x: Tensor, matrix: TritonMatrix, *, paired: bool, **named: Any) -> None:
        """Record a kernel of product.py. `named` holds its arguments, apart from those that `x` and `matrix` give."""
        weight = matrix.weight
        rows = row_count(x)
        outputs, inputs = weight.shape
        half = weight.dtype == torch.float16

        def launch(tile: tiling.ProductTile, blas_result: Tensor | None) -> Launch:
            return self._launch_of(
                kernel,
                grid=(cdiv(rows, tile.ROWS) * cdiv(outputs, tile.COLUMNS),),
                x=x,
                weight=weight,
                bias=matrix.bias,
                blas_result=blas_result,
                rows=rows,
                inputs=inputs,
                outputs=outputs,
                INPUTS=inputs if tile.SPLIT_K > 1 else None,
                **named,
                **tile._asdict(),
            )

        fused = launch(tiling.product_tile(self.gpu, rows, inputs, outputs, paired, half), None)
        blas_rows = self.gpu.blas_rows
        if blas_rows and rows >= blas_rows and not half and min(inputs, outputs) > _SMALL:
            result = self._empty((rows, outputs))
            epilogue = launch(tiling.EPILOGUE, result)
            step = BlasProduct(x.detach().view(rows, inputs), weight, result.detach(), epilogue, fused)
            self._recording.steps.append(step)
        else:
            self._recording.steps.append(fused)

    def linear(self, x: Tensor, matrix: TritonMatrix, *, norm: bool = False, residual: Tensor | None = None) -> Tensor:
        """See `Kernels.linear`."""
        width = len(matrix.weight) // 2 if matrix.gated else len(matrix.weight)
        out = self._empty((*x.shape[:-1], width))
        self._record_product(
            product.linear,
            x,
            matrix,
            paired=matrix.gated,
            NORM=norm,
            out=out,
            residual=out if residual is None else residual,
            has_residual=residual is not None,
            GATED=matrix.gated,
        )
        return out

    def norm(self, x: Tensor, gain: Tensor) -> Tensor:
        """See `Kernels.norm`."""
        out, width = self._empty(x.shape), x.shape[-1]
        self._record(tokens.norm, (row_count(x),), x=x, gain=gain, out=out, width=width, COLUMNS=next_power_of_2(width))
        return out

    def qkv(self, x: Tensor, matrix: TritonMatrix, rotary: Tensor, cache: Tensor, span: Span) -> tuple[Tensor, Tensor]:
        """See `Kernels.qkv`."""
        queries = self._empty((*x.shape[:-1], len(matrix.weight) // 3))
        self._project_heads(x, matrix, queries, rotary, cache, span)
        return queries, cache

    def kv(self, x: Tensor, matrix: TritonMatrix, cache: Tensor, span: Span) -> Tensor:
        """See `Kernels.kv`."""
        self._project_heads(x, matrix, None, None, cache, span)
        return cache

    def _project_heads(
        self, x: Tensor, matrix: TritonMatrix, queries: Tensor | None, rotary: Tensor | None, cache: Tensor, span: Span
    ) -> None:
        self._record_product(
            product.project_heads,
            x,
            matrix,
            paired=True,
            **head_arguments(x, cache, span),
            queries=x if queries is None else queries,
            rotary=x if rotary is None else rotary,
            prefix_length=span.prefix_length,
            count=x.shape[2],
            has_queries=queries is not None,
        )

    def attention(self, q: Tensor, suffix: Tensor, prefix: Tensor | None, span: Span) -> Tensor:
        """See `Kernels.attention`."""
        return self._attend(q, None, suffix, prefix, span)

    def fine_attention(self, table: Tensor, coarse: Tensor, suffix: Tensor, prefix: Tensor, span: Span) -> Tensor:
        """See `Kernels.fine_attention`."""
        return self._attend(table, coarse, suffix, prefix, span)

    def _attend(self, queries: Tensor, ids: Tensor | None, suffix: Tensor, prefix: Tensor | None, span: Span) -> Tensor:
        series, paths, count, _ = queries.shape if ids is None else ids.shape
        _, heads, suffix_paths, capacity, _, size = suffix.shape
        tile = tiling.attention_tile(self.gpu, series * heads, paths, count, size, half=suffix.dtype == torch.float16)
        tiles = series * heads * cdiv(paths * count, tile.ROWS) * cdiv(size, HEAD_CHUNK)
        splits = tiling.attention_splits(self.gpu, tile, tiles)
        out = self._empty((series, paths, count, heads * size))
        split_sums = split_stats = out
        if splits > 1:
            split_sums = self._empty((tiles, splits, tile.ROWS, HEAD_CHUNK))
            split_stats = self._empty((tiles, splits, tile.ROWS, 2))
        self._record(
            attention.attend,
            grid=(tiles, splits),
            queries=queries,
            ids=span.start if ids is None else ids,
            suffix=suffix,
            prefix=suffix if prefix is None else prefix,
            slots=span.slots,
            prefix_length=span.prefix_length,
            start=span.start,
            out=out,
            split_sums=split_sums,
            split_stats=split_stats,
            arrivals=self._recording.arrivals,
            paths=paths,
            count=count,
            heads=heads,
            suffix_paths=suffix_paths,
            capacity=capacity,
            prefix_entries=0 if prefix is None else prefix.shape[2] * prefix.shape[3],
            has_ids=ids is not None,
            SIZE=size,
            PADDED_ENTRY=max(next_power_of_2(2 * size), 16),
            **tile._asdict(),
        )
        return out

    def binarise(self, x: Tensor, matrix: TritonMatrix, coarse_bits: int) -> Tensor:
        """See `Kernels.binarise`."""
        bits, inputs = matrix.weight.shape
        tile = tiling.token_tile()
        out = self._empty((*x.shape[:-1], 2), np.int32)
        self._record(
            tokens.binarise,
            grid=(cdiv(row_count(x), tile.ROWS),),
            x=x,
            weight=matrix.weight,
            bias=matrix.bias,
            out=out,
            rows=row_count(x),
            inputs=inputs,
            bits=bits,
            coarse_bits=coarse_bits,
            ROWS=tile.ROWS,
            num_warps=tile.num_warps,
        )
        return out

    def unbinarise(self, ids: Tensor, matrix: TritonMatrix, coarse_bits: int) -> Tensor:
        """See `Kernels.unbinarise`."""
        width, bits = matrix.weight.shape
        out = self._empty((*ids.shape[:-1], width))
        self._record(
            tokens.unbinarise,
            **_token_tiles(out),
            tokens=ids,
            weight=matrix.weight,
            bias=matrix.bias,
            out=out,
            rows=row_count(out),
            width=width,
            bits=bits,
            coarse_bits=coarse_bits,
        )
        return out

    def embed(self, ids: Tensor, stamps: Tensor, tables: Embedding) -> Tensor:
        """See `Kernels.embed`."""
        series, paths, count, _ = ids.shape
        width = tables.coarse.shape[1]
        out = self._empty((series, paths, count, width))
        self._record(
            tokens.embed,
            **_token_tiles(out),
            **self._embedding_arguments(ids, stamps, tables),
            out=out,
            rows=row_count(out),
            paths=paths,
            count=count,
            width=width,
        )
        return out

    def _embedding_arguments(self, ids: Tensor, stamps: Tensor, tables: Embedding) -> dict[str, Any]:
        calendar = {"calendar_offsets": self._calendar_offsets, "FIELDS": len(CALENDAR_SIZES)}
        return {"tokens": ids, "stamps": stamps, **tables._asdict(), **calendar}

    def sample(
        self, logits: Tensor, uniforms: Tensor, settings: Tensor, order: Tensor, coarse: Tensor | None = None
    ) -> Tensor:
        """See `Kernels.sample`."""
        named = self._sample_arguments(logits, uniforms, settings, order, coarse)
        self._record_sample(**named)
        return named["out"]

    def _sample_arguments(
        self, logits: Tensor, uniforms: Tensor, settings: Tensor, order: Tensor, coarse: Tensor | None
    ) -> dict[str, Any]:
        """The arguments of a sampler that does nothing else, with a new array `out` for its result."""
        out = self._empty((*logits.shape[:-1], 1 if coarse is None else 2), np.int32)
        return {
            "logits": logits,
            "uniforms": uniforms,
            "settings": settings,
            "order": order,
            "coarse": out if coarse is None else coarse,
            "out": out,
            "subtoken": 0 if coarse is None else 1,
            **dict.fromkeys(["sums", "x", "bias", "WIDTH", "PADDED_WIDTH", "buffer", "buffer_slots", "buffer_first"]),
            "buffer_paths": 0,
            "buffer_length": 0,
        }

    def _record_sample(self, logits: Tensor, **named: Any) -> None:
        vocabulary = logits.shape[-1]
        self._record(
            sampling.sample,
            grid=(row_count(logits),),
            logits=logits,
            paths=logits.shape[1],
            **named,
            VOCABULARY=vocabulary,
            **tiling.sample_tile(vocabulary)._asdict(),
        )
