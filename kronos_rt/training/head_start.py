"""Where a new model starts from, so that a short run is enough.

From random weights, straight-through gradients settle on bits that each mark one price threshold, and twenty
thresholds are coarser than a bar's move. So a new tokenizer first learns a Gray code, in which each bit halves the
error, and a new predictor starts out as a random walk. Both remain ordinary Kronos modules.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kronos_rt.data.scaling import CLIP
from kronos_rt.data.series import CLOSE, OPEN, VOLUME
from kronos_rt.model.layers import Block
from kronos_rt.model.predictor import Kronos
from kronos_rt.model.tokenizer import KronosTokenizer, TokenizerLoss

# The first logit of no change, above that of a far price. Cross-entropy hardly minds a 2% chance of a wild jump,
# which ruins a sampled path, so that chance has to start out small.
_PEAK = 30


def gray_code(bars: Tensor) -> Tensor:
    """Twenty waves [..., 20] whose signs are a Gray code of normalised bars [..., 6].

    The open is coded by its level, not against the close: the fine head knows the last close far better than
    the coarse subtoken just drawn, which it sees only through attention.
    """
    open_, high, low, close, volume, _ = bars.unbind(-1)
    fields = [  # value, bits, range, and the scale beyond which steps widen
        (close, 7, -CLIP, CLIP, 2.0),
        (volume + 0.4, 3, -1.2, CLIP, 0.7),
        (open_, 6, -CLIP, CLIP, 2.0),
        (high - torch.maximum(open_, close), 2, -0.35, 0.6, 0.15),
        (torch.minimum(open_, close) - low, 2, -0.35, 0.6, 0.15),
    ]
    waves = []
    for value, bits, least, most, scale in fields:
        bottom, top = math.asinh(least / scale), math.asinh(most / scale)
        place = ((torch.asinh(value / scale) - bottom) / (top - bottom)).clamp(0, 1)
        waves.append(torch.cos(math.pi * place[..., None] * 2 ** torch.arange(bits, device=bars.device)))
    return torch.cat(waves, -1)


@torch.no_grad()
def prepare_for_code(tokenizer: KronosTokenizer) -> None:
    """Silence attention, which the code has no use for, and give the norms an offset to measure size against."""
    for block in tokenizer.modules():
        if isinstance(block, Block):
            block.self_attn.out_proj.weight.zero_()
            block.self_attn.out_proj.bias.zero_()
    tokenizer.embed.bias.normal_()


def code_loss(tokenizer: KronosTokenizer, bars: Tensor) -> TokenizerLoss:
    """Teach the encoder the code, and the decoder to read the encoder's bits, on single bars [n, 6]."""
    config = tokenizer.config
    latent = tokenizer.quant_embed(_without_attention(tokenizer.encoder, tokenizer.embed(bars)))
    code = latent.detach().sign() * config.bits**-0.5
    starts = tokenizer.post_quant_embed_pre(code[:, : config.s1_bits]), tokenizer.post_quant_embed(code)
    coarse, fine = tokenizer.head(_without_attention(tokenizer.decoder, torch.stack(starts)))
    imitation, coarse_error = F.mse_loss(latent, gray_code(bars)), F.mse_loss(coarse, bars)
    # Squared error would spend the decoder on volume's spikes, and leave the prices' last bits unread.
    total = imitation + F.smooth_l1_loss(fine, bars, beta=0.1) + coarse_error / 4
    return TokenizerLoss(total, coarse_error, F.mse_loss(fine, bars), imitation)


@torch.no_grad()
def start_as_random_walk(predictor: Kronos, bars: Tensor, coarse: Tensor, fine: Tensor) -> None:
    """Make tokens of like bars [n, 6] alike, and the likeliest next close and open the last close.

    A token's embedding becomes waves of its mean price and volume. Their dot product peaks where two tokens agree,
    so heads that hold the same waves predict no change, and training has only to learn the spread.
    """
    width = predictor.config.d_model
    embedding, heads = predictor.embedding, predictor.head
    coarse_bars, fine_bars = (
        bars.new_zeros(table.num_embeddings, bars.shape[1]).scatter_reduce(
            0, tokens[:, None].expand_as(bars), bars, "mean", include_self=False
        )
        for table, tokens in ((embedding.emb_s1, coarse), (embedding.emb_s2, fine))
    )
    prices, volumes = width // 4, width // 16
    coarse_waves = torch.cat([_waves(coarse_bars[:, CLOSE], prices, 7), _waves(coarse_bars[:, VOLUME], volumes, 2)], 1)
    fine_waves = _waves(fine_bars[:, OPEN], prices, 7)
    for table, head, waves, tokens in (
        (embedding.emb_s1, heads.proj_s1, coarse_waves, coarse),
        (embedding.emb_s2, heads.proj_s2, fine_waves, fine),
    ):
        seen, used = tokens.unique(), waves.shape[1]
        assert isinstance(head, nn.Linear)
        table.weight.mul_(0.3)
        table.weight[seen, :used] = waves[seen] * width**-0.5
        head.weight.zero_()
        head.weight[seen, :used] = waves[seen] * _PEAK / used
        head.bias.fill_(-_PEAK / 3)
        head.bias[seen] = 0
    carried = coarse_waves.shape[1]
    embedding.fusion_proj.weight[:carried] = torch.eye(carried, 2 * width)
    embedding.fusion_proj.bias.zero_()


def _waves(values: Tensor, count: int, fastest: float) -> Tensor:
    angles = values[:, None] * torch.logspace(math.log10(0.18), math.log10(fastest), count)
    return torch.cat([angles.cos(), angles.sin()], 1) * 2**0.5


def _without_attention(blocks: nn.Module, x: Tensor) -> Tensor:
    for block in blocks.children():
        assert isinstance(block, Block)
        x = x + block.ffn(block.norm2(x))
    return x
