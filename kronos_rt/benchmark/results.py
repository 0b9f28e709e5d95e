"""A benchmark's results as a stored format, and its raw samples as a table."""

import json
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from kronos_rt.benchmark.replay import Samples
from kronos_rt.errors import OptionError
from kronos_rt.io.files import atomic, user_path
from kronos_rt.io.readers.table import timestamps
from kronos_rt.io.versioned import StoredFormat

FORMAT_NAME = "kronos-rt bench"
FORMAT = StoredFormat(2, OptionError)
Report = dict[str, Any]
CaseResult = dict[str, Any]
# Beside the case, these tell one result from another.
SETTINGS = ("precision", "threads", "rate", "refresh")


def save(report: Report, path: str | os.PathLike[str]) -> None:
    """Write `report` to `path` as JSON, atomically."""
    with atomic(path) as staged:
        staged.write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")


def read(path: str | os.PathLike[str]) -> Report:
    """Return the report that `save` wrote to `path`, in the current version's form.

    Raises:
        OptionError: if the file is damaged, is no report, or was written by a later release.
        OSError: if it can't be read.
    """
    unusable = OptionError(f"{path} is damaged, or is not what `kronos-rt bench --output` writes")
    try:
        report = json.loads(user_path(path).read_bytes())
    except ValueError:
        raise unusable from None
    if not isinstance(report, dict) or report.get("format") != FORMAT_NAME:
        raise unusable
    version = FORMAT.check(report, path)
    try:
        if version == 1:
            report = _from_version_1(report)
        if report["results"] and all(_is_comparable(result) for result in report["results"]):
            return report
    except (TypeError, KeyError, AttributeError):
        pass
    raise unusable


def _from_version_1(report: Report) -> Report:
    """Version 1 had one precision and one number of threads, random bars, and a refresh before each update."""
    shared = {key: report[key] for key in ("precision", "threads")}
    unknown = dict.fromkeys(("rate", "p99.9", "mean_refresh", "busy", "open", "kl"))
    results = [
        result | shared | unknown | {"refresh": result["case"].startswith("stream"), "median_call": result["p50"]}
        for result in report["results"]
    ]
    others = {key: value for key, value in report.items() if key not in shared}
    return others | {"version": FORMAT.version, "bars": None, "results": results}


def _is_comparable(result: CaseResult) -> bool:
    """Whether it has its case and settings, and the positive times that a comparison divides by."""
    times = [result[key] for key in ("p25", "p50", "p75", "median_call")]
    has_tail = result["runs"] > 0 and (result["p99"] is None or result["p99"] > 0)
    return {"case", *SETTINGS} <= result.keys() and has_tail and min(*times, sum(result["floor"].values())) > 0


def samples_table(report: Report, samples: Sequence[Samples], zone: str | None) -> pd.DataFrame:
    """Return a row for each timed call.

    Args:
        report: the results.
        samples: those of each result.
        zone: the time zone of the bars.
    """
    frames = []
    for result, own in zip(report["results"], samples, strict=True):
        names = {key: result[key] for key in ("case", "precision", "threads")}
        bars = {"timestamp": timestamps(np.array(own["instant"]), zone), "symbols": own["symbols"]}
        frames.append(pd.DataFrame(names | bars | {key: own[key] for key in ("due", "wait", "latency", "refresh")}))
    return pd.concat(frames, ignore_index=True)
