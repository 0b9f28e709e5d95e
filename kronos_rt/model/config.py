"""What a `config.json` holds, the named sizes, and the tensors that each config implies."""

import math
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import NamedTuple

from kronos_kernels.api import CALENDAR_SIZES
from kronos_rt.errors import ModelError

Shapes = dict[str, tuple[int, ...]]

# The fields of a stamp, and the number of rows in each one's embedding table.
CALENDAR = dict(zip(("minute", "hour", "weekday", "day", "month"), CALENDAR_SIZES, strict=True))
BAR_WIDTH = 6  # open, high, low, close, volume, amount
FINE_HEADS = 4  # the fine head's attention has this many heads at every size
ROPE_BASE = 10_000
MAX_BITS = 16  # of one subtoken; each bit doubles the size of its embedding and its head
MAX_LAYERS = 1024
_MAX_WIDTH = 2**20  # the limit for every other whole number in a config


@dataclass(frozen=True)
class PredictorConfig:
    """The arguments of `Kronos`, under the reference's names.

    Attributes:
        s1_bits: the bits of the coarse subtoken.
        s2_bits: the bits of the fine subtoken.
        n_layers: the number of transformer blocks.
        d_model: the width of the residual stream.
        n_heads: the number of attention heads in a block.
        ff_dim: the hidden width of the feed-forward layers.
        ffn_dropout_p: the dropout after a feed-forward layer.
        attn_dropout_p: the dropout of attention weights.
        resid_dropout_p: the dropout after an attention layer.
        token_dropout_p: the dropout of the embeddings.
        learn_te: whether the calendar tables are learnt. If not, they are fixed sinusoids.

    Raises:
        ModelError: if a value is out of range, or `d_model` does not split into the heads.
    """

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
        """Return the tensor names of the five calendar tables, in the order of a stamp's fields."""
        # The reference wraps a fixed table in one more module than a learnt one.
        tensor = "weight" if self.learn_te else "emb.weight"
        return [f"time_emb.{field}_embed.{tensor}" for field in CALENDAR]

    def shapes(self) -> Shapes:
        """Return the name and shape of every tensor in `model.safetensors`."""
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
    """The arguments of `KronosTokenizer`, under the reference's names.

    The fields that `PredictorConfig` also has mean the same here.

    Attributes:
        d_in: the number of columns in a bar.
        n_enc_layers: one more than the number of the encoder's blocks, as in the reference.
        n_dec_layers: one more than the number of the decoder's blocks.
        beta: the weight of the commitment loss.
        gamma0: the weight of each bar's entropy, which training lowers.
        gamma: the weight of the whole batch's entropy, which training raises.
        zeta: the weight of the two entropy terms together.
        group_size: how many bits the reference groups to compute entropy. Here it only sizes a stored table.

    Raises:
        ModelError: if a value is out of range, `d_model` does not split into the heads, or `group_size` does not
            divide the bits.
    """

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
        """The number of bits in a whole token."""
        return self.s1_bits + self.s2_bits

    def shapes(self) -> Shapes:
        """Return the name and shape of every tensor in `model.safetensors`."""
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
            most = _upper_limit(name)
            if type(value) is not int or not 1 <= value <= most:
                raise ModelError(f"{name} must be a whole number from 1 to {most}, not {value!r}")
        elif not isinstance(value, int | float) or not math.isfinite(value):
            expected = "true or false" if field.type is bool else "a number"
            raise ModelError(f"{name} must be {expected}, not {value!r}")
        elif name.endswith("_dropout_p") and not 0 <= value <= 1:
            raise ModelError(f"{name} must be from 0 to 1, not {value!r}")
    if config.d_model % (2 * config.n_heads):
        raise ModelError(f"d_model {config.d_model} must split into {config.n_heads} heads of an even size")


def _upper_limit(field_name: str) -> int:
    if field_name.endswith("_bits"):
        return MAX_BITS
    if field_name.endswith("_layers"):
        return MAX_LAYERS
    return _MAX_WIDTH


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


_DEMO_TOKENIZER = TokenizerConfig(d_in=6, d_model=48, n_heads=2, ff_dim=96, n_enc_layers=4, n_dec_layers=3)
_BASE_TOKENIZER = TokenizerConfig(d_in=6, d_model=256, n_heads=4, ff_dim=512, n_enc_layers=4, n_dec_layers=4)
_MINI_TOKENIZER = replace(_BASE_TOKENIZER, group_size=5)
_predictor = partial(PredictorConfig, s1_bits=10, s2_bits=10)

SIZES = {
    "demo": Size(_predictor(n_layers=2, d_model=128, n_heads=4, ff_dim=256), _DEMO_TOKENIZER),
    "mini": Size(_predictor(n_layers=4, d_model=256, n_heads=4, ff_dim=512), _MINI_TOKENIZER, context=2048),
    "small": Size(_predictor(n_layers=8, d_model=512, n_heads=8, ff_dim=1024), _BASE_TOKENIZER),
    "base": Size(_predictor(n_layers=12, d_model=832, n_heads=16, ff_dim=2048), _BASE_TOKENIZER),
    "large": Size(_predictor(n_layers=18, d_model=1664, n_heads=32, ff_dim=3072), _BASE_TOKENIZER),
}


def named_size(name: str) -> Size:
    """Return the size with a name such as `small` or `kronos-small`. Raises ModelError if there is none."""
    try:
        return SIZES[name.lower().removeprefix("kronos-")]
    except KeyError:
        raise ModelError(f"there is no size {name!r}: choose from {', '.join(SIZES)}") from None
