"""The seam between the rollout and a backend: four functions on arrays and caches."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from kronos_kernels.api import Array, Cache, Memory, Span
from kronos_rt.model.config import FINE_HEADS, PredictorConfig, TokenizerConfig
from kronos_rt.model.label import ModelLabel

Stack = Literal["encoder", "predictor", "decoder"]


@dataclass(frozen=True)
class Model:
    """What the engine knows of a model, apart from its weights."""

    name: str
    predictor: PredictorConfig
    tokenizer: TokenizerConfig
    context: int
    is_demo: bool
    fingerprint: str  # of the weights, so that what was stored for one model is not used with another

    @property
    def label(self) -> ModelLabel:
        """How results name this model."""
        return ModelLabel(self.name, self.is_demo)

    def caches(self, stack: Stack) -> list[tuple[int, int]]:
        """(heads, head size) of each of a stack's caches. The predictor's last one is the fine head's."""
        if stack == "predictor":
            config = self.predictor
            heads = [config.n_heads] * config.n_layers + [FINE_HEADS]
            return [(count, config.d_model // count) for count in heads]
        codec = self.tokenizer
        layers = codec.n_enc_layers if stack == "encoder" else codec.n_dec_layers
        return [(codec.n_heads, codec.d_model // codec.n_heads)] * (layers - 1)


class State(NamedTuple):
    """A stack's caches. A stage replaces each entry of `own` with the cache that it wrote."""

    rotary: Array
    suffix: list[Cache]
    prefix: list[Cache] | None = None  # None where `own` is the history's


class Stages(Protocol):
    """Shapes are those of `kronos_kernels.api`. Stages are called inside a pass that `memory` is recording."""

    model: Model

    @property
    def memory(self) -> Memory: ...

    def state(self, stack: Stack, slots: int, paths: int, capacity: int, after: int = 0) -> State:
        """Empty caches for `capacity` positions that follow a prefix of at most `after`."""

    def encode(self, bars: Array, state: State, span: Span) -> Array:
        """Bars [S, 1, T, 6] to tokens [S, 1, T, 2]."""

    def predict(self, tokens: Array, stamps: Array, last: Array | None, state: State, span: Span) -> Array:
        """Cache tokens [S, N, T, 2], and return the hidden state [S, N, 1, width] at new position last[s].

        `last` is None where T is 1.
        """

    def draw(self, hidden: Array, uniforms: Array, settings: Array, state: State, span: Span) -> tuple[Array, ...]:
        """The next tokens [S, N, 1, 2], and the coarse and fine logits. span.start counts the tokens drawn before."""

    def decode(self, tokens: Array, state: State, span: Span) -> Array:
        """Tokens [S, N, T, 2] to bars [S, N, T, 6]."""
