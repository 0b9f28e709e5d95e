"""Replay a file as a trading host would see it: python replay.py BARS [MODEL] [SNAPSHOT]"""

import sys
import time

import kronos_rt


def replay(file: str, model: str = "demo", snapshot: str = "replay.stream") -> None:
    bars = kronos_rt.read_bars(file)
    history, feed = bars[:-50], bars[-50:].to_dict("records")

    # Everything slow happens here, before the market opens.
    live = kronos_rt.load(model).stream(history, horizon=1, samples=10)

    for bar in feed:
        started = time.perf_counter()
        forecast = live.update(**bar)
        low, high = forecast.quantiles([0.1, 0.9])[0, 0]
        took = 1000 * (time.perf_counter() - started)
        print(f"{bar['timestamp']}  next close {low:.2f} to {high:.2f}  {took:.1f} ms", *forecast.notes, sep="  ")

        # The order is out, and the next bar is not due yet.
        live.refresh()
        live.save(snapshot)


if __name__ == "__main__":
    replay(*sys.argv[1:])
