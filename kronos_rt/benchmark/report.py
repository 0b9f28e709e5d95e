"""A benchmark's results as text and as a picture."""

import math
import os
from typing import Any

import pandas as pd

from kronos_rt.benchmark.floor import PHASES
from kronos_rt.benchmark.suite import Report
from kronos_rt.forecast.plot import save_picture

_LEAST_NOISE = 0.05  # Two runs on one idle machine differ by about this much.


def _ms(seconds: float) -> str:
    if seconds < 0.01:
        return f"{1000 * seconds:,.2f}"
    if seconds < 1:
        return f"{1000 * seconds:,.1f}"
    return f"{1000 * seconds:,.0f}"


def _table(rows: list[dict[str, Any]]) -> str:
    return pd.DataFrame(rows).fillna("").to_string(index=False)


def over_floor(result: dict[str, Any]) -> float:
    """Return the median time of one case's `result`, divided by its floor."""
    return result["p50"] / sum(result["floor"].values())


def heading(report: Report) -> str:
    """Return a line that names the model, the backend and the hardware of `report`."""
    first = report["results"][0]
    where = f"{report['threads']} threads of {report['processor']}" if first["device"] == "cpu" else first["device"]
    return f"{report['model']}, {report['precision']}, backend {first['backend']}, {where}"


def _latency_row(result: dict[str, Any]) -> dict[str, Any]:
    row = {"case": result["case"], "runs": result["runs"]}
    for key in ("p50", "p99", "max"):
        row[f"{key} ms"] = _ms(result[key])
    row["floor ms"] = _ms(sum(result["floor"].values()))
    row["over floor"] = f"{over_floor(result):.2f}x"
    if reference := result.get("reference"):
        row["reference ms"] = _ms(reference)
        row["speed-up"] = f"{reference / result['p50']:,.0f}x"
    row["forecasts/s"] = f"{result['forecasts_a_second']:,.2f}"
    row["cold start s"] = f"{result['cold_start']:.1f}"
    if result["peak_memory"]:
        row["peak MB"] = result["peak_memory"] // 10**6
    return row


def _phase_row(result: dict[str, Any]) -> dict[str, Any]:
    row = {"case": result["case"]}
    for phase in PHASES:
        row[phase] = f"{_ms(result['phases'][phase])} ({_ms(result['floor'][phase])})"
    row["python"] = _ms(result["phases"]["python"])
    row["GFLOP/s"] = round(result["operations_a_second"] / 1e9)
    row["GB/s"] = round(result["bytes_a_second"] / 1e9)
    return row


def as_text(report: Report) -> str:
    """Return `report` as a heading, a table of latencies and a table of phases."""
    latencies = _table([_latency_row(result) for result in report["results"]])
    phases = _table([_phase_row(result) for result in report["results"]])
    legend = "Milliseconds in each phase (its float32 floor), and the ceilings measured beside it:"
    return "\n\n".join([heading(report), latencies, legend, phases])


def verdict(old: dict[str, Any], new: dict[str, Any]) -> str:
    """Return, in words, how a case's median time has moved from the result `old` to the result `new`.

    It has moved if it did so by more than 5%, and by more than the spread of both runs together.
    """
    spread = math.hypot(*((run["p75"] - run["p25"]) / run["p50"] for run in (old, new)))
    noise, change = max(_LEAST_NOISE, spread), math.log(new["p50"] / old["p50"])
    if abs(change) <= noise:
        return "within noise"
    direction = "slower" if change > 0 else "faster"
    if abs(math.log(over_floor(new) / over_floor(old))) <= noise:  # The floor has moved by as much.
        return f"{direction}, as is the machine"
    return direction


def comparison(old: Report, new: Report) -> str:
    """Return a table of each case of the report `new` against the report `old`, and how their setups differ."""
    before = {result["case"]: result for result in old["results"]}
    rows = []
    for result in new["results"]:
        row = {"case": result["case"], "old ms": "", "new ms": _ms(result["p50"]), "change": "", "verdict": "new case"}
        if earlier := before.get(result["case"]):
            change = f"{result['p50'] / earlier['p50'] - 1:+.1%}"
            row |= {"old ms": _ms(earlier["p50"]), "change": change, "verdict": verdict(earlier, result)}
        rows.append(row)
    differences = [key for key in ("model", "precision", "processor", "threads") if old.get(key) != new[key]]
    notes = [f"The old run had another {key}: {old.get(key)!r}" for key in differences]
    return "\n".join([_table(rows), *notes])


def _bar_label(result: dict[str, Any]) -> str:
    label = f"{_ms(result['p50'])} ms"
    if "reference" in result:
        label += f", {result['reference'] / result['p50']:,.0f}x the reference"
    return label


def plot(report: Report, path: str | os.PathLike[str]) -> None:
    """Draw `report` to the file `path`: a bar for each case, cut into its phases, in units of its floor."""
    from matplotlib.figure import Figure

    results = report["results"]
    figure = Figure(figsize=(9, 1.8 + 0.45 * len(results)), layout="constrained")
    axes, rows, left = figure.subplots(), range(len(results)), [0.0] * len(results)
    for phase in (*PHASES, "python"):
        widths = [result["phases"][phase] / sum(result["phases"].values()) * over_floor(result) for result in results]
        bars = axes.barh(rows, widths, 0.6, left=left, label=phase)
        left = [before + width for before, width in zip(left, widths, strict=True)]
    axes.bar_label(bars, [_bar_label(result) for result in results], padding=4)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(rows, [result["case"] for result in results])
    axes.set(xlim=(0, 1.5 * max(1, *left)), ylim=(len(results) - 0.5, -0.5), xlabel="median time over the floor")
    axes.set_title(heading(report), loc="left", parse_math=False)
    figure.legend(loc="outside lower center", ncols=5, frameon=False)
    save_picture(figure, path)
