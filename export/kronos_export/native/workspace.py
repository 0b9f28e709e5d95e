"""The arrays that the library's compiled code works in. They lie at the end of the sparse region."""

from typing import Any, NamedTuple

import numpy as np
from numba import carray, float32, float64, int32, int64

from kronos_export.native.model_file import ModelHeader
from kronos_export.native.requests import Bytes, Request
from kronos_kernels.cpu.memory import ALIGNMENT
from kronos_kernels.cpu.numba_internals import pointer_to, unpack
from kronos_kernels.cpu.primitives import round_up
from kronos_kernels.cpu.runner import CALL_WORDS, COUNTER_STRIDE, CallList
from kronos_rt.data.compiled import jitable_with_views
from kronos_rt.data.stamps import FIELDS
from kronos_rt.model.config import BAR_WIDTH
from kronos_rt.stream.renewal import KEPT_MARGIN, window_geometry

_JOB_WORDS = len(CallList._fields)


class Workspace(NamedTuple):
    """Views of one stream's or one forecast's memory, sized for the export's limits."""

    # A stream has two copies of its bars. A change is made in the other copy, which takes over if all goes well.
    live_copy: np.ndarray  # [1]
    counts: np.ndarray  # [2]
    times: np.ndarray  # [2, bars]
    values: np.ndarray  # [2, bars, 6]
    # These say what the two slots of the KV caches hold, as `kronos_rt.engine.prefix_cache.Slot` does.
    live_slot: np.ndarray  # [1]
    held_rows: np.ndarray  # [2]
    held_bars: np.ndarray  # [2, context, 6]
    held_stamps: np.ndarray  # [2, context, 5]
    # These are the window that is being worked on.
    window: np.ndarray  # [context, 6]
    bars: np.ndarray  # [context, 6]
    stamps: np.ndarray  # [context, 5]
    mean: np.ndarray
    scale: np.ndarray
    medians: np.ndarray
    uniforms: np.ndarray
    settings: np.ndarray
    # These are the pass that is being run.
    job: np.ndarray
    calls: np.ndarray
    counters: np.ndarray
    work: np.ndarray
    end: int  # the bytes of the whole sparse region


@jitable_with_views
def _take(memory: Bytes, offset: int, shape: tuple[int, ...], dtype: Any) -> tuple[np.ndarray, int]:
    """Return an array at `offset`, and the next free offset."""
    array = carray(pointer_to(memory + offset, dtype), shape)
    return array, offset + round_up(array.size * array.itemsize, ALIGNMENT)


@jitable_with_views
def open_workspace(request: Request) -> Workspace:
    """Return the views of a request's sparse region. This reads nothing from it, so it can be asked for its size."""
    header, memory, workers = unpack(request.model, ModelHeader), request.sparse, request.most_workers
    context = header.context
    most_bars = window_geometry(context, context).history + KEPT_MARGIN + 1
    live_copy, end = _take(memory, header.sparse_bytes, (1,), int64)
    counts, end = _take(memory, end, (2,), int64)
    times, end = _take(memory, end, (2, most_bars), int64)
    values, end = _take(memory, end, (2, most_bars, BAR_WIDTH), float64)
    live_slot, end = _take(memory, end, (1,), int64)
    held_rows, end = _take(memory, end, (2,), int64)
    held_bars, end = _take(memory, end, (2, context, BAR_WIDTH), float32)
    held_stamps, end = _take(memory, end, (2, context, FIELDS), int32)
    window, end = _take(memory, end, (context, BAR_WIDTH), float64)
    bars, end = _take(memory, end, (context, BAR_WIDTH), float32)
    stamps, end = _take(memory, end, (context, FIELDS), int32)
    mean, end = _take(memory, end, (BAR_WIDTH,), float64)
    scale, end = _take(memory, end, (BAR_WIDTH,), float64)
    medians, end = _take(memory, end, (context,), float64)
    uniforms, end = _take(memory, end, (header.max_paths * header.max_horizon * 2,), float32)
    settings, end = _take(memory, end, (3,), float32)
    job, end = _take(memory, end, (_JOB_WORDS,), int64)
    calls, end = _take(memory, end, (header.most_calls * CALL_WORDS,), int64)
    counters, end = _take(memory, end, (header.most_calls * (workers + 1) * COUNTER_STRIDE,), int64)
    work, end = _take(memory, end, (workers * header.most_work_floats,), float32)
    return Workspace(
        live_copy, counts, times, values, live_slot, held_rows, held_bars, held_stamps,
        window, bars, stamps, mean, scale, medians, uniforms, settings, job, calls, counters, work, end,
    )  # fmt: skip


@jitable_with_views
def copy_rows(target: np.ndarray, source: np.ndarray) -> None:
    """Copy a matrix into the first rows of another. Numba's own slice assignment would need its runtime."""
    for row in range(source.shape[0]):
        for column in range(source.shape[1]):
            target[row, column] = source[row, column]
