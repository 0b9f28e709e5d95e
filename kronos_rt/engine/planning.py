"""Cutting a job to a memory budget. Chunks change no result: series and paths never see one another."""

from collections.abc import Iterator

import numpy as np

from kronos_rt.engine.session import Capacity
from kronos_rt.engine.stages import Model, Stack

_HISTORY_STEP = 64  # rooms come in steps, so that a session serves a history as it grows
_HORIZON_STEP = 4  # kernel sets pad a cache to about this


def _position_bytes(model: Model, *stacks: Stack) -> int:
    return sum(2 * 4 * heads * size for stack in stacks for heads, size in model.caches(stack))


def series_bytes(model: Model, history: int) -> int:
    """The caches of one series' history."""
    window = min(history, model.context)
    return history * _position_bytes(model, "encoder") + window * _position_bytes(model, "predictor", "decoder")


def path_bytes(model: Model, history: int, horizon: int) -> int:
    """The caches of one path, and its activations in the widest pass."""
    predictor, codec = (4 * (8 * config.d_model + config.ff_dim) for config in (model.predictor, model.tokenizer))
    slides = history + horizon - 1 > model.context
    activations = max(predictor * (horizon if slides else 1), codec * horizon)
    return (horizon + -horizon % _HORIZON_STEP) * _position_bytes(model, "predictor", "decoder") + activations


def room_bytes(model: Model, room: Capacity) -> int:
    return room.slots * (series_bytes(model, room.history) + room.paths * path_bytes(model, room.history, room.horizon))


def _even(total: int, most: int) -> int:
    """The size of the fewest equal parts of at most `most`, and at least 1."""
    return -(-total // -(-total // max(most, 1)))


def paths_at_once(model: Model, budget: int, history: int, paths: int, horizon: int) -> int:
    left = max(budget - series_bytes(model, history), budget // 4)
    return _even(paths, left // path_bytes(model, history, horizon))


def chunks(
    model: Model, budget: int, lengths: np.ndarray, paths: int, horizon: int
) -> Iterator[tuple[np.ndarray, Capacity]]:
    """Groups of series, longest first, each with the room that it needs. Its paths go `room.paths` at a time."""
    waiting = np.argsort(-lengths, kind="stable")
    while len(waiting):
        longest = int(lengths[waiting[0]])
        history = longest + -longest % _HISTORY_STEP
        at_once = paths_at_once(model, budget, longest, paths, horizon)
        each = series_bytes(model, history) + at_once * path_bytes(model, longest, horizon)
        count = _even(len(waiting), budget // each)
        yield waiting[:count], Capacity(count, at_once, history, horizon)
        waiting = waiting[count:]


def chunks_within(room: Capacity, lengths: np.ndarray, paths: int) -> Iterator[tuple[np.ndarray, Capacity]]:
    """As `chunks`, for a room that is already there."""
    count = _even(len(lengths), room.slots)
    for chunk in np.split(np.argsort(-lengths, kind="stable"), range(count, len(lengths), count)):
        yield chunk, room._replace(paths=_even(paths, room.paths))
