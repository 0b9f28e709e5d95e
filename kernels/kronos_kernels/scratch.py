"""Temporary arrays for recorded passes."""

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kronos_kernels.api import Array, Memory


@dataclass
class _Block:
    words: Array
    user: Callable[[], object]


class Scratch:
    """Lends out blocks of memory, and takes one back when the recording pass drops the array in it.

    Operations replay in the order in which they were recorded, so what was dead then is dead at each replay. Hold the
    very array that `empty` returned: a view of it does not keep the block.
    """

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._blocks: list[_Block] = []

    def empty(self, shape: tuple[int, ...], dtype: type) -> Array:
        size = math.prod(shape)
        free = [block for block in self._blocks if len(block.words) >= size and block.user() is None]
        if free:
            block = min(free, key=lambda block: len(block.words))
        else:
            # Powers of two, so that ever longer passes leave few outgrown blocks behind.
            block = _Block(self._memory.zeros((1 << (size - 1).bit_length(),), np.int32), lambda: None)
            self._blocks.append(block)
        array = self._memory.view(block.words[:size], dtype).reshape(shape)
        block.user = weakref.ref(array)
        return array
