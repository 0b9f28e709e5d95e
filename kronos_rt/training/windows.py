"""From series to batches of normalised windows, with one date between training and validation."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kronos_rt.data.cleaning import stretches
from kronos_rt.data.clock import format_instant, to_instant
from kronos_rt.data.price_limits import with_price_limits
from kronos_rt.data.scaling import normalise, statistics
from kronos_rt.data.series import CLOSE, HIGH, LOW, MIN_BARS, OPEN, VOLUME, Series
from kronos_rt.data.stamps import calendar_fields
from kronos_rt.errors import DataError

VOLUME_DROPOUT = 0.05  # the share of training windows whose volume and amount are zeroed
VALIDATION_SHARE = 0.1
STAGNANT_BARS = MIN_BARS  # a run of this many equal closes is left out, so that no lookback is flat
FEWEST_TRAINING_BARS, FEWEST_VALIDATION_BARS = 128, 16


class TrainingBatch(NamedTuple):
    """Windows of one length.

    Attributes:
        bars: float32 [windows, lookback + horizon, 6], normalised by the lookback alone.
        stamps: their calendar fields, int8 [windows, lookback + horizon, 5].
        lookback: the number of bars before the first one that is predicted.
    """

    bars: np.ndarray
    stamps: np.ndarray
    lookback: int


class WindowShape(NamedTuple):
    """How long windows are. A lookback or horizon of None varies from batch to batch."""

    context: int
    lookback: int | None = None
    horizon: int | None = None


class WindowSampler:
    """Draws random windows from the clean stretches of some series. No window spans two stretches.

    A target is a bar that can be predicted: it has a whole lookback before it in its stretch.

    Args:
        series: the bars, not yet cleaned.
        shape: how long the windows are.
        since: if given, only bars from this instant on are targets. Earlier bars can still be in a lookback.

    Attributes:
        values: the bars of all stretches, end to end, [rows, 6].
        stamps: their calendar fields, [rows, 5].
        starts: the row at which each stretch starts.
        first_targets: the row of each stretch's first target.
        stops: the row after each stretch's last.
        targets: the number of targets in all.
    """

    def __init__(self, series: Sequence[Series], shape: WindowShape, since: int | None = None) -> None:
        self.shape = shape
        lookback, horizon = shape.lookback or MIN_BARS, shape.horizon or 1
        values, stamps = [np.empty((0, 6))], [np.empty((0, 5), np.int8)]
        spans = []
        rows = 0
        for one in with_price_limits(series):
            for instants, bars in _moving_stretches(one):
                first_target = lookback
                if since is not None:
                    first_target = max(lookback, int(instants.searchsorted(since)))
                if first_target + horizon > len(bars):
                    continue
                start = max(first_target - shape.context, 0)  # no window reaches further back
                length = len(bars) - start
                values.append(bars[start:])
                stamps.append(calendar_fields(instants[start:], one.zone).astype(np.int8))
                spans.append((rows, rows + first_target - start, rows + length))
                rows += length
        self.values, self.stamps = np.concatenate(values), np.concatenate(stamps)
        self.starts, self.first_targets, self.stops = np.array(spans, np.int64).reshape(-1, 3).T
        self.targets = int((self.stops - self.first_targets).sum())

    def draw(
        self, rng: np.random.Generator, tokens: int, volume_dropout: float = 0.0, mirror: bool = False
    ) -> TrainingBatch:
        """Return a batch of random windows of one length.

        Args:
            rng: the source of all the randomness.
            tokens: about how many bars the batch holds. It holds at least one window.
            volume_dropout: the probability that a window's volume and amount are zeroed.
            mirror: turn each window upside down with probability 1/2.
        """
        lookback, horizon = self._draw_shape(rng)
        count = max(round(tokens / (lookback + horizon)), 1)
        # A window is chosen by the first row of its horizon, evenly among all rows where the window fits.
        earliest = np.maximum(self.first_targets, self.starts + lookback)
        latest = self.stops - horizon
        stretch, offset = _pick(rng, np.maximum(latest - earliest + 1, 0), count)
        rows = (earliest[stretch] + offset)[:, None] + np.arange(-lookback, horizon)
        values = self.values[rows]
        bars = np.array([normalise(window, statistics(window[:lookback])) for window in values])
        bars[rng.random(count) < volume_dropout, :, VOLUME:] = 0
        if mirror:
            flipped = rng.random(count) < 0.5
            # Negating the prices makes the low the high, and the high the low.
            bars[flipped, :, :VOLUME] = -bars[flipped][..., [OPEN, LOW, HIGH, CLOSE]]
        return TrainingBatch(bars, self.stamps[rows], lookback)

    def _draw_shape(self, rng: np.random.Generator) -> tuple[int, int]:
        """Draw a lookback and a horizon that fit a random target's stretch, so that short stretches get their share."""
        context, lookback, horizon = self.shape
        targets = self.stops - self.first_targets
        (stretch,), _ = _pick(rng, targets, 1)
        max_length = min(context, int(self.stops[stretch] - self.starts[stretch]))
        # The length is log-uniform up to twice the context, and is then cut. So many windows fill the whole context,
        # as most forecasts do.
        log_length = rng.uniform(np.log(2 * MIN_BARS), np.log(2 * max(context, MIN_BARS)))
        length = min(max_length, round(np.exp(log_length)))
        if horizon is None:
            wanted = max(round(length * rng.uniform(0.25, 0.5)), 1)
            horizon = min(wanted, max_length - (lookback or MIN_BARS), int(targets[stretch]))
        if lookback is None:
            lookback = max(length - horizon, MIN_BARS)
        return int(lookback), int(horizon)


class DateSplit(NamedTuple):
    """The training and the validation windows, and the `cutoff` time, as text, at which validation begins."""

    training: WindowSampler
    validation: WindowSampler
    cutoff: str


def split_by_date(
    series: Sequence[Series], shape: WindowShape, validate_from: str | None, until: str | None
) -> DateSplit:
    """Split all series at one instant: training has the bars before it, and validation predicts the others.

    Args:
        series: the bars, not yet cleaned.
        shape: how long the windows are.
        validate_from: the date of the split; by default the one that leaves a tenth of all bars for validation.
        until: if given, bars from this date on are ignored.

    Returns:
        A sampler for each side.

    Raises:
        DataError: if either side has too few bars that can be predicted.
    """
    # Dates are read in the first zone that any series has, so that a date is the same instant for them all.
    zone = next((one.zone for one in series if one.zone), None)
    if until:
        series = [one.until(to_instant(until, zone) - 1) for one in series]
    instants = np.concatenate([np.empty(0, np.int64), *(one.instants for one in series)])
    if not len(instants):
        before = f" before {until}" if until else ""
        raise DataError(f"There are no bars to train on{before}.")
    if not validate_from:
        rank = int(len(instants) * (1 - VALIDATION_SHARE))
        cutoff = int(np.partition(instants, rank)[rank])
    else:
        cutoff = to_instant(validate_from, zone)
    # The series are cut before they are cleaned, because cleaning looks at later bars and would leak them.
    training = WindowSampler([one.until(cutoff - 1) for one in series], shape)
    split = DateSplit(training, WindowSampler(series, shape, cutoff), format_instant(cutoff, zone))
    for name, side, sampler, fewest in (
        ("train", "before", split.training, FEWEST_TRAINING_BARS),
        ("validate", "from", split.validation, FEWEST_VALIDATION_BARS),
    ):
        if sampler.targets < fewest:
            raise DataError(
                f"Too little data to {name} on: of {len(instants):,} bars, {sampler.targets} {side} {split.cutoff} "
                f"can be predicted, and {fewest} are needed. A bar counts if it is in a clean, moving stretch with "
                f"{shape.lookback or MIN_BARS} bars before it. Give more bars, or change `validate_from`, "
                "`lookback` or `horizon`."
            )
    return split


def _moving_stretches(series: Series) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the instants and bars of each cleaned stretch, split again around every long run of equal closes."""
    for instants, bars, *_ in stretches(series):
        # Each run of equal closes lies between two neighbouring edges.
        edges = np.flatnonzero(np.diff(bars[:, CLOSE], prepend=np.nan, append=np.nan) != 0)
        start = 0
        for run in np.flatnonzero(np.diff(edges) >= STAGNANT_BARS):
            yield instants[start : edges[run]], bars[start : edges[run]]
            start = edges[run + 1]
        yield instants[start:], bars[start:]


def _pick(rng: np.random.Generator, sizes: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Draw `count` items evenly from groups of these sizes, and return each one's group and its index there."""
    ends = sizes.cumsum()
    items = rng.integers(ends[-1], size=count)
    groups = ends.searchsorted(items, "right")
    return groups, items - (ends - sizes)[groups]
