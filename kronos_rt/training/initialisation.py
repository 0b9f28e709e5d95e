"""How a new model is initialised, so that a short run is enough.

From random weights, straight-through gradients settle on bits that each mark one price threshold, and twenty
thresholds are coarser than a bar's move. So a new tokenizer first learns a Gray code, in which each bit halves the
error, and a new predictor starts out as a random walk. Both remain ordinary Kronos modules.
"""

import math
from typing import NamedTuple

from kronos_rt.data.scaling import CLIP
from kronos_rt.data.series import CLOSE, OPEN, VOLUME
from kronos_rt.model.layers import Block
from kronos_rt.model.predictor import Kronos
from kronos_rt.model.pytorch import F, Tensor, nn, torch
from kronos_rt.model.tokenizer import KronosTokenizer, TokenizerLoss

# The initial logit of an unchanged price, relative to that of a distant price. Cross-entropy hardly penalises a 2%
# chance of a wild jump, but such a jump ruins a sampled path, so that chance has to start out small.
_PEAK_LOGIT = 30
# The frequencies of a token's sinusoidal features, in radians for each standard deviation.
_LOWEST_FREQUENCY = 0.18
_HIGHEST_PRICE_FREQUENCY = 7
_HIGHEST_VOLUME_FREQUENCY = 2


class _Quantiser(NamedTuple):
    """Splits the range from `least` to `most` into 2**bits levels, which widen for values larger than `scale`."""

    bits: int
    least: float
    most: float
    scale: float

    def gray_code(self, value: Tensor) -> Tensor:
        """Return cosines [..., bits] of doubling frequency, whose signs are the Gray code of the value's level."""
        bottom, top = math.asinh(self.least / self.scale), math.asinh(self.most / self.scale)
        fraction = ((torch.asinh(value / self.scale) - bottom) / (top - bottom)).clamp(0, 1)
        return torch.cos(math.pi * fraction[..., None] * 2 ** torch.arange(self.bits, device=value.device))


_CLOSE_QUANTISER = _Quantiser(bits=7, least=-CLIP, most=CLIP, scale=2.0)
_VOLUME_QUANTISER = _Quantiser(bits=3, least=-1.2, most=CLIP, scale=0.7)
_OPEN_QUANTISER = _Quantiser(bits=6, least=-CLIP, most=CLIP, scale=2.0)
_WICK_QUANTISER = _Quantiser(bits=2, least=-0.35, most=0.6, scale=0.15)


def gray_code(bars: Tensor) -> Tensor:
    """Return the encoder's targets [..., 20], whose signs are a Gray code of normalised bars [..., 6].

    The first ten are the coarse bits, for the close and the volume. The others are for the open and the two wicks.
    The open is coded by its level, not against the close: the fine head knows the last close far better than
    the coarse subtoken just drawn, which it sees only through attention.
    """
    open_, high, low, close, volume, _ = bars.unbind(-1)
    codes = [
        _CLOSE_QUANTISER.gray_code(close),
        _VOLUME_QUANTISER.gray_code(volume + 0.4),  # the shift puts the finest levels a little below the mean volume
        _OPEN_QUANTISER.gray_code(open_),
        _WICK_QUANTISER.gray_code(high - torch.maximum(open_, close)),
        _WICK_QUANTISER.gray_code(torch.minimum(open_, close) - low),
    ]
    return torch.cat(codes, -1)


@torch.no_grad()
def prepare_for_code(tokenizer: KronosTokenizer) -> None:
    """Change a new tokenizer in place, so that it can learn the Gray code.

    The code depends on one bar alone, so the output of attention is zeroed. The embedding gets a random bias,
    because RMSNorm would otherwise remove the size of a bar.
    """
    for block in tokenizer.modules():
        if isinstance(block, Block):
            block.self_attn.out_proj.weight.zero_()
            block.self_attn.out_proj.bias.zero_()
    tokenizer.embed.bias.normal_()


def code_loss(tokenizer: KronosTokenizer, bars: Tensor) -> TokenizerLoss:
    """Return the loss that teaches the encoder the Gray code, and the decoder to read the encoder's bits.

    Args:
        tokenizer: a tokenizer after `prepare_for_code`.
        bars: single normalised bars, [n, 6].

    Returns:
        The loss, with the encoder's squared distance from the code as `bsq`.
    """
    config = tokenizer.config
    latent = tokenizer.quant_embed(_without_attention(tokenizer.encoder, tokenizer.embed(bars)))
    code = latent.detach().sign() * config.bits**-0.5
    coarse_input = tokenizer.post_quant_embed_pre(code[:, : config.s1_bits])
    fine_input = tokenizer.post_quant_embed(code)
    coarse, fine = tokenizer.head(_without_attention(tokenizer.decoder, torch.stack([coarse_input, fine_input])))
    imitation, coarse_error = F.mse_loss(latent, gray_code(bars)), F.mse_loss(coarse, bars)
    # Under squared error, the spikes in volume would dominate, and the decoder would ignore the prices' last bits.
    total = imitation + F.smooth_l1_loss(fine, bars, beta=0.1) + coarse_error / 4
    return TokenizerLoss(total=total, coarse=coarse_error, fine=F.mse_loss(fine, bars), bsq=imitation)


@torch.no_grad()
def start_as_random_walk(predictor: Kronos, bars: Tensor, coarse: Tensor, fine: Tensor) -> None:
    """Change a new predictor in place, so that its likeliest next close and open are the last close.

    A token's embedding becomes sinusoidal features of its mean price and volume. The dot product of two tokens'
    features peaks where they agree. So heads that hold the same features predict no change, and training has only to
    learn the spread.

    Args:
        predictor: a predictor on the CPU.
        bars: a sample of normalised bars, [n, 6].
        coarse: their coarse subtokens, [n].
        fine: their fine subtokens, [n].
    """
    width = predictor.config.d_model
    embedding = predictor.embedding
    coarse_bars = _mean_bar_of_each_token(bars, coarse, embedding.emb_s1.num_embeddings)
    fine_bars = _mean_bar_of_each_token(bars, fine, embedding.emb_s2.num_embeddings)
    close_features = _features(coarse_bars[:, CLOSE], width // 4, _HIGHEST_PRICE_FREQUENCY)
    volume_features = _features(coarse_bars[:, VOLUME], width // 16, _HIGHEST_VOLUME_FREQUENCY)
    coarse_features = torch.cat([close_features, volume_features], 1)
    fine_features = _features(fine_bars[:, OPEN], width // 4, _HIGHEST_PRICE_FREQUENCY)
    _set_features(embedding.emb_s1, predictor.head.proj_s1, coarse_features, coarse.unique())
    _set_features(embedding.emb_s2, predictor.head.proj_s2, fine_features, fine.unique())
    # The fusion passes the coarse features on unchanged, so both heads compare their tokens with the last close.
    count = coarse_features.shape[1]
    embedding.fusion_proj.weight[:count] = torch.eye(count, 2 * width)
    embedding.fusion_proj.bias.zero_()


def _mean_bar_of_each_token(bars: Tensor, tokens: Tensor, vocabulary: int) -> Tensor:
    """Return [vocabulary, 6], with zeros for the tokens that don't occur."""
    means = bars.new_zeros(vocabulary, bars.shape[1])
    return means.scatter_reduce(0, tokens[:, None].expand_as(bars), bars, "mean", include_self=False)


def _features(values: Tensor, frequencies: int, highest: float) -> Tensor:
    """Return the cosines and sines [n, 2 * frequencies] of values [n], scaled to a mean square of 1."""
    angles = values[:, None] * torch.logspace(math.log10(_LOWEST_FREQUENCY), math.log10(highest), frequencies)
    return torch.cat([angles.cos(), angles.sin()], 1) * 2**0.5


def _set_features(table: nn.Embedding, head: nn.Module, features: Tensor, seen: Tensor) -> None:
    """Write the features of the `seen` tokens into an embedding and its head, and make other tokens unlikely."""
    assert isinstance(head, nn.Linear)
    count = features.shape[1]
    table.weight.mul_(0.3)  # the random weights that remain should not drown the features
    table.weight[seen, :count] = features[seen] * table.embedding_dim**-0.5
    head.weight.zero_()
    head.weight[seen, :count] = features[seen] * _PEAK_LOGIT / count
    head.bias.fill_(-_PEAK_LOGIT / 3)
    head.bias[seen] = 0


def _without_attention(blocks: nn.Module, x: Tensor) -> Tensor:
    """Run only the feed-forward half of each block."""
    for block in blocks.children():
        assert isinstance(block, Block)
        x = x + block.ffn(block.norm2(x))
    return x
