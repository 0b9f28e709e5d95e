"""A benchmark's results as text and as a picture."""

import math
import os
from typing import Any

import pandas as pd

from kronos_rt.benchmark.floor import PHASES
from kronos_rt.benchmark.suite import Report
from kronos_rt.forecast.plot import save_picture

_LEAST_NOISE = 0.05  # two runs on one idle machine differ by about this much


def _ms(seconds: float) -> str:
    return f"{1000 * seconds:,.{2 if seconds < 0.01 else 1 if seconds < 1 else 0}f}"


def _table(rows: list[dict[str, Any]]) -> str:
    return pd.DataFrame(rows).fillna("").to_string(index=False)


def over_floor(result: dict[str, Any]) -> float:
    return result["p50"] / sum(result["floor"].values())


def heading(report: Report) -> str:
    first = report["results"][0]
    where = f"{report['threads']} threads of {report['processor']}" if first["device"] == "cpu" else first["device"]
    return f"{report['model']}, {report['precision']}, backend {first['backend']}, {where}"


def as_text(report: Report) -> str:
    latency, phases = [], []
    for result in report["results"]:
        row = {"case": result["case"], "runs": result["runs"]}
        row |= {f"{key} ms": _ms(result[key]) for key in ("p50", "p99", "max")}
        row |= {"floor ms": _ms(sum(result["floor"].values())), "over floor": f"{over_floor(result):.2f}x"}
        if reference := result.get("reference"):
            row |= {"reference ms": _ms(reference), "speed-up": f"{reference / result['p50']:,.0f}x"}
        row |= {"forecasts/s": f"{result['forecasts_a_second']:,.2f}", "cold start s": f"{result['cold_start']:.1f}"}
        latency.append(row | ({"peak MB": result["peak_memory"] // 10**6} if result["peak_memory"] else {}))
        phases.append(
            {"case": result["case"]}
            | {name: f"{_ms(result['phases'][name])} ({_ms(result['floor'][name])})" for name in PHASES}
            | {"python": _ms(result["phases"]["python"]), "GFLOP/s": round(result["operations_a_second"] / 1e9)}
            | {"GB/s": round(result["bytes_a_second"] / 1e9)}
        )
    legend = "Milliseconds in each phase (its float32 floor), and the ceilings measured beside it:"
    return "\n\n".join([heading(report), _table(latency), legend, _table(phases)])


def verdict(old: dict[str, Any], new: dict[str, Any]) -> str:
    """A median has moved if it did so by more than both runs' spread, and by 5%."""
    spread = math.hypot(*((run["p75"] - run["p25"]) / run["p50"] for run in (old, new)))
    noise, change = max(_LEAST_NOISE, spread), math.log(new["p50"] / old["p50"])
    if abs(change) <= noise:
        return "within noise"
    with_machine = abs(math.log(over_floor(new) / over_floor(old))) <= noise
    return ("slower" if change > 0 else "faster") + ", as is the machine" * with_machine


def comparison(old: Report, new: Report) -> str:
    before = {result["case"]: result for result in old["results"]}
    rows = []
    for result in new["results"]:
        row = {"case": result["case"], "old ms": "", "new ms": _ms(result["p50"]), "change": "", "verdict": "new case"}
        if earlier := before.get(result["case"]):
            change = f"{result['p50'] / earlier['p50'] - 1:+.1%}"
            row |= {"old ms": _ms(earlier["p50"]), "change": change, "verdict": verdict(earlier, result)}
        rows.append(row)
    differences = [key for key in ("model", "precision", "processor", "threads") if old.get(key) != new[key]]
    return "\n".join([_table(rows), *(f"The old run had another {key}: {old.get(key)!r}" for key in differences)])


def plot(report: Report, path: str | os.PathLike[str]) -> None:
    """A bar for each case, cut into its phases, in units of its floor."""
    from matplotlib.figure import Figure

    results = report["results"]
    figure = Figure(figsize=(9, 1.8 + 0.45 * len(results)), layout="constrained")
    axes, rows, left = figure.subplots(), range(len(results)), [0.0] * len(results)
    for phase in (*PHASES, "python"):
        widths = [result["phases"][phase] / sum(result["phases"].values()) * over_floor(result) for result in results]
        bars = axes.barh(rows, widths, 0.6, left=left, label=phase)
        left = [before + width for before, width in zip(left, widths, strict=True)]
    labels = [
        f"{_ms(result['p50'])} ms"
        + (f", {result['reference'] / result['p50']:,.0f}x the reference" if "reference" in result else "")
        for result in results
    ]
    axes.bar_label(bars, labels, padding=4)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(rows, [result["case"] for result in results])
    axes.set(xlim=(0, 1.5 * max(1, *left)), ylim=(len(results) - 0.5, -0.5), xlabel="median time over the floor")
    axes.set_title(heading(report), loc="left", parse_math=False)
    figure.legend(loc="outside lower center", ncols=5, frameon=False)
    save_picture(figure, path)
