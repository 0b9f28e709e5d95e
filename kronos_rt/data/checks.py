"""Checks of the options that users give."""

import difflib
import math
from collections.abc import Iterable
from numbers import Integral
from typing import Any

from kronos_rt.errors import OptionError


def whole_number(name: str, value: Any, least: int, most: int | None = None, why: str = "") -> int:
    """Return an option's value as an int.

    Args:
        name: the option's name, for the message.
        value: what the user gave.
        least: the smallest value allowed.
        most: the largest value allowed, if there is one.
        why: words on the range, for the message.

    Raises:
        OptionError: if the value is not a whole number in the range.
    """
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= (most or math.inf):
        bounds = f"of at least {least}" if most is None else f"from {least} to {most:,}"
        raise OptionError(f"{name} must be a whole number {bounds}{why}, not {value!r}")
    return int(value)


def reject_unknown(given: Iterable[str], known: Iterable[str]) -> None:
    """Raise an OptionError that names the first of the `given` options that is not among the `known` ones."""
    known = list(known)
    for name in given:
        if name not in known:
            similar = difflib.get_close_matches(name, known, n=1, cutoff=0.7)
            hint = f": did you mean `{similar[0]}`?" if similar else ""
            raise OptionError(f"unknown option `{name}`{hint}")
