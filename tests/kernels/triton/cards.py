import contextlib
from typing import NamedTuple


class Limits(NamedTuple):
    processors: int
    shared: int  # bytes for one program


# An A100, an RTX 4090, an H100 and an RTX 5090.
CARDS = {80: Limits(108, 163 << 10), 89: Limits(128, 99 << 10), 90: Limits(132, 227 << 10), 120: Limits(170, 99 << 10)}


@contextlib.contextmanager
def host_setting(matmul, name, value):
    """One of PyTorch's global precision settings, for a while. Its old and new names must both be put back."""
    before = getattr(matmul, name), matmul.fp32_precision
    setattr(matmul, name, value)
    try:
        yield
    finally:
        setattr(matmul, name, before[0])
        matmul.fp32_precision = before[1]
