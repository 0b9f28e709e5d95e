"""The reference's two sampling functions, for scripts that write their own decoding loop on the PyTorch modules."""

from kronos_rt.model.pytorch import Tensor, torch


def top_k_top_p_filtering(
    logits: Tensor, top_k: int = 0, top_p: float = 1.0, filter_value: float = -torch.inf, min_tokens_to_keep: int = 1
) -> Tensor:
    """Overwrite the logits of unlikely tokens, in place as the reference does.

    Args:
        logits: [batch, vocabulary].
        top_k: keep this many tokens, and any that tie with the last. Any value but 0 overrides `top_p`.
        top_p: keep the likeliest tokens, up to and including the one that crosses this probability.
        filter_value: what the other logits are set to.
        min_tokens_to_keep: never keep fewer tokens.

    Returns:
        `logits`.
    """
    ranked, order = logits.sort(-1, descending=True)
    if top_k > 0:
        count = min(max(top_k, min_tokens_to_keep), logits.shape[-1])
        return logits.masked_fill_(logits < ranked[..., count - 1 : count], filter_value)
    if top_p >= 1:
        return logits
    within = (ranked.softmax(-1).cumsum(-1) <= top_p).sum(-1, keepdim=True)
    if min_tokens_to_keep > 1:
        within = within.clamp(min=min_tokens_to_keep)  # The reference, too, keeps one more than it is asked to.
    return logits.masked_fill_(order.argsort(-1) > within, filter_value)


def sample_from_logits(
    logits: Tensor,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    sample_logits: bool = True,
) -> Tensor:
    """Draw one token for each row, with torch's generator.

    Args:
        logits: [batch, vocabulary]. They are left as they are.
        temperature: divides the logits before they are filtered.
        top_k: as in `top_k_top_p_filtering`; None keeps all.
        top_p: likewise.
        sample_logits: if false, take the likeliest token.

    Returns:
        The tokens, [batch, 1].
    """
    if not sample_logits:
        return logits.argmax(-1, keepdim=True)
    filtered = top_k_top_p_filtering(logits / temperature, top_k or 0, 1.0 if top_p is None else top_p)
    return filtered.softmax(-1).multinomial(1)
