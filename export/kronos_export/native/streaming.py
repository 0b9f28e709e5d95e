"""A stream in the library. `kronos_rt.stream.renewal` chooses its windows, as it does for a stream in Python."""

import numpy as np

from kronos_export.native.checks import check_bars, check_future, fail, given_bars
from kronos_export.native.forecasting import check_history, key_of, load_window, sample_paths
from kronos_export.native.model_file import ModelHeader
from kronos_export.native.replaying import run_rows
from kronos_export.native.requests import Operation, Problem, Request
from kronos_export.native.workspace import Workspace, copy_rows
from kronos_kernels.cpu.numba_internals import unpack
from kronos_kernels.cpu.primitives import not_null
from kronos_rt.data.compiled import jitable_with_views
from kronos_rt.data.series import CLOSE, MIN_BARS
from kronos_rt.engine.prefix_cache import common_rows
from kronos_rt.forecast.settings import default_stream_lookback
from kronos_rt.stream.renewal import KEPT_MARGIN, WindowPlan, is_far_ahead, plan_windows, window_geometry


@jitable_with_views
def _sizes(request: Request) -> tuple[int, int]:
    """Return the stream's lookback, and what its horizon leaves of the context."""
    most_rows = unpack(request.model, ModelHeader).context - request.horizon
    return request.lookback or default_stream_lookback(most_rows), most_rows


@jitable_with_views
def _plan(request: Request, times: np.ndarray, values: np.ndarray) -> WindowPlan:
    lookback, most_rows = _sizes(request)
    adaptive = request.lookback == 0
    return WindowPlan(
        *plan_windows(times, values[:, CLOSE], lookback, most_rows, request.horizon, adaptive, key_of(request))
    )


@jitable_with_views
def _bars_of(space: Workspace, copy: int) -> tuple[np.ndarray, np.ndarray]:
    return space.times[copy, : space.counts[copy]], space.values[copy, : space.counts[copy]]


@jitable_with_views
def _append(space: Workspace, copy: int, times: np.ndarray, values: np.ndarray) -> None:
    count = space.counts[copy]
    for row in range(len(times)):
        space.times[copy, count + row] = times[row]
    copy_rows(space.values[copy, count:], values)
    space.counts[copy] += len(times)


@jitable_with_views
def _first_kept(request: Request, count: int) -> int:
    lookback, most_rows = _sizes(request)
    return max(count - window_geometry(lookback, most_rows).history - KEPT_MARGIN, 0)


@jitable_with_views
def _cached_rows(space: Workspace, slot: int, rows: int) -> int:
    """Return how many of the first `rows` of the workspace's window a slot holds already."""
    held = space.held_rows[slot]
    return common_rows(space.held_bars[slot, :held], space.held_stamps[slot], space.bars[:rows], space.stamps)


@jitable_with_views
def _read(request: Request, space: Workspace, slot: int, start: int, stop: int) -> None:
    run_rows(request, space, slot, start, stop)
    copy_rows(space.held_bars[slot, start:], space.bars[start:stop])
    copy_rows(space.held_stamps[slot, start:], space.stamps[start:stop])
    space.held_rows[slot] = stop


@jitable_with_views
def _build_next(request: Request, space: Workspace, copy: int, plan: WindowPlan, rows: int) -> None:
    """Bring the slot that is not in use up to the first `rows` of the next window."""
    if not rows:
        return
    times, values = _bars_of(space, copy)
    load_window(space, times[plan.next_first :], values[plan.next_first :], plan.next_anchor - plan.next_first)
    slot = 1 - space.live_slot[0]
    cached = _cached_rows(space, slot, rows)
    if cached < rows:
        _read(request, space, slot, cached, rows)


@jitable_with_views
def _advance(request: Request, space: Workspace, copy: int) -> Problem:
    """Forecast from one copy of the bars, and make it the stream's if that succeeds."""
    times, values = _bars_of(space, copy)
    if len(times) < MIN_BARS:
        return fail(request, Problem.TOO_FEW_BARS, len(times), 0)
    problem = check_future(request, times[-1]) if not_null(request.future) else Problem.NONE
    if problem != Problem.NONE:
        return problem

    plan = _plan(request, times, values)
    rows = len(times) - plan.first
    lowest = load_window(space, times[plan.first :], values[plan.first :], plan.anchor - plan.first)
    slot = space.live_slot[0]
    if _cached_rows(space, 1 - slot, rows) > _cached_rows(space, slot, rows):
        slot = space.live_slot[0] = 1 - slot
    # The last row always runs, because the paths start from its hidden state.
    _read(request, space, slot, min(_cached_rows(space, slot, rows), rows - 1), rows)
    problem = sample_paths(request, space, slot, rows, times[-1], lowest)
    if problem != Problem.NONE:
        return problem
    request.reply[2] = len(times) - plan.anchor
    space.live_copy[0] = copy
    _build_next(request, space, copy, plan, plan.next_rows)
    return Problem.NONE


@jitable_with_views
def open_stream(request: Request, space: Workspace) -> Problem:
    """Read a stream's history into new memory, and run a forecast so that the first update finds its pages mapped."""
    problem = check_history(request)
    if problem != Problem.NONE:
        return problem
    times, values = given_bars(request, request.bar_count)
    first = _first_kept(request, len(times))
    _append(space, 1, times[first:], values[first:])
    _append(space, 0, times[first:], values[first:])
    problem = _advance(request, space, 0)
    if problem == Problem.NONE:
        refresh(request, space)
    return problem


@jitable_with_views
def change_bar(request: Request, space: Workspace) -> Problem:
    """Update, amend or retract one bar, and forecast."""
    old_times, old_values = _bars_of(space, space.live_copy[0])
    is_retraction = request.operation == Operation.RETRACT
    new_times, new_values = given_bars(request, 0 if is_retraction else 1)
    problem = check_bars(request, new_times, new_values)
    if problem != Problem.NONE:
        return problem
    time, last = request.bar_count if is_retraction else new_times[0], old_times[-1]
    if request.operation == Operation.UPDATE and time < last:
        return fail(request, Problem.BEFORE_LAST, time, last)
    if not is_retraction and is_far_ahead(time, last, last - old_times[-2]):
        return fail(request, Problem.FAR_AHEAD, time, last)

    row = len(old_times)
    while row and old_times[row - 1] >= time:
        row -= 1
    exists = row < len(old_times) and old_times[row] == time
    if is_retraction and not exists:
        return fail(request, Problem.NO_SUCH_BAR, time, 0)
    copy, first, after = 1 - space.live_copy[0], _first_kept(request, len(old_times)), row + exists
    space.counts[copy] = 0
    _append(space, copy, old_times[first:row], old_values[first:row])
    if time >= old_times[first]:  # A bar from before those that are held changes nothing.
        _append(space, copy, new_times, new_values)
    _append(space, copy, old_times[max(first, after) :], old_values[max(first, after) :])
    return _advance(request, space, copy)


@jitable_with_views
def refresh(request: Request, space: Workspace) -> None:
    """Cache all that is known of the next window."""
    times, values = _bars_of(space, space.live_copy[0])
    plan = _plan(request, times, values)
    if plan.next_anchor:
        _build_next(request, space, space.live_copy[0], plan, len(times) - plan.next_first)
