"""Whether the model can see a window's recent prices, and the lookback at which it sees them best.

The model reads prices in units of the window's deviation, in steps of about 0.08, and only within 5 of the mean. After
a long fall the recent moves are smaller than a step. In a crash the paths run into the limit.
"""

import math

from kronos_rt.data.compiled import Float64Vector, entry_point, jitable
from kronos_rt.data.scaling import CLIP, ROUNDING, mean_and_scale

# What the model makes of a window, from best to worst. From HIDDEN on, a forecast is unreliable.
CLEAR, COARSE, HIDDEN, NEAR_LIMIT, CLIPPED = range(5)

SHORTEST_LOOKBACK = 128  # trained models forecast worse from fewer bars
RECENT_BARS = 20
COARSE_MOVE = 0.04  # deviations; under this mean move, a shorter window forecasts better
HIDDEN_MOVE = 0.02  # deviations; under this mean move, forecasts are much worse than a random walk

# The paths need this many times the recent volatility over the horizon between the last close and the limit.
_ROOM_IN_VOLATILITIES = 3.0
# They never need more than this many deviations. A long horizon on a short window may pass the limit from any start,
# and such windows are what the model was trained on.
_MOST_ROOM = 2.0


@jitable
def visibility(closes: Float64Vector, mean: float, scale: float, horizon: int) -> int:
    """Grade how well the model sees the end of a series.

    Args:
        closes: the closes up to the last bar.
        mean: the mean that they are normalised with.
        scale: the deviation that they are normalised with.
        horizon: the number of bars to forecast.

    Returns:
        CLEAR, COARSE, HIDDEN, NEAR_LIMIT or CLIPPED.
    """
    room = CLIP * max(scale, ROUNDING * abs(mean)) - abs(closes[-1] - mean)
    if room < 0:
        return CLIPPED
    count = min(len(closes) - 1, RECENT_BARS)
    if scale == 0 or count == 0:
        return CLEAR
    moves = squares = 0.0
    for row in range(len(closes) - count, len(closes)):
        move = abs(closes[row] - closes[row - 1])
        moves += move
        squares += move * move
    if room < min(_ROOM_IN_VOLATILITIES * math.sqrt(squares / count * horizon), _MOST_ROOM * scale):
        return NEAR_LIMIT
    if moves / count < HIDDEN_MOVE * scale:
        return HIDDEN
    return COARSE if moves / count < COARSE_MOVE * scale else CLEAR


@jitable
def visibility_at(closes: Float64Vector, lookback: int, horizon: int) -> int:
    """Return the `visibility` of the window of the last `lookback` closes, normalised by its own statistics."""
    mean, scale = mean_and_scale(closes[len(closes) - lookback :])
    return visibility(closes, mean, scale, horizon)


@jitable
def best_lookback(closes: Float64Vector, horizon: int) -> int:
    """Return how many of the last `closes` to forecast from.

    The window is halved, down to SHORTEST_LOOKBACK, until it is CLEAR. If none is, the one with the best grade is
    taken: the shortest where moves are too small, since they are largest there, and otherwise the one with most room.
    """
    lookback = best = len(closes)
    best_grade, best_distance = CLIPPED + 1, math.inf
    while True:
        mean, scale = mean_and_scale(closes[len(closes) - lookback :])
        grade = visibility(closes, mean, scale, horizon)
        distance = abs(closes[-1] - mean) / scale if grade >= NEAR_LIMIT else scale
        if grade < best_grade or (grade == best_grade and distance < best_distance):
            best, best_grade, best_distance = lookback, grade, distance
        if grade == CLEAR or lookback <= SHORTEST_LOOKBACK:
            return best
        lookback = max(lookback // 2, SHORTEST_LOOKBACK)


grade_visibility = entry_point(visibility)
choose_lookback = entry_point(best_lookback)
