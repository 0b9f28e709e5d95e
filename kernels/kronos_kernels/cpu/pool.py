"""The thread pool of a kernel set.

Numba's own pools are not used, because they change torch's thread count and don't survive a fork.
"""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from typing import NamedTuple

import numpy as np

from kronos_kernels.cpu.runner import CONTROL_WORDS, STOP, entry_point


def _serve(control: np.ndarray, wake_up: threading.Lock, worker: int, workers: int) -> None:
    """A worker's life: sleep until `wake_up` is released, help while jobs keep coming, and sleep again."""
    enter = entry_point()
    while wake_up.acquire() and not control[STOP]:
        enter(control.ctypes.data, worker, workers, 0)


def _wake(wake_ups: list[threading.Lock]) -> None:
    for wake_up in wake_ups:
        with contextlib.suppress(RuntimeError):  # The worker has not yet taken its last wake-up.
            wake_up.release()


def _stop(control: np.ndarray, wake_ups: list[threading.Lock]) -> None:
    control[STOP] = 1
    _wake(wake_ups)


class _PoolThreads(NamedTuple):
    """The state of a pool in one process. It is replaced as a whole after a fork."""

    control_address: int
    wake_ups: list[threading.Lock]
    claims: dict[str, object]  # Under "leader", the token of the call that is using the threads.


class ThreadPool:
    """Runs jobs on `workers` threads, of which the caller's is one. The others spin briefly after a job, then sleep."""

    def __init__(self, workers: int) -> None:
        self.workers = workers
        self._enter = entry_point()
        self._process_id = 0

    def _start(self) -> None:
        control = np.zeros(CONTROL_WORDS, np.int64)
        wake_ups = [threading.Lock() for _ in range(1, self.workers)]
        for worker, wake_up in enumerate(wake_ups, 1):
            arguments = control, wake_up, worker, self.workers
            threading.Thread(target=_serve, args=arguments, name=f"kronos-rt-{worker}", daemon=True).start()
        weakref.finalize(self, _stop, control, wake_ups)
        self._threads = _PoolThreads(control.ctypes.data, wake_ups, {})
        self._process_id = os.getpid()

    def run(self, job_address: int) -> None:
        """Run the CallList at `job_address`, and return when it is done.

        One call at a time uses the thread pool. A concurrent call runs on its own thread instead of waiting, and gets
        the same result to the bit.
        """
        if self._process_id != os.getpid():  # Threads start on first use, and again after a fork, which drops them.
            self._start()
        control_address, wake_ups, claims = self._threads
        # With a lock, an interrupt just after acquiring it would leave us not knowing whether to release it. A token
        # in a dictionary can be checked afterwards, wherever the interrupt lands.
        token = object()
        try:
            if claims.setdefault("leader", token) is token:
                _wake(wake_ups)
                self._enter(control_address, 0, self.workers, job_address)
            else:
                private_control = np.zeros(CONTROL_WORDS, np.int64)
                self._enter(private_control.ctypes.data, 0, 1, job_address)
        finally:
            if claims.get("leader") is token:
                claims.clear()
