"""Write a C library, an ONNX bundle or TensorRT engines for a host to embed.

The export is checked, and appears only if it passes. Any command takes a bundle as --model, and `verify` and `bench`
take a library.

examples:
  kronos-rt export --model kronos-small --format native --output small-native
  kronos-rt export --model kronos-small --output small-onnx
  kronos-rt export --model runs/btc --format tensorrt --precision float16 --max-horizon 24 --output btc-trt
"""

import argparse

from kronos_rt.cli.options import given
from kronos_rt.cli.output import flag, say_written
from kronos_rt.errors import needs_extra

_LIMITS = {
    "max_batch": "series in one call of a graph; more take several calls (default: 256; tensorrt: 8)",
    "max_paths": "samples for each series (default: 100000; native and tensorrt: 64)",
    "max_horizon": "bars ahead (default: the context; native: 32; tensorrt: 96)",
    "max_lookback": "bars of history, up to the context (default: the context)",
    "max_context": "the model's window (default: its own)",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `export` to its parser."""
    group = parser.add_argument_group("model")
    group.add_argument(
        "-m", "--model", required=True, help="kronos-mini, kronos-small, kronos-base, demo, a hub id or a folder"
    )
    group.add_argument("--tokenizer", help="a hub id or a folder (default: the model's own)")
    group.add_argument("--revision", help="of a model on the hub")
    group = parser.add_argument_group("export")
    group.add_argument("-o", "--output", required=True, metavar="FOLDER", help="where to write it")
    group.add_argument(
        "--format", choices=("native", "onnx", "tensorrt"), help="tensorrt adds engines to onnx (default: onnx)"
    )
    group.add_argument("--cpu", metavar="NAME", help="of a native export, such as x86-64-v3 (default: this machine's)")
    group.add_argument(
        "--precision",
        choices=("float32", "float16", "int16", "int8"),
        help="float16 is for GPUs, and int16 and int8 are for native (default: float32)",
    )
    group.add_argument("--overwrite", action="store_true", help="replace an export that is there")
    group = parser.add_argument_group("limits")
    for name, meaning in _LIMITS.items():
        group.add_argument(flag(name), type=int, metavar="N", help=meaning)


def run(args: argparse.Namespace) -> None:
    """Export the model that `args` name, and print the report of the bundle's check."""
    from kronos_export import export

    if args.format != "native":
        # We ask for onnx first, because its extra also brings torch, so one install command is enough.
        with needs_extra("tensorrt" if args.format == "tensorrt" else "onnx", "exporting"):
            import onnx  # noqa: F401

    options = given(args, "tokenizer", "revision", "format", "precision", "cpu", "overwrite", *_LIMITS)
    print(export(args.model, args.output, **options), flush=True)
    say_written(args.output)
