"""What sampled paths say about a position that is opened at the last close and held to the end of the horizon."""

import math
from dataclasses import dataclass
from numbers import Real

import numpy as np

from kronos_rt.data.series import HIGH, LOW, OPEN
from kronos_rt.errors import OptionError

DEFAULT_LEVEL = 0.95
_LARGEST_MOVE = 10  # A larger stop or target is surely a price or a percentage.


@dataclass(frozen=True)
class Position:
    """The arguments of `Forecast.risk`, which explains them.

    Raises:
        OptionError: if one is out of range, or the stop and the target are on the same side of the last close.
    """

    stop: float | None = None
    target: float | None = None
    level: float = DEFAULT_LEVEL

    def __post_init__(self) -> None:
        for name, move in (("stop", self.stop), ("target", self.target)):
            if move is not None and not (_is_number(move) and -1 < move <= _LARGEST_MOVE and move != 0):
                raise OptionError(
                    f"`{name}` is a move from the last close, such as -0.05 for a fall of 5%. It must be above -1, at "
                    f"most {_LARGEST_MOVE} and not 0, and it is {move!r}"
                )
        if self.stop is not None and self.target is not None and (self.stop > 0) == (self.target > 0):
            raise OptionError(
                "`stop` and `target` must have opposite signs: a long position's stop is negative, and a short one's "
                f"is positive. They are {self.stop!r} and {self.target!r}"
            )
        if not (_is_number(self.level) and 0.5 <= self.level < 1):
            raise OptionError(f"`level` must be at least 0.5 and below 1, such as 0.95, not {self.level!r}")

    @property
    def is_short(self) -> bool:
        """Whether the stop is above the last close or the target is below it."""
        return (self.stop or 0) > 0 or (self.target or 0) < 0


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _first_touch(paths: np.ndarray, price: np.ndarray, is_above: bool) -> np.ndarray:
    """When each path first reaches its series' `price`: 2t at the open of bar t, 2t + 1 within it, or infinity."""
    beyond = np.greater_equal if is_above else np.less_equal
    touches = beyond(paths[..., [OPEN, HIGH if is_above else LOW]], price[:, None, None, None])
    touches = touches.reshape(*paths.shape[:2], -1)
    return np.where(touches.any(-1), touches.argmax(-1), math.inf)


def touch_chances(paths: np.ndarray, last_close: np.ndarray, position: Position) -> dict[str, np.ndarray]:
    """Return the share of paths that touch a position's stop and its target, and each of them first.

    A bar that opens between the two and touches both does not show which came first. It counts as the stop.

    Args:
        paths: [series, samples, horizon, 6].
        last_close: [series].
        position: the stop and the target. Figures that need a missing one are left out.

    Returns:
        Arrays [series] by their column names. They are NaN where the last close is 0, since moves are fractions of it.
    """
    times = {
        name: _first_touch(paths, last_close + move * np.abs(last_close), move > 0)
        for name, move in (("stop", position.stop), ("target", position.target))
        if move is not None
    }
    events = {name: time < math.inf for name, time in times.items()}
    if len(times) == 2:
        events["stop_first"] = events["stop"] & (times["stop"] <= times["target"])
        events["target_first"] = times["target"] < times["stop"]
    return {f"prob_{name}": np.where(last_close == 0, np.nan, event.mean(1)) for name, event in events.items()}


def expected_shortfall(losses: np.ndarray, level: float) -> np.ndarray:
    """Return the mean of the largest 1 - `level` of `losses` [..., paths]. The path at the edge counts in part."""
    count = losses.shape[-1]
    weights = np.clip((1 - level) * count - np.arange(count), 0, 1)
    return np.sort(losses)[..., ::-1] @ weights / weights.sum()
