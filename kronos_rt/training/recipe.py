"""The options that decide a training run's result. The device is not among them, so a run can resume on another."""

import math
from dataclasses import dataclass, fields
from typing import Any, Self

from kronos_rt.data.checks import reject_unknown, whole_number
from kronos_rt.data.clock import to_instant
from kronos_rt.data.series import MIN_BARS
from kronos_rt.errors import OptionError
from kronos_rt.model.config import SIZES
from kronos_rt.model.manifest import MAX_CONTEXT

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
    """The options of `kronos-rt train`. None takes a default that suits the model and the data.

    Attributes:
        size: the named size to train from scratch. Give either this or `start`.
        start: the model to fine-tune (--from), as an alias, a hub id or a folder.
        tokenizer: the tokenizer to start from; by default that model's own, or a new one.
        revision: the revision of `start` on the hub.
        stage: "both", "tokenizer" or "predictor".
        context: the length of the longest window, which the new model records.
        lookback: the number of bars that a window is normalised by; by default it varies.
        horizon: the number of bars that are predicted after them; by default it varies.
        validate_from: the date from which bars are validated on; by default the last tenth are.
        until: the date from which bars are ignored.
        steps: the number of the predictor's steps.
        tokenizer_steps: the number of the tokenizer's steps.
        code_steps: the number of steps that first teach a new tokenizer a Gray code; 0 skips them.
        validate_every: the number of steps between two validations.
        batch_tokens: about how many bars a batch holds.
        learning_rate: the predictor's peak learning rate.
        tokenizer_learning_rate: the tokenizer's peak learning rate.
        coarse: whether the fine head is fed the "true" or a "sampled" coarse subtoken.
        mirror: turn half the windows upside down, so that no drift is learnt.
        precision: the predictor's arithmetic: "auto", "float32" or "bfloat16".
        seed: the same seed, bars and options give the same run.

    Raises:
        OptionError: if an option is unknown or out of range, or two options contradict each other.
    """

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

    def __new__(cls, *args: Any, **options: Any) -> Self:
        """Refuse an unknown option here, before the generated `__init__` raises a TypeError for it."""
        reject_unknown(options, [field.name for field in fields(cls)])
        return super().__new__(cls)

    def __post_init__(self) -> None:
        if (self.size is None) == (self.start is None):
            raise OptionError("Give either `size`, to train from scratch, or a checkpoint to start from (--from).")
        self._check_values()
        self._check_combinations()

    def _check_values(self) -> None:
        for name, choices in CHOICES.items():
            value = getattr(self, name)
            if value is not None and value not in choices:
                raise OptionError(f"`{name}` must be one of {', '.join(choices)}, not {value!r}")
        for name, (least, most) in _RANGES.items():
            value = getattr(self, name)
            if value is not None:
                whole_number(f"`{name}`", value, least, most)
        for name in ("learning_rate", "tokenizer_learning_rate"):
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                raise OptionError(f"`{name}` must be a positive number, not {value!r}")
        for name in ("validate_from", "until"):
            value = getattr(self, name)
            try:
                if value:
                    to_instant(value, None)
            except (ValueError, OverflowError):
                raise OptionError(
                    f"`{name}` must be written like 2024-01-31 or 2024-01-31T16:00, not {value!r}"
                ) from None

    def _check_combinations(self) -> None:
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
        """Whether the tokenizer starts from random weights."""
        return self.start is None and self.tokenizer is None

    def trains(self, part: str) -> bool:
        """Return whether the run trains `part`, which is "tokenizer" or "predictor"."""
        # By default a trained tokenizer is left alone, because changing it changes what every token means.
        default = "both" if self.is_new_tokenizer else "predictor"
        return (self.stage or default) in (part, "both")

    def predictor_steps(self, targets: int) -> int:
        """Return the number of the predictor's steps: by default, about ten passes over `targets` bars."""
        if self.steps:
            return self.steps
        fewest = 100 if self.start else 1000
        return min(max(10 * targets // self.batch_tokens, fewest), 100_000)

    def predictor_rate_and_decay(self, width: int) -> tuple[float, float]:
        """Return the peak learning rate and the weight decay for a predictor of this width.

        The defaults for small and base are the paper's. Fine-tuning takes a tenth of the rate.
        """
        if width <= 128:
            rate, decay = 3e-3, 0.01
        elif width <= 512:
            rate, decay = 1e-3, 0.01
        else:
            rate, decay = 5e-4, 0.05
        if self.start:
            rate /= 10
        return self.learning_rate or rate, decay
