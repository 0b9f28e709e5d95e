"""What all commands share: the parser, and standard streams that are closed, full or in another encoding."""

import os
import subprocess
import sys

import pytest

from kronos_rt.cli.main import build_parser
from kronos_rt.cli.options import read_options
from kronos_rt.errors import OptionError

# This is `forecast` with no model, so that it starts quickly. It gives a note, a result and another note.
PROGRAM = r"""
import logging, sys
from kronos_rt.cli import main, output
from kronos_rt.cli.commands import forecast

def run(args):
    logging.getLogger("kronos_rt").warning("set `dayfirst`")
    print("symbol\n\u8305\u53f0")
    sys.stdout.flush()
    output.say("\u8305\u53f0")

forecast.run = run
sys.argv = ["kronos-rt", "forecast", "bars.csv", "--model", "demo"]
sys.exit(main.main())
"""
RESULT, NOTES = "symbol\n茅台\n", "note: set --dayfirst\n茅台\n"
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX streams")


def run(variables=None, **streams):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM], env=os.environ | (variables or {}), encoding="utf-8", check=False, **streams
    )
    return done.returncode, done.stdout, done.stderr


@pytest.mark.parametrize("code_page", ["cp1252", "gbk"])
def test_pipes_get_utf8(code_page):
    assert run({"PYTHONIOENCODING": code_page}) == (0, RESULT, NOTES)


@posix
def test_a_closed_stream_does_not_affect_the_other():
    assert run(preexec_fn=lambda: os.close(2)) == (0, RESULT, "")
    assert run(preexec_fn=lambda: os.close(1)) == (0, "", NOTES)


@posix
def test_a_pipe_with_no_reader():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        assert run(stderr=pipe) == (0, RESULT, None)
        assert run(stdout=pipe) == (141, None, "note: set --dayfirst\n")


@pytest.mark.skipif(not sys.platform.startswith("linux"), reason="needs /dev/full")
def test_a_full_disk_under_standard_output_is_one_error_line():
    with open("/dev/full", "wb") as full:  # noqa: PTH123
        status, _, notes = run(stdout=full)
    assert (status, notes.splitlines()[1:]) == (2, ["kronos-rt forecast: error: [Errno 28] No space left on device"])


@pytest.mark.parametrize(
    ("command", "twice", "named"),
    [
        ("forecast", "--model=other", "-m/--model"),
        ("evaluate", "-m demo", "-m/--model"),
        ("backtest", "--seed 0 --seed 1", "--seed"),
        ("forecast", "--dayfirst --no-dayfirst", "--dayfirst/--no-dayfirst"),
        ("stream", "--no-clean --no-clean", "--no-clean"),
    ],
)
def test_an_option_given_twice_is_an_error(command, twice, named, capsys):
    with pytest.raises(SystemExit, match="2"):
        build_parser().parse_args([command, "bars.csv", "--model", "demo", *twice.split()])
    assert f"error: {named} is given twice" in capsys.readouterr().err


def test_columns_may_repeat_with_other_roles():
    parser = build_parser()
    start = ["forecast", "bars.csv", "--model", "demo", "--columns", "close=Last", "--columns"]
    assert read_options(parser.parse_args([*start, "amount="])).columns == {"close": "Last", "amount": None}
    with pytest.raises(OptionError, match="close twice"):
        read_options(parser.parse_args([*start, "close=Bid"]))
