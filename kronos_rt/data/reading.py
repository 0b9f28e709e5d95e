"""Files and frames to bars."""

from typing import Any

import numpy as np
import pandas as pd

from kronos_rt.data.series import COLUMNS, Series


def read_bars(source: Any) -> pd.DataFrame:
    """Read bars from a file."""
    return (
        pd.read_parquet(source) if str(source).endswith(".parquet") else pd.read_csv(source, parse_dates=["timestamp"])
    )


def to_series(bars: Any) -> list[Series]:
    """A frame's or a file's bars as arrays for each symbol, in order of first appearance."""
    frame = bars if isinstance(bars, pd.DataFrame) else read_bars(bars)
    groups = frame.groupby("symbol", sort=False) if "symbol" in frame else [(None, frame)]
    return [
        Series(
            symbol,
            rows["timestamp"].to_numpy("M8[ns]").view(np.int64),
            rows.reindex(columns=list(COLUMNS)).to_numpy(np.float64).T,
        )
        for symbol, rows in groups
    ]
