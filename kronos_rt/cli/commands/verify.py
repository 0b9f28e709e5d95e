"""Check a model or a bundle, on a backend, against the PyTorch modules.

Prints token agreement, the KL divergence of the logits and the forecast's error, within the context and past it.
A native export is compared with the Python runtime instead, bit by bit.
The exit status is 0 if all are within their limits, and 1 if not.

examples:
  kronos-rt verify --model kronos-small --backend triton --precision float16
  kronos-rt verify btc.csv --model small-trt --against kronos-small
"""

import argparse

from kronos_rt.cli import options
from kronos_rt.errors import needs_extra


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `verify` to its parser."""
    parser.add_argument("file", nargs="?", metavar="FILE", help="bars to check on (default: a random walk)")
    parser.add_argument(
        "--against", metavar="MODEL", help="an export's checkpoint (default: the one that it was exported from)"
    )
    options.add_model_options(parser)
    options.add_reading_options(parser)


def run(args: argparse.Namespace) -> int:
    """Check the model that `args` name, print the report, and return 0 if it passed or 1 if not."""
    from kronos_export import verify
    from kronos_rt.backends.native.folder import native_folder
    from kronos_rt.io.readers.reading import read_table

    if not native_folder(args.model):
        with needs_extra("torch", "verifying"):
            import torch  # noqa: F401

    bars = read_table(options.source(args.file), options.read_options(args)) if args.file else None
    report = verify(args.model, against=args.against, bars=bars, **options.model_options(args))
    print(report)
    return 0 if report.passed else 1
