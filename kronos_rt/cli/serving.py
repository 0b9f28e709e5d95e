"""The line protocol of `kronos-rt stream`: one JSON line out for each line in."""

import argparse
import inspect
import json
import os
import queue
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from kronos_rt.cli.output import say
from kronos_rt.data.clock import format_instant
from kronos_rt.data.series import COLUMNS
from kronos_rt.errors import DataError, KronosError, OptionError
from kronos_rt.forecast.result import Forecast, LeftOut
from kronos_rt.stream.stream import Stream

MAX_LINE = 16 << 20
_READ_AHEAD = 8  # lines


def serve(live: Stream, args: argparse.Namespace) -> None:
    """Answer standard input until it ends, and refresh while no line is waiting."""
    lines: queue.Queue[bytes | None] = queue.Queue(_READ_AHEAD)
    threading.Thread(target=_read_lines, args=(lines,), daemon=True).start()
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a service manager's stop saves too
    chores = _refreshes(live, args.refresh_after)
    say("ready")
    try:
        for number in range(1, sys.maxsize):
            while lines.empty() and next(chores):
                pass
            if (line := lines.get()) is None:
                break
            if line.strip():
                print(json.dumps({"line": number, **_answer(live, line, args)}, separators=(",", ":")), flush=True)
    finally:
        signal.signal(signal.SIGTERM, before)
        if args.snapshot:
            live.save(args.snapshot)


def _read_lines(lines: "queue.Queue[bytes | None]") -> None:
    try:
        # Its own file object: Python aborts at exit if a thread is blocked on sys.stdin.
        source = os.fdopen(os.dup(sys.stdin.fileno()), "rb")
        while line := source.readline(MAX_LINE + 1):
            rest = line
            while len(line) > MAX_LINE and rest and not rest.endswith(b"\n"):
                rest = source.readline(MAX_LINE)
            lines.put(line)
    finally:
        lines.put(None)


def _refreshes(live: Stream, age: int) -> Iterator[bool]:
    """A piece of work for each `next`, or False if there is none. The oldest statistics come first."""
    while True:
        symbol, oldest = max(live.stats_age.items(), key=lambda item: item[1], default=(None, 0))
        if oldest >= age:
            yield from (True for _ in live.refresh_in_steps(symbol))
        yield oldest >= age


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
    methods = live.amend, live.split, add, live.remove, live.forecast, live.refresh, save
    operations: dict[str, Callable[..., Any]] = {method.__name__: method for method in methods}
    if name not in operations:
        raise DataError(f"op must be one of {', '.join(operations)}, not {name!r:.40}")
    try:
        inspect.signature(operations[name]).bind(**message)
    except TypeError as error:
        raise DataError(f"{name}: {error}") from None
    return operations[name](**message)


def _left_out(symbols: Any) -> dict[str, Any]:
    return {"left_out": [{"symbol": one.symbol, "error": one.reason} for one in symbols]} if symbols else {}


def _forecasts(forecast: Forecast, args: argparse.Namespace) -> list[dict[str, Any]]:
    columns = dict(zip(COLUMNS, forecast.mean.transpose(2, 0, 1), strict=True)) | forecast.close_quantiles(
        args.quantiles
    )
    columns |= {"prob_up": forecast.prob_up, "stats_age": forecast.stats_age}
    columns |= {"clipped": forecast.clipped, "reliable": forecast.reliable}
    columns |= {"paths": forecast.paths} if args.paths else {}
    return [
        {
            "symbol": origin.symbol,
            "last": format_instant(origin.history.instants[-1], origin.zone),
            "timestamp": [format_instant(instant, origin.zone) for instant in origin.future],
            **{name: values[i].tolist() for name, values in columns.items()},
        }
        for i, origin in enumerate(forecast.inputs)
    ]
