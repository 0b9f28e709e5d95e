"""The predictor as a PyTorch module: the next coarse subtoken, then the fine one."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kronos_rt.errors import OptionError
from kronos_rt.model.config import CALENDAR, FINE_HEADS, PredictorConfig
from kronos_rt.model.layers import Attention, Norm, stack
from kronos_rt.model.pretrained import Pretrained


class PredictorLoss(NamedTuple):
    total: Tensor  # the mean of the other two
    coarse: Tensor  # cross-entropy, in nats
    fine: Tensor


class TokenEmbedding(nn.Module):
    def __init__(self, config: PredictorConfig) -> None:
        super().__init__()
        width = config.d_model
        self.emb_s1, self.emb_s2 = (
            _table(torch.randn(2**bits, width) * width**-0.5) for bits in (config.s1_bits, config.s2_bits)
        )
        self.fusion_proj = nn.Linear(2 * width, width)

    def forward(self, coarse: Tensor, fine: Tensor) -> Tensor:
        both = torch.cat([self.emb_s1(coarse), self.emb_s2(fine)], -1)
        return self.fusion_proj(both * self.emb_s1.embedding_dim**0.5)


class CalendarEmbedding(nn.Module):
    def __init__(self, config: PredictorConfig) -> None:
        super().__init__()
        for field, rows in CALENDAR.items():
            if config.learn_te:
                # Zeros, so that a minute or an hour that training never met adds nothing.
                table: nn.Module = _table(torch.zeros(rows, config.d_model))
            else:
                angles = torch.arange(rows)[:, None] * 10_000 ** -(torch.arange(0, config.d_model, 2) / config.d_model)
                table = nn.Sequential()
                table.add_module("emb", _table(torch.stack([angles.sin(), angles.cos()], -1).flatten(1), freeze=True))
            self.add_module(f"{field}_embed", table)

    def forward(self, stamp: Tensor) -> Tensor:
        first, *others = (table(field) for table, field in zip(self.children(), stamp.long().unbind(-1), strict=True))
        return sum(others, first)


class FineLayer(nn.Module):
    """Lets the chosen coarse subtoken look over the window. Causal and unrotated, in training as in inference."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.cross_attn = Attention(width, FINE_HEADS, rotate=False)
        self.norm = Norm(width)

    def forward(self, hidden: Tensor, queries: Tensor, context: Tensor) -> Tensor:
        return self.norm(hidden + self.cross_attn(queries, context))


class Kronos(Pretrained):
    """Takes the fields of `PredictorConfig`. Subtokens are [batch, time], and stamps [batch, time, 5]."""

    config_type = PredictorConfig
    config: PredictorConfig

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config, width = self.config, self.config.d_model
        self.s1_vocab_size = 2**config.s1_bits
        self.token_drop = nn.Dropout(config.token_dropout_p)
        self.embedding = TokenEmbedding(config)
        self.time_emb = CalendarEmbedding(config)
        self.transformer = stack(config, config.n_layers)
        self.norm = Norm(width)
        self.dep_layer = FineLayer(width)
        self.head = nn.ModuleDict(
            {"proj_s1": nn.Linear(width, 2**config.s1_bits), "proj_s2": nn.Linear(width, 2**config.s2_bits)}
        )

    def forward(
        self,
        s1_ids: Tensor,
        s2_ids: Tensor,
        stamp: Tensor | None = None,
        padding_mask: None = None,
        use_teacher_forcing: bool = False,
        s1_targets: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Coarse and fine logits after every position. The fine head gets `s1_targets`, or sampled subtokens."""
        if use_teacher_forcing and s1_targets is None:
            raise OptionError("use_teacher_forcing needs s1_targets")
        logits, context = self.decode_s1(s1_ids, s2_ids, stamp, padding_mask)
        chosen = s1_targets if use_teacher_forcing and s1_targets is not None else _sample(logits)
        return logits, self.decode_s2(context, chosen)

    def decode_s1(
        self, s1_ids: Tensor, s2_ids: Tensor, stamp: Tensor | None = None, padding_mask: None = None
    ) -> tuple[Tensor, Tensor]:
        """The coarse logits after every position, and the hidden states that `decode_s2` takes."""
        _refuse(padding_mask)
        context = self._context(s1_ids, s2_ids, stamp)
        return self.head["proj_s1"](context), context

    def decode_s2(self, context: Tensor, s1_ids: Tensor, padding_mask: None = None) -> Tensor:
        """The fine logits, given a coarse subtoken for every position, or one ([batch, 1]) for the last.

        Either way there is a row of logits for every position, as in the reference. Given one, read the last row.
        """
        _refuse(padding_mask)
        return self._fine_logits(context, s1_ids, context)

    def loss(
        self, coarse: Tensor, fine: Tensor, stamp: Tensor | None = None, lookback: int = 1, sampled: bool = False
    ) -> PredictorLoss:
        """How well a window's tokens from position `lookback` on are predicted, each from those before it."""
        context = self._context(coarse[:, :-1], fine[:, :-1], None if stamp is None else stamp[:, :-1])
        hidden, coarse, fine = context[:, lookback - 1 :], coarse[:, lookback:], fine[:, lookback:]
        coarse_logits = self.head["proj_s1"](hidden)
        fine_logits = self._fine_logits(hidden, _sample(coarse_logits) if sampled else coarse, context)
        coarse_loss = F.cross_entropy(coarse_logits.flatten(0, 1), coarse.flatten())
        fine_loss = F.cross_entropy(fine_logits.flatten(0, 1), fine.flatten())
        return PredictorLoss((coarse_loss + fine_loss) / 2, coarse_loss, fine_loss)

    def _context(self, coarse: Tensor, fine: Tensor, stamp: Tensor | None) -> Tensor:
        x = self.embedding(coarse, fine).to(self.norm.weight.dtype)  # under autocast the residual stays float32
        if stamp is not None:
            x = x + self.time_emb(stamp)
        return self.norm(self.transformer(self.token_drop(x)))

    def _fine_logits(self, hidden: Tensor, coarse: Tensor, context: Tensor) -> Tensor:
        return self.head["proj_s2"](self.dep_layer(hidden, self.embedding.emb_s1(coarse), context))


def _table(weights: Tensor, freeze: bool = False) -> nn.Embedding:
    return nn.Embedding.from_pretrained(weights, freeze=freeze)


def _sample(logits: Tensor) -> Tensor:
    """By inverse CDF: one random number a row, where `torch.multinomial` draws one for every token."""
    cumulative = logits.detach().float().softmax(-1).cumsum(-1)
    point = torch.rand_like(cumulative[..., :1]) * cumulative[..., -1:]
    return torch.searchsorted(cumulative, point, right=True).squeeze(-1).clamp(max=logits.shape[-1] - 1)


def _refuse(padding_mask: object) -> None:
    if padding_mask is not None:
        raise OptionError("padding_mask is not supported: pad on the right, which a causal model never sees")
