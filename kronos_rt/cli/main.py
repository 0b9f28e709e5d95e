"""Parse the command line, run a command, and turn its errors into one line."""

import argparse
import atexit
import gc
import importlib
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import kronos_rt
from kronos_rt.cli.output import flush_or_discard, prepare_standard_streams, say, warnings_as_notes, with_flags
from kronos_rt.errors import KronosError

# Each is a module of `kronos_rt.cli.commands`. The help lists them in this order.
_COMMANDS = ("demo", "forecast", "stream", "export", "verify", "bench", "evaluate", "backtest", "simulate", "train")
_EXAMPLES = """examples:
  kronos-rt demo
  kronos-rt forecast btc.csv --model kronos-small --horizon 24 --output forecast.csv --plot forecast.png
  kronos-rt forecast --help
"""


class _CommandParser(argparse.ArgumentParser):
    """A parser that reports a bad command line in one line, and refuses an option that is given twice."""

    def __init__(self, **options: Any) -> None:
        super().__init__(formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False, **options)
        self._seen: set[argparse.Action] = set()

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        self._seen.clear()
        return super().parse_known_args(args, namespace)

    def _get_values(self, action: argparse.Action, arg_strings: list[str]) -> Any:
        # argparse calls this each time that it meets an option. It has no public hook for actions of every kind.
        if action in self._seen and not isinstance(action, argparse._AppendAction):
            self.error(f"{'/'.join(action.option_strings)} is given twice")
        self._seen.add(action)
        return super()._get_values(action, arg_strings)

    def error(self, message: str) -> NoReturn:
        say(f"{self.prog}: error: {message} (see {self.prog} --help)")
        raise SystemExit(2)


class _ShowVersion(argparse.Action):
    """Looks the version up only when it is asked for, because that is slow."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(f"kronos-rt {kronos_rt.__version__}")
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of all commands. The arguments that it parses hold the chosen command's `run`."""
    parser = _CommandParser(prog="kronos-rt", description="Forecast candlesticks with Kronos.", epilog=_EXAMPLES)
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version and exit")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command")
    for name in _COMMANDS:
        module = importlib.import_module(f"kronos_rt.cli.commands.{name}")
        summary, _, details = (module.__doc__ or "").partition("\n")
        command = subparsers.add_parser(name, help=summary, description=summary, epilog=details.strip("\n"))
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def _collect_garbage_less() -> None:
    """Keep a short run from spending much of its time searching the imported modules for garbage."""

    def skip_last_collection() -> None:
        # Triton reports objects that are not freed at exit, so it needs the last collection.
        if "triton" not in sys.modules:
            gc.freeze()

    gc.set_threshold(100_000)
    atexit.register(skip_last_collection)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command.

    Args:
        argv: the arguments after the program's name; by default, those of this process.

    Returns:
        The exit status: 0, 1 for a failed check, 2 for an error, 130 for an interrupt, and 141 for a closed pipe.

    Raises:
        SystemExit: after --help or --version, or with status 2 for a bad command line.
    """
    if argv is None:
        # We were started as a program, so these settings affect no caller.
        _collect_garbage_less()
        prepare_standard_streams()
    parser = build_parser()
    args = parser.parse_args(argv)
    if args.command is None:
        parser.print_help()
        return 0
    try:
        with warnings_as_notes(args):
            status = args.run(args)
        sys.stdout.flush()
        return status or 0
    except BrokenPipeError:
        return 141  # The reader, such as `head`, has all that it wants.
    except KeyboardInterrupt:
        return 130
    except KronosError as error:
        message = with_flags(str(error), args)
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    finally:
        flush_or_discard(sys.stdout)
        flush_or_discard(sys.stderr)
    say(f"kronos-rt {args.command}: error: {message}")
    return 2
