"""The predictor as a PyTorch module: the next coarse subtoken, then the fine one."""

from typing import Any, NamedTuple

from kronos_rt.errors import OptionError
from kronos_rt.model.config import CALENDAR, FINE_HEADS, PredictorConfig
from kronos_rt.model.layers import Attention, Norm, stack
from kronos_rt.model.pretrained import Pretrained
from kronos_rt.model.pytorch import F, Tensor, nn, torch


class PredictorLoss(NamedTuple):
    """The cross-entropy of the coarse and of the fine subtoken in nats, and their mean as `total`."""

    total: Tensor
    coarse: Tensor
    fine: Tensor


class TokenEmbedding(nn.Module):
    """Embeds the two subtokens of each bar, and fuses them into one vector."""

    def __init__(self, config: PredictorConfig) -> None:
        super().__init__()
        width = config.d_model
        self.emb_s1 = _table(torch.randn(2**config.s1_bits, width) * width**-0.5)
        self.emb_s2 = _table(torch.randn(2**config.s2_bits, width) * width**-0.5)
        self.fusion_proj = nn.Linear(2 * width, width)

    def forward(self, coarse: Tensor, fine: Tensor) -> Tensor:
        """Return the embeddings [batch, time, width] of subtokens [batch, time]."""
        both = torch.cat([self.emb_s1(coarse), self.emb_s2(fine)], -1)
        return self.fusion_proj(both * self.emb_s1.embedding_dim**0.5)


class CalendarEmbedding(nn.Module):
    """One table for each calendar field, learnt or sinusoidal as the config says."""

    def __init__(self, config: PredictorConfig) -> None:
        super().__init__()
        for field, rows in CALENDAR.items():
            if config.learn_te:
                # A learnt table starts at zero, so that a minute or an hour that training never saw adds nothing.
                table: nn.Module = _table(torch.zeros(rows, config.d_model))
            else:
                table = nn.Sequential()  # the checkpoint has a fixed table one level deeper, under "emb"
                table.add_module("emb", _table(_sinusoids(rows, config.d_model), freeze=True))
            self.add_module(f"{field}_embed", table)

    def forward(self, stamp: Tensor) -> Tensor:
        """Return the sum [batch, time, width] of the five fields' embeddings, for stamps [batch, time, 5]."""
        first, *others = (table(field) for table, field in zip(self.children(), stamp.long().unbind(-1), strict=True))
        return sum(others, first)


class FineLayer(nn.Module):
    """Cross-attention from the chosen coarse subtoken to the window, which feeds the fine head.

    It is causal and has no rotary embedding, in training as in inference.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.cross_attn = Attention(width, FINE_HEADS, rotate=False)
        self.norm = Norm(width)

    def forward(self, hidden: Tensor, queries: Tensor, context: Tensor) -> Tensor:
        """Return the fine head's input, in the shape of `hidden`.

        Args:
            hidden: the hidden states [batch, count, width] at the last `count` positions.
            queries: the embeddings of the coarse subtokens chosen at those positions, or of one for them all.
            context: the hidden states [batch, time, width] of the whole window.
        """
        return self.norm(hidden + self.cross_attn(queries, context))


class DualHead(nn.Module):
    """The output layers for the coarse and the fine subtoken, with the reference's methods."""

    def __init__(self, config: PredictorConfig) -> None:
        super().__init__()
        self.vocab_s1, self.vocab_s2 = 2**config.s1_bits, 2**config.s2_bits
        self.proj_s1 = nn.Linear(config.d_model, self.vocab_s1)
        self.proj_s2 = nn.Linear(config.d_model, self.vocab_s2)

    def forward(self, x: Tensor) -> Tensor:
        """Return the coarse logits of hidden states x [..., width]."""
        return self.proj_s1(x)

    def cond_forward(self, x2: Tensor) -> Tensor:
        """Return the fine logits of x2 [..., width], which `FineLayer` gave."""
        return self.proj_s2(x2)

    def compute_loss(
        self,
        s1_logits: Tensor,
        s2_logits: Tensor,
        s1_targets: Tensor,
        s2_targets: Tensor,
        padding_mask: Tensor | None = None,
    ) -> PredictorLoss:
        """Score logits against the true subtokens.

        Args:
            s1_logits: the coarse logits, [batch, time, vocabulary].
            s2_logits: the fine logits.
            s1_targets: the true coarse subtokens, [batch, time].
            s2_targets: the true fine subtokens.
            padding_mask: [batch, time]. Positions where it is not 0 are left out.

        Returns:
            The mean losses.
        """

        def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
            if padding_mask is not None:
                logits, targets = logits[padding_mask == 0], targets[padding_mask == 0]
            return F.cross_entropy(logits.flatten(0, -2), targets.flatten())

        coarse, fine = cross_entropy(s1_logits, s1_targets), cross_entropy(s2_logits, s2_targets)
        return PredictorLoss((coarse + fine) / 2, coarse, fine)


class Kronos(Pretrained):
    """The predictor. Its constructor takes the fields of `PredictorConfig`.

    As in the reference, "s1" is the coarse subtoken and "s2" the fine one.
    """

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
        self.head = DualHead(config)

    def forward(
        self,
        s1_ids: Tensor,
        s2_ids: Tensor,
        stamp: Tensor | None = None,
        padding_mask: None = None,
        use_teacher_forcing: bool = False,
        s1_targets: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Predict the next token at every position.

        Args:
            s1_ids: the coarse subtokens, [batch, time].
            s2_ids: the fine subtokens, [batch, time].
            stamp: the calendar fields, [batch, time, 5].
            padding_mask: must be None.
            use_teacher_forcing: feed the fine head `s1_targets`, in place of sampled coarse subtokens.
            s1_targets: the true next coarse subtokens, [batch, time].

        Returns:
            The coarse and the fine logits, each [batch, time, vocabulary].

        Raises:
            OptionError: if a padding mask is given, or teacher forcing has no targets.
        """
        if use_teacher_forcing and s1_targets is None:
            raise OptionError("use_teacher_forcing needs s1_targets")
        logits, context = self.decode_s1(s1_ids, s2_ids, stamp, padding_mask)
        chosen = s1_targets if use_teacher_forcing and s1_targets is not None else _sample(logits)
        return logits, self.decode_s2(context, chosen)

    def decode_s1(
        self, s1_ids: Tensor, s2_ids: Tensor, stamp: Tensor | None = None, padding_mask: None = None
    ) -> tuple[Tensor, Tensor]:
        """Run the transformer and the coarse head.

        Args:
            s1_ids: the coarse subtokens, [batch, time].
            s2_ids: the fine subtokens, [batch, time].
            stamp: the calendar fields, [batch, time, 5]. Without them no calendar embedding is added.
            padding_mask: must be None.

        Returns:
            The logits of the next coarse subtoken at every position, and the hidden states that `decode_s2` takes.

        Raises:
            OptionError: if a padding mask is given.
        """
        _refuse_padding_mask(padding_mask)
        context = self._hidden_states(s1_ids, s2_ids, stamp)
        return self.head(context), context

    def decode_s2(self, context: Tensor, s1_ids: Tensor, padding_mask: None = None) -> Tensor:
        """Run the fine head.

        Args:
            context: the hidden states from `decode_s1`.
            s1_ids: the next coarse subtoken at every position, [batch, time], or at the last alone, [batch, 1].
            padding_mask: must be None.

        Returns:
            The fine logits, [batch, time, vocabulary] in both cases, as in the reference. With one subtoken given,
            only the last position's logits have a meaning.

        Raises:
            OptionError: if a padding mask is given.
        """
        _refuse_padding_mask(padding_mask)
        return self._fine_logits(context, s1_ids, context)

    def loss(
        self, coarse: Tensor, fine: Tensor, stamp: Tensor | None = None, lookback: int = 1, sampled: bool = False
    ) -> PredictorLoss:
        """Score the prediction of each token from the tokens before it.

        Args:
            coarse: the coarse subtokens of whole windows, [batch, time].
            fine: their fine subtokens.
            stamp: their calendar fields, [batch, time, 5].
            lookback: the number of leading tokens that are read but not scored.
            sampled: feed the fine head a coarse subtoken that the model samples, in place of the true one.

        Returns:
            The mean losses over the scored tokens.
        """
        context = self._hidden_states(coarse[:, :-1], fine[:, :-1], None if stamp is None else stamp[:, :-1])
        hidden = context[:, lookback - 1 :]
        coarse_targets, fine_targets = coarse[:, lookback:], fine[:, lookback:]
        coarse_logits = self.head(hidden)
        fine_logits = self._fine_logits(hidden, _sample(coarse_logits) if sampled else coarse_targets, context)
        return self.head.compute_loss(coarse_logits, fine_logits, coarse_targets, fine_targets)

    def _hidden_states(self, coarse: Tensor, fine: Tensor, stamp: Tensor | None) -> Tensor:
        # The cast keeps the residual stream in float32 under autocast.
        x = self.embedding(coarse, fine).to(self.norm.weight.dtype)
        if stamp is not None:
            x = x + self.time_emb(stamp)
        return self.norm(self.transformer(self.token_drop(x)))

    def _fine_logits(self, hidden: Tensor, coarse: Tensor, context: Tensor) -> Tensor:
        return self.head.cond_forward(self.dep_layer(hidden, self.embedding.emb_s1(coarse), context))


def _table(weights: Tensor, freeze: bool = False) -> nn.Embedding:
    return nn.Embedding.from_pretrained(weights, freeze=freeze)


def _sinusoids(rows: int, width: int) -> Tensor:
    angles = torch.arange(rows)[:, None] * 10_000 ** -(torch.arange(0, width, 2) / width)
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)


def _sample(logits: Tensor) -> Tensor:
    """Sample by inverse CDF. That takes one random number a row, where `torch.multinomial` takes one a token."""
    cumulative = logits.detach().float().softmax(-1).cumsum(-1)
    point = torch.rand_like(cumulative[..., :1]) * cumulative[..., -1:]
    return torch.searchsorted(cumulative, point, right=True).squeeze(-1).clamp(max=logits.shape[-1] - 1)


def _refuse_padding_mask(padding_mask: object) -> None:
    if padding_mask is not None:
        raise OptionError("padding_mask is not supported: pad on the right, which a causal model never sees")
