"""Measure latency on this machine, beside its floor and, if that is installed, the reference.

A case is lookback/horizon/samples[/series]. Each runs in a fresh process.

examples:
  kronos-rt bench                                   Kronos-small's shape, 400/24/10, with no download
  kronos-rt bench 400/24/1 90/10/10/50 --shape base --no-reference --output today.json --plot today.png
  kronos-rt bench 400/1/10 --interface stream --runs 2000
  kronos-rt bench --model ./bundle --compare today.json
"""

import argparse
import math
from pathlib import Path

from kronos_rt.cli import options
from kronos_rt.cli.output import check_outputs, say
from kronos_rt.errors import OptionError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `bench` to its parser."""
    parser.add_argument("cases", metavar="CASE", nargs="*", help="default: 400/24/10, or 400/1/10 for a stream")
    parser.add_argument(
        "--shape", choices=("demo", "mini", "small", "base", "large"), help="random weights of this size"
    )
    # This default is only for the help. With no --model, the weights are random ones of the given shape.
    options.add_model_options(parser, default="--shape small")
    parser.set_defaults(model=None)
    group = parser.add_argument_group("timing")
    group.add_argument("--interface", choices=("forecast", "stream", "compat"), default="forecast", help="what to call")
    group.add_argument("--seconds", type=float, default=5, help="of timing for each case (default: 5)")
    group.add_argument("--runs", type=int, default=3, metavar="N", help="at least this many calls (default: 3)")
    group.add_argument("--no-reference", dest="reference", action="store_false", help="don't time the reference")
    group = parser.add_argument_group("output")
    group.add_argument("-o", "--output", metavar="FILE", help="also write the results as .json")
    group.add_argument("--plot", metavar="FILE", help="also draw a .png, .svg or .pdf")
    group.add_argument("--compare", metavar="OLD.json", help="show what has moved since an earlier --output")


def run(args: argparse.Namespace) -> None:
    """Time the cases that `args` name, and print, save, draw or compare the results."""
    from kronos_rt.benchmark import report, suite
    from kronos_rt.benchmark.case import Case
    from kronos_rt.data.checks import whole_number

    if args.shape and args.model:
        raise OptionError("give --shape or --model, not both")
    if args.output and Path(args.output).suffix.lower() != ".json":
        raise OptionError(f"--output must end in .json, not {args.output}")
    if not 0 <= args.seconds < math.inf:
        raise OptionError(f"--seconds must be 0 or more, not {args.seconds}")
    if args.interface == "compat" and options.given(args, "backend", "precision", "threads"):
        raise OptionError("the reference's interface has no --backend, --precision or --threads")
    check_outputs([args.output], [args.plot], [args.compare])
    earlier = suite.read(args.compare) if args.compare else None
    default_case = "400/1/10" if args.interface == "stream" else "400/24/10"
    cases = [Case.parse(text, args.interface) for text in args.cases or [default_case]]
    shape = None if args.model else args.shape or "small"
    results = suite.run(
        cases,
        options.given(args, "model") | options.model_options(args),
        shape,
        seconds=args.seconds,
        runs=whole_number("`runs`", args.runs, 1),
        reference=args.reference,
        say=say,
    )
    print(report.as_text(results))
    if earlier:
        print(f"\n{report.comparison(earlier, results)}")
    if args.output:
        suite.save(results, args.output)
    if args.plot:
        report.plot(results, args.plot)
