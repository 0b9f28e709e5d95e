"""A checkpoint's tensors, folded and packed for a kernel set. Nothing that can be done once is left for a step."""

import hashlib
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from kronos_kernels.api import Array, Embedding, Matrix, Operations
from kronos_rt.engine.token_order import TokenOrder
from kronos_rt.model.checkpoint import Checkpoint
from kronos_rt.model.config import FINE_HEADS, PredictorConfig


class BlockWeights(NamedTuple):
    """One transformer block."""

    qkv: Matrix  # with the norm's gain, and 1 / sqrt(head size) in the queries
    out: Matrix
    gate_up: Matrix  # with the norm's gain
    down: Matrix


class FineHead(NamedTuple):
    """The layers that give the fine subtoken's logits once the coarse one is drawn."""

    queries: Array  # [coarse vocabulary, width]
    kv: Matrix  # with the final norm's gain
    out: Matrix
    logits: Matrix  # with the fine norm's gain


class Weights(NamedTuple):
    """All of a model's weights, in the order in which a forecast uses them."""

    bars_in: Matrix
    encoder: list[BlockWeights]
    bits_out: Matrix
    embedding: Embedding
    predictor: list[BlockWeights]
    final_gain: Array
    coarse_logits: Matrix
    fine: FineHead
    coarse_order: Array  # These two are a `TokenOrder`.
    fine_order: Array
    bits_in: Matrix  # with 1 / sqrt(bits)
    decoder: list[BlockWeights]
    bars_out: Matrix


class WeightPacker:
    """Folds named tensors together, and packs them for a kernel set.

    Args:
        kernels: the kernel set.
        tensors: the predictor's or the tokenizer's tensors.
        exact: whether the matrices stay float32 whatever the kernel set's precision.
    """

    def __init__(self, kernels: Operations, tensors: Mapping[str, np.ndarray], exact: bool = False) -> None:
        self.kernels, self.tensors, self.exact = kernels, tensors, exact

    def matrix(
        self, scales: dict[str, float] | str, norm: str | None = None, gated: bool = False, exact: bool = False
    ) -> Matrix:
        """Return one or several linear layers as one matrix.

        Args:
            scales: a layer's name, or the names of layers to stack, each with the factor to multiply it by.
            norm: the name of the norm before them, whose gain is folded into the matrix.
            gated: whether the layers are the gate and the up projection of SwiGLU.
            exact: whether this matrix stays float32 even if the others don't.
        """
        scales = {scales: 1.0} if isinstance(scales, str) else scales

        def stacked(kind: str) -> np.ndarray:
            parts = ((self.tensors[f"{name}.{kind}"], scale) for name, scale in scales.items())
            return np.concatenate([part if scale == 1 else part * np.float32(scale) for part, scale in parts])

        weight = stacked("weight")
        if norm:
            weight *= self.tensors[f"{norm}.weight"]
        first_layer = next(iter(scales))
        bias = stacked("bias") if f"{first_layer}.bias" in self.tensors else None
        return self.kernels.matrix(weight, bias, gated=gated, exact=exact or self.exact)

    def blocks(self, stack: str, count: int, head_size: int) -> list[BlockWeights]:
        """Return the first `count` blocks under the name `stack`, whose heads have `head_size`."""
        return [self._block(f"{stack}.{index}", head_size) for index in range(count)]

    def _block(self, name: str, head_size: int) -> BlockWeights:
        q, k, v, out = (f"{name}.self_attn.{part}_proj" for part in ("q", "k", "v", "out"))
        return BlockWeights(
            qkv=self.matrix({q: head_size**-0.5, k: 1, v: 1}, f"{name}.norm1"),
            out=self.matrix(out),
            gate_up=self.matrix({f"{name}.ffn.w1": 1, f"{name}.ffn.w3": 1}, f"{name}.norm2", gated=True),
            down=self.matrix(f"{name}.ffn.w2"),
        )

    def table(self, embedding: str, weight: np.ndarray, bias: np.ndarray | float, scale: float) -> Array:
        """Return the look-up table (rows @ weight.T) * scale + bias, for the rows of the named `embedding`."""
        rows = self.tensors[f"{embedding}.weight"].astype(np.float64) @ weight.T.astype(np.float64)
        return self.kernels.constant((rows * scale + bias).astype(np.float32))


def fingerprint(checkpoint: Checkpoint) -> str:
    """Return the SHA-256 of the names, shapes and values of all tensors of `checkpoint`, in hexadecimal."""
    digest = hashlib.sha256()
    for tensors in (checkpoint.predictor, checkpoint.tokenizer):
        for name in sorted(tensors):
            digest.update(f"{name} {tensors[name].shape}".encode())
            digest.update(np.ascontiguousarray(tensors[name]).data)
    return digest.hexdigest()


def _embedding(packer: WeightPacker, config: PredictorConfig) -> Embedding:
    """The layer that fuses the two subtokens' embeddings is linear, so each half of it folds into one table."""
    tensors, scale = packer.tensors, math.sqrt(config.d_model)
    fuse_coarse, fuse_fine = np.split(tensors["embedding.fusion_proj.weight"], 2, axis=1)
    return Embedding(
        coarse=packer.table("embedding.emb_s1", fuse_coarse, tensors["embedding.fusion_proj.bias"], scale),
        fine=packer.table("embedding.emb_s2", fuse_fine, 0, scale),
        calendar=packer.kernels.constant(np.concatenate([tensors[name] for name in config.calendar_names()])),
    )


def _fine_head(packer: WeightPacker, config: PredictorConfig) -> FineHead:
    """The fine head's query depends only on the coarse subtoken, so it folds into a table."""
    tensors, scale = packer.tensors, (config.d_model // FINE_HEADS) ** -0.5
    q, k, v, out = (f"dep_layer.cross_attn.{part}_proj" for part in ("q", "k", "v", "out"))
    return FineHead(
        queries=packer.table("embedding.emb_s1", tensors[f"{q}.weight"], tensors[f"{q}.bias"] * scale, scale),
        kv=packer.matrix({k: 1, v: 1}, "norm"),
        out=packer.matrix(out),
        logits=packer.matrix("head.proj_s2", "dep_layer.norm", exact=True),
    )


def pack_weights(checkpoint: Checkpoint, order: TokenOrder, kernels: Operations) -> Weights:
    """Return the weights of `checkpoint` and its token `order`, folded and packed for `kernels`.

    The encoder and the heads stay float32 in every precision. A full device raises MemoryError.
    """
    config, tokenizer = checkpoint.predictor_config, checkpoint.tokenizer_config
    predictor = WeightPacker(kernels, checkpoint.predictor)
    encoder = WeightPacker(kernels, checkpoint.tokenizer, exact=True)  # Rounding here would flip bits of the tokens.
    decoder = WeightPacker(kernels, checkpoint.tokenizer)
    tokenizer_head_size = tokenizer.d_model // tokenizer.n_heads
    bits_in = checkpoint.tokenizer["post_quant_embed.weight"] * np.float32(tokenizer.bits**-0.5)
    return Weights(
        bars_in=encoder.matrix("embed"),
        encoder=encoder.blocks("encoder", tokenizer.n_enc_layers - 1, tokenizer_head_size),
        bits_out=encoder.matrix("quant_embed"),
        embedding=_embedding(predictor, config),
        predictor=predictor.blocks("transformer", config.n_layers, config.d_model // config.n_heads),
        final_gain=kernels.constant(checkpoint.predictor["norm.weight"]),
        coarse_logits=predictor.matrix("head.proj_s1", exact=True),
        fine=_fine_head(predictor, config),
        coarse_order=kernels.constant(order.coarse),
        fine_order=kernels.constant(order.fine),
        bits_in=kernels.matrix(bits_in, checkpoint.tokenizer["post_quant_embed.bias"], exact=True),
        decoder=decoder.blocks("decoder", tokenizer.n_dec_layers - 1, tokenizer_head_size),
        bars_out=decoder.matrix("head", exact=True),
    )
