"""The few sizes to which shapes are padded where recording a pass is dear, so that one graph serves many calls.

Padding repeats the last entry. A repeated series writes the same values to the same slot, so it disturbs no other.
Extra paths and positions land where nothing live is: past the paths asked for, and past the last position.
"""

from bisect import bisect_left
from itertools import pairwise
from typing import NamedTuple

import numpy as np


class Buckets(NamedTuple):
    """Ascending sizes. The last is all that a session holds, so a call of its full size is not padded."""

    sizes: list[int]

    def above(self, size: int) -> int:
        return self.sizes[bisect_left(self.sizes, size)]

    def spans(self) -> list[tuple[int, int]]:
        """The least and the most size of each rung, largest first."""
        return [(below + 1, rung) for below, rung in pairwise([0, *self.sizes])][::-1]

    @property
    def slack(self) -> int:
        """The most padding."""
        return max(most - least for least, most in self.spans())


def _up_to(most: int, sizes: list[int]) -> Buckets:
    return Buckets([*sorted({size for size in sizes if size < most}), most])


def _doubled(*sizes: int) -> list[int]:
    return [size << times for size in sizes for times in range(31)]


def of_series(most: int) -> Buckets:
    return _up_to(most, _doubled(1, 3))


def of_paths(most: int) -> Buckets:
    return _up_to(most, [1, 4, *_doubled(16)])


def of_positions(most: int) -> Buckets:
    return _up_to(most, [1, 16, 32, 64, 128, 192, *_doubled(256, 320, 384, 448)])


def padded(array: np.ndarray, *sizes: int) -> np.ndarray:
    """With its leading axes grown to `sizes`."""
    for axis, size in enumerate(sizes):
        if size > array.shape[axis]:
            array = array.take(np.arange(size), axis, mode="clip")
    return array
