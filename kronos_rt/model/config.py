"""What a `config.json` holds, the named sizes, and the tensors that each config implies."""

import math
from dataclasses import dataclass, fields
from typing import NamedTuple

from kronos_kernels.api import CALENDAR_SIZES
from kronos_rt.errors import ModelError

Shapes = dict[str, tuple[int, ...]]

CALENDAR = dict(zip(("minute", "hour", "weekday", "day", "month"), CALENDAR_SIZES, strict=True))  # table rows
BAR_WIDTH = 6  # open, high, low, close, volume, amount
FINE_HEADS = 4  # the fine head's attention has this many heads at every size
ROPE_BASE = 10_000
MAX_BITS = 16  # a subtoken's; each bit doubles the embedding and the head
MAX_LAYERS = 1024


@dataclass(frozen=True)
class PredictorConfig:
    """The arguments of `Kronos`."""

    s1_bits: int
    s2_bits: int
    n_layers: int
    d_model: int
    n_heads: int
    ff_dim: int
    ffn_dropout_p: float = 0.0
    attn_dropout_p: float = 0.0
    resid_dropout_p: float = 0.0
    token_dropout_p: float = 0.0
    learn_te: bool = True

    def __post_init__(self) -> None:
        _check(self)
        if self.d_model % (2 * FINE_HEADS):
            raise ModelError(f"d_model {self.d_model} must split into {FINE_HEADS} fine heads of an even size")

    def calendar_names(self) -> list[str]:
        """The five calendar tables, in a stamp's order. Fixed tables are stored one level deeper."""
        return [f"time_emb.{field}_embed{'' if self.learn_te else '.emb'}.weight" for field in CALENDAR]

    def shapes(self) -> Shapes:
        """Every tensor of `model.safetensors`."""
        width, coarse, fine = self.d_model, 2**self.s1_bits, 2**self.s2_bits
        return {
            "embedding.emb_s1.weight": (coarse, width),
            "embedding.emb_s2.weight": (fine, width),
            **_linear("embedding.fusion_proj", 2 * width, width),
            **{name: (rows, width) for name, rows in zip(self.calendar_names(), CALENDAR.values(), strict=True)},
            **_stack("transformer", self.n_layers, self),
            "norm.weight": (width,),
            **_attention("dep_layer.cross_attn", width, FINE_HEADS),
            "dep_layer.norm.weight": (width,),
            **_linear("head.proj_s1", width, coarse),
            **_linear("head.proj_s2", width, fine),
        }


@dataclass(frozen=True)
class TokenizerConfig:
    """The arguments of `KronosTokenizer`. Each stack has one block fewer than its `n_*_layers` says."""

    d_in: int
    d_model: int
    n_heads: int
    ff_dim: int
    n_enc_layers: int
    n_dec_layers: int
    ffn_dropout_p: float = 0.0
    attn_dropout_p: float = 0.0
    resid_dropout_p: float = 0.0
    s1_bits: int = 10
    s2_bits: int = 10
    beta: float = 0.05
    gamma0: float = 1.0
    gamma: float = 1.1
    zeta: float = 0.05
    group_size: int = 4

    def __post_init__(self) -> None:
        _check(self)
        if self.bits % self.group_size:
            raise ModelError(f"group_size {self.group_size} must divide the {self.bits} bits of a token")

    @property
    def bits(self) -> int:
        return self.s1_bits + self.s2_bits

    def shapes(self) -> Shapes:
        """Every tensor of `model.safetensors`."""
        return {
            **_linear("embed", self.d_in, self.d_model),
            **_linear("head", self.d_model, self.d_in),
            **_stack("encoder", self.n_enc_layers - 1, self),
            **_stack("decoder", self.n_dec_layers - 1, self),
            **_linear("quant_embed", self.d_model, self.bits),
            **_linear("post_quant_embed_pre", self.s1_bits, self.d_model),
            **_linear("post_quant_embed", self.bits, self.d_model),
            "tokenizer.bsq.basis": (self.bits,),
            "tokenizer.bsq.group_basis": (self.group_size,),
        }


Config = PredictorConfig | TokenizerConfig


def _check(config: Config) -> None:
    for field in fields(config):
        name, value = field.name, getattr(config, field.name)
        if field.type is int:
            most = MAX_BITS if name.endswith("_bits") else MAX_LAYERS if name.endswith("_layers") else 2**20
            if type(value) is not int or not 1 <= value <= most:
                raise ModelError(f"{name} must be a whole number from 1 to {most}, not {value!r}")
        elif not isinstance(value, int | float) or not math.isfinite(value):
            raise ModelError(f"{name} must be {'true or false' if field.type is bool else 'a number'}, not {value!r}")
        elif name.endswith("_dropout_p") and not 0 <= value <= 1:
            raise ModelError(f"{name} must be from 0 to 1, not {value!r}")
    if config.d_model % (2 * config.n_heads):
        raise ModelError(f"d_model {config.d_model} must split into {config.n_heads} heads of an even size")


def _linear(name: str, inputs: int, outputs: int) -> Shapes:
    return {f"{name}.weight": (outputs, inputs), f"{name}.bias": (outputs,)}


def _attention(name: str, width: int, heads: int) -> Shapes:
    shapes: Shapes = {f"{name}.rotary.inv_freq": (width // heads // 2,)}
    for projection in ("q", "k", "v", "out"):
        shapes |= _linear(f"{name}.{projection}_proj", width, width)
    return shapes


def _stack(name: str, blocks: int, config: Config) -> Shapes:
    width, hidden = config.d_model, config.ff_dim
    block = {
        "norm1.weight": (width,),
        **_attention("self_attn", width, config.n_heads),
        "norm2.weight": (width,),
        "ffn.w1.weight": (hidden, width),
        "ffn.w3.weight": (hidden, width),
        "ffn.w2.weight": (width, hidden),
    }
    return {f"{name}.{index}.{key}": shape for index in range(blocks) for key, shape in block.items()}


class Size(NamedTuple):
    """A predictor's shape, with the tokenizer's shape and the context length that go with it."""

    predictor: PredictorConfig
    tokenizer: TokenizerConfig
    context: int = 512


_BASE_TOKENIZER = TokenizerConfig(6, 256, 4, 512, 4, 4)

SIZES = {
    "demo": Size(PredictorConfig(10, 10, 2, 128, 4, 256), TokenizerConfig(6, 48, 2, 96, 4, 3)),
    "mini": Size(PredictorConfig(10, 10, 4, 256, 4, 512), TokenizerConfig(6, 256, 4, 512, 4, 4, group_size=5), 2048),
    "small": Size(PredictorConfig(10, 10, 8, 512, 8, 1024), _BASE_TOKENIZER),
    "base": Size(PredictorConfig(10, 10, 12, 832, 16, 2048), _BASE_TOKENIZER),
    "large": Size(PredictorConfig(10, 10, 18, 1664, 32, 3072), _BASE_TOKENIZER),
}


def named_size(name: str) -> Size:
    """The size called `small` or `kronos-small`."""
    try:
        return SIZES[name.lower().removeprefix("kronos-")]
    except KeyError:
        raise ModelError(f"there is no size {name!r}: choose from {', '.join(SIZES)}") from None
