"""A forecast in the library. Every number comes from a function that the Python runtime calls too."""

import numpy as np
from numba import carray, float32, int32

from kronos_export.native.checks import check_bars, check_future, fail, given_bars
from kronos_export.native.model_file import ModelHeader
from kronos_export.native.replaying import PassRunner, read_paths, run_rows
from kronos_export.native.requests import Problem, Request
from kronos_export.native.workspace import Workspace, copy_rows
from kronos_kernels.cpu.numba_internals import pointer_to, unpack
from kronos_kernels.cpu.primitives import not_null
from kronos_rt.data.compiled import jitable_with_views
from kronos_rt.data.hashing import hash_name
from kronos_rt.data.scaling import write_prices
from kronos_rt.data.series import CLOSE, MIN_BARS
from kronos_rt.data.stamps import FIELDS, write_calendar_fields
from kronos_rt.data.visibility import best_lookback, visibility
from kronos_rt.engine.job import is_greedy, kernel_settings
from kronos_rt.engine.random_numbers import write_uniforms
from kronos_rt.engine.rollout import count_failures, queue_paths
from kronos_rt.model.config import BAR_WIDTH
from kronos_rt.stream.renewal import write_window


@jitable_with_views
def key_of(request: Request) -> int:
    """Return the key of the request's series. One with no symbol is the first of its forecast, as in Python."""
    return hash_name(carray(request.symbol, (request.symbol_bytes,))) if not_null(request.symbol) else 0


@jitable_with_views
def load_window(space: Workspace, times: np.ndarray, values: np.ndarray, stats_rows: int) -> float:
    """Make these bars the workspace's window, normalised by its first `stats_rows`, and return their lowest price."""
    rows = len(times)
    copy_rows(space.window, values)
    write_calendar_fields(times, space.stamps[:rows])
    return write_window(space.window[:rows], stats_rows, space.mean, space.scale, space.bars[:rows], space.medians)[0]


@jitable_with_views
def sample_paths(request: Request, space: Workspace, slot: int, rows: int, last_time: int, lowest: float) -> Problem:
    """Roll out the paths of the workspace's window, whose `rows` are in `slot`, and write them for the host.

    If the request has no `paths`, this only touches the memory that a later one will use.
    """
    temperature, top_p = request.temperature_and_top_p[0], request.temperature_and_top_p[1]
    horizon, samples = request.horizon, request.samples
    paths = 1 if is_greedy(temperature, request.top_k) else samples
    space.settings[0], space.settings[1], space.settings[2] = kernel_settings(temperature, request.top_k, top_p)
    numbers = pointer_to(space.uniforms.ctypes.data, float32)
    write_uniforms(
        request.seed, key_of(request), last_time, request.independent != 0, carray(numbers, (paths, 2 * horizon))
    )
    if not_null(request.future):
        write_calendar_fields(carray(request.future, (horizon,)), space.stamps[rows : rows + horizon])
    future = carray(pointer_to(space.stamps[rows:].ctypes.data, int32), (1, horizon, FIELDS))
    queue_paths(PassRunner(request), (slot,), (rows,), future, carray(numbers, (1, paths, horizon, 2)), space.settings)  # type: ignore[arg-type]

    bars, tokens, rebuilt = read_paths(request, paths, horizon)
    for path in range(paths):
        if count_failures(tokens[path], bars[path]) != (0, 0):
            return Problem.NOT_FINITE
    closes = space.window[:rows, CLOSE]
    if not_null(request.paths):
        out = carray(request.paths, (samples, horizon, BAR_WIDTH))
        for path in range(samples):
            sampled = bars[path % paths]
            write_prices(
                sampled, space.mean, space.scale, lowest, closes[-1], rebuilt[rows - 1, CLOSE], False, out[path]
            )
    request.reply[0] = visibility(closes, space.mean[CLOSE], space.scale[CLOSE], horizon)
    request.reply[1] = rows
    return Problem.NONE


@jitable_with_views
def check_history(request: Request) -> Problem:
    """Check the bars that a forecast or a stream starts from."""
    if request.bar_count < MIN_BARS:
        return fail(request, Problem.TOO_FEW_BARS, request.bar_count, 0)
    times, values = given_bars(request, request.bar_count)
    return check_bars(request, times, values)


@jitable_with_views
def forecast(request: Request, space: Workspace) -> Problem:
    """Do as `Runtime.forecast` with `clean=False`, for one series."""
    problem = check_history(request)
    if problem != Problem.NONE:
        return problem
    times, values = given_bars(request, request.bar_count)
    problem = check_future(request, times[-1])
    if problem != Problem.NONE:
        return problem
    rows = min(request.lookback or unpack(request.model, ModelHeader).context - request.horizon, len(times))
    if not request.lookback:
        rows = best_lookback(values[-rows:, CLOSE], request.horizon)
    lowest = load_window(space, times[-rows:], values[-rows:], rows)
    run_rows(request, space, 0, 0, rows)
    request.reply[2] = 0
    return sample_paths(request, space, 0, rows, times[-1], lowest)
