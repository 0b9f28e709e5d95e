"""The Triton kernel set: the operations, with neighbouring ones of a step joined into one launch.

A step is bound by its number of launches and not by its arithmetic. While a pass is recorded, an operation that
completes one of these runs takes the launches before it back, and records fewer in their place:

    take, embed, qkv          embed_and_project
    kv, norm, linear          project_and_score
    linear, linear, sample    linear_pair, and a sampler that applies the norm
    sample, put               a sampler that writes to the buffer

Every operation's result is still written, so a pass may use any of them.
"""

from collections import deque
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from kronos_kernels.api import Embedding, Recorder, Replay, Span
from kronos_kernels.triton import fused, tiling
from kronos_kernels.triton.operations import TritonMatrix, TritonOperations, head_arguments, row_count
from kronos_kernels.triton.tiling import GpuInfo

_LONGEST_RUN = 3


class _Call(NamedTuple):
    """An operation that a later one may be fused with."""

    name: str
    step: int  # its index among the recorded steps
    # Its arguments and its result `out`. Holding them keeps their memory from the results of the next operations,
    # which a fused kernel writes while it still reads these.
    values: SimpleNamespace


def _is_step(x: Tensor) -> bool:
    """Whether `x` has one position for each of so few paths that a fused kernel can take it."""
    return x.shape[2] == 1 and row_count(x) <= tiling.FEW_ROWS


def _buffer_arguments(buffer: Tensor, slots: Tensor, first: Tensor) -> dict[str, Any]:
    _, paths, length, _ = buffer.shape
    return {
        "buffer": buffer,
        "buffer_slots": slots,
        "buffer_first": first,
        "buffer_paths": paths,
        "buffer_length": length,
    }


class TritonKernels(TritonOperations):
    """`kronos_kernels.api.Kernels` in Triton. Activations and sums are always float32.

    Args:
        device: a CUDA device, or "cpu" for Triton's interpreter.
        half: whether the weights and caches that need not be exact are float16.
        gpu: the GPU to choose tiles for, if not the device's own.
    """

    def __init__(self, device: str | torch.device = "cpu", half: bool = False, gpu: GpuInfo | None = None) -> None:
        super().__init__(device, half, gpu)
        # A tensor is hashed by its identity, and is kept alive as a key.
        self._stacked_matrices: dict[tuple[Tensor, ...], TritonMatrix] = {}

    def recorder(self) -> Recorder:
        """See `Memory.recorder`."""
        record = super().recorder()

        def record_fused(run: Callable[[], None]) -> Replay:
            def run_noting_calls() -> None:
                self._local.calls = deque(maxlen=_LONGEST_RUN - 1)
                try:
                    run()
                finally:
                    del self._local.calls

            return record(run_noting_calls)

        return record_fused

    def _empty(self, shape: tuple[int, ...], dtype: type = np.float32) -> Tensor:
        calls = self._local.calls
        if calls and calls[-1].step < len(self._recording.steps) - 1:
            calls.clear()  # Another operation came between, so their memory is free again.
        return super()._empty(shape, dtype)

    def _note(self, name: str, out: Tensor, **values: Any) -> None:
        """Remember the operation that was just recorded, if it is one of a step."""
        if _is_step(out):
            self._local.calls.append(_Call(name, len(self._recording.steps) - 1, SimpleNamespace(out=out, **values)))

    def _last(self, *names: str) -> list[SimpleNamespace]:
        """The values of the last operations if they have these `names`, and otherwise an empty list."""
        calls = list(self._local.calls)[-len(names) :]
        expected = list(enumerate(names, len(self._recording.steps) - len(names)))
        if [(call.step, call.name) for call in calls] != expected:
            return []
        return [call.values for call in calls]

    def _take_back(self, launches: int) -> None:
        del self._recording.steps[-launches:]
        self._local.calls.clear()

    def _record_fused(self, kernel: Any, x: Tensor, matrix: TritonMatrix, **named: Any) -> None:
        """Record a kernel of fused.py. `named` holds its arguments, apart from those that `x` and `matrix` give."""
        outputs, inputs = matrix.weight.shape
        rows, tile = row_count(x), tiling.fused_tile(inputs, embeds=kernel is fused.embed_and_project)
        grid = (cdiv(rows, tile.ROWS) * cdiv(outputs, tile.COLUMNS),)
        named |= {"x": x, "weight": matrix.weight, "bias": matrix.bias, "rows": rows, "outputs": outputs}
        self._record(kernel, grid, **named, INPUTS=inputs, **tile._asdict())

    def _stacked(self, top: TritonMatrix, operands: tuple[Tensor, ...], below: Callable[..., Any]) -> TritonMatrix:
        """The matrix `top` with more rows under it. It is made once, on the host, in float64.

        `below` takes the weight and the bias of `top` and then the `operands`, and returns those of the new rows.
        """
        key = (top.weight, top.bias, *operands)
        if key not in self._stacked_matrices:
            arrays = [self.read(array).astype(np.float64) for array in key]
            weight, bias = (np.concatenate(parts) for parts in zip(arrays[:2], below(*arrays), strict=True))
            exact = any(array.ndim == 2 and array.dtype == torch.float32 for array in key)
            stacked = self.matrix(weight.astype(np.float32), bias.astype(np.float32), exact=exact)
            self._stacked_matrices.setdefault(key, stacked)  # Another thread's graph may already use its own.
        return self._stacked_matrices[key]

    def take(self, buffer: Tensor, slots: Tensor | None, first: Tensor, paths: int, count: int) -> Tensor:
        """See `Memory.take`."""
        out = super().take(buffer, slots, first, paths, count)
        if slots is not None:
            self._note("take", out, source=_buffer_arguments(buffer, slots, first))
        return out

    def embed(self, ids: Tensor, stamps: Tensor, tables: Embedding) -> Tensor:
        """See `Kernels.embed`."""
        out = super().embed(ids, stamps, tables)
        self._note("embed", out, ids=ids, stamps=stamps, tables=tables)
        return out

    def qkv(self, x: Tensor, matrix: TritonMatrix, rotary: Tensor, cache: Tensor, span: Span) -> tuple[Tensor, Tensor]:
        """See `Kernels.qkv`."""
        match self._last("take", "embed"):
            case [take, embed] if embed.ids is take.out and x is embed.out:
                queries = self._empty((*x.shape[:-1], len(matrix.weight) // 3))
                self._take_back(2)
                self._record_fused(
                    fused.embed_and_project,
                    x,
                    matrix,
                    **take.source,
                    **self._embedding_arguments(take.out, embed.stamps, embed.tables),
                    **head_arguments(x, cache, span),
                    prefix_length=span.prefix_length,
                    queries=queries,
                    rotary=rotary,
                )
                return queries, cache
        return super().qkv(x, matrix, rotary, cache, span)

    def kv(self, x: Tensor, matrix: TritonMatrix, cache: Tensor, span: Span) -> Tensor:
        """See `Kernels.kv`."""
        super().kv(x, matrix, cache, span)
        self._note("kv", x, matrix=matrix, heads=head_arguments(x, cache, span))
        return cache

    def norm(self, x: Tensor, gain: Tensor) -> Tensor:
        """See `Kernels.norm`."""
        out = super().norm(x, gain)
        self._note("norm", out, x=x, gain=gain)
        return out

    def linear(self, x: Tensor, matrix: TritonMatrix, *, norm: bool = False, residual: Tensor | None = None) -> Tensor:
        """See `Kernels.linear`."""
        is_plain = not (norm or matrix.gated) and residual is None
        match self._last("kv", "norm"):
            case [kv, normed] if is_plain and normed.x is kv.out and x is normed.out:
                return self._project_and_score(kv, normed, matrix)
        out = super().linear(x, matrix, norm=norm, residual=residual)
        if not matrix.gated and not norm and residual is not None and x.shape == out.shape:
            self._note("square linear with residual", out, x=x, matrix=matrix, residual=residual)
        elif not matrix.gated and norm and residual is None:
            self._note("linear with norm", out, x=x, matrix=matrix)
        return out

    def _project_and_score(self, kv: SimpleNamespace, norm: SimpleNamespace, matrix: TritonMatrix) -> Tensor:
        operands = (matrix.weight, matrix.bias, norm.gain)
        stacked = self._stacked(kv.matrix, operands, lambda _, __, weight, bias, gain: (weight * gain, bias))
        logits = self._empty((*norm.x.shape[:-1], len(matrix.weight)))
        self._take_back(2)
        self._record_fused(
            fused.project_and_score, norm.x, stacked, gain=norm.gain, hidden=norm.out, logits=logits, **kv.heads
        )
        return logits

    def sample(
        self, logits: Tensor, uniforms: Tensor, settings: Tensor, order: Tensor, coarse: Tensor | None = None
    ) -> Tensor:
        """See `Kernels.sample`."""
        named = self._sample_arguments(logits, uniforms, settings, order, coarse)
        match self._last("square linear with residual", "linear with norm"):
            case [first, second] if second.x is first.out and logits is second.out:
                named |= self._linear_pair(first, second)
        self._record_sample(**named)
        self._note("sample", named["out"], named=named)
        return named["out"]

    def _linear_pair(self, first: SimpleNamespace, second: SimpleNamespace) -> dict[str, Any]:
        """Record two linear layers at once, and return the arguments with which the sampler finishes the second."""
        second_weight = second.matrix.weight
        stacked = self._stacked(first.matrix, (second_weight,), lambda weight, bias, by: (by @ weight, by @ bias))
        sums = self._empty(second.out.shape)
        self._take_back(2)
        self._record_fused(
            fused.linear_pair,
            first.x,
            stacked,
            residual=first.residual,
            second_weight=second_weight,
            out=first.out,
            second_out=sums,
        )
        width = first.out.shape[-1]
        return {
            "sums": sums,
            "x": first.out,
            "bias": second.matrix.bias,
            "WIDTH": width,
            "PADDED_WIDTH": next_power_of_2(width),
        }

    def put(self, buffer: Tensor, slots: Tensor, first: Tensor, values: Tensor) -> Tensor:
        """See `Memory.put`."""
        match self._last("sample"):
            case [sample] if values is sample.out:
                self._take_back(1)
                self._record_sample(**sample.named | _buffer_arguments(buffer, slots, first))
                return buffer
        return super().put(buffer, slots, first, values)
