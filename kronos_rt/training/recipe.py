"""What a training run is asked to do. Everything here decides its result; where it runs does not."""

import math
from dataclasses import dataclass

from kronos_rt.data.checks import whole_number
from kronos_rt.data.clock import to_instant
from kronos_rt.data.series import MIN_BARS
from kronos_rt.errors import OptionError
from kronos_rt.model.checkpoint import MAX_CONTEXT
from kronos_rt.model.config import SIZES

CHOICES = {
    "size": tuple(SIZES),
    "stage": ("both", "tokenizer", "predictor"),
    "coarse": ("true", "sampled"),
    "precision": ("auto", "float32", "bfloat16"),
}
_RANGES = {
    "context": (MIN_BARS + 1, MAX_CONTEXT),
    "lookback": (MIN_BARS, MAX_CONTEXT),
    "horizon": (1, MAX_CONTEXT),
    "steps": (1, 10**9),
    "tokenizer_steps": (1, 10**9),
    "code_steps": (0, 10**9),
    "batch_tokens": (2 * MIN_BARS, 2**22),
    "validate_every": (1, 10**9),
    "seed": (0, 2**63 - 1),
}


@dataclass(frozen=True)
class Recipe:
    """The options of `kronos-rt train`, with `start` for --from. None takes a default that suits the model and data."""

    size: str | None = None
    start: str | None = None
    tokenizer: str | None = None
    revision: str | None = None
    stage: str | None = None
    context: int | None = None
    lookback: int | None = None
    horizon: int | None = None
    validate_from: str | None = None
    until: str | None = None
    steps: int | None = None
    tokenizer_steps: int | None = None
    code_steps: int | None = None
    validate_every: int | None = None
    batch_tokens: int = 2048
    learning_rate: float | None = None
    tokenizer_learning_rate: float | None = None
    coarse: str = "true"
    mirror: bool = False
    precision: str = "auto"
    seed: int = 0

    def __post_init__(self) -> None:
        if (self.size is None) == (self.start is None):
            raise OptionError("Give either `size`, to train from scratch, or a checkpoint to start from (--from).")
        for name, choices in CHOICES.items():
            if (value := getattr(self, name)) is not None and value not in choices:
                raise OptionError(f"`{name}` must be one of {', '.join(choices)}, not {value!r}")
        for name, (least, most) in _RANGES.items():
            if (value := getattr(self, name)) is not None:
                whole_number(f"`{name}`", value, least, most)
        for name in ("learning_rate", "tokenizer_learning_rate"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise OptionError(f"`{name}` must be a positive number, not {value!r}")
        for name in ("validate_from", "until"):
            try:
                to_instant(getattr(self, name) or "2000-01-01", None)
            except (ValueError, OverflowError):
                raise OptionError(
                    f"`{name}` must be written like 2024-01-31 or 2024-01-31T16:00, not {getattr(self, name)!r}"
                ) from None
        if self.revision is not None and self.start is None:
            raise OptionError("`revision` applies to the checkpoint to start from (--from).")
        if self.stage == "predictor" and self.is_new_tokenizer:
            raise OptionError("A new predictor needs a trained tokenizer: name one with `tokenizer`, or train both.")
        if self.code_steps and not self.is_new_tokenizer:
            raise OptionError("`code_steps` applies only to a tokenizer that is trained from scratch.")
        if (self.tokenizer_steps or self.tokenizer_learning_rate) and not self.trains("tokenizer"):
            raise OptionError(
                "The tokenizer's steps or learning rate is given, but it is not trained. Set `stage` both."
            )

    @property
    def is_new_tokenizer(self) -> bool:
        return self.start is None and self.tokenizer is None

    def trains(self, part: str) -> bool:
        """By default a trained tokenizer is left alone: changing it changes what every token means to a predictor."""
        return (self.stage or ("both" if self.is_new_tokenizer else "predictor")) in (part, "both")

    def predictor_steps(self, targets: int) -> int:
        """By default about ten passes over the bars."""
        return self.steps or min(max(10 * targets // self.batch_tokens, 100 if self.start else 1000), 100_000)

    def rates(self, width: int, is_new: bool) -> tuple[float, float]:
        """The usual peak learning rate and weight decay for a model this wide: the paper's, for small and base."""
        rate, decay = (3e-3, 0.01) if width <= 128 else (1e-3, 0.01) if width <= 512 else (5e-4, 0.05)
        return rate if is_new else rate / 10, decay
