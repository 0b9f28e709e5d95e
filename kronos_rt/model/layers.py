"""The causal block that the tokenizer and the predictor share. Attribute names are the checkpoint's."""

from typing import Any

from kronos_kernels.api import NORM_EPSILON
from kronos_rt.model.config import ROPE_BASE, Config
from kronos_rt.model.pytorch import F, Tensor, nn, torch

_CPU_CHUNK = 128  # the number of queries that attend in one call on a CPU


class Norm(nn.RMSNorm):
    """RMSNorm with the model's epsilon, over `width` features."""

    def __init__(self, width: int) -> None:
        super().__init__(width, NORM_EPSILON)

    def forward(self, x: Tensor) -> Tensor:
        """Return x [..., width], normalised and multiplied by the gain."""
        if x.is_cpu and x.dtype == torch.float32:
            return _CpuNorm.apply(x, self.weight)
        return super().forward(x)


class _CpuNorm(torch.autograd.Function):
    """RMSNorm with a hand-written gradient. Torch's is not fused on a CPU, and passes over memory twice as often."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor) -> Tensor:
        mean_square = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / x.shape[-1]
        scale = (mean_square + NORM_EPSILON).rsqrt()
        normalised = x * scale
        ctx.save_for_backward(normalised, scale, gain)
        return normalised * gain

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor]:
        (gradient,) = gradients
        normalised, scale, gain = ctx.saved_tensors
        products = gradient * normalised
        # The output does not depend on the length of x, so the part of the gradient along x is taken out.
        projection = (products @ gain)[..., None] / normalised.shape[-1]
        x_gradient = (gradient * gain).addcmul_(normalised, projection, value=-1).mul_(scale)
        gain_gradient = products.flatten(0, -2).sum(0)
        return x_gradient, gain_gradient


class Rotary(nn.Module):
    """Rotary position embedding (RoPE) for heads of `size` features."""

    inv_freq: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("inv_freq", 1 / ROPE_BASE ** (torch.arange(0, size, 2, dtype=torch.float32) / size))

    def forward(self, x: Tensor) -> Tensor:
        """Return x [batch, time, heads, size] rotated by position. Two neighbouring features are a complex number."""
        angles = torch.arange(x.shape[1], device=x.device)[:, None, None] * self.inv_freq.float()
        pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * torch.complex(angles.cos(), angles.sin())).flatten(-2).to(x.dtype)


class Attention(nn.Module):
    """Causal multi-head attention.

    Args:
        width: the number of features.
        heads: the number of heads.
        dropout: the dropout of attention weights in training.
        rotate: whether queries and keys get rotary position embeddings.
    """

    def __init__(self, width: int, heads: int, dropout: float = 0.0, *, rotate: bool = True) -> None:
        super().__init__()
        self.d_model, self.n_heads, self.head_dim = width, heads, width // heads  # the reference's names
        self.dropout, self.rotate = dropout, rotate
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (nn.Linear(width, width) for _ in range(4))
        self.rotary = Rotary(self.head_dim)  # the checkpoint stores its buffer even where nothing is rotated

    def forward(self, queries: Tensor, context: Tensor) -> Tensor:
        """Let each query attend to the context up to its own position.

        Args:
            queries: [batch, count, width], for the last `count` positions of the context.
            context: [batch, time, width], from which the keys and values are made.

        Returns:
            [batch, count, width].
        """
        q = self._project(self.q_proj, queries, self.rotate)
        k = self._project(self.k_proj, context, self.rotate)
        v = self._project(self.v_proj, context, False)
        mixed = _attend(q, k, v, self.dropout if self.training else 0.0)
        return self.out_proj(mixed.transpose(1, 2).flatten(2))

    def _project(self, linear: nn.Linear, x: Tensor, rotate: bool) -> Tensor:
        """Project x [batch, time, width] and split it into [batch, heads, time, size]."""
        if not rotate:
            return linear(x).unflatten(-1, (self.n_heads, -1)).transpose(1, 2)
        # The checkpoint pairs feature i with i + size / 2. Scores don't depend on the order of features, so
        # moving each pair's weights together makes the rotation one complex product.
        weight, bias = (
            tensor.unflatten(0, (self.n_heads, 2, -1)).transpose(1, 2).flatten(0, 2)
            for tensor in (linear.weight, linear.bias)
        )
        return self.rotary(F.linear(x, weight, bias).unflatten(-1, (self.n_heads, -1))).transpose(1, 2)


def _attend(q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
    query_count, key_count = q.shape[2], k.shape[2]
    # Torch's CPU kernel also computes the scores that are masked. So a long window is faster in chunks of queries,
    # each with only the keys up to its last position.
    chunk_size = query_count
    if q.is_cpu and 2 * _CPU_CHUNK <= query_count <= 8 * _CPU_CHUNK:
        chunk_size = _CPU_CHUNK
    if chunk_size == key_count:
        return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)
    outputs = []
    start = key_count - query_count
    for chunk in q.split(chunk_size, 2):
        stop = start + chunk.shape[2]
        mask = q.new_full((stop - start, stop), -torch.inf).triu(start + 1)
        outputs.append(F.scaled_dot_product_attention(chunk, k[:, :, :stop], v[:, :, :stop], mask, dropout))
        start = stop
    return torch.cat(outputs, 2)


class FeedForward(nn.Module):
    """A SwiGLU layer from `width` features to `hidden` and back."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.w1, self.w3 = nn.Linear(width, hidden, bias=False), nn.Linear(width, hidden, bias=False)
        self.w2 = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        """Return the layer's output for x [..., width], in the same shape."""
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


class Block(nn.Module):
    """A pre-norm transformer block, of the shape that `config` gives: causal self-attention, then feed-forward."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.norm1 = Norm(config.d_model)
        self.self_attn = Attention(config.d_model, config.n_heads, config.attn_dropout_p)
        self.norm2 = Norm(config.d_model)
        self.ffn = FeedForward(config.d_model, config.ff_dim)
        self.resid_dropout, self.ffn_dropout = nn.Dropout(config.resid_dropout_p), nn.Dropout(config.ffn_dropout_p)

    def forward(self, x: Tensor) -> Tensor:
        """Return the residual stream x [batch, time, width] after this block."""
        normed = self.norm1(x)
        x = x + self.resid_dropout(self.self_attn(normed, normed))
        return x + self.ffn_dropout(self.ffn(self.norm2(x)))


def stack(config: Config, blocks: int) -> nn.Sequential:
    """Return `blocks` new transformer blocks of this config, in sequence."""
    return nn.Sequential(*(Block(config) for _ in range(blocks)))
