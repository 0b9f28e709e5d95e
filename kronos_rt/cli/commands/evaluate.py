"""Score a model on your own bars, against plain baselines.

It forecasts from many past cutoffs, each time from the bars known then. Start after the model's training data ends.

examples:
  kronos-rt evaluate stocks.parquet --model kronos-small --horizon 10 --lookback 90 --plot report.png
  kronos-rt evaluate btc.csv eth.csv --model kronos-small --start 2024-07-01 --output report.json
  kronos-rt evaluate btc.csv --model kronos-small --save-calibration bands.json
  kronos-rt forecast btc.csv --model kronos-small --calibration bands.json
"""

import argparse

from kronos_rt.cli import options, studies
from kronos_rt.cli.output import check_outputs, say_written
from kronos_rt.errors import OptionError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `evaluate` to its parser."""
    options.add_model_options(parser)
    options.add_sampling_options(parser)
    group = studies.add_study_options(parser)
    group.add_argument("--windows", type=int, metavar="N", help="the last N cutoffs (default: some 2,000 forecasts)")
    group.add_argument("--step", type=int, metavar="BARS", help="between cutoffs (default: at least the horizon)")
    group.add_argument("--calibration", metavar="FILE", help="score calibrated bands, on the dates after its own")
    group = studies.add_report_options(parser, "its table")
    group.add_argument("--save-calibration", metavar="FILE", help="a .json of corrections for `forecast` and `stream`")
    options.add_reading_options(parser)


def run(args: argparse.Namespace) -> None:
    """Evaluate the model that `args` name, and write its report and calibration."""
    from kronos_rt.research import evaluate

    if args.save_calibration and not args.save_calibration.lower().endswith(".json"):
        raise OptionError(f"can't write {args.save_calibration}: a calibration's name must end in .json")
    check_outputs([args.output, args.save_calibration], [args.plot], [*args.files, args.calibration])
    bars = studies.read_files(args.files, args)
    runtime = options.load_runtime(args)
    report = evaluate(runtime, bars, windows=args.windows, step=args.step, **studies.study_options(args))
    try:
        studies.write_report(report, args)
    finally:
        # The calibration is saved even if printing the report meets a closed pipe.
        if args.save_calibration:
            report.calibration().save(args.save_calibration)
            say_written(args.save_calibration)
