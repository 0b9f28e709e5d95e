"""Results go to a file or to standard output. Everything else goes to standard error, so a pipe gets clean data."""

import argparse
import re
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

from kronos_rt.errors import OptionError
from kronos_rt.io.files import check_writable, user_path

if TYPE_CHECKING:
    import pandas as pd


def say(line: str) -> None:
    """One line for the user, on standard error. Text from a file can't steer the terminal."""
    print("".join(character if character.isprintable() else " " for character in line), file=sys.stderr)


def with_flags(message: str, args: argparse.Namespace) -> str:
    """A message with each `option` that this command has spelled as its flag."""

    def flag(found: re.Match[str]) -> str:
        name = found[1]
        return f"--{name.replace('_', '-')}" if name in vars(args) else found[0]

    return re.sub(r"`(\w+)`", flag, message.replace("turn `clean` off", "pass --no-clean"))


def add_output_options(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    """--output and --format. Returns their group, for the command's own."""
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
    """Refuse, before any work is done, files that can't be written or that would replace an input or each other."""
    from kronos_rt.io.writers import table_format

    tables, pictures = [name for name in tables if name], [name for name in pictures if name]
    for name in tables:
        table_format(name)
    for name in pictures:
        from kronos_rt.forecast.plot import check_picture

        check_picture(name)
    taken = {user_path(name).resolve(): "an input" for name in inputs if name}
    for name in tables + pictures:
        path = check_writable(name)
        if path.is_dir() or path in taken:
            raise OptionError(f"can't write {name}: it is {taken.get(path, 'a folder')}")
        taken[path] = "another output too"


def stdout_format(args: argparse.Namespace) -> str | None:
    """How to print the result: "table", a data format, or None when it goes to a file and nobody is watching."""
    return args.format or ("table" if sys.stdout.isatty() else None if args.output else "csv")


def emit(frame: "pd.DataFrame", args: argparse.Namespace, readable: str | None = None) -> None:
    """Write a result as --output and --format ask. `readable` stands in for the plain table on a terminal."""
    from kronos_rt.io.writers import format_table, save_table, write_text

    if args.output:
        save_table(frame, args.output)
    if (form := stdout_format(args)) == "table":
        print(format_table(frame, most_rows=100) if readable is None else readable)
    elif form:
        write_text(frame, sys.stdout, form)
    sys.stdout.flush()  # so that notes follow it
    if args.output:
        say(f"wrote {args.output}")
