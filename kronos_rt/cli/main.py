"""Parse the command line, run a command, and turn its errors into one line."""

import argparse
import atexit
import gc
import importlib
import os
import pkgutil
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import kronos_rt
from kronos_rt.cli import commands
from kronos_rt.cli.output import say, with_flags
from kronos_rt.errors import KronosError

_ORDER = ("demo", "forecast", "stream", "export", "verify", "bench", "evaluate", "backtest", "simulate", "train")
_EXAMPLES = """examples:
  kronos-rt demo
  kronos-rt forecast btc.csv --model kronos-small --horizon 24 --output forecast.csv --plot forecast.png
  kronos-rt forecast --help
"""


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        say(f"{self.prog}: error: {message} (see {self.prog} --help)")
        raise SystemExit(2)


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(f"kronos-rt {kronos_rt.__version__}")  # looked up only here, because that is slow
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="kronos-rt", description="Forecast candlesticks with Kronos.", epilog=_EXAMPLES)
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command")
    names = [module.name for module in pkgutil.iter_modules(commands.__path__) if not module.name.startswith("_")]
    for name in sorted(names, key=lambda name: (*_ORDER, name).index(name)):
        module = importlib.import_module(f"{commands.__name__}.{name}")
        summary, _, more = (module.__doc__ or "").partition("\n")
        command = subparsers.add_parser(name, help=summary, description=summary, epilog=more.strip("\n"))
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:  # the process is ours, and would spend much of a short run searching its imports for garbage
        gc.set_threshold(100_000)
        atexit.register(lambda: None if "triton" in sys.modules else gc.freeze())  # Triton reports what is not freed
    parser = build_parser()
    args = parser.parse_args(argv)
    if args.command is None:
        parser.print_help()
        return 0
    try:
        status = args.run(args)
        sys.stdout.flush()
        return status or 0
    except BrokenPipeError:  # the reader, such as `head`, has all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except KronosError as error:
        message = with_flags(str(error), args)
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    say(f"kronos-rt {args.command}: error: {message}")
    return 2
