"""The threads that a kernel set owns. Numba's own pools change torch's thread count and don't survive a fork."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref

import numpy as np

from kronos_kernels.cpu.runner import CONTROL_WORDS, STOP, compiled


def _serve(control: np.ndarray, alarm: threading.Lock, worker: int, workers: int) -> None:
    enter = compiled()
    while alarm.acquire() and not control[STOP]:
        enter(control.ctypes.data, worker, workers, 0)


def _ring(alarms: list[threading.Lock]) -> None:
    for alarm in alarms:
        with contextlib.suppress(RuntimeError):  # already rung
            alarm.release()


def _stop(control: np.ndarray, alarms: list[threading.Lock]) -> None:
    control[STOP] = 1
    _ring(alarms)


class ThreadPool:
    """`workers` threads, counting the caller's. The others spin briefly after a job, then sleep."""

    def __init__(self, workers: int) -> None:
        self.workers = workers
        self._enter = compiled()
        self._process = 0

    def _start(self) -> None:
        control = np.zeros(CONTROL_WORDS, np.int64)
        alarms = [threading.Lock() for _ in range(1, self.workers)]
        for worker, alarm in enumerate(alarms, 1):
            arguments = control, alarm, worker, self.workers
            threading.Thread(target=_serve, args=arguments, name=f"kronos-rt-{worker}", daemon=True).start()
        weakref.finalize(self, _stop, control, alarms)
        self._team: tuple[int, list[threading.Lock], dict[str, object]] = control.ctypes.data, alarms, {}
        self._process = os.getpid()

    def run(self, job: int) -> None:
        if self._process != os.getpid():  # threads don't follow a fork
            self._start()
        control, alarms, seat = self._team
        claim = object()
        try:
            if seat.setdefault("leader", claim) is claim:
                _ring(alarms)
                self._enter(control, 0, self.workers, job)
            else:
                # The team is busy for another caller. Alone, this one gets the same bits without waiting.
                alone = np.zeros(CONTROL_WORDS, np.int64)
                self._enter(alone.ctypes.data, 0, 1, job)
        finally:
            if seat.get("leader") is claim:  # unlike a lock's, this holds wherever an interrupt lands
                seat.clear()
