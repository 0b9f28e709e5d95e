"""Work on tokens: moving, embedding, packing and unpacking them. A task is one path of one series."""

from typing import NamedTuple

from kronos_kernels.api import CALENDAR_SIZES
from kronos_kernels.cpu.native import Floats, Ints, given, native
from kronos_kernels.cpu.vector import LANES, copy, load_some, store_some

_HOURS, _WEEKDAYS, _DAYS, _MONTHS = (sum(CALENDAR_SIZES[:field]) for field in range(1, 5))


class Move(NamedTuple):
    buffer: Floats  # any 32-bit words
    values: Floats
    slots: Ints
    first: Ints
    tape_paths: int
    tape_length: int
    paths: int
    length: int
    width: int
    to_tape: int


class Embed(NamedTuple):
    tokens: Ints
    stamps: Ints
    coarse: Floats
    fine: Floats
    calendar: Floats
    out: Floats
    paths: int
    length: int
    width: int


class Bits(NamedTuple):
    tokens: Ints
    latent: Floats
    length: int
    bits: int
    coarse_bits: int
    pack: int


@native
def move(a: Move, task: int) -> None:
    series, path = divmod(task, a.paths)
    slot = a.slots[series] if given(a.slots) else series
    buffer = a.buffer + ((slot * a.tape_paths + path % a.tape_paths) * a.tape_length + a.first[series]) * a.width
    values = a.values + task * a.length * a.width
    target, source = (buffer, values) if a.to_tape else (values, buffer)
    copy(target, source, a.length * a.width)


@native
def embed(a: Embed, task: int) -> None:
    for t in range(a.length):
        row = task * a.length + t
        stamp = a.stamps + (task // a.paths * a.length + t) * 5
        coarse, fine = a.coarse + a.tokens[2 * row] * a.width, a.fine + a.tokens[2 * row + 1] * a.width
        fields = (stamp[0] + 0, stamp[1] + _HOURS, stamp[2] + _WEEKDAYS, stamp[3] + _DAYS, stamp[4] + _MONTHS)
        for i in range(0, a.width, LANES):
            left = a.width - i
            total = load_some(coarse + i, left) + load_some(fine + i, left)
            for field in fields:
                total = total + load_some(a.calendar + field * a.width + i, left)
            store_some(a.out + row * a.width + i, total, left)


@native
def convert_bits(a: Bits, task: int) -> None:
    """Signs to tokens if `pack`; otherwise tokens to -1 and 1."""
    for row in range(task * a.length, (task + 1) * a.length):
        latent, tokens = a.latent + row * a.bits, a.tokens + 2 * row
        if a.pack:
            code = 0
            for bit in range(a.bits):
                code |= (latent[bit] > 0) << bit
            tokens[0], tokens[1] = code & ((1 << a.coarse_bits) - 1), code >> a.coarse_bits
        else:
            code = tokens[0] | tokens[1] << a.coarse_bits
            for bit in range(a.bits):
                latent[bit] = (code >> bit & 1) * 2 - 1
