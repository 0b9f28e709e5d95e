"""Results go to a file or to standard output. Everything else goes to standard error, so a pipe gets clean data."""

import argparse
import io
import logging
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TextIO

from kronos_rt.errors import OptionError
from kronos_rt.io.files import check_writable, user_path

if TYPE_CHECKING:
    import pandas as pd


def prepare_standard_streams() -> None:
    """Make files and pipes on standard output and error UTF-8, and open the null device for any closed stream."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        # Python has None for a closed stream, and `print` would then send the notes into the result.
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode, encoding="utf-8"))  # noqa: PTH123, SIM115
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=stream.encoding if stream.isatty() else "utf-8", errors="backslashreplace")


def flush_or_discard(stream: TextIO) -> None:
    """Flush a standard `stream`. If that fails, point it at the null device, so that it can't fail again at exit."""
    try:
        stream.flush()
    except OSError:
        with open(os.devnull, "wb") as null:  # noqa: PTH123
            os.dup2(null.fileno(), stream.fileno())


def say(line: str) -> None:
    """Print a `line` on standard error, or nowhere if that is closed or full.

    Control characters become spaces, so a file's text can't steer the terminal.
    """
    try:
        print("".join(character if character.isprintable() else " " for character in line), file=sys.stderr)
    except OSError:
        flush_or_discard(sys.stderr)


def flag(name: str) -> str:
    """Return the flag for a Python argument's `name`, such as --top-p for top_p."""
    return "--" + name.replace("_", "-")


def with_flags(message: str, args: argparse.Namespace) -> str:
    """Return `message` with each name in backticks written as a flag, if `args` has an option of that name."""

    def replace(match: re.Match[str]) -> str:
        return flag(match[1]) if match[1] in vars(args) else match[0]

    return re.sub(r"`(\w+)`", replace, message.replace("turn `clean` off", "pass --no-clean"))


@contextmanager
def warnings_as_notes(args: argparse.Namespace) -> Iterator[None]:
    """Say each warning of the `kronos_rt` logger as a note while the block runs, with the flags that `args` have."""

    class NoteHandler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            say(f"note: {with_flags(record.getMessage(), args)}")

    logger, handler = logging.getLogger("kronos_rt"), NoteHandler(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def say_written(*names: str | None) -> None:
    """Say that these files were written. A name of None, for an output that was not asked for, is skipped."""
    for name in names:
        if name:
            say(f"wrote {name}")


def add_output_options(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    """Add --output and --format to `parser`, and return their group, to which the command may add its own."""
    group = parser.add_argument_group("output")
    group.add_argument("-o", "--output", metavar="FILE", help="write .csv, .tsv, .parquet, .json or .jsonl")
    group.add_argument(
        "--format",
        choices=("table", "csv", "tsv", "json", "jsonl"),
        help="of standard output (default: table on a terminal, csv in a pipe)",
    )
    return group


def check_outputs(
    tables: Iterable[str | None] = (), pictures: Iterable[str | None] = (), inputs: Iterable[str | None] = ()
) -> None:
    """Check the output files before any work is done. Names that are None are skipped.

    Args:
        tables: the files that will hold tables.
        pictures: the files that will hold pictures.
        inputs: the files that the command reads.

    Raises:
        OptionError: if an output has the wrong ending, is a folder, or would replace an input or another output.
        OSError: if an output can't be written.
    """
    from kronos_rt.io.writers import table_format

    tables, pictures = [name for name in tables if name], [name for name in pictures if name]
    for name in tables:
        table_format(name)
    for name in pictures:
        from kronos_rt.forecast.plot import check_picture  # This imports matplotlib, which is slow.

        check_picture(name)
    taken = {user_path(name).resolve(): "an input" for name in inputs if name}
    for name in tables + pictures:
        path = check_writable(name)
        if path.is_dir() or path in taken:
            raise OptionError(f"can't write {name}: it is {taken.get(path, 'a folder')}")
        taken[path] = "another output too"


def stdout_format(args: argparse.Namespace) -> str | None:
    """Return how `args` print the result: "table", a data format, or None if it only goes to a file."""
    if args.format:
        return args.format
    if sys.stdout.isatty():
        return "table"
    return None if args.output else "csv"


def write_frame(frame: "pd.DataFrame", args: argparse.Namespace, table_text: str | None = None) -> None:
    """Write a result as --output and --format ask. Write other files first, since a closed pipe ends the command.

    Args:
        frame: the result.
        args: the command's arguments.
        table_text: what to print for the "table" format, in place of the plain frame.
    """
    from kronos_rt.io.writers import format_table, save_table, write_text

    if args.output:
        save_table(frame, args.output)
    text_format = stdout_format(args)
    if text_format == "table":
        print(format_table(frame, most_rows=100) if table_text is None else table_text)
    elif text_format:
        write_text(frame, sys.stdout, text_format)
    # We flush now, so that the notes on standard error come after the result.
    sys.stdout.flush()
    say_written(args.output)
