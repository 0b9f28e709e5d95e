"""The compiled loop in which threads share out a recorded list of calls.

Each call is cut into tasks. A worker does its own share and then takes what is left of the others', so a thread that
is late, or never comes, costs only its help.
"""

import contextlib
import hashlib
import logging
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from numba import int64, njit
from numba.core.event import Listener, install_listener

from kronos_kernels.cpu.attention import Attend, Store, attend, store_heads
from kronos_kernels.cpu.linear import Linear, NormCall, linear, norm
from kronos_kernels.cpu.native import Floats, Words, atomic_add, atomic_read, native, pointer_to, unpack, yield_core
from kronos_kernels.cpu.sampling import Sample, sample
from kronos_kernels.cpu.tokens import Bits, Embed, Move, convert_bits, embed, move

CODES = {layout: code for code, layout in enumerate((Linear, Attend, Store, NormCall, Sample, Move, Embed, Bits))}
CALL_WORDS = 2 + max(len(layout.__annotations__) for layout in CODES)  # code, tasks, arguments
LINE = 16  # words between counters, so that no two share a pair of cache lines
STOP, _EPOCH, _INSIDE, _JOB = (LINE * i for i in range(4))  # a pool's control words; the epoch is odd during a job
CONTROL_WORDS = _JOB + 1
_SPINS = 2000  # looks at a counter before offering the core to other threads
_IDLE_YIELDS = 1000  # such offers before an idle worker goes to sleep: a millisecond or two


class CallList(NamedTuple):
    calls: Words
    length: int
    counters: Words  # for each call, the tasks finished and each worker's tasks taken
    work: Floats
    work_floats: int  # for each worker


@native
def _do(call: Words, task: int, previous: int, work: Floats) -> None:
    code, arguments = call[0], call + 2
    if code == 0:
        linear(unpack(arguments, Linear), task, previous, work)
    elif code == 1:
        attend(unpack(arguments, Attend), task, work)
    elif code == 2:
        store_heads(unpack(arguments, Store), task, work)
    elif code == 3:
        norm(unpack(arguments, NormCall), task)
    elif code == 4:
        sample(unpack(arguments, Sample), task, work)
    elif code == 5:
        move(unpack(arguments, Move), task)
    elif code == 6:
        embed(unpack(arguments, Embed), task)
    else:
        convert_bits(unpack(arguments, Bits), task)


@native
def _wait_for(word: Words, value: int) -> None:
    looks = 0
    while atomic_read(word) != value:
        looks += 1
        if looks > _SPINS:
            yield_core()


@native
def _work(job: CallList, worker: int, workers: int) -> None:
    work = job.work + worker * job.work_floats
    for index in range(job.length):
        call = job.calls + index * CALL_WORDS
        finished = job.counters + index * (workers + 1) * LINE
        tasks, done, previous = call[1], 0, -1
        for turn in range(workers):
            owner = (worker + turn) % workers
            taken = finished + (owner + 1) * LINE
            first, end = tasks * owner // workers, tasks * (owner + 1) // workers
            while first + atomic_read(taken) < end:
                task = first + atomic_add(taken, 1)
                if task < end:
                    _do(call, task, previous, work)
                    done, previous = done + 1, task
        atomic_add(finished, done)
        _wait_for(finished, tasks)


@native
def _next_job(control: Words, seen: int) -> int:
    """Wait for a job after epoch `seen`, and step inside it. Returns its epoch, or 0 if none comes soon."""
    for _ in range(_IDLE_YIELDS):
        for _ in range(_SPINS):
            epoch = atomic_read(control + _EPOCH)
            if epoch & 1 and epoch != seen:
                atomic_add(control + _INSIDE, 1)
                if atomic_read(control + _EPOCH) == epoch:
                    return epoch
                atomic_add(control + _INSIDE, -1)
        if atomic_read(control + STOP):
            break
        yield_core()
    return 0


class _Announce(Listener):
    said = False

    def on_start(self, event: object) -> None:
        if not self.said:
            logging.getLogger(__name__).warning("kronos-rt: compiling the CPU kernels for this machine, once")
        self.said = True

    def on_end(self, event: object) -> None:
        pass


@cache
def compiled() -> Callable[[int, int, int, int], int]:
    """enter(control, worker, workers, job): worker 0 leads `job`; any other helps with jobs until they stop coming."""
    # Numba's disk cache watches one file, but its key includes a closure's variables.
    folder = Path(__file__).parent
    files = [folder.parent / "api.py", *sorted(folder.glob("*.py"))]
    sources = int.from_bytes(hashlib.blake2b(b"".join(map(Path.read_bytes, files)), digest_size=7).digest())

    def enter(address: int, worker: int, workers: int, job: int) -> int:
        control = pointer_to(address, int64)
        if worker == 0:
            new = unpack(pointer_to(job, int64), CallList)
            for counter in range(new.length * (workers + 1)):
                new.counters[counter * LINE] = 0
            control[_JOB] = job
            atomic_add(control + _EPOCH, 1)
        epoch = _next_job(control, 0)
        while epoch:
            _work(unpack(pointer_to(control[_JOB], int64), CallList), worker, workers)
            atomic_add(control + _INSIDE, -1)
            epoch = _next_job(control, epoch) if worker else 0
        if worker == 0:
            atomic_add(control + _EPOCH, 1)
            _wait_for(control + _INSIDE, 0)
        return sources

    function = njit(nogil=True, error_model="numpy", _nrt=False)(enter)
    with contextlib.suppress(RuntimeError):  # in a read-only container there is no folder for a cache
        function.enable_caching()
    with install_listener("numba:run_pass", _Announce()):
        function.compile(int64(int64, int64, int64, int64))
    function.disable_compile()
    return function
