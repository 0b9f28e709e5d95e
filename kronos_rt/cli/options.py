"""Groups of options that commands share, and their values. Each option is named after its Python argument."""

import argparse
import sys
from typing import TYPE_CHECKING, Any

from kronos_rt.cli.output import flag
from kronos_rt.errors import OptionError

if TYPE_CHECKING:
    from kronos_rt.io.readers.sheet import ReadOptions
    from kronos_rt.runtime import Runtime

_SAMPLING_DEFAULTS = {
    "horizon": 24,
    "samples": 32,
    "lookback": "context - horizon, shortened where the model could not see the recent moves",
    "temperature": 1,
    "top_p": 1,
    "top_k": "all",
    "seed": 0,
}


def given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Return those of the named options that have a value in `args`, so that the others keep their Python defaults."""
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}


def add_model_options(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    """Add --model, which is required unless it has a `default`, and the options for running it."""
    models = "kronos-mini, kronos-small, kronos-base, demo, a hub id, a folder or an exported bundle"
    if default:
        models += f" (default: {default})"
    group = parser.add_argument_group("model")
    group.add_argument("-m", "--model", default=default, required=default is None, help=models)
    group.add_argument("--tokenizer", help="a hub id or a folder (default: the model's own)")
    group.add_argument("--revision", help="of a model on the hub")
    group.add_argument("--backend", help="auto, cpu, triton, torch, onnx or tensorrt (default: auto)")
    group.add_argument("--device", help="such as cpu or cuda:1 (default: auto)")
    group.add_argument("--precision", help="of the predictor (default: float32)")
    group.add_argument("--max-context", type=int, metavar="BARS", help="the model's window (default: its own)")
    group.add_argument("--threads", type=int, metavar="N", help="CPU threads (default: one for each core)")


def model_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return the keyword arguments of `kronos_rt.load` that `args` give, without the model itself."""
    return given(args, "tokenizer", "revision", "backend", "device", "precision", "max_context", "threads")


def load_runtime(args: argparse.Namespace) -> "Runtime":
    """Load the model that `args` name. Raises what `kronos_rt.load` raises."""
    from kronos_rt.runtime import load

    return load(args.model, **model_options(args))


def add_sampling_options(parser: argparse.ArgumentParser, **shown_defaults: object) -> argparse._ArgumentGroup:
    """Add --horizon, and a flag for each of `SamplingOptions`.

    Args:
        parser: the command's parser.
        **shown_defaults: the command's defaults, where they differ from a forecast's. They only change the help.

    Returns:
        The group of these options, to which the command may add its own.
    """
    defaults = _SAMPLING_DEFAULTS | shown_defaults
    group = parser.add_argument_group("forecast")

    def add(name: str, meaning: str, **arguments: Any) -> None:
        if name in defaults:
            meaning += f" (default: {defaults[name]})"
        group.add_argument(flag(name), help=meaning, **arguments)

    add("horizon", "ahead", type=int, metavar="BARS")
    add("samples", "paths for each symbol", type=int, metavar="N")
    add("lookback", "of history", type=int, metavar="BARS")
    add("preset", "the paper's sampling for a task", choices=("price", "volatility", "synthetic"))
    add("temperature", "0 is greedy", type=float, metavar="T")
    add("top_p", "keep the likeliest tokens up to this mass", type=float, metavar="P")
    add("top_k", "keep this many tokens; overrides --top-p", type=int, metavar="K")
    add("seed", "the same seed gives the same paths", type=int, metavar="N")
    add("raw", "leave sampled bars unshifted, and perhaps not valid candles", action="store_true")
    add("independent", "plain independent paths, not stratified ones", action="store_true")
    return group


def sampling_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return the horizon and the `SamplingOptions` that `args` give, as keyword arguments."""
    from kronos_rt.forecast.settings import SamplingOptions

    return given(args, "horizon", *SamplingOptions.__annotations__)


def add_history_options(group: argparse._ArgumentGroup) -> None:
    """Add --calendar and --no-clean to `group`."""
    group.add_argument("--calendar", metavar="CODE", help="skip an exchange's holidays, such as XNYS or XSHG")
    group.add_argument("--no-clean", dest="clean", action="store_false", help="keep bad ticks, halts and splits")


def add_quantiles_option(group: argparse._ArgumentGroup) -> None:
    """Add --quantiles to `group`."""

    # argparse puts this function's name in its message for a bad value.
    def quantiles(text: str) -> list[float]:
        return [float(level) for level in text.split(",")]

    group.add_argument(
        "--quantiles", type=quantiles, default=[0.1, 0.5, 0.9], metavar="Q,...", help="of close (default: 0.1,0.5,0.9)"
    )


def add_reading_options(parser: argparse.ArgumentParser) -> None:
    """Add the options of `read_bars` to `parser`."""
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
    """Return the reading options that `args` give. Raises OptionError unless --columns holds distinct pairs."""
    from kronos_rt.io.readers.sheet import ReadOptions

    columns = {}
    pairs = ",".join(args.columns).split(",") if args.columns else []
    for pair in pairs:
        role, equals, name = pair.partition("=")
        if not equals:
            raise OptionError(f"--columns takes pairs such as close=Last, not {pair!r}")
        if role.strip() in columns:
            raise OptionError(f"--columns gives {role.strip()} twice")
        columns[role.strip()] = name or None
    options = given(args, "timezone", "source_timezone", "dayfirst", "decimal", "encoding", "sheet")
    return ReadOptions(columns or None, **options)


def source(name: str) -> Any:
    """Return a file's `name` from the command line as a source of bars. The name - is standard input."""
    return sys.stdin.buffer if name == "-" else name
