"""The tokenizer as a PyTorch module: bars to bits by binary spherical quantisation (BSQ), and back."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kronos_rt.model import storage
from kronos_rt.model.checkpoint import find_tokenizer
from kronos_rt.model.config import TokenizerConfig
from kronos_rt.model.layers import stack
from kronos_rt.model.pretrained import Pretrained
from kronos_rt.model.pytorch import F, Tensor, nn, torch
from kronos_rt.model.sources import Source


class TokenizerLoss(NamedTuple):
    """The parts of the tokenizer's loss.

    Attributes:
        total: what training minimises. In `KronosTokenizer.loss` it is half the sum of the other three.
        coarse: the mean squared error of the bars rebuilt from the coarse bits.
        fine: the same for the bars rebuilt from all the bits.
        bsq: the quantiser's loss.
    """

    total: Tensor
    coarse: Tensor
    fine: Tensor
    bsq: Tensor


class KronosTokenizer(Pretrained):
    """The tokenizer. Its constructor takes the fields of `TokenizerConfig`."""

    config_type = TokenizerConfig
    config: TokenizerConfig

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config = self.config
        self.codebook_dim = config.bits
        self.embed = nn.Linear(config.d_in, config.d_model)
        self.head = nn.Linear(config.d_model, config.d_in)
        self.encoder = stack(config, config.n_enc_layers - 1)
        self.decoder = stack(config, config.n_dec_layers - 1)
        self.quant_embed = nn.Linear(config.d_model, config.bits)
        self.post_quant_embed_pre = nn.Linear(config.s1_bits, config.d_model)
        self.post_quant_embed = nn.Linear(config.bits, config.d_model)
        # Two tables of powers of two belong to the format, though nothing reads them.
        self.tokenizer = nn.ModuleDict({"bsq": nn.Module()})
        for name, table in storage.buffers(config).items():
            if name.endswith("basis"):
                self.tokenizer["bsq"].register_buffer(name.rpartition(".")[2], torch.tensor(table))

    @staticmethod
    def _find_folder(source: Source, revision: str | None, **hub_options: Any) -> Path:
        return find_tokenizer(source, revision, **hub_options)

    def encode(self, x: Tensor, half: bool = False) -> Tensor | list[Tensor]:
        """Turn bars into tokens.

        Args:
            x: normalised bars, [batch, time, 6].
            half: return the coarse and the fine subtokens separately.

        Returns:
            The tokens, [batch, time]; with `half`, a list of two such tensors.
        """
        bits = self._latent(x) > 0
        if half:
            return [_pack(part) for part in bits.split([self.config.s1_bits, self.config.s2_bits], -1)]
        return _pack(bits)

    def decode(self, x: Tensor | Sequence[Tensor], half: bool = False) -> Tensor:
        """Turn tokens into bars.

        Args:
            x: the result of `encode`.
            half: whether `x` holds the coarse and the fine subtokens separately.

        Returns:
            Normalised bars, [batch, time, 6].
        """
        return self.head(self.decoder(self.post_quant_embed(self.indices_to_bits(x, half))))

    def indices_to_bits(self, x: Tensor | Sequence[Tensor], half: bool = False) -> Tensor:
        """Return the decoder's input [batch, time, bits], each ±1 / sqrt(bits). The arguments are those of `decode`."""
        tokens = x[0] + (x[1] << self.config.s1_bits) if half else torch.as_tensor(x)
        bits = (tokens[..., None] >> torch.arange(self.config.bits, device=tokens.device)) & 1
        return (2 * bits - 1).to(self.head.weight.dtype) * self.config.bits**-0.5

    def forward(self, x: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor, Tensor, Tensor]:
        """Quantise normalised bars x [batch, time, 6] and rebuild them, with gradients for training.

        Returns:
            As in the reference: (the bars rebuilt from the coarse bits, the bars rebuilt from all the bits), the BSQ
            loss, the quantised latent [batch, time, bits], and the tokens [batch, time].
        """
        latent = F.normalize(self._latent(x), dim=-1)
        signs = torch.where(latent > 0, 1.0, -1.0).to(latent.dtype)
        code = (latent + (signs - latent).detach()) * self.config.bits**-0.5  # the gradient passes straight through
        coarse_input = self.post_quant_embed_pre(code[..., : self.config.s1_bits])
        fine_input = self.post_quant_embed(code)
        coarse = self.head(self.decoder(coarse_input))
        fine = self.head(self.decoder(fine_input))
        return (coarse, fine), self._bsq_loss(latent, code.detach()), code, _pack(latent > 0)

    def loss(self, x: Tensor) -> TokenizerLoss:
        """Return the training loss on normalised bars x [batch, time, 6]."""
        rebuilt, bsq, _, _ = self(x)
        coarse, fine = (F.mse_loss(bars, x) for bars in rebuilt)
        return TokenizerLoss((coarse + fine + bsq) / 2, coarse, fine, bsq)

    def _latent(self, x: Tensor) -> Tensor:
        # Sixteen-bit arithmetic here would change about one token in fifty.
        with torch.autocast(x.device.type, enabled=False):
            return self.quant_embed(self.encoder(self.embed(x)))

    def _bsq_loss(self, latent: Tensor, code: Tensor) -> Tensor:
        """Return the commitment loss plus the entropy loss.

        The first keeps the latent near its code. The second makes each bar's bits certain, and makes each bit take
        both of its values across the batch.
        """
        config = self.config
        commitment = (code - latent).square().sum(-1).mean()
        probability = torch.sigmoid(-4 * config.bits**-0.5 * latent).flatten(0, -2)
        entropy = config.gamma0 * _entropy(probability).mean() - config.gamma * _entropy(probability.mean(0))
        return config.beta * commitment + config.zeta * entropy


def _entropy(probability: Tensor) -> Tensor:
    """Return the entropy of independent bits. The latent has length 1, so no probability is near 0 or 1."""
    return -(probability * probability.log() + (1 - probability) * (1 - probability).log()).sum(-1)


def _pack(bits: Tensor) -> Tensor:
    """Pack the last axis into an integer, with the least significant bit first."""
    return (bits.long() << torch.arange(bits.shape[-1], device=bits.device)).sum(-1)
