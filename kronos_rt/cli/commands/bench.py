"""Measure latency on this machine, beside its floor and, if that is installed, the reference.

A case is lookback/horizon/samples[/series]. Each runs in a fresh process. --model also takes a native export.

examples:
  kronos-rt bench                                   Kronos-small's shape, 400/24/10, with no download
  kronos-rt bench 400/24/1 90/10/10/50 --shape base --no-reference --output today.json --plot today.png
  kronos-rt bench 400/1/10 --interface stream --bars btc.csv --rate 50 --runs 10000 --latencies calls.csv
  kronos-rt bench --interface stream --model kronos-small --threads 1,2 --precision float32,int8 --symbols 1,20
  kronos-rt bench --model ./bundle --compare today.json
"""

import argparse
import itertools
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from kronos_rt.cli import options
from kronos_rt.cli.output import check_outputs, flag, say, say_written, with_flags
from kronos_rt.errors import OptionError

if TYPE_CHECKING:
    from kronos_rt.benchmark.suite import Trial
    from kronos_rt.io.readers.table import Table
    from kronos_rt.model.checkpoint import Checkpoint


# argparse puts these functions' names in its message for a bad value.
def numbers(text: str) -> list[int]:
    """Return the distinct positive whole numbers that `text` lists with commas. Raises ValueError for any other."""
    values = list(dict.fromkeys(map(int, text.split(","))))
    if min(values) < 1:
        raise ValueError(text)
    return values


def precisions(text: str) -> list[str]:
    """Return the distinct names that `text` lists with commas."""
    return list(dict.fromkeys(name.strip() for name in text.split(",")))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `bench` to its parser."""
    parser.add_argument("cases", metavar="CASE", nargs="*", help="default: 400/24/10, or 400/1/10 for a stream")
    parser.add_argument(
        "--shape", choices=("demo", "mini", "small", "base", "large"), help="random weights of this size"
    )
    # This default is only for the help. With no --model, the weights are random ones of the given shape.
    options.add_model_options(parser, default="--shape small")
    parser.set_defaults(model=None)
    # The first two of these replace the model's options of the same names.
    group = parser.add_argument_group("sweep (every combination is timed)", conflict_handler="resolve")
    group.add_argument("--threads", type=numbers, metavar="N,...", help="CPU threads (default: one for each core)")
    group.add_argument("--precision", type=precisions, metavar="NAME,...", help="such as float32,int16,int8")
    group.add_argument("--symbols", type=numbers, metavar="N,...", help="in each call (default: 1, or all of --bars)")
    group.add_argument("--against", metavar="MODEL", help="an export's checkpoint, for its error (default: its own)")
    group = parser.add_argument_group("timing")
    group.add_argument("--interface", choices=("forecast", "stream", "compat"), default="forecast", help="what to call")
    group.add_argument("--bars", metavar="FILE", help="your own bars, of one symbol or many (default: a random walk)")
    group.add_argument("--as-of", metavar="TIME", help="the end of their history; a stream replays the later bars")
    group.add_argument("--rate", type=float, metavar="N", help="bars a second, each timed from when it is due")
    group.add_argument("--refresh", action="store_true", help="call a stream's refresh() between bars")
    group.add_argument("--seconds", type=float, default=5, help="of timing for each case (default: 5)")
    group.add_argument("--runs", type=int, default=3, metavar="N", help="at least this many calls (default: 3)")
    group.add_argument("--no-reference", dest="reference", action="store_false", help="don't time the reference")
    group = parser.add_argument_group("output")
    group.add_argument("-o", "--output", metavar="FILE", help="also write the results as .json")
    group.add_argument("--latencies", metavar="FILE", help="also write every call's times, as .csv, .parquet or .jsonl")
    group.add_argument("--plot", metavar="FILE", help="also draw the latencies and phases, as .png, .svg or .pdf")
    group.add_argument("--compare", metavar="OLD.json", help="show what has moved since an earlier --output")
    options.add_reading_options(parser)


def _check(args: argparse.Namespace) -> None:
    """Raise OptionError for options that are out of range, or that would be ignored."""
    from kronos_rt.backends.opening import MAX_THREADS
    from kronos_rt.data.checks import whole_number
    from kronos_rt.engine.compare import LIMITS
    from kronos_rt.stream.stream import MAX_SYMBOLS

    if args.shape and args.model:
        raise OptionError("give --shape or --model, not both")
    if args.output and Path(args.output).suffix.lower() != ".json":
        raise OptionError(f"--output must end in .json, not {args.output}")
    if not 0 <= args.seconds < math.inf:
        raise OptionError(f"--seconds must be 0 or more, not {args.seconds}")
    if args.rate is not None and not 1e-3 <= args.rate < math.inf:
        raise OptionError(f"--rate must be 0.001 or more bars a second, not {args.rate}")
    if args.interface == "compat" and options.given(args, "backend", "precision", "threads"):
        raise OptionError("the reference's interface has no --backend, --precision or --threads")
    if args.refresh and args.interface != "stream":
        raise OptionError("--refresh needs --interface stream")
    if args.as_of and not args.bars:
        raise OptionError("--as-of needs --bars")
    if unknown := [name for name in args.precision or [] if name not in LIMITS]:
        raise OptionError(f"--precision takes {', '.join(LIMITS)}, not {unknown[0]!r}")
    whole_number("`runs`", args.runs, 1)
    whole_number("`threads`", max(args.threads or [1]), 1, MAX_THREADS)
    if args.interface == "stream":
        whole_number("`symbols`", max(args.symbols or [1]), 1, MAX_SYMBOLS)
    check_outputs([args.output, args.latencies], [args.plot], [args.compare, args.bars])


def _export(args: argparse.Namespace) -> "tuple[str, Callable[[], Checkpoint]] | tuple[None, None]":
    """If the model is an export, return its precision and a function that finds its checkpoint; or else two Nones."""
    from kronos_export.provenance import bundle_folder, exported_from
    from kronos_rt.backends.bundle import manifest as bundle
    from kronos_rt.backends.native import folder as native

    manifest: bundle.Manifest | native.NativeManifest
    if folder := args.model and native.native_folder(args.model):
        if ignored := options.given(args, "tokenizer", "revision", "backend", "device", "max_context"):
            raise OptionError(f"{args.model} is a native export, which takes no {flag(min(ignored))}")
        manifest = native.read_manifest(folder)
    elif folder := args.model and bundle_folder(args.model):
        manifest = bundle.read_manifest(folder)
    elif args.against:
        raise OptionError("--against is only for a bundle or a native export")
    else:
        return None, None
    if args.interface == "compat":
        raise OptionError(f"{args.model} is an export, and --interface compat needs a checkpoint")
    if args.precision and args.precision != [manifest.precision]:
        raise OptionError(f"{args.model} was exported in {manifest.precision}: export it again for another precision")
    return manifest.precision, partial(exported_from, folder, manifest, args.against, None)


def _trials(args: argparse.Namespace, exported_in: str | None, table: "Table | None") -> "list[Trial]":
    """Return every combination of the cases and the swept options. An export has only the precision `exported_in`."""
    from kronos_rt.benchmark.case import Case
    from kronos_rt.benchmark.feed import choose_bars
    from kronos_rt.benchmark.suite import Trial
    from kronos_rt.data.messages import plural

    trials = []
    sweep = list(itertools.product(args.threads or [None], args.precision or [exported_in]))
    for text in args.cases or ["400/1/10" if args.interface == "stream" else "400/24/10"]:
        case, has_series = Case.parse(text, args.interface), text.count("/") == 3
        if has_series and args.symbols:
            raise OptionError(f"give the number of symbols in the case {text} or in --symbols, not both")
        counts, own = args.symbols or [case.series], None
        if table:
            own = choose_bars(table, case, args.as_of)
            usable = len(own.series)
            if not has_series and not args.symbols:
                counts = [usable]
            if left_out := len(table.bounds) - 1 - usable:
                say(f"note: {text} leaves out {plural(left_out, 'symbol')} with too few usable bars")
            if max(counts) > usable:
                say(f"note: the bars have {plural(usable, 'symbol')}, so copies make up the {max(counts):,}")
        for count, (threads, precision) in itertools.product(counts, sweep):
            swept = {name: value for name, value in (("threads", threads), ("precision", precision)) if value}
            trials.append(Trial(case._replace(series=count), swept, own and own.with_symbols(count)))
    return trials


def run(args: argparse.Namespace) -> None:
    """Time the cases that `args` name, and save, draw, print or compare the results."""
    from kronos_rt.benchmark import report, results, suite
    from kronos_rt.benchmark.replay import Pace
    from kronos_rt.io.readers.reading import log_notes, read_table
    from kronos_rt.io.writers import save_table

    _check(args)
    earlier = results.read(args.compare) if args.compare else None
    exported_in, original = _export(args)
    table = None
    if args.bars:
        table = read_table(options.source(args.bars), options.read_options(args))
        log_notes(table, args.bars)
    trials = _trials(args, exported_in, table)
    measured, samples = suite.run(
        trials,
        options.given(args, "model", "tokenizer", "revision", "backend", "device", "max_context"),
        Pace(args.seconds, args.runs, args.rate, args.refresh),
        None if args.model else args.shape or "small",
        bars=args.bars and Path(args.bars).name,
        original=original,
        reference=args.reference,
        say=lambda line: say(with_flags(line, args)),
    )
    # The files come first, since a closed pipe ends the command.
    if args.output:
        results.save(measured, args.output)
    if args.latencies:
        save_table(results.samples_table(measured, samples, table.zone if table else None), args.latencies)
    if args.plot:
        from kronos_rt.benchmark.plot import plot

        plot(measured, samples, args.plot)
    print(report.as_text(measured), flush=True)
    if earlier:
        print(f"\n{report.comparison(earlier, measured)}", flush=True)
    say_written(args.output, args.latencies, args.plot)
    if len(samples) < len(trials):
        raise OptionError(f"only {len(samples)} of {len(trials)} combinations could be timed: see the notes above")
