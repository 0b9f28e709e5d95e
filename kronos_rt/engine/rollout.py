"""Reading histories and sampling their futures, on any backend. Past the context limit the window slides exactly."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from kronos_rt.engine.job import Rollout, Sampling, Window
from kronos_rt.engine.session import Session

Progress = Callable[[int], object]

_MOST_PADDING = 0.1  # of a pass's positions; past this, the shorter series get a pass of their own


def _batches(session: Session, counts: np.ndarray, offsets: np.ndarray, capacity: int) -> Iterator[np.ndarray]:
    """Groups of series to pad to their first one's count, which still fit `capacity` from `offsets` on."""
    rows, batch, lengths = session.memory.budget.rows, list[int](), counts.tolist()
    for series in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        if batch:
            count = lengths[batch[0]]
            too_short = lengths[series] < (1 - _MOST_PADDING) * count or offsets[series] + count > capacity
            if too_short or (len(batch) + 1) * count > rows:
                yield np.array(batch)
                batch = []
        batch.append(series)
    if batch:
        yield np.array(batch)


def _padded(arrays: Sequence[np.ndarray], batch: np.ndarray) -> np.ndarray:
    longest = arrays[batch[0]]
    padded = np.zeros((len(batch), *longest.shape), longest.dtype)
    for row, series in zip(padded, batch, strict=True):
        row[: len(arrays[series])] = arrays[series]
    return padded


def _lengths(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.array([len(array) for array in arrays])


def encode(session: Session, slots: np.ndarray, start: np.ndarray, bars: Sequence[np.ndarray]) -> None:
    """`Session.encode` for any number of series of any lengths."""
    for batch in _batches(session, _lengths(bars), start, session.room.history):
        session.encode(slots[batch], start[batch], _padded(bars, batch))


def prefill(
    session: Session, slots: np.ndarray, first: np.ndarray, start: np.ndarray, stamps: Sequence[np.ndarray]
) -> None:
    """`Session.prefill` likewise, for as many tokens as there are stamps."""
    counts = _lengths(stamps)
    for batch in _batches(session, counts, start, session.window):
        session.prefill(slots[batch], first[batch], start[batch], counts[batch], _padded(stamps, batch))


def decode_history(
    session: Session, slots: np.ndarray, first: np.ndarray, start: np.ndarray, counts: np.ndarray
) -> None:
    """`Session.decode_history` likewise."""
    for batch in _batches(session, counts, start, session.window):
        session.decode_history(slots[batch], first[batch], start[batch], int(counts[batch[0]]))


def prefill_window(
    session: Session, slots: np.ndarray, lengths: np.ndarray, stamps: Sequence[np.ndarray], drawn: int = 0
) -> None:
    """Prefill as much of each history as the context holds beside `drawn` new tokens."""
    first = np.maximum(lengths + drawn - session.stages.model.context, 0)
    seen = [rows[begin:end] for rows, begin, end in zip(stamps, first, lengths, strict=True)]
    prefill(session, slots, first, np.zeros_like(first), seen)


def roll(
    session: Session,
    slots: np.ndarray,
    lengths: np.ndarray,
    stamps: Sequence[np.ndarray],
    uniforms: np.ndarray,
    settings: np.ndarray,
    progress: Progress | None = None,
) -> None:
    """Fill the session's path tapes, after the predictor and the decoder have read histories of `lengths`.

    `stamps` covers each history and its future, and `uniforms` is [S, N, horizon, 2]. A series whose window slides
    is left with another prefix than it came with.
    """
    series, paths, horizon, _ = uniforms.shape
    context = session.stages.model.context
    future = np.array([rows[length : length + horizon] for rows, length in zip(stamps, lengths, strict=True)])
    prefix_length, fits = np.minimum(lengths, context), context - int(lengths.max())
    for index in range(horizon):
        recent, numbers = future[:, max(index - 1, 0) : index], uniforms[:, :, index]
        if index <= max(fits, 0):
            session.step(slots, prefix_length, index, recent, numbers, settings)
        else:
            # Every position of a slid window sees less than it did, so all are run again: the history once for
            # all paths, then each path's own tokens.
            slid = lengths + index > context
            prefill_window(
                session, slots[slid], lengths[slid], [stamps[i] for i in np.flatnonzero(slid).tolist()], index
            )
            left = np.full(slid.sum(), context - index)
            session.step(slots[slid], left, index, future[slid, :index], numbers[slid], settings)
            if not slid.all():
                session.step(slots[~slid], prefix_length[~slid], index, recent[~slid], numbers[~slid], settings)
        if progress:
            progress(series * paths)
    session.decode_paths(slots, np.minimum(lengths, context - horizon), paths, horizon)


def decoded_lengths(session: Session, lengths: np.ndarray, horizon: int) -> np.ndarray:
    """How much of each history the decoder reads. Even if the paths see none of it, the last bar is rebuilt."""
    return np.minimum(lengths, max(session.stages.model.context - horizon, 1))


def sample(
    session: Session,
    slots: np.ndarray,
    windows: Sequence[Window],
    uniforms: np.ndarray,
    at_once: int,
    sampling: Sampling,
    progress: Progress | None = None,
) -> Rollout:
    """Roll out all paths, `at_once` at a time, after the predictor and the decoder have read the windows."""
    _, paths, horizon, _ = uniforms.shape
    lengths, stamps = _lengths([window.bars for window in windows]), [window.stamps for window in windows]
    # A slice is free on any device; picking from it is left to the host.
    lowest = slots.min()
    held, picked, read = slice(lowest, slots.max() + 1), slots - lowest, session.memory.read
    bars, tokens = [], []
    for first in range(0, paths, at_once):
        if first and lengths.max() + horizon - 1 > session.stages.model.context:
            prefill_window(session, slots, lengths, stamps)
        numbers = uniforms[:, first : first + at_once]
        roll(session, slots, lengths, stamps, numbers, sampling.settings(), progress)
        used = np.s_[held, : numbers.shape[1], :horizon]
        bars.append(read(session.path_bars[used])[picked])
        tokens.append(read(session.path_tokens[used])[picked])
    rebuilt, counts = read(session.history_bars[held]), decoded_lengths(session, lengths, horizon)
    history = [rebuilt[row, 0, :count] for row, count in zip(picked, counts, strict=True)]
    return Rollout(np.concatenate(bars, axis=1), np.concatenate(tokens, axis=1), history)


def gather(parts: Sequence[tuple[list[int], Rollout]]) -> Rollout:
    """One rollout from those of groups of series, each given with its series' positions."""
    positions, rollouts = zip(*parts, strict=True)
    if len(parts) == 1 and positions[0] == sorted(positions[0]):
        return rollouts[0]
    order = np.argsort(np.concatenate(positions)).tolist()
    bars, tokens, histories = zip(*rollouts, strict=True)
    history = [rebuilt for group in histories for rebuilt in group]
    return Rollout(np.concatenate(bars)[order], np.concatenate(tokens)[order], [history[i] for i in order])
