"""The one forward pass: Kronos in the fused operations of any kernel set."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

import numpy as np

from kronos_kernels.api import Array, Operations, Span
from kronos_rt.engine.stages import Model, Stack, State
from kronos_rt.engine.token_order import token_order
from kronos_rt.engine.weights import BlockWeights, fingerprint, pack_weights
from kronos_rt.model.checkpoint import Checkpoint

KernelSet = TypeVar("KernelSet", bound=Operations)


def _frequencies(tensors: Mapping[str, np.ndarray], stack_name: str) -> np.ndarray:
    """A stack's rotary frequencies. The stored ones are used, since another library's pow() differs in the last bit."""
    stored = tensors.get(f"{stack_name}.0.self_attn.rotary.inv_freq")
    if stored is None:  # The stack has no blocks, so nothing is rotated.
        return np.ones(1, np.float32)
    return stored.copy()


class Forward(Generic[KernelSet]):
    """`Stages` on our own kernels. That interface documents the arguments and results of the four stages.

    Args:
        checkpoint: the model. Its weights are copied.
        kernels: the kernel set. An engine needs full `Kernels`, and `Operations` alone are enough to trace the stages.
    """

    def __init__(self, checkpoint: Checkpoint, kernels: KernelSet) -> None:
        self.kernels: KernelSet = kernels
        self.memory: KernelSet = kernels
        with ThreadPoolExecutor(1) as executor:  # Hashing releases the GIL, so it runs while the weights are packed.
            digest = executor.submit(fingerprint, checkpoint)
            self.token_order = token_order(checkpoint)
            self.weights = pack_weights(checkpoint, self.token_order, kernels)
        self.model = Model(
            name=checkpoint.name,
            predictor=checkpoint.predictor_config,
            tokenizer=checkpoint.tokenizer_config,
            context=checkpoint.context,
            is_demo=checkpoint.is_demo,
            training_dates=checkpoint.training_dates,
            fingerprint=digest.result(),
        )
        self._frequencies = {
            "encoder": _frequencies(checkpoint.tokenizer, "encoder"),
            "predictor": _frequencies(checkpoint.predictor, "transformer"),
            "decoder": _frequencies(checkpoint.tokenizer, "decoder"),
        }

    def rotary(self, stack: Stack, positions: int) -> Array:
        """Return the cosines and sines of the first `positions` of `stack`, as [positions, 2, head size / 2]."""
        angles = np.outer(np.arange(positions, dtype=np.float32), self._frequencies[stack]).astype(np.float64)
        return self.kernels.constant(np.stack([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32))

    def state(self, stack: Stack, slots: int, paths: int, capacity: int, after: int = 0) -> State:
        """Return empty caches, of which the encoder's are always float32. See `Stages.state`."""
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
        """Return the tokens of `bars`."""
        k, w = self.kernels, self.weights
        x = self._blocks(k.linear(bars, w.bars_in), w.encoder, state, span)
        return k.binarise(x, w.bits_out, self.model.tokenizer.s1_bits)

    def predict(self, tokens: Array, stamps: Array, last: Array | None, state: State, span: Span) -> Array:
        """Cache `tokens` in every block and in the fine head, and return the hidden state at `last`."""
        k, w = self.kernels, self.weights
        x = self._blocks(k.embed(tokens, stamps, w.embedding), w.predictor, state, span)
        state.suffix[-1] = k.kv(x, w.fine.kv, state.suffix[-1], span)
        if last is not None:
            x = k.take(x, None, last, x.shape[1], 1)
        return k.norm(x, w.final_gain)

    def draw(self, hidden: Array, uniforms: Array, settings: Array, state: State, span: Span) -> tuple[Array, ...]:
        """Return the next tokens, the coarse logits and the fine logits. The coarse subtoken is drawn first."""
        k, w = self.kernels, self.weights
        assert state.prefix is not None
        coarse_logits = k.linear(hidden, w.coarse_logits)
        coarse = k.sample(coarse_logits, uniforms, settings, w.coarse_order)
        mixed = k.fine_attention(w.fine.queries, coarse, state.suffix[-1], state.prefix[-1], span)
        fine_logits = k.linear(k.linear(mixed, w.fine.out, residual=hidden), w.fine.logits, norm=True)
        return k.sample(fine_logits, uniforms, settings, w.fine_order, coarse), coarse_logits, fine_logits

    def decode(self, tokens: Array, state: State, span: Span) -> Array:
        """Return the bars of `tokens`."""
        k, w = self.kernels, self.weights
        x = k.unbinarise(tokens, w.bits_in, self.model.tokenizer.s1_bits)
        return k.linear(self._blocks(x, w.decoder, state, span), w.bars_out)
