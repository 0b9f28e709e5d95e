"""Train a model on your bars, from scratch or from a checkpoint.

The best weights are kept in DIR, which --model then takes. If a run is killed, the same command resumes it.

examples:
  kronos-rt train btc.csv eth.csv --from kronos-small --output mine
  kronos-rt train stocks.parquet --from kronos-base --stage both --lookback 90 --horizon 10 --output daily
  kronos-rt train bars/*.parquet --size demo --mirror --output new
"""

import argparse
from dataclasses import fields

from kronos_rt.cli import options
from kronos_rt.cli.output import say, say_written
from kronos_rt.errors import needs_extra


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `train` to its parser."""
    parser.add_argument("files", nargs="+", metavar="FILE", help="bars of any symbols and bar sizes")
    parser.add_argument("-o", "--output", required=True, metavar="DIR", help="a new folder, or a killed run's")

    add = parser.add_argument_group("model").add_argument
    add("--size", help="train from scratch: demo, mini, small, base or large")
    add("--from", dest="start", metavar="MODEL", help="fine-tune an alias, a hub id or a folder")
    add("--tokenizer", help="the tokenizer to start from (default: that model's own, or a new one)")
    add("--revision", help="of a model on the hub")
    add("--stage", help="both, tokenizer or predictor (default: predictor, or both with no tokenizer to start from)")
    add("--context", type=int, metavar="BARS", help="the longest window (default: the model's)")

    add = parser.add_argument_group("data").add_argument
    add("--validate-from", metavar="DATE", help="validate on bars from here on (default: the last tenth, by date)")
    add("--until", metavar="DATE", help="ignore bars from here on, to test on them later")
    add("--lookback", type=int, metavar="BARS", help="that a window is normalised by (default: varied)")
    add("--horizon", type=int, metavar="BARS", help="that are predicted after it (default: varied)")
    add("--mirror", action="store_true", help="turn half the windows upside down, so that no drift is learnt")

    add = parser.add_argument_group("optimisation").add_argument
    add("--steps", type=int, metavar="N", help="of the predictor (default: about ten passes over the bars)")
    add("--tokenizer-steps", type=int, metavar="N", help="of the tokenizer (default: in proportion to --steps)")
    add("--code-steps", type=int, metavar="N", help="that first teach a new tokenizer a Gray code; 0 skips them")
    add("--batch-tokens", type=int, metavar="N", help="bars in a batch (default: 2048)")
    add("--learning-rate", type=float, metavar="RATE", help="the predictor's peak (default: by size)")
    add("--tokenizer-learning-rate", type=float, metavar="RATE", help="the tokenizer's peak")
    add("--coarse", help="the subtokens that the fine head is fed: true or sampled (default: true)")
    add("--validate-every", type=int, metavar="N", help="steps between validating and saving (default: a tenth)")
    add("--seed", type=int, metavar="N", help="(default: 0)")
    add("--precision", help="auto, float32 or bfloat16 (default: auto, which is mixed where the hardware has it)")
    add("--device", default="auto", help="such as cpu or cuda:1 (default: auto)")
    add("--threads", type=int, metavar="N", help="CPU threads (default: one for each core)")
    options.add_reading_options(parser)


def run(args: argparse.Namespace) -> None:
    """Train the model that `args` describe, and say how each stage went."""
    from kronos_rt.data.checks import whole_number
    from kronos_rt.io.readers.reading import to_series
    from kronos_rt.training.recipe import Recipe

    recipe = Recipe(**options.given(args, *(field.name for field in fields(Recipe))))
    threads = None if args.threads is None else whole_number("`threads`", args.threads, 1, 1024)
    reading = options.read_options(args)
    series = []
    for name in args.files:
        series += to_series(options.source(name), reading)

    # Importing torch is slow, so we do it only now, and a mistake in the options or the files is reported at once.
    with needs_extra("torch", "training"):
        import torch

        from kronos_rt.training.run import train

    if threads:
        torch.set_num_threads(threads)
    try:
        record = train(series, args.output, recipe, device=args.device, progress=True)
    except KeyboardInterrupt:
        say("interrupted: the same command resumes this run")
        raise

    bars = record["bars"]
    say(f"trained on {bars['training']:,} bars, and validated on {bars['validation']:,} from {bars['cutoff']}")
    for name, stage in record["stages"].items():
        first, step = stage["validation"][0], stage["best_step"]
        outcome = f"{stage['best']:.4g} at step {step}, which is kept" if step else "no better, so it is unchanged"
        say(f"{name}: validation loss (coarse + fine) was {first['coarse'] + first['fine']:.4g}, then {outcome}")
    say_written(args.output)
