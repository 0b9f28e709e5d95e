"""A benchmark's results as text."""

import math
from typing import Any

import pandas as pd

from kronos_rt.benchmark.floor import PHASES
from kronos_rt.benchmark.replay import FEWEST_CALLS
from kronos_rt.benchmark.results import SETTINGS, CaseResult, Report
from kronos_rt.data.messages import plural
from kronos_rt.io.writers import printable

_LEAST_NOISE = 0.05  # Two runs on one idle machine differ by about this much.


def milliseconds(seconds: float | None) -> str:
    """Return `seconds` as a number of milliseconds with about three digits, or a dash for None."""
    if seconds is None:
        return "-"
    if seconds < 0.01:
        return f"{1000 * seconds:,.2f}"
    if seconds < 1:
        return f"{1000 * seconds:,.1f}"
    return f"{1000 * seconds:,.0f}"


def _table(rows: list[dict[str, Any]]) -> str:
    """Return rows as aligned text. A column that is None in every row is left out."""
    return pd.DataFrame(rows, dtype=object).dropna(axis="columns", how="all").map(_cell).to_string(index=False)


def _cell(value: Any) -> str:
    return "" if value is None else str(value)


def over_floor(result: CaseResult) -> float:
    """Return the median time that the calls of `result` took once they had begun, divided by its floor."""
    return result["median_call"] / sum(result["floor"].values())


def _tail(result: CaseResult, name: str) -> float | None:
    """Return a percentile of the tail, if there were enough calls for it. Version 1 stored a p99 of any number."""
    return result[name] if result["runs"] >= FEWEST_CALLS[name] else None


def _swept(report: Report) -> list[str]:
    return [key for key in ("precision", "threads") if len({result[key] for result in report["results"]}) > 1]


def _setting(result: CaseResult, key: str) -> str:
    """Return one of the `SETTINGS` of a result in words."""
    value = result[key]
    if key == "threads":
        return plural(value, "thread")
    if key == "rate":
        return f"a rate of {value:g}" if value else "no rate"
    if key == "refresh":
        return "refresh()" if value else "no refresh()"
    return value


def names(report: Report) -> list[str]:
    """Return a name for each result of `report`: its case, and the settings that the run swept."""
    swept = _swept(report)
    return [", ".join([result["case"], *(_setting(result, key) for key in swept)]) for result in report["results"]]


def heading(report: Report) -> str:
    """Return a line that names the model, the backend and the hardware of `report`, and what its results share."""
    first, swept = report["results"][0], _swept(report)
    parts = [report["model"]]
    if "precision" not in swept:
        parts.append(first["precision"])
    parts.append(f"backend {first['backend']}")
    if first["device"] != "cpu":
        parts.append(first["device"])
    elif "threads" in swept:
        parts.append(report["processor"])
    else:
        parts.append(f"{_setting(first, 'threads')} of {report['processor']}")
    return printable(", ".join(parts))


def conditions(report: Report) -> str:
    """Return a line that says which bars `report` was timed on, how they arrived, and whether it refreshed."""
    first = report["results"][0]
    line = f"The bars of {report['bars']}" if report["bars"] else "Random bars"
    if first["rate"]:
        line += f", {first['rate']:g} a second, each timed from when it was due."
    else:
        line += ", each call as soon as the host is free."
    if first["refresh"]:
        line += " The host calls refresh() between bars."
    elif first["case"].startswith("stream"):
        line += " The host never calls refresh()."
    return printable(line)


def _formatted(value: float | None, form: str) -> str | None:
    return None if value is None else form.format(value)


def _latency_row(result: CaseResult) -> dict[str, Any]:
    row = {"runs": result["runs"], "p50 ms": milliseconds(result["p50"])}
    row |= {f"{name} ms": milliseconds(_tail(result, name)) for name in FEWEST_CALLS}
    reference, refresh = result.get("reference"), result["mean_refresh"]
    return row | {
        "max ms": milliseconds(result["max"]),
        "refresh ms": refresh and milliseconds(refresh),
        "busy": _formatted(result["busy"], "{:.0%}"),
        "KL": _formatted(result["kl"], "{:.1e}"),
        "floor ms": milliseconds(sum(result["floor"].values())),
        "over floor": f"{over_floor(result):.2f}x",
        "reference ms": reference and milliseconds(reference),
        "speed-up": reference and f"{reference / result['median_call']:,.0f}x",
    }


def _resource_row(result: CaseResult) -> dict[str, Any]:
    return {
        "forecasts/s": f"{result['forecasts_a_second']:,.2f}",
        "open ms": result["open"] and milliseconds(result["open"]),
        "cold start s": _formatted(result["cold_start"], "{:.1f}"),
        "peak MB": result["peak_memory"] and result["peak_memory"] // 10**6,
        "GFLOP/s": round(result["operations_a_second"] / 1e9),
        "GB/s": round(result["bytes_a_second"] / 1e9),
    }


def _phase_row(result: CaseResult) -> dict[str, Any]:
    phases, floor = result["phases"], result["floor"]
    row = {phase: f"{milliseconds(phases[phase])} ({milliseconds(floor[phase])})" for phase in PHASES}
    return row | {"python": milliseconds(phases["python"])}


def _remarks(report: Report) -> list[str]:
    results, remarks = report["results"], []
    needs = [
        f"{name} needs --runs {fewest}"
        for name, fewest in FEWEST_CALLS.items()
        if any(result["runs"] < fewest for result in results)
    ]
    if needs:
        remarks.append(f"A dash stands for too few calls: {', and '.join(needs)}.")
    if any(result["busy"] and result["busy"] >= 1 for result in results):
        remarks.append("A host that is over 100% busy can't keep up: its latency grows for as long as the run lasts.")
    if any(result["kl"] is not None for result in results):
        remarks.append("KL is the mean divergence from float32, in nats. Only trained weights give a useful figure.")
    return remarks


def as_text(report: Report) -> str:
    """Return `report` as a heading and tables of its latencies, its resources and its phases."""
    named = list(zip(names(report), report["results"], strict=True))
    latencies = _table([{"case": name} | _latency_row(result) for name, result in named])
    resources = _table([{"case": name} | _resource_row(result) for name, result in named])
    parts = [
        f"{heading(report)}\n{conditions(report)}",
        "\n".join([latencies, *_remarks(report)]),
        f"Throughput, start-up, memory, and the machine's ceilings:\n{resources}",
    ]
    if report["results"][0]["phases"]:
        phases = _table([{"case": name} | _phase_row(result) for name, result in named])
        parts.append(f"Milliseconds in each phase (its float32 floor):\n{phases}")
    return "\n\n".join(parts)


def verdict(old: CaseResult, new: CaseResult) -> str:
    """Return, in words, how a case's median time has moved from the result `old` to the result `new`.

    It has moved if it did so by more than 5%, and by more than the spread of both runs together.
    """
    spread = math.hypot(*((run["p75"] - run["p25"]) / run["p50"] for run in (old, new)))
    noise, change = max(_LEAST_NOISE, spread), math.log(new["p50"] / old["p50"])
    if abs(change) <= noise:
        return "within noise"
    direction = "slower" if change > 0 else "faster"
    floor_change = math.log(sum(new["floor"].values()) / sum(old["floor"].values()))
    # With and without refreshes, the floors differ because they count other work.
    if abs(change - floor_change) <= noise and old["refresh"] == new["refresh"]:
        return f"{direction}, as is the machine"
    return direction


def _differences(old: CaseResult, new: CaseResult) -> list[str]:
    return [_setting(old, key) for key in SETTINGS if old[key] != new[key]]


def _comparison_row(result: CaseResult, old: Report) -> dict[str, Any]:
    """Compare a result with the one of the same case in `old` whose settings are most like its own."""
    same_case = [earlier for earlier in old["results"] if earlier["case"] == result["case"]]
    row = dict.fromkeys(("old ms", "new ms", "change", "verdict", "old p99", "new p99", "the old run had"))
    row |= {"new ms": milliseconds(result["p50"]), "verdict": "new case"}
    if not same_case:
        return row
    earlier = min(same_case, key=lambda earlier: len(_differences(earlier, result)))
    if _tail(earlier, "p99") and _tail(result, "p99"):
        row |= {"old p99": milliseconds(earlier["p99"]), "new p99": milliseconds(result["p99"])}
    return row | {
        "old ms": milliseconds(earlier["p50"]),
        "change": f"{result['p50'] / earlier['p50'] - 1:+.1%}",
        "verdict": verdict(earlier, result),
        "the old run had": printable(", ".join(_differences(earlier, result))) or None,
    }


def comparison(old: Report, new: Report) -> str:
    """Return a table of each result of the report `new` against the report `old`, and how their setups differ."""
    rows = [{"case": name} | _comparison_row(one, old) for name, one in zip(names(new), new["results"], strict=True)]
    others = {"model": "another model", "processor": "another processor", "bars": "other bars"}
    notes = [
        f"The old run had {words}: {old.get(key) or 'random'!r}"
        for key, words in others.items()
        if old.get(key) != new[key]
    ]
    return "\n".join([_table(rows), *notes])
