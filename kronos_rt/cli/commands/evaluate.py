"""Score a model on your own bars, against plain baselines.

It forecasts from many past cutoffs, each time from the bars known then. It begins after the model's training
dates where its folder records them. For any other model, set --start.

examples:
  kronos-rt evaluate stocks.parquet --model kronos-small --horizon 10 --lookback 90 --plot report.png
  kronos-rt evaluate btc.csv eth.csv --model kronos-small --start 2024-07-01 --output report.json
  kronos-rt evaluate stocks.parquet --model tuned/ --against kronos-small --scores windows.csv
  kronos-rt evaluate btc.csv --model kronos-small --precision int8 --against kronos-small
  kronos-rt evaluate btc.csv --model kronos-small --save-calibration bands.json
  kronos-rt forecast btc.csv --model kronos-small --calibration bands.json
"""

import argparse

from kronos_rt.cli import options, studies
from kronos_rt.cli.output import check_outputs, flag, say_written
from kronos_rt.errors import OptionError

_OWN_TO_EACH_MODEL = ("tokenizer", "revision", "backend", "precision", "max_context")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `evaluate` to its parser."""
    options.add_model_options(parser)
    group = parser.add_argument_group("comparison")
    group.add_argument("--against", metavar="MODEL", help="a second model, scored on the same windows")
    for name in _OWN_TO_EACH_MODEL:
        kind = int if name == "max_context" else str
        group.add_argument(flag(f"against_{name}"), type=kind, metavar="X", help=f"as {flag(name)}, for that model")
    options.add_sampling_options(parser)
    group = studies.add_study_options(parser)
    group.add_argument("--windows", type=int, metavar="N", help="the last N cutoffs (default: some 2,000 forecasts)")
    group.add_argument("--step", type=int, metavar="BARS", help="between cutoffs (default: at least the horizon)")
    group.add_argument("--calibration", metavar="FILE", help="score calibrated bands, on the dates after its own")
    group.add_argument("--no-garch", dest="garch", action="store_false", help="leave out the slowest baseline")
    group = studies.add_report_options(parser, "its table")
    group.add_argument("--scores", metavar="FILE", help="also write the scores of each window")
    group.add_argument("--save-calibration", metavar="FILE", help="a .json of corrections for `forecast` and `stream`")
    options.add_reading_options(parser)


def run(args: argparse.Namespace) -> None:
    """Evaluate the model that `args` name, and write its report, scores and calibration."""
    from kronos_rt.io.writers import save_table
    from kronos_rt.research import evaluate
    from kronos_rt.runtime import load

    if args.save_calibration and not args.save_calibration.lower().endswith(".json"):
        raise OptionError(f"can't write {args.save_calibration}: a calibration's name must end in .json")
    against_options = options.given(args, *(f"against_{name}" for name in _OWN_TO_EACH_MODEL))
    if against_options and args.against is None:
        raise OptionError(f"`{next(iter(against_options))}` needs `against`, which names the second model")
    check_outputs([args.output, args.scores, args.save_calibration], [args.plot], [*args.files, args.calibration])
    bars = studies.read_files(args.files, args)
    runtime, against = options.load_runtime(args), None
    if args.against is not None:
        own = {name.removeprefix("against_"): value for name, value in against_options.items()}
        against = load(args.against, **own, **options.given(args, "device", "threads"))
    arguments = options.given(args, "windows", "step", "garch") | studies.study_options(args)
    report = evaluate(runtime, bars, against=against, **arguments)

    studies.save_report(report, args)
    if args.scores:
        save_table(report.window_scores(), args.scores)
    try:
        if args.save_calibration:
            report.calibration().save(args.save_calibration)
    finally:
        # The report is still printed if it has too few windows for a calibration.
        studies.print_report(report, args)
    say_written(args.scores, args.save_calibration)
