"""Temporary arrays for recorded passes."""

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kronos_kernels.api import Array, Memory


@dataclass
class _ScratchBlock:
    words: Array
    borrower: Callable[[], object]  # a weak reference to the array in the block, which gives None once it is dropped


class Scratch:
    """Lends out blocks of `memory`, and takes one back when the pass that is being recorded drops the array in it.

    Operations replay in the order in which they were recorded, so an array that was no longer needed at some point of
    the recording is not needed at that point of any replay. A view of an array does not keep its block: this is the
    reason for the rule on views in `kronos_kernels.api`.
    """

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._blocks: list[_ScratchBlock] = []

    def empty(self, shape: tuple[int, ...], dtype: type) -> Array:
        """Return an uninitialised array of this `shape` and `dtype`. A full device raises MemoryError."""
        size = math.prod(shape)
        free = [block for block in self._blocks if len(block.words) >= size and block.borrower() is None]
        if free:
            block = min(free, key=lambda block: len(block.words))
        else:
            # Sizes are powers of two, so that ever longer passes leave few outgrown blocks behind.
            block_size = 1 << (size - 1).bit_length()
            block = _ScratchBlock(self._memory.zeros((block_size,), np.int32), lambda: None)
            self._blocks.append(block)
        array = self._memory.view(block.words[:size], dtype).reshape(shape)
        block.borrower = weakref.ref(array)
        return array
