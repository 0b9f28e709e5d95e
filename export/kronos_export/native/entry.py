"""The two functions that the library's C shell calls, and their machine code."""

import hashlib
from functools import cache
from pathlib import Path
from typing import NamedTuple

from numba import carray, int64

from kronos_export.native.checks import check_options
from kronos_export.native.forecasting import forecast
from kronos_export.native.model_file import ModelHeader, checksum
from kronos_export.native.requests import Operation, Problem, Request
from kronos_export.native.streaming import change_bar, open_stream, refresh
from kronos_export.native.workspace import open_workspace
from kronos_kernels.cpu.numba_internals import TARGET_FEATURES, emit_object, pointer_to, unpack
from kronos_kernels.cpu.runner import source_hash, take_part
from kronos_rt.data.compiled import jitable_with_views

REQUEST_SYMBOL = "kronos_compiled_request"
KERNELS_SYMBOL = "kronos_compiled_kernels"


class MachineCode(NamedTuple):
    """The object files of the two symbols, and a hash of their source and target. A model file runs on one `build`."""

    object_files: tuple[bytes, ...]
    build: int


@jitable_with_views
def _perform(request: Request, build: int) -> Problem:
    operation = request.operation
    if operation == Operation.CHECKSUM:
        request.reply[0] = checksum(carray(request.model, (request.bar_count,)))
        return Problem.NONE
    header = unpack(request.model, ModelHeader)
    if header.build != build:
        return Problem.OTHER_BUILD
    space = open_workspace(request)
    if operation == Operation.DESCRIBE:
        request.reply[0], request.reply[1] = header.dense_bytes, space.end
        return Problem.NONE
    problem = check_options(request)
    if problem != Problem.NONE:
        return problem
    if operation == Operation.FORECAST:
        return forecast(request, space)
    if operation == Operation.OPEN:
        return open_stream(request, space)
    if operation == Operation.REFRESH:
        refresh(request, space)
        return Problem.NONE
    return change_bar(request, space)


def _kernels(control: int, worker: int, workers: int, job: int) -> int:
    take_part(pointer_to(control, int64), worker, workers, job)
    return 0


def _request(request_address: int, build: int) -> int:
    return _perform(unpack(pointer_to(request_address, int64), Request), build).value


@cache
def machine_code() -> MachineCode:
    """Compile the kernels and all that calls them for this process's CPU target. That takes half a minute."""
    digest = hashlib.blake2b(f"{source_hash()} {sorted(TARGET_FEATURES)}".encode(), digest_size=7)
    for file in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(file.read_bytes())
    kernels = emit_object(_kernels, int64(int64, int64, int64, int64), KERNELS_SYMBOL)
    requests = emit_object(_request, int64(int64, int64), REQUEST_SYMBOL)
    return MachineCode((kernels, requests), int.from_bytes(digest.digest()))
