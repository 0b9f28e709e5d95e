"""The order in which a subtoken's vocabulary is sampled: from the lowest close to the highest.

Sampling is by inverse CDF, so any order gives the model's distribution. In this one a high random number means a high
price, which is what lets the errors of stratified paths cancel.
"""

from functools import reduce
from typing import NamedTuple

import numpy as np

from kronos_kernels.api import NORM_EPSILON
from kronos_rt.data.series import CLOSE
from kronos_rt.model.checkpoint import Checkpoint
from kronos_rt.model.config import PredictorConfig

# Closes that are nearer than this, as a share of the largest, could be swapped by float32's rounding. It is about 30
# times the largest error seen.
_NEAR_TIE = 3e-5


class TokenOrder(NamedTuple):
    """For each subtoken, int32 [vocabulary]: the token id at each rank."""

    coarse: np.ndarray
    fine: np.ndarray

    @classmethod
    def identity(cls, config: PredictorConfig) -> "TokenOrder":
        """Return the order of the ids themselves, for a predictor of this `config`."""
        return cls(np.arange(2**config.s1_bits, dtype=np.int32), np.arange(2**config.s2_bits, dtype=np.int32))

    def uniforms_that_draw(self, tokens: np.ndarray) -> np.ndarray:
        """Return the float32 random numbers that draw `tokens` [..., 2] when all tokens are equally likely."""
        middles = [(np.argsort(ids)[tokens[..., subtoken]] + 0.5) / len(ids) for subtoken, ids in enumerate(self)]
        return np.stack(middles, -1).astype(np.float32)


def _decoded_closes(checkpoint: Checkpoint, input_layer: str, signs: np.ndarray) -> np.ndarray:
    """The close that each row of `signs` [n, bits] decodes to through `input_layer`, as a sequence of one token.

    The arithmetic is in the type of `signs`.
    """
    tensors, config = checkpoint.tokenizer, checkpoint.tokenizer_config

    def linear(x: np.ndarray, name: str) -> np.ndarray:
        y = x @ tensors[f"{name}.weight"].astype(x.dtype, copy=False).T
        if f"{name}.bias" in tensors:
            y += tensors[f"{name}.bias"]
        return y

    def norm(x: np.ndarray, name: str) -> np.ndarray:
        return x / np.sqrt((x * x).mean(1, keepdims=True) + NORM_EPSILON) * tensors[f"{name}.weight"]

    x = linear(signs * config.bits**-0.5, input_layer)
    for block in (f"decoder.{index}" for index in range(config.n_dec_layers - 1)):
        # A single position attends only to itself, so attention returns its value.
        x += linear(linear(norm(x, f"{block}.norm1"), f"{block}.self_attn.v_proj"), f"{block}.self_attn.out_proj")
        normed = norm(x, f"{block}.norm2")
        half_gate = linear(normed, f"{block}.ffn.w1") / 2
        silu = half_gate * (1 + np.tanh(half_gate))  # Unlike the usual form with exp, this can't overflow.
        x += linear(silu * linear(normed, f"{block}.ffn.w3"), f"{block}.ffn.w2")
    return linear(x, "head")[:, CLOSE]


def _signs(bits: int) -> np.ndarray:
    """The bits of every id, as -1 and 1 in [2**bits, bits]."""
    return (np.arange(2**bits)[:, None] >> np.arange(bits) & 1) * 2.0 - 1


def _coarse_closes(checkpoint: Checkpoint) -> np.ndarray:
    """The close that each coarse subtoken decodes to by itself, exact enough to sort alike on every CPU."""
    signs = _signs(checkpoint.tokenizer_config.s1_bits)
    # Float64 takes twice as long, so it is used only to settle near ties.
    closes = _decoded_closes(checkpoint, "post_quant_embed_pre", signs.astype(np.float32)).astype(np.float64)
    order = np.argsort(closes)
    is_near_next = np.diff(closes[order]) <= _NEAR_TIE * np.abs(closes).max()
    tied = np.union1d(order[:-1][is_near_next], order[1:][is_near_next])
    closes[tied] = _decoded_closes(checkpoint, "post_quant_embed_pre", signs[tied])
    return closes


def _fine_bit_effects(checkpoint: Checkpoint) -> np.ndarray:
    """How much each fine bit raises the close, on average over the other bits, up to a common factor."""
    config = checkpoint.tokenizer_config
    # The columns of a Hadamard matrix are balanced and orthogonal, so a few tokens tell the bits' effects apart.
    hadamard = reduce(np.kron, [np.array([[1.0, 1.0], [1.0, -1.0]])] * config.bits.bit_length())
    coarse, fine = np.split(hadamard[:, 1 : config.bits + 1], [config.s1_bits], axis=1)
    tokens = np.block([[coarse, fine], [coarse, -fine]])
    as_given, flipped = _decoded_closes(checkpoint, "post_quant_embed", tokens).reshape(2, -1)
    return (as_given - flipped) @ fine


def token_order(checkpoint: Checkpoint) -> TokenOrder:
    """Return the order of both vocabularies of `checkpoint`. It is computed on the host, so all backends share it.

    A tokenizer is trained to rebuild a bar from its coarse subtoken alone, and that bar's close ranks the subtoken.
    A fine subtoken is ranked by the sum of its bits' effects on the close.
    """
    with np.errstate(all="ignore"):  # Weights that overflow still get an order. A forecast then reports them.
        coarse = _coarse_closes(checkpoint)
        fine = (_signs(checkpoint.tokenizer_config.s2_bits) * _fine_bit_effects(checkpoint)).sum(1)
    return TokenOrder(*(np.argsort(closes, kind="stable").astype(np.int32) for closes in (coarse, fine)))
