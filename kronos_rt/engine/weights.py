"""A checkpoint's tensors, folded and packed for a kernel set. Nothing that can be done once is left for a step."""

import hashlib
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from kronos_kernels.api import Array, Embedding, Kernels, Matrix
from kronos_rt.model.checkpoint import Checkpoint
from kronos_rt.model.config import FINE_HEADS


class BlockWeights(NamedTuple):
    qkv: Matrix  # with the norm's gain, and 1 / sqrt(head size) in the queries
    out: Matrix
    gate_up: Matrix  # with the norm's gain
    down: Matrix


class FineHead(NamedTuple):
    queries: Array  # [coarse vocabulary, width]
    kv: Matrix  # with the final norm's gain
    out: Matrix
    logits: Matrix  # with the fine norm's gain


class Weights(NamedTuple):
    bars_in: Matrix
    encoder: list[BlockWeights]
    bits_out: Matrix
    embedding: Embedding
    predictor: list[BlockWeights]
    final_gain: Array
    coarse_logits: Matrix
    fine: FineHead
    bits_in: Matrix  # with 1 / sqrt(bits)
    decoder: list[BlockWeights]
    bars_out: Matrix


class WeightPacker:
    def __init__(self, kernels: Kernels, tensors: Mapping[str, np.ndarray], exact: bool = False) -> None:
        self.kernels, self.tensors, self.exact = kernels, tensors, exact

    def matrix(self, scales: dict[str, float] | str, norm: str | None = None, gated: bool = False) -> Matrix:
        """The named layers as one matrix, each times its scale, after the gain of `norm`."""
        scales = {scales: 1.0} if isinstance(scales, str) else scales

        def stacked(kind: str) -> np.ndarray:
            parts = ((self.tensors[f"{name}.{kind}"], scale) for name, scale in scales.items())
            return np.concatenate([part if scale == 1 else part * np.float32(scale) for part, scale in parts])

        weight = stacked("weight")
        if norm:
            weight *= self.tensors[f"{norm}.weight"]
        bias = stacked("bias") if f"{next(iter(scales))}.bias" in self.tensors else None
        return self.kernels.matrix(weight, bias, gated=gated, exact=self.exact)

    def blocks(self, stack: str, count: int, head_size: int) -> list[BlockWeights]:
        return [self._block(f"{stack}.{index}", head_size) for index in range(count)]

    def _block(self, name: str, head_size: int) -> BlockWeights:
        q, k, v, out = (f"{name}.self_attn.{part}_proj" for part in ("q", "k", "v", "out"))
        return BlockWeights(
            self.matrix({q: head_size**-0.5, k: 1, v: 1}, f"{name}.norm1"),
            self.matrix(out),
            self.matrix({f"{name}.ffn.w1": 1, f"{name}.ffn.w3": 1}, f"{name}.norm2", gated=True),
            self.matrix(f"{name}.ffn.w2"),
        )

    def table(self, embedding: str, weight: np.ndarray, bias: np.ndarray | float, scale: float) -> Array:
        """A linear layer applied to every row of an embedding."""
        rows = self.tensors[f"{embedding}.weight"].astype(np.float64) @ weight.T.astype(np.float64)
        return self.kernels.constant((rows * scale + bias).astype(np.float32))


def fingerprint(checkpoint: Checkpoint) -> str:
    digest = hashlib.sha256()
    for tensors in (checkpoint.predictor, checkpoint.tokenizer):
        for name in sorted(tensors):
            digest.update(f"{name} {tensors[name].shape}".encode())
            digest.update(np.ascontiguousarray(tensors[name]).data)
    return digest.hexdigest()


def fold(checkpoint: Checkpoint, kernels: Kernels) -> Weights:
    model, codec, tensors = checkpoint.predictor_config, checkpoint.tokenizer_config, checkpoint.predictor
    predictor, decoder = WeightPacker(kernels, tensors), WeightPacker(kernels, checkpoint.tokenizer)
    encoder = WeightPacker(kernels, checkpoint.tokenizer, exact=True)  # rounding here flips bits of the tokens
    codec_head = codec.d_model // codec.n_heads

    fuse_coarse, fuse_fine = np.split(tensors["embedding.fusion_proj.weight"], 2, axis=1)
    scale = math.sqrt(model.d_model)
    embedding = Embedding(
        predictor.table("embedding.emb_s1", fuse_coarse, tensors["embedding.fusion_proj.bias"], scale),
        predictor.table("embedding.emb_s2", fuse_fine, 0, scale),
        kernels.constant(np.concatenate([tensors[name] for name in model.calendar_names()])),
    )
    q, k, v, out = (f"dep_layer.cross_attn.{part}_proj" for part in ("q", "k", "v", "out"))
    scale = (model.d_model // FINE_HEADS) ** -0.5
    fine = FineHead(
        predictor.table("embedding.emb_s1", tensors[f"{q}.weight"], tensors[f"{q}.bias"] * scale, scale),
        predictor.matrix({k: 1, v: 1}, "norm"),
        predictor.matrix(out),
        predictor.matrix("head.proj_s2", "dep_layer.norm"),
    )
    bits_in = checkpoint.tokenizer["post_quant_embed.weight"] * np.float32(codec.bits**-0.5)
    return Weights(
        encoder.matrix("embed"),
        encoder.blocks("encoder", codec.n_enc_layers - 1, codec_head),
        encoder.matrix("quant_embed"),
        embedding,
        predictor.blocks("transformer", model.n_layers, model.d_model // model.n_heads),
        kernels.constant(tensors["norm.weight"]),
        predictor.matrix("head.proj_s1"),
        fine,
        kernels.matrix(bits_in, checkpoint.tokenizer["post_quant_embed.bias"]),
        decoder.blocks("decoder", codec.n_dec_layers - 1, codec_head),
        decoder.matrix("head"),
    )
