"""Each operation of `kronos_kernels.api.Kernels`, written for clarity."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kronos_kernels.api import CALENDAR_SIZES, NO_TOKEN, NORM_EPSILON, Embedding, Span
from kronos_kernels.reference.memory import TorchMemory, positions


class ReferenceMatrix(NamedTuple):
    """A linear layer, as the checkpoint lays it out."""

    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None
    gated: bool


class ReferenceCache(NamedTuple):
    """The keys and values of one attention layer."""

    keys: Tensor  # [slots, heads, paths, capacity, size]
    values: Tensor


def _rms_norm(x: Tensor) -> Tensor:
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + NORM_EPSILON)


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    """Apply the rotary embedding to x [S, N, T, heads, size], with cosines and sines [S, T, 2, size / 2]."""
    cos, sin = angles[:, None, :, None].unbind(-2)
    low, high = x.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def _of_batch(cache: ReferenceCache, span: Span, paths: int) -> ReferenceCache:
    """The part of a cache that belongs to a call's series and paths."""
    if span.slots is None:
        return cache
    return ReferenceCache(cache.keys[span.slots, :, :paths], cache.values[span.slots, :, :paths])


def _masked(scores: Tensor, visible: Tensor) -> Tensor:
    """In scores [S, heads, N, T, keys], hide all but the first visible[S, T] keys."""
    hidden = torch.arange(scores.shape[-1], device=scores.device) >= visible[:, None, None, :, None]
    return scores.masked_fill(hidden, -torch.inf)


class ReferenceKernels(TorchMemory):
    """`kronos_kernels.api.Kernels` in float32. That interface documents the arguments and results of each method."""

    def matrix(
        self, weight: np.ndarray, bias: np.ndarray | None = None, *, gated: bool = False, exact: bool = False
    ) -> ReferenceMatrix:
        """Return the layer on the device. Every matrix is exact here."""
        return ReferenceMatrix(self.constant(weight), None if bias is None else self.constant(bias), gated)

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
    ) -> ReferenceCache:
        """Return an empty cache, with no padding."""
        shape = (slots, heads, paths, capacity, size)
        return ReferenceCache(self.zeros(shape, np.float32), self.zeros(shape, np.float32))

    def linear(
        self, x: Tensor, matrix: ReferenceMatrix, *, norm: bool = False, residual: Tensor | None = None
    ) -> Tensor:
        """Return residual + matrix(x), with the norm and the gate where they are asked for."""
        y = functional.linear(_rms_norm(x) if norm else x, matrix.weight, matrix.bias)
        if matrix.gated:
            gate, up = y.chunk(2, -1)
            y = functional.silu(gate) * up
        return y if residual is None else residual + y

    def norm(self, x: Tensor, gain: Tensor) -> Tensor:
        """Return the RMSNorm of `x`, times `gain`."""
        return _rms_norm(x) * gain

    def qkv(
        self, x: Tensor, matrix: ReferenceMatrix, rotary: Tensor, cache: ReferenceCache, span: Span
    ) -> tuple[Tensor, ReferenceCache]:
        """Cache the rotated keys and the values of `x`, and return its rotated queries and the cache."""
        q, k, v = self._heads(x, matrix, cache)
        angles = rotary[positions(span.prefix_length + span.start, x.shape[2])]
        return _rotate(q, angles).flatten(-2), self._store(cache, _rotate(k, angles), v, span)

    def kv(self, x: Tensor, matrix: ReferenceMatrix, cache: ReferenceCache, span: Span) -> ReferenceCache:
        """Cache the keys and values of `x`, and return the cache."""
        k, v = self._heads(x, matrix, cache)
        return self._store(cache, k, v, span)

    def _heads(self, x: Tensor, matrix: ReferenceMatrix, cache: ReferenceCache) -> tuple[Tensor, ...]:
        """Normalise and project, and split the result into its parts of [S, N, T, heads, size]."""
        _, heads, _, _, size = cache.keys.shape
        return self.linear(x, matrix, norm=True).unflatten(-1, (-1, heads, size)).unbind(-3)

    def _store(self, cache: ReferenceCache, k: Tensor, v: Tensor, span: Span) -> ReferenceCache:
        """Write keys and values [S, N, T, heads, size] from span.start on."""
        series, paths, count = k.shape[:3]
        slots = torch.arange(series, device=k.device) if span.slots is None else span.slots
        for part, new in zip(cache, (k, v), strict=True):
            part[slots[:, None], :, :paths, positions(span.start, count)] = new.permute(0, 2, 3, 1, 4)
        return cache

    def attention(self, q: Tensor, suffix: ReferenceCache, prefix: ReferenceCache | None, span: Span) -> Tensor:
        """Return the causal attention of `q` over the prefix and the suffix."""
        return self._attend(q, suffix, prefix, span, positions(span.start + 1, q.shape[2]))

    def fine_attention(
        self, table: Tensor, coarse: Tensor, suffix: ReferenceCache, prefix: ReferenceCache, span: Span
    ) -> Tensor:
        """Return the attention of table[coarse] over the prefix and the suffix."""
        return self._attend(table[coarse[..., 0]], suffix, prefix, span, span.start[:, None])

    def _attend(
        self, q: Tensor, suffix: ReferenceCache, prefix: ReferenceCache | None, span: Span, visible: Tensor
    ) -> Tensor:
        """Attend over the prefix and the first visible[S, T] positions of the suffix."""
        _, paths, count, _ = q.shape
        suffix = _of_batch(suffix, span, paths)
        q = q.unflatten(-1, (suffix.keys.shape[1], -1)).permute(0, 3, 1, 2, 4)  # [S, heads, N, T, size]
        scores = _masked(q @ suffix.keys.mT, visible)
        if prefix is None:
            mixed = scores.softmax(-1) @ suffix.values
        else:
            # The paths of a series share its prefix, so one product scores all their queries against it.
            keys, values = (part[:, :, 0] for part in _of_batch(prefix, span, 1))
            prefix_scores = (q.flatten(2, 3) @ keys.mT).unflatten(2, (paths, count))
            prefix_scores = _masked(prefix_scores, span.prefix_length[:, None])
            weights = torch.cat([prefix_scores, scores], -1).softmax(-1)
            split = keys.shape[2]
            mixed = (weights[..., :split].flatten(2, 3) @ values).unflatten(2, (paths, count))
            mixed = mixed + weights[..., split:] @ suffix.values
        return mixed.permute(0, 2, 3, 1, 4).flatten(-2)

    def binarise(self, x: Tensor, matrix: ReferenceMatrix, coarse_bits: int) -> Tensor:
        """Return the signs of matrix(x), packed into two subtokens."""
        bits = (self.linear(x, matrix) > 0).int()
        halves = bits[..., :coarse_bits], bits[..., coarse_bits:]
        return torch.stack([(half * self._powers(half.shape[-1])).sum(-1) for half in halves], -1).int()

    def unbinarise(self, tokens: Tensor, matrix: ReferenceMatrix, coarse_bits: int) -> Tensor:
        """Return matrix(bits), where the bits of `tokens` are -1 and 1."""
        widths = coarse_bits, matrix.weight.shape[1] - coarse_bits
        bits = torch.cat([tokens[..., i, None] // self._powers(width) % 2 for i, width in enumerate(widths)], -1)
        return self.linear(bits.float() * 2 - 1, matrix)

    def _powers(self, count: int) -> Tensor:
        return 2 ** torch.arange(count, dtype=torch.int32, device=self.device)

    def embed(self, tokens: Tensor, stamps: Tensor, tables: Embedding) -> Tensor:
        """Return the sum of the embeddings of `tokens` and `stamps`."""
        offsets = accumulate(CALENDAR_SIZES[:-1], initial=0)
        rows = torch.stack([stamps[..., field] + offset for field, offset in enumerate(offsets)], -1)
        return tables.coarse[tokens[..., 0]] + tables.fine[tokens[..., 1]] + tables.calendar[rows].sum(-2)[:, None]

    def sample(
        self, logits: Tensor, uniforms: Tensor, settings: Tensor, order: Tensor, coarse: Tensor | None = None
    ) -> Tensor:
        """Return a coarse subtoken drawn from `logits` or, given `coarse`, that and a fine one."""
        temperature, top_k, top_p = settings.unbind()
        vocabulary = logits.shape[-1]
        logits = logits.index_select(-1, order)
        ranked = logits.topk(vocabulary).values
        best = ranked[..., :1]
        mass = ((ranked - best) / temperature).exp().cumsum(-1)
        # Either filter keeps the tokens down to some rank, and all that tie with the one at that rank.
        within_p = (mass <= top_p * mass[..., -1:]).sum(-1, keepdim=True)
        last_kept = torch.where(top_k > 0, top_k.long() - 1, within_p).clamp(max=vocabulary - 1)
        kept = logits >= ranked.gather(-1, last_kept)
        weights = torch.where(kept, ((logits - best) / temperature).exp(), 0.0)
        cdf = weights.cumsum(-1)
        target = uniforms[:, :, 0 if coarse is None else 1, None, None] * cdf[..., -1:]
        # The last token with any weight also takes what rounding leaves over.
        ranks = torch.arange(vocabulary, device=logits.device)
        last = torch.where(weights > 0, ranks, 0).amax(-1, keepdim=True)
        rank = torch.where((cdf > target) & (weights > 0), ranks, last).amin(-1, keepdim=True)
        drawn = torch.where(logits.isfinite().all(-1, keepdim=True), order[rank], NO_TOKEN)
        return drawn if coarse is None else torch.cat([coarse, drawn], -1)
