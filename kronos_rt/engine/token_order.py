"""The order in which a subtoken's vocabulary is sampled: from the lowest close to the highest.

Sampling is by inverse CDF, so any order gives the model's distribution. In this one a high random number means a high
price, which is what lets the errors of stratified paths cancel.
"""

from typing import NamedTuple

import numpy as np

from kronos_kernels.api import NORM_EPSILON
from kronos_rt.data.series import CLOSE
from kronos_rt.model.checkpoint import Checkpoint
from kronos_rt.model.config import PredictorConfig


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


def _decoded_closes(checkpoint: Checkpoint, signs: np.ndarray) -> np.ndarray:
    """The close that each row of `signs` [n, bits] decodes to, as a sequence of one token."""
    tensors, config = checkpoint.tokenizer, checkpoint.tokenizer_config

    def linear(x: np.ndarray, name: str) -> np.ndarray:
        return x @ tensors[f"{name}.weight"].T + tensors.get(f"{name}.bias", 0)

    def norm(x: np.ndarray, name: str) -> np.ndarray:
        return x / np.sqrt((x * x).mean(1, keepdims=True) + NORM_EPSILON) * tensors[f"{name}.weight"]

    x = linear(signs * config.bits**-0.5, "post_quant_embed")
    for block in (f"decoder.{index}" for index in range(config.n_dec_layers - 1)):
        # A single position attends only to itself, so attention returns its value.
        x += linear(linear(norm(x, f"{block}.norm1"), f"{block}.self_attn.v_proj"), f"{block}.self_attn.out_proj")
        normed = norm(x, f"{block}.norm2")
        gate = linear(normed, f"{block}.ffn.w1")
        x += linear(gate * (1 + np.tanh(gate / 2)) / 2 * linear(normed, f"{block}.ffn.w3"), f"{block}.ffn.w2")
    return linear(x, "head")[:, CLOSE]


def _signs(bits: int) -> np.ndarray:
    """The bits of every id, as -1 and 1 in [2**bits, bits]."""
    return (np.arange(2**bits)[:, None] >> np.arange(bits) & 1) * 2.0 - 1


def token_order(checkpoint: Checkpoint) -> TokenOrder:
    """Return the order of both vocabularies of `checkpoint`, by the close that each subtoken decodes to."""
    config = checkpoint.tokenizer_config
    coarse = np.pad(_signs(config.s1_bits), ((0, 0), (0, config.s2_bits)))
    fine = np.pad(_signs(config.s2_bits), ((0, 0), (config.s1_bits, 0)))
    closes = (_decoded_closes(checkpoint, signs) for signs in (coarse, fine))
    return TokenOrder(*(np.argsort(values, kind="stable").astype(np.int32) for values in closes))
