"""Reading histories and sampling their futures, on any backend. Past the context limit the window slides exactly."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from kronos_kernels.api import NO_TOKEN
from kronos_rt.engine.job import Rollout, Sampling, Window
from kronos_rt.engine.session import Session
from kronos_rt.errors import BackendError

Progress = Callable[[int], object]  # It is called with the number of tokens just drawn.

_MOST_PADDING = 0.1  # A series that needs a larger share of padding than this goes into another pass.


def _batches(session: Session, counts: np.ndarray, starts: np.ndarray, capacity: int) -> Iterator[np.ndarray]:
    """Yield the indices of series that can share a pass, with the longest of each batch first.

    Every series of a batch is padded to the count of the first, and must still end within `capacity` from its start.
    """
    most_rows, lengths = session.memory.budget.rows, counts.tolist()
    batch: list[int] = []
    for series in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        if batch:
            count = lengths[batch[0]]
            too_short = lengths[series] < (1 - _MOST_PADDING) * count
            overruns = starts[series] + count > capacity
            batch_is_full = (len(batch) + 1) * count > most_rows
            if too_short or overruns or batch_is_full:
                yield np.array(batch)
                batch = []
        batch.append(series)
    if batch:
        yield np.array(batch)


def _stacked(arrays: Sequence[np.ndarray], batch: np.ndarray) -> np.ndarray:
    """A batch's arrays as one, each padded with zeros to the length of the first."""
    longest = arrays[batch[0]]
    stacked = np.zeros((len(batch), *longest.shape), longest.dtype)
    for row, series in zip(stacked, batch, strict=True):
        row[: len(arrays[series])] = arrays[series]
    return stacked


def _lengths(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.array([len(array) for array in arrays])


def encode(session: Session, slots: np.ndarray, start: np.ndarray, bars: Sequence[np.ndarray]) -> None:
    """Run `Session.encode` in batches, for any number of series whose `bars` have any lengths."""
    for batch in _batches(session, _lengths(bars), start, session.capacity.history):
        session.encode(slots[batch], start[batch], _stacked(bars, batch))


def prefill(
    session: Session, slots: np.ndarray, first: np.ndarray, start: np.ndarray, stamps: Sequence[np.ndarray]
) -> None:
    """Run `Session.prefill` in batches, over as many tokens of each series as it has `stamps`."""
    counts = _lengths(stamps)
    for batch in _batches(session, counts, start, session.window):
        session.prefill(slots[batch], first[batch], start[batch], counts[batch], _stacked(stamps, batch))


def decode_history(
    session: Session, slots: np.ndarray, first: np.ndarray, start: np.ndarray, counts: np.ndarray
) -> None:
    """Run `Session.decode_history` in batches, over `counts` tokens of each series."""
    for batch in _batches(session, counts, start, session.window):
        session.decode_history(slots[batch], first[batch], start[batch], int(counts[batch[0]]))


def prefill_window(
    session: Session, slots: np.ndarray, lengths: np.ndarray, stamps: Sequence[np.ndarray], drawn: int = 0
) -> None:
    """Prefill as much of the end of each history as the context holds.

    Args:
        session: it has encoded the histories.
        slots: the series.
        lengths: the length of each history.
        stamps: each history's calendar fields.
        drawn: how many sampled tokens the context must hold as well.
    """
    first = np.maximum(lengths + drawn - session.stages.model.context, 0)
    visible = [rows[begin:end] for rows, begin, end in zip(stamps, first, lengths, strict=True)]
    prefill(session, slots, first, np.zeros_like(first), visible)


def _roll_out(
    session: Session,
    slots: np.ndarray,
    lengths: np.ndarray,
    stamps: Sequence[np.ndarray],
    uniforms: np.ndarray,
    settings: np.ndarray,
    progress: Progress | None,
) -> None:
    """Fill the session's `path_tokens` and `path_bars`, for as many paths as it holds at once.

    `stamps` covers each history and its future, and `uniforms` is [S, N, horizon, 2]. A series whose window slides
    is left with a different prefix in the predictor's caches than it came with.
    """
    series, paths, horizon, _ = uniforms.shape
    context = session.stages.model.context
    future = np.array([rows[length : length + horizon] for rows, length in zip(stamps, lengths, strict=True)])
    prefix_length = np.minimum(lengths, context)
    last_before_sliding = max(context - int(lengths.max()), 0)
    for index in range(horizon):
        previous, numbers = future[:, max(index - 1, 0) : index], uniforms[:, :, index]
        if index <= last_before_sliding:
            session.step(slots, prefix_length, index, previous, numbers, settings)
        else:
            # Once a window slides, each of its positions sees less than it did, so all are run again: the history once
            # for all paths, and then each path's tokens.
            slid = lengths + index > context
            slid_stamps = [stamps[i] for i in np.flatnonzero(slid).tolist()]
            prefill_window(session, slots[slid], lengths[slid], slid_stamps, index)
            slid_prefix_length = np.full(slid.sum(), context - index)
            session.step(slots[slid], slid_prefix_length, index, future[slid, :index], numbers[slid], settings)
            if not slid.all():
                session.step(slots[~slid], prefix_length[~slid], index, previous[~slid], numbers[~slid], settings)
        if progress:
            progress(series * paths)
    session.decode_paths(slots, np.minimum(lengths, context - horizon), paths, horizon)


def decoded_lengths(session: Session, lengths: np.ndarray, horizon: int) -> np.ndarray:
    """Return how many bars the decoder reads of histories of `lengths`, so that `horizon` more fit in its context.

    The last bar is rebuilt even if the paths see none of the history.
    """
    return np.minimum(lengths, max(session.stages.model.context - horizon, 1))


def _require_finite(session: Session, tokens: np.ndarray, bars: np.ndarray) -> None:
    """Raise a BackendError if the sampler met logits that are not finite, or the decoder gave such bars."""
    if tokens.min() == NO_TOKEN:
        what = "logits"
    elif not np.isfinite(bars).all():
        what = "bars"
    else:
        return
    raise BackendError(
        f"{session.stages.model.name} gave {what} that are not finite. Its weights are damaged, or its activations "
        "are too large for this precision: try float32."
    )


def sample(
    session: Session,
    slots: np.ndarray,
    windows: Sequence[Window],
    uniforms: np.ndarray,
    paths_at_once: int,
    sampling: Sampling,
    progress: Progress | None = None,
) -> Rollout:
    """Roll out all paths of some series.

    Args:
        session: its predictor and its decoder have read the windows.
        slots: the series.
        windows: their histories.
        uniforms: the random numbers [series, paths, horizon, 2].
        paths_at_once: how many paths to roll out at a time, within the session's capacity.
        sampling: how each token is drawn.
        progress: it is called after each step.

    Returns:
        The paths, in the order of `slots`.

    Raises:
        BackendError: if the model's logits or bars are not finite.
    """
    _, paths, horizon, _ = uniforms.shape
    lengths, stamps = _lengths([window.bars for window in windows]), [window.stamps for window in windows]
    # A slice costs nothing on any device, so the whole range of slots is read, and the host picks rows from it.
    lowest = slots.min()
    slot_range, rows = slice(lowest, slots.max() + 1), slots - lowest
    read = session.memory.read
    bars, tokens = [], []
    for first_path in range(0, paths, paths_at_once):
        if first_path > 0 and lengths.max() + horizon - 1 > session.stages.model.context:
            prefill_window(session, slots, lengths, stamps)  # The earlier paths have slid the window.
        numbers = uniforms[:, first_path : first_path + paths_at_once]
        _roll_out(session, slots, lengths, stamps, numbers, sampling.settings(), progress)
        written = np.s_[slot_range, : numbers.shape[1], :horizon]
        bars.append(read(session.path_bars[written])[rows])
        tokens.append(read(session.path_tokens[written])[rows])
        _require_finite(session, tokens[-1], bars[-1])
    rebuilt, counts = read(session.history_bars[slot_range]), decoded_lengths(session, lengths, horizon)
    history = [rebuilt[row, 0, :count] for row, count in zip(rows, counts, strict=True)]
    return Rollout(np.concatenate(bars, axis=1), np.concatenate(tokens, axis=1), history)


def gather(parts: Sequence[tuple[list[int], Rollout]]) -> Rollout:
    """Join `parts`, each a group's series indices and its rollout, into one rollout in the order of the indices."""
    indices, rollouts = zip(*parts, strict=True)
    if len(parts) == 1 and indices[0] == sorted(indices[0]):
        return rollouts[0]
    order = np.argsort(np.concatenate(indices)).tolist()
    bars, tokens, histories = zip(*rollouts, strict=True)
    history = [rebuilt for group in histories for rebuilt in group]
    return Rollout(np.concatenate(bars)[order], np.concatenate(tokens)[order], [history[i] for i in order])
