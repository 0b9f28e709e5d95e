"""Groups of options that commands share, and what they stand for. Their names are the Python arguments'."""

import argparse
import sys
from typing import TYPE_CHECKING, Any

from kronos_rt.errors import OptionError

if TYPE_CHECKING:
    from kronos_rt.io.readers.sheet import ReadOptions
    from kronos_rt.runtime import Runtime

_MODEL = ("tokenizer", "backend", "device", "precision", "max_context", "threads", "revision")
_SAMPLING = ("horizon", "samples", "lookback", "temperature", "top_p", "top_k", "preset", "seed", "raw")


def given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Those of the options that have a value, so that the others keep their Python defaults."""
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}


def add_model_options(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    """--model, which is required unless it has a default, and how to run it."""
    group = parser.add_argument_group("model")
    group.add_argument(
        "-m",
        "--model",
        default=default,
        required=default is None,
        help="kronos-mini, kronos-small, kronos-base, demo, a hub id, a folder or an exported bundle"
        + f" (default: {default})" * bool(default),
    )
    group.add_argument("--tokenizer", help="a hub id or a folder (default: the model's own)")
    group.add_argument("--revision", help="of a model on the hub")
    group.add_argument("--backend", help="auto, cpu, triton, torch, onnx or tensorrt (default: auto)")
    group.add_argument("--device", help="such as cpu or cuda:1 (default: auto)")
    group.add_argument("--precision", help="of the predictor (default: float32)")
    group.add_argument("--max-context", type=int, metavar="BARS", help="the model's window (default: its own)")
    group.add_argument("--threads", type=int, metavar="N", help="CPU threads (default: one for each core)")


def load_runtime(args: argparse.Namespace) -> "Runtime":
    from kronos_rt.runtime import load

    return load(args.model, **given(args, *_MODEL))


def add_sampling_options(parser: argparse.ArgumentParser, horizon: int | None = None) -> argparse._ArgumentGroup:
    """What to forecast and how to sample it. Returns their group, for the command's own."""
    group = parser.add_argument_group("forecast")
    group.add_argument("--horizon", type=int, default=horizon, metavar="BARS", help=f"ahead (default: {horizon or 24})")
    group.add_argument("--samples", type=int, metavar="N", help="paths for each symbol (default: 32)")
    group.add_argument("--lookback", type=int, metavar="BARS", help="of history (default: context - horizon)")
    group.add_argument("--preset", choices=("price", "volatility", "synthetic"), help="the paper's sampling for a task")
    group.add_argument("--temperature", type=float, metavar="T", help="0 is greedy (default: 1)")
    group.add_argument(
        "--top-p", type=float, metavar="P", help="keep the likeliest tokens up to this mass (default: 1)"
    )
    group.add_argument("--top-k", type=int, metavar="K", help="keep this many tokens; overrides --top-p (default: all)")
    group.add_argument("--seed", type=int, metavar="N", help="the same seed gives the same paths (default: 0)")
    group.add_argument("--raw", action="store_true", help="leave sampled bars unshifted, and perhaps not valid candles")
    return group


def sampling_options(args: argparse.Namespace) -> dict[str, Any]:
    """As keyword arguments of `Runtime.forecast` and `options.settle`."""
    return given(args, *_SAMPLING)


def add_quantiles_option(group: argparse._ActionsContainer) -> None:
    def quantiles(text: str) -> list[float]:
        return [float(level) for level in text.split(",")]

    group.add_argument(
        "--quantiles", type=quantiles, default=[0.1, 0.5, 0.9], metavar="Q,...", help="of close (default: 0.1,0.5,0.9)"
    )


def add_reading_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading (only for files that don't explain themselves)")
    group.add_argument(
        "--columns",
        action="append",
        metavar="ROLE=NAME,...",
        help="such as close=Last,timestamp=0; a number counts from 0, and nothing after = ignores that role",
    )
    group.add_argument("--timezone", metavar="ZONE", help="convert times to this clock, such as America/New_York")
    group.add_argument(
        "--source-timezone", metavar="ZONE", help="the clock of times with no offset (default: --timezone)"
    )
    group.add_argument("--dayfirst", action=argparse.BooleanOptionalAction, help="whether 01/02/2024 is in February")
    group.add_argument("--decimal", choices=(".", ","), metavar="MARK", help="the decimal mark, . or ,")
    group.add_argument("--encoding", default="utf-8", help="of a text file (default: utf-8)")
    group.add_argument("--sheet", help="of a workbook")


def read_options(args: argparse.Namespace) -> "ReadOptions":
    """For `read_table` and `to_series`."""
    from kronos_rt.io.readers.sheet import ReadOptions

    columns = {}
    for pair in ",".join(args.columns).split(",") if args.columns else ():
        role, equals, name = pair.partition("=")
        if not equals:
            raise OptionError(f"--columns takes pairs such as close=Last, not {pair!r}")
        columns[role.strip()] = name or None
    options = given(args, "timezone", "source_timezone", "dayfirst", "decimal", "encoding", "sheet")
    return ReadOptions(columns or None, **options)


def source(name: str) -> Any:
    """A file named on the command line, where - is standard input."""
    return sys.stdin.buffer if name == "-" else name
