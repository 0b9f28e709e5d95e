"""From series to batches of normalised windows, with one date between training and validation."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from kronos_rt.data.cleaning import stretches
from kronos_rt.data.clock import calendar_fields, format_instant, to_instant
from kronos_rt.data.scaling import normalise, statistics
from kronos_rt.data.series import CLOSE, HIGH, LOW, MIN_BARS, OPEN, VOLUME, Series
from kronos_rt.errors import DataError

VOLUME_DROPOUT = 0.05
VALIDATION_SHARE = 0.1
STAGNANT_BARS = MIN_BARS  # so no lookback has a flat close
FEWEST_TRAINING_BARS, FEWEST_VALIDATION_BARS = 128, 16


class TrainingBatch(NamedTuple):
    bars: np.ndarray  # float32 [windows, lookback + horizon, 6], normalised by the lookback alone
    stamps: np.ndarray  # int8 [windows, lookback + horizon, 5]
    lookback: int


class Shape(NamedTuple):
    """How long windows are. A lookback or horizon of None varies from batch to batch."""

    context: int
    lookback: int | None = None
    horizon: int | None = None


class WindowSampler:
    """Clean stretches end to end. Only bars at or after `since` are targets; earlier ones can be a lookback."""

    def __init__(self, series: Sequence[Series], shape: Shape, since: int | None = None) -> None:
        self.shape = shape
        lookback, horizon = shape.lookback or MIN_BARS, shape.horizon or 1
        values, stamps, spans = [np.empty((0, 6))], [np.empty((0, 5), np.int8)], []
        end = 0
        for one in series:
            for instants, bars in _lively_stretches(one):
                first = max(lookback, 0 if since is None else int(instants.searchsorted(since)))
                if first + horizon <= len(bars):
                    start = max(first - shape.context, 0)
                    values.append(bars[start:])
                    stamps.append(calendar_fields(instants[start:], one.zone).astype(np.int8))
                    spans.append((end, end + first - start, end + len(bars) - start))
                    end = spans[-1][-1]
        self.values, self.stamps = np.concatenate(values), np.concatenate(stamps)
        self.starts, self.firsts, self.stops = np.array(spans, np.int64).reshape(-1, 3).T
        self.targets = int((self.stops - self.firsts).sum())

    def draw(
        self, rng: np.random.Generator, tokens: int, volume_dropout: float = 0.0, mirror: bool = False
    ) -> TrainingBatch:
        """Random windows of one shape, about `tokens` bars in all."""
        lookback, horizon = self._draw_shape(rng)
        count = max(round(tokens / (lookback + horizon)), 1)
        earliest = np.maximum(self.firsts, self.starts + lookback)
        stretch, offset = _pick(rng, np.maximum(self.stops - horizon - earliest + 1, 0), count)
        rows = (earliest[stretch] + offset)[:, None] + np.arange(-lookback, horizon)
        values = self.values[rows]
        bars = normalise(values, statistics(values[:, :lookback]))
        bars[rng.random(count) < volume_dropout, :, VOLUME:] = 0
        if mirror:
            flipped = rng.random(count) < 0.5
            bars[flipped, :, :VOLUME] = -bars[flipped][..., [OPEN, LOW, HIGH, CLOSE]]
        return TrainingBatch(bars, self.stamps[rows], lookback)

    def _draw_shape(self, rng: np.random.Generator) -> tuple[int, int]:
        """A lookback and a horizon that fit a random target's stretch, so that short stretches get their share."""
        context, lookback, horizon = self.shape
        stretch = _pick(rng, self.stops - self.firsts, 1)[0][0]
        room = min(context, self.stops[stretch] - self.starts[stretch])
        # Even on a log scale, with the overshoot landing on the full context, where most forecasts are made.
        length = min(room, round(np.exp(rng.uniform(np.log(2 * MIN_BARS), np.log(2 * max(context, MIN_BARS))))))
        if horizon is None:
            wanted = max(round(length * rng.uniform(0.25, 0.5)), 1)
            horizon = min(wanted, room - (lookback or MIN_BARS), self.stops[stretch] - self.firsts[stretch])
        return int(lookback or max(length - horizon, MIN_BARS)), int(horizon)


class Split(NamedTuple):
    training: WindowSampler
    validation: WindowSampler
    cutoff: str  # when validation begins


def split_by_date(series: Sequence[Series], shape: Shape, validate_from: str | None, until: str | None) -> Split:
    """Training has the bars before one instant, in every series alike; by default nine tenths of all bars."""
    zone = next((one.zone for one in series if one.zone), None)  # one clock, so that a date is one instant
    if until:
        series = [one.until(to_instant(until, zone) - 1) for one in series]
    instants = np.concatenate([np.empty(0, np.int64), *(one.instants for one in series)])
    if not len(instants):
        raise DataError(f"There are no bars to train on{f' before {until}' if until else ''}.")
    if not validate_from:
        rank = int(len(instants) * (1 - VALIDATION_SHARE))
        cutoff = int(np.partition(instants, rank)[rank])
    else:
        cutoff = to_instant(validate_from, zone)
    # Cut first and clean after: the cleaning rules look at neighbours, and must not see past the cutoff either.
    training = WindowSampler([one.until(cutoff - 1) for one in series], shape)
    split = Split(training, WindowSampler(series, shape, cutoff), format_instant(cutoff, zone))
    for name, side, pool, fewest in (
        ("train", "before", split.training, FEWEST_TRAINING_BARS),
        ("validate", "from", split.validation, FEWEST_VALIDATION_BARS),
    ):
        if pool.targets < fewest:
            raise DataError(
                f"Too little data to {name} on: of {len(instants):,} bars, {pool.targets} {side} {split.cutoff} can be "
                f"predicted, and {fewest} are needed. A bar counts if it is in a clean, moving stretch with "
                f"{shape.lookback or MIN_BARS} bars before it. Give more bars, or change `validate_from`, "
                "`lookback` or `horizon`."
            )
    return split


def _lively_stretches(series: Series) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Instants and bars of the cleaned stretches, split again wherever the close stands still for long."""
    for instants, bars, _ in stretches(series):
        runs = np.flatnonzero(np.diff(bars[:, CLOSE], prepend=np.nan, append=np.nan) != 0)
        stagnant = np.flatnonzero(np.diff(runs) >= STAGNANT_BARS)
        edges = [0, *np.column_stack([runs[stagnant], runs[stagnant + 1]]).flat, len(bars)]
        for start, stop in list(pairwise(edges))[::2]:
            yield instants[start:stop], bars[start:stop]


def _pick(rng: np.random.Generator, sizes: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Draw evenly from all the items of groups with these sizes: each one's group, and its place there."""
    ends = sizes.cumsum()
    items = rng.integers(ends[-1], size=count)
    groups = ends.searchsorted(items, "right")
    return groups, items - (ends - sizes)[groups]
