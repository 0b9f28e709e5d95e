"""The causal block that the tokenizer and the predictor share. Attribute names are the checkpoint's."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kronos_kernels.api import NORM_EPSILON
from kronos_rt.model.config import ROPE_BASE, Config

_CPU_QUERIES = 128


class Norm(nn.RMSNorm):
    def __init__(self, width: int) -> None:
        super().__init__(width, NORM_EPSILON)

    def forward(self, x: Tensor) -> Tensor:
        return _CpuNorm.apply(x, self.weight) if x.is_cpu and x.dtype == torch.float32 else super().forward(x)


class _CpuNorm(torch.autograd.Function):
    """RMSNorm with its gradient written out. On a CPU torch has no fused one, and makes twice the passes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor) -> Tensor:
        scale = (torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / x.shape[-1] + NORM_EPSILON).rsqrt()
        unit = x * scale
        ctx.save_for_backward(unit, scale, gain)
        return unit * gain

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor]:
        unit, scale, gain = ctx.saved_tensors
        products = gradients[0] * unit
        along = (products @ gain)[..., None] / unit.shape[-1]
        return (gradients[0] * gain).addcmul_(unit, along, value=-1).mul_(scale), products.flatten(0, -2).sum(0)


class Rotary(nn.Module):
    inv_freq: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("inv_freq", 1 / ROPE_BASE ** (torch.arange(0, size, 2, dtype=torch.float32) / size))

    def forward(self, x: Tensor) -> Tensor:
        """Rotate x [batch, time, heads, size], whose neighbouring features are pairs, as complex numbers."""
        angles = torch.arange(x.shape[1], device=x.device)[:, None, None] * self.inv_freq.float()
        pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * torch.complex(angles.cos(), angles.sin())).flatten(-2).to(x.dtype)


class Attention(nn.Module):
    """Causal attention of queries that stand at the last positions of the context."""

    def __init__(self, width: int, heads: int, dropout: float = 0.0, *, rotate: bool = True) -> None:
        super().__init__()
        self.heads, self.dropout, self.rotate = heads, dropout, rotate
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (nn.Linear(width, width) for _ in range(4))
        self.rotary = Rotary(width // heads)  # in the checkpoint even where nothing is rotated

    def forward(self, queries: Tensor, context: Tensor) -> Tensor:
        q = self._project(self.q_proj, queries, self.rotate)
        k = self._project(self.k_proj, context, self.rotate)
        v = self._project(self.v_proj, context, False)
        mixed = _attend(q, k, v, self.dropout if self.training else 0.0)
        return self.out_proj(mixed.transpose(1, 2).flatten(2))

    def _project(self, linear: nn.Linear, x: Tensor, rotate: bool) -> Tensor:
        """[batch, heads, time, size]"""
        if not rotate:
            return linear(x).unflatten(-1, (self.heads, -1)).transpose(1, 2)
        # The checkpoint pairs feature i with i + size / 2. Scores don't depend on the order of features, so
        # moving each pair's weights together makes the rotation one complex product.
        weight, bias = (
            tensor.unflatten(0, (self.heads, 2, -1)).transpose(1, 2).flatten(0, 2)
            for tensor in (linear.weight, linear.bias)
        )
        return self.rotary(F.linear(x, weight, bias).unflatten(-1, (self.heads, -1))).transpose(1, 2)


def _attend(q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
    asked, known = q.shape[2], k.shape[2]
    # Torch's CPU kernel works through masked scores too, so long windows go faster in slices that end early.
    rows = _CPU_QUERIES if q.is_cpu and 2 * _CPU_QUERIES <= asked <= 8 * _CPU_QUERIES else asked
    if rows == known:
        return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)
    parts, seen = [], known - asked
    for queries in q.split(rows, 2):
        before, seen = seen, seen + queries.shape[2]
        mask = q.new_full((seen - before, seen), -torch.inf).triu(before + 1)
        parts.append(F.scaled_dot_product_attention(queries, k[:, :, :seen], v[:, :, :seen], mask, dropout))
    return torch.cat(parts, 2)


class FeedForward(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.w1, self.w3 = nn.Linear(width, hidden, bias=False), nn.Linear(width, hidden, bias=False)
        self.w2 = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.norm1 = Norm(config.d_model)
        self.self_attn = Attention(config.d_model, config.n_heads, config.attn_dropout_p)
        self.norm2 = Norm(config.d_model)
        self.ffn = FeedForward(config.d_model, config.ff_dim)
        self.resid_dropout, self.ffn_dropout = nn.Dropout(config.resid_dropout_p), nn.Dropout(config.ffn_dropout_p)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm1(x)
        x = x + self.resid_dropout(self.self_attn(normed, normed))
        return x + self.ffn_dropout(self.ffn(self.norm2(x)))


def stack(config: Config, blocks: int) -> nn.Sequential:
    return nn.Sequential(*(Block(config) for _ in range(blocks)))
