"""What the library's C shell and its compiled code say to each other. The C declarations are generated from these."""

from enum import IntEnum
from typing import Annotated, Any, NamedTuple

from numba import float64, uint8

from kronos_kernels.cpu.numba_internals import Pointer
from kronos_kernels.cpu.primitives import Words
from kronos_rt.data.series import MIN_BARS

Bytes = Annotated[Any, Pointer(uint8)]
Doubles = Annotated[Any, Pointer(float64)]

REPLY_WORDS = 4


class Operation(IntEnum):
    """What the compiled code is asked to do."""

    CHECKSUM = 1  # Reply with the checksum of the model's `bar_count` words.
    DESCRIBE = 2  # Reply with the bytes of the dense and the sparse region.
    FORECAST = 3  # This and the next four reply with the forecast's visibility, its bars and its statistics' age.
    OPEN = 4
    UPDATE = 5
    AMEND = 6
    RETRACT = 7  # `bar_count` is the time of the bar.
    REFRESH = 8


class Request(NamedTuple):
    """The arguments of a call. Each field is one 64-bit word."""

    operation: int
    model: Words
    run_job: int  # the address of a C function that takes `pool` and a CallList, and returns when its calls are done
    pool: int
    most_workers: int
    dense: Bytes
    sparse: Bytes
    symbol: Bytes  # null for a series with no symbol
    symbol_bytes: int
    lookback: int
    horizon: int
    samples: int
    top_k: int
    seed: int
    independent: int
    temperature_and_top_p: Doubles
    bars: Words
    bar_count: int
    future: Words
    paths: Doubles
    reply: Words


class Problem(IntEnum):
    """Why a request failed. The reply holds the numbers for its message."""

    NONE = 0
    OTHER_BUILD = 1
    HORIZON = 2
    SAMPLES = 3
    LOOKBACK = 4
    TEMPERATURE = 5
    TOP_P = 6
    TOP_K = 7
    SEED = 8
    TOO_FEW_BARS = 9
    PRICE = 10
    VOLUME = 11
    UNORDERED = 12
    BEFORE_LAST = 13
    FAR_AHEAD = 14
    NO_SUCH_BAR = 15
    FUTURE = 16
    NOT_FINITE = 17


# Each problem's status and message. A {} stands for the next number of the reply.
MESSAGES = {
    Problem.OTHER_BUILD: ("MODEL", "the folder was exported for another build of this library: use the one in its lib"),
    Problem.HORIZON: ("OPTION", "horizon must be from 1 to {} for this export, not {}"),
    Problem.SAMPLES: ("OPTION", "samples must be from 1 to {} for this export, not {}"),
    Problem.LOOKBACK: (
        "OPTION",
        f"lookback must be 0 for the default, or from {MIN_BARS} to the {{}} that the horizon leaves, not {{}}",
    ),
    Problem.TEMPERATURE: ("OPTION", "temperature must be 0 (greedy) or a number from 1e-6 to 1e6"),
    Problem.TOP_P: ("OPTION", "top_p must be above 0 and at most 1"),
    Problem.TOP_K: ("OPTION", "top_k can't be negative"),
    Problem.SEED: ("OPTION", "seed can't be negative"),
    Problem.TOO_FEW_BARS: ("DATA", f"only {{}} bars, and {MIN_BARS} are needed"),
    Problem.PRICE: ("DATA", "the bar at time {} has a price that is not finite, or is above 1e100"),
    Problem.VOLUME: ("DATA", "the bar at time {} has a volume or an amount that is negative, or is above 1e100"),
    Problem.UNORDERED: ("DATA", "the bar at time {} is out of order: it is not after the one before it, at {}"),
    Problem.BEFORE_LAST: ("DATA", "the bar at time {} is out of order: it is before the last one, at {}"),
    Problem.FAR_AHEAD: ("DATA", "the bar at time {} is more than a year after the last one, at {}"),
    Problem.NO_SUCH_BAR: ("DATA", "there is no bar at time {} to retract"),
    Problem.FUTURE: ("DATA", "future must increase from the last bar on, and future[{}] is not after {}"),
    Problem.NOT_FINITE: ("COMPUTE", "the model gave numbers that are not finite: export it again in float32"),
}
