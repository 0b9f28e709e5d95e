"""The line protocol of `kronos-rt stream`: one JSON line out for each line in."""

import argparse
import inspect
import itertools
import json
import os
import queue
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from kronos_rt.cli.output import say
from kronos_rt.data.clock import format_instant
from kronos_rt.data.series import COLUMNS
from kronos_rt.errors import DataError, KronosError, OptionError
from kronos_rt.forecast.inputs import LeftOut
from kronos_rt.forecast.result import Forecast
from kronos_rt.stream.stream import Stream

MAX_LINE = 16 << 20  # In bytes.
_READ_AHEAD_LINES = 8


def serve(live: Stream, args: argparse.Namespace) -> None:
    """Answer each line of standard input until it ends. A bad line gets an error as its answer, and stops nothing.

    While no line is waiting, the next KV caches are built. At the end the stream is saved, if --snapshot is given.

    Args:
        live: the stream.
        args: the arguments of `kronos-rt stream`.
    """
    lines: queue.Queue[bytes | None] = queue.Queue(_READ_AHEAD_LINES)
    threading.Thread(target=_read_lines, args=(lines,), daemon=True).start()
    # We treat SIGTERM like Ctrl-C, so that the stream is also saved when a service manager stops it.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    say("ready")
    try:
        for number in itertools.count(1):
            if lines.empty():
                for _ in _refresh_steps(live, args.refresh_after):
                    if not lines.empty():
                        break
            line = lines.get()
            if line is None:
                break
            if line.strip():
                print(json.dumps({"line": number, **_answer(live, line, args)}, separators=(",", ":")), flush=True)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
        if args.snapshot:
            live.save(args.snapshot)


def _read_lines(lines: queue.Queue[bytes | None]) -> None:
    """Put the lines of standard input in the queue, and then None."""
    try:
        # This thread needs its own file object, because Python aborts at exit if a thread is blocked on sys.stdin.
        source = os.fdopen(os.dup(sys.stdin.fileno()), "rb")
        while line := source.readline(MAX_LINE + 1):
            if len(line) > MAX_LINE:
                # The line will be refused, so we skip the rest of it without keeping it in memory.
                rest = line
                while rest and not rest.endswith(b"\n"):
                    rest = source.readline(MAX_LINE)
            lines.put(line)
    finally:
        lines.put(None)


def _refresh_steps(live: Stream, refresh_after: int) -> Iterator[None]:
    """Build the next KV cache of each symbol whose statistics are `refresh_after` bars old, yielding between pieces."""
    due = [symbol for symbol, age in live.stats_age.items() if age >= refresh_after]
    if len(due) == len(live.symbols) > 0:
        yield from live.refresh_in_steps()  # All symbols share their passes.
    else:
        for symbol in due:
            yield from live.refresh_in_steps(symbol)


def _answer(live: Stream, line: bytes, args: argparse.Namespace) -> dict[str, Any]:
    try:
        result = _perform(live, _parse(line), args)
    except (KronosError, OSError) as error:
        return {"error": str(error)}
    if isinstance(result, Forecast):
        return {"forecasts": _forecasts(result, args), **_left_out(result.left_out), **result.label.fields}
    return {"ok": True, **_left_out(result or ())}


def _parse(line: bytes) -> Any:
    if len(line) > MAX_LINE:
        raise DataError(f"a line is at most {MAX_LINE >> 20} MB")
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        raise DataError(f"the line is not JSON: {error}") from None


def _perform(live: Stream, message: Any, args: argparse.Namespace) -> Any:
    """Do what a parsed line asks, and return a Forecast, the symbols that were left out, or None."""
    if not isinstance(message, dict | list):
        raise DataError("a line is a bar, a list of bars, or an object with an op")
    if isinstance(message, list) or "op" not in message:
        return live.update_many(message if isinstance(message, list) else [message])

    def save() -> None:
        if not args.snapshot:
            raise OptionError("there is nowhere to save: start the stream with --snapshot FILE")
        live.save(args.snapshot)

    def add(bars: Any) -> list[LeftOut]:
        import pandas as pd

        if not (isinstance(bars, list) and bars and all(isinstance(bar, dict) for bar in bars)):
            raise DataError("bars must be a list of bars")
        return live.add(pd.DataFrame(bars))

    name = str(message.pop("op"))
    operations: dict[str, Callable[..., Any]] = {
        "amend": live.amend,
        "retract": live.retract,
        "split": live.split,
        "add": add,
        "remove": live.remove,
        "forecast": live.forecast,
        "refresh": live.refresh,
        "save": save,
    }
    if name not in operations:
        raise DataError(f"op must be one of {', '.join(operations)}, not {name!r:.40}")
    try:
        inspect.signature(operations[name]).bind(**message)
    except TypeError as error:
        raise DataError(f"{name}: {error}") from None
    return operations[name](**message)


def _left_out(symbols: Sequence[LeftOut]) -> dict[str, Any]:
    return {"left_out": [{"symbol": one.symbol, "error": one.reason} for one in symbols]} if symbols else {}


def _forecasts(forecast: Forecast, args: argparse.Namespace) -> list[dict[str, Any]]:
    columns = dict(zip(COLUMNS, forecast.mean.transpose(2, 0, 1), strict=True))
    columns |= forecast.close_quantiles(args.quantiles)
    columns |= {"prob_up": forecast.prob_up, "expected_return": forecast.expected_return}
    columns |= {"standard_error": forecast.standard_error, "stats_age": forecast.stats_age}
    columns |= {"clipped": forecast.clipped, "reliable": forecast.reliable, "missing_bars": forecast.missing_bars}
    if args.paths:
        columns["paths"] = forecast.paths
    return [
        {
            "symbol": series.symbol,
            "last": format_instant(series.history.instants[-1], series.zone),
            "timestamp": [format_instant(instant, series.zone) for instant in series.future],
            **{name: _json_ready(values[i]) for name, values in columns.items()},
        }
        for i, series in enumerate(forecast.inputs)
    ]


def _json_ready(values: np.ndarray) -> Any:
    """Return numbers as lists, with null for NaN, which JSON lacks."""
    if values.dtype.kind == "f" and np.isnan(values).any():
        return np.where(np.isnan(values), None, values).tolist()  # type: ignore[call-overload]
    return values.tolist()
