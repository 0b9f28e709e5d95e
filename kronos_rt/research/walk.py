"""The table that `Runtime.walk_forward` returns: forecasts from past cutoffs, beside the bars that followed."""

import logging
from functools import partial
from typing import Any, Unpack

import numpy as np
import pandas as pd
import pyarrow as pa

from kronos_rt.data.series import COLUMNS
from kronos_rt.forecast.result import QUANTILES, quantile_levels
from kronos_rt.io.readers.table import timestamps
from kronos_rt.research.options import WalkForwardOptions, check_option_names
from kronos_rt.research.shards import ShardForecasts
from kronos_rt.research.study import Study
from kronos_rt.runtime import Runtime

log = logging.getLogger("kronos_rt")


def walk_forward(
    runtime: Runtime,
    bars: Any,
    /,
    horizon: int | None = None,
    *,
    windows: int | None = None,
    step: int | None = None,
    **options: Unpack[WalkForwardOptions],
) -> pd.DataFrame:
    """Do the work of `Runtime.walk_forward`, which documents the arguments, the result and the errors."""
    check_option_names(walk_forward, options, WalkForwardOptions)
    levels = quantile_levels(options.pop("quantiles", QUANTILES)).tolist()
    study = Study(runtime, bars, horizon, **options)  # type: ignore[misc]  # mypy can't see that `quantiles` is gone.
    positions = study.cutoff_positions(windows, step)
    table, _ = study.run(positions, f"rows with quantiles {levels}", partial(_forecast_rows, levels))
    # The model's own notes are already a column of the result.
    for note in study.notes[len(runtime.label.notes) :]:
        log.warning("%s", note)
    return table.to_pandas(self_destruct=True, split_blocks=False)


def _forecast_rows(levels: list[float], shard: ShardForecasts) -> pa.Table:
    forecast, actual = shard.forecast, shard.actual
    zone = forecast.inputs[0].zone
    frame = forecast.to_frame(levels)
    cutoffs = timestamps(np.repeat(shard.cutoffs, forecast.settings.horizon), zone)
    frame.insert(1 if "symbol" in frame else 0, "cutoff", cutoffs)
    outcomes = {f"actual_{name}": column for name, column in zip(COLUMNS, actual.values.reshape(-1, 6).T, strict=True)}
    frame = frame.assign(actual_timestamp=timestamps(actual.instants.ravel(), zone), **outcomes)
    return pa.Table.from_pandas(frame, preserve_index=False, nthreads=1)
