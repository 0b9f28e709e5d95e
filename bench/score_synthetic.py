"""Score synthetic bars by the paper's two tests.

    python bench/score_synthetic.py corpus/crypto_binance_5m.parquet --since 2024-08-01

Each real window is paired with a synthetic one that continues the same history. The earlier 70% of the pairs train a
one-layer LSTM, and the later ones test it.

- Discriminator: its error in telling synthetic windows from real. 0.5 is best, and 0 means that it always can.
- Train on synthetic, test on real: it learns to forecast a window's last bars from its first, and is scored on real
  windows by the price IC and RankIC, averaged over open, high, low and close.

Two controls go through the same tests: other real windows, and windows of bars drawn at random from the history.
"""

import argparse

import numpy as np
import pandas as pd
import torch

import kronos_rt
from kronos_rt.data.cleaning import stretches
from kronos_rt.data.series import CLOSE, COLUMNS
from kronos_rt.io.readers.table import timestamps
from kronos_rt.research import metrics, simulate
from kronos_rt.research.market import parse_time, read_universe

AHEAD = 8  # This many of a window's bars are forecast from the rest.


def real_windows(args, rng):
    """Instants [n, lookback + length] and bars [n, lookback + length, 6] by date. No two windows share a bar."""
    found = []
    for series in read_universe(args.files):
        since = parse_time("since", args.since, series.zone, start_of_day=True)
        for part in stretches(series):
            first = max(args.lookback, int(part.instants.searchsorted(since)))
            for start in range(first, len(part.instants) - args.length + 1, args.length):
                rows = slice(start - args.lookback, start + args.length)
                found.append((part.instants[rows], part.values[rows]))
    found = [found[i] for i in rng.permutation(len(found))[: args.windows]]
    found = [(instants, bars) for instants, bars in found if bars[:, :4].min() > 0]
    found.sort(key=lambda window: window[0][-1])
    if len(found) < 100:
        raise SystemExit(f"only {len(found)} windows of {args.length} bars, and 100 are needed")
    return map(np.array, zip(*found, strict=True))


def model_windows(runtime, instants, history, args):
    """Histories end at different dates, so each is a simulation of its own."""
    synthetic = []
    for seed, (times, bars) in enumerate(zip(instants, history, strict=True)):
        frame = pd.DataFrame(bars, columns=COLUMNS).assign(timestamp=timestamps(times[: len(bars)], None))
        synthetic.append(simulate(runtime, frame, args.length, lookback=args.lookback, seed=seed, clean=False))
    return np.array([frame[list(COLUMNS)] for frame in synthetic])


def resampled_windows(history, length, rng):
    """Candles drawn from each history, and strung together from its last close."""
    windows, rows = np.arange(len(history))[:, None], rng.integers(1, history.shape[1], (len(history), length))
    bars = history[windows, rows]
    bars[..., :4] /= history[windows, rows - 1, CLOSE, None]
    before = history[:, -1:, CLOSE] * np.cumprod(bars[..., CLOSE], axis=1) / bars[..., CLOSE]
    bars[..., :4] *= before[..., None]
    return bars


def features(history, bars):
    """Each price's move from the close before, and the volume, in units that only the real history sets."""
    before = np.concatenate([history[:, -1:, CLOSE], bars[:, :-1, CLOSE]], axis=1)
    unit = np.diff(np.log(history[..., CLOSE])).std(1)[:, None, None] + 1e-12
    volume = np.log1p(bars[..., 4:5] / (history[..., 4:5].mean(1, keepdims=True) + 1e-12))
    moves = np.log(bars[..., :4] / before[..., None]) / unit
    return torch.tensor(np.concatenate([moves, volume], axis=2).clip(-10, 10), dtype=torch.float32)


def train(inputs, targets, loss, steps):
    """A one-layer LSTM, fitted to the targets, as a function of windows."""
    lstm, head = torch.nn.LSTM(inputs.shape[2], 32, batch_first=True), torch.nn.Linear(32, targets.shape[1])
    optimiser = torch.optim.Adam([*lstm.parameters(), *head.parameters()], 3e-3)

    def network(windows):
        return head(lstm(windows)[0][:, -1])

    for rows in torch.randint(len(inputs), (steps, 64)):
        optimiser.zero_grad()
        loss(network(inputs[rows]), targets[rows]).backward()
        optimiser.step()
    return torch.no_grad()(network)


def discriminator_error(real, synthetic, split, steps):
    """How often an LSTM that is trained on the windows before `split` mistakes a later one's kind."""

    def labelled(rows):
        return torch.cat([real[rows], synthetic[rows]]), torch.arange(2.0).repeat_interleave(len(real[rows]))[:, None]

    network = train(*labelled(slice(split)), torch.nn.functional.binary_cross_entropy_with_logits, steps)
    windows, labels = labelled(slice(split, None))
    return float(((network(windows) > 0) != labels).float().mean())


def forecaster_ics(training, testing, steps):
    """The IC and RankIC on `testing` of an LSTM that is trained on `training`."""

    def task(windows):
        """The windows' first bars, and their last bars' prices as moves from the close before them all."""
        moves = windows[:, -AHEAD:, :4]
        return windows[:, :-AHEAD], (moves + (moves[..., 3:].cumsum(1) - moves[..., 3:])).transpose(1, 2)

    inputs, prices = task(training)
    network = train(inputs, prices.flatten(1), torch.nn.functional.mse_loss, steps)
    inputs, prices = task(testing)
    pair = network(inputs).view(prices.shape).double().numpy(), prices.double().numpy()
    return [np.nanmean(correlate(*pair)) for correlate in (metrics.pearson, metrics.spearman)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--model", default="demo")
    parser.add_argument("--since", default="1900-01-01", help="the first date of a window")
    parser.add_argument("--windows", type=int, default=1000)
    parser.add_argument("--lookback", type=int, default=96)
    parser.add_argument("--length", type=int, default=48, help="bars of each window")
    parser.add_argument("--steps", type=int, default=300, help="of training")
    parser.add_argument("--repeats", type=int, default=3, help="trainings that each figure is the mean of")
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    rng, runtime = np.random.default_rng(0), kronos_rt.load(args.model, threads=args.threads)
    instants, bars = real_windows(args, rng)
    history, split = bars[:, : args.lookback], int(0.7 * len(bars))
    real = features(history, bars[:, args.lookback :])
    sources = {
        runtime.name: (real, features(history, model_windows(runtime, instants, history, args))),
        "resampled bars": (real, features(history, resampled_windows(history, args.length, rng))),
        "real bars": (real[: len(real) // 2 * 2 : 2], real[1::2]),
    }
    table = {}
    for name, (genuine, synthetic) in sources.items():
        training = real[:split] if name == "real bars" else synthetic[:split]
        runs = [
            [
                discriminator_error(genuine, synthetic, int(0.7 * len(genuine)), args.steps),
                *forecaster_ics(training, real[split:], args.steps),
            ]
            for _ in range(args.repeats)
        ]
        table[name] = np.mean(runs, axis=0)
    print(f"{len(real)} windows of {args.length} bars, {len(real) - split} of them for testing")
    print(pd.DataFrame(table, ["discriminator error", "IC on real", "RankIC on real"]).T.round(3).to_string())


if __name__ == "__main__":
    main()
