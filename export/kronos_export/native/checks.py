"""The library's checks of a host's options and bars. Each returns a `Problem`, and puts its numbers in the reply."""

import numpy as np
from numba import carray, float64

from kronos_export.native.model_file import ModelHeader
from kronos_export.native.requests import Problem, Request
from kronos_kernels.cpu.numba_internals import pointer_to, unpack
from kronos_rt.data.compiled import jitable_with_views
from kronos_rt.data.series import LARGEST, MIN_BARS, VOLUME
from kronos_rt.forecast.settings import is_valid_temperature
from kronos_rt.model.config import BAR_WIDTH


@jitable_with_views
def fail(request: Request, problem: Problem, first: int, second: int) -> Problem:
    """Return `problem`, after putting the two numbers of its message in the reply."""
    request.reply[0], request.reply[1] = first, second
    return problem


@jitable_with_views
def given_bars(request: Request, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return views of the times [count] and the values [count, 6] of the host's `kronos_bar` structs."""
    shape = count, 1 + BAR_WIDTH
    return carray(request.bars, shape)[:, 0], carray(pointer_to(request.bars, float64), shape)[:, 1:]


@jitable_with_views
def check_options(request: Request) -> Problem:
    """Check the options against their ranges and the export's limits."""
    header = unpack(request.model, ModelHeader)
    temperature, top_p = request.temperature_and_top_p[0], request.temperature_and_top_p[1]
    if not 1 <= request.horizon <= header.max_horizon:
        return fail(request, Problem.HORIZON, header.max_horizon, request.horizon)
    if not 1 <= request.samples <= header.max_paths:
        return fail(request, Problem.SAMPLES, header.max_paths, request.samples)
    if request.lookback and not MIN_BARS <= request.lookback <= header.context - request.horizon:
        return fail(request, Problem.LOOKBACK, header.context - request.horizon, request.lookback)
    if not is_valid_temperature(temperature):
        return Problem.TEMPERATURE
    if not 0 < top_p <= 1:
        return Problem.TOP_P
    if request.top_k < 0:
        return Problem.TOP_K
    return Problem.SEED if request.seed < 0 else Problem.NONE


@jitable_with_views
def check_bars(request: Request, times: np.ndarray, values: np.ndarray) -> Problem:
    """Check that bars have increasing `times`, and `values` that the model can be given."""
    for row in range(len(times)):
        for column in range(BAR_WIDTH):
            value = values[row, column]
            if column < VOLUME and not abs(value) <= LARGEST:
                return fail(request, Problem.PRICE, times[row], 0)
            if column >= VOLUME and (value < 0 or value > LARGEST):  # NaN passes, since it means unknown.
                return fail(request, Problem.VOLUME, times[row], 0)
        if row and times[row] <= times[row - 1]:
            return fail(request, Problem.UNORDERED, times[row], times[row - 1])
    return Problem.NONE


@jitable_with_views
def check_future(request: Request, last_time: int) -> Problem:
    """Check that the times to forecast increase from `last_time` on."""
    for step in range(request.horizon):
        if request.future[step] <= last_time:
            return fail(request, Problem.FUTURE, step, last_time)
        last_time = request.future[step]
    return Problem.NONE
