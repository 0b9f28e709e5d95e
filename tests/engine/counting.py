"""The CPU's kernels, with a count of what the engine really allocates and records on them."""

import weakref

from kronos_kernels.cpu import CpuKernels


class CountingKernels(CpuKernels):
    live_bytes = peak_bytes = 0
    sessions = 0  # Each session asks for one recorder.

    def zeros(self, shape, dtype):
        """Weights, caches, buffers and the blocks of temporary arrays all come from here."""
        array = super().zeros(shape, dtype)
        self.live_bytes += array.nbytes
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)
        weakref.finalize(array, self._freed, array.nbytes)
        return array

    def _freed(self, size):
        self.live_bytes -= size

    def recorder(self):
        self.sessions += 1
        return super().recorder()
