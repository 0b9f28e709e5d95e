"""The one forward pass: Kronos in the fused operations of any kernel set."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from kronos_kernels.api import Array, Kernels, Span
from kronos_rt.engine.stages import Model, Stack, State
from kronos_rt.engine.weights import BlockWeights, fingerprint, fold
from kronos_rt.model.checkpoint import Checkpoint


class Forward:
    """`Stages` on our own kernels."""

    def __init__(self, checkpoint: Checkpoint, kernels: Kernels) -> None:
        self.memory = self.kernels = kernels
        with ThreadPoolExecutor(1) as beside:
            digest = beside.submit(fingerprint, checkpoint)
            self.weights = fold(checkpoint, kernels)
        configs = checkpoint.predictor_config, checkpoint.tokenizer_config
        self.model = Model(checkpoint.name, *configs, checkpoint.context, checkpoint.is_demo, digest.result())
        # The stored frequencies, since another library's pow() differs in the last bit.
        tensors, key, no_blocks = checkpoint.tokenizer, "{}.0.self_attn.rotary.inv_freq", np.ones(1, np.float32)
        self._frequencies = {
            "encoder": tensors.get(key.format("encoder"), no_blocks).copy(),
            "predictor": checkpoint.predictor[key.format("transformer")].copy(),
            "decoder": tensors.get(key.format("decoder"), no_blocks).copy(),
        }

    def rotary(self, stack: Stack, positions: int) -> Array:
        angles = np.outer(np.arange(positions, dtype=np.float32), self._frequencies[stack]).astype(np.float64)
        return self.kernels.constant(np.stack([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32))

    def state(self, stack: Stack, slots: int, paths: int, capacity: int, after: int = 0) -> State:
        caches = [
            self.kernels.cache(slots, paths, heads, capacity, size, exact=stack == "encoder", is_suffix=after > 0)
            for heads, size in self.model.caches(stack)
        ]
        return State(self.rotary(stack, after + capacity), caches)

    def _blocks(self, x: Array, blocks: list[BlockWeights], state: State, span: Span) -> Array:
        k = self.kernels
        for i, block in enumerate(blocks):
            q, state.suffix[i] = k.qkv(x, block.qkv, state.rotary, state.suffix[i], span)
            prefix = None if state.prefix is None else state.prefix[i]
            x = k.linear(k.attention(q, state.suffix[i], prefix, span), block.out, residual=x)
            x = k.linear(k.linear(x, block.gate_up, norm=True), block.down, residual=x)
        return x

    def encode(self, bars: Array, state: State, span: Span) -> Array:
        k, w = self.kernels, self.weights
        x = self._blocks(k.linear(bars, w.bars_in), w.encoder, state, span)
        return k.binarise(x, w.bits_out, self.model.tokenizer.s1_bits)

    def predict(self, tokens: Array, stamps: Array, last: Array | None, state: State, span: Span) -> Array:
        k, w = self.kernels, self.weights
        x = self._blocks(k.embed(tokens, stamps, w.embedding), w.predictor, state, span)
        state.suffix[-1] = k.kv(x, w.fine.kv, state.suffix[-1], span)
        return k.norm(x if last is None else k.take(x, None, last, x.shape[1], 1), w.final_gain)

    def draw(self, hidden: Array, uniforms: Array, settings: Array, state: State, span: Span) -> tuple[Array, ...]:
        k, w = self.kernels, self.weights
        assert state.prefix is not None
        coarse_logits = k.linear(hidden, w.coarse_logits)
        coarse = k.sample(coarse_logits, uniforms, settings)
        mixed = k.fine_attention(w.fine.queries, coarse, state.suffix[-1], state.prefix[-1], span)
        fine_logits = k.linear(k.linear(mixed, w.fine.out, residual=hidden), w.fine.logits, norm=True)
        return k.sample(fine_logits, uniforms, settings, coarse), coarse_logits, fine_logits

    def decode(self, tokens: Array, state: State, span: Span) -> Array:
        k, w = self.kernels, self.weights
        x = k.unbinarise(tokens, w.bits_in, self.model.tokenizer.s1_bits)
        return k.linear(self._blocks(x, w.decoder, state, span), w.bars_out)
