"""Real bars to try things on, with no download."""

from importlib.metadata import distribution

import numpy as np
import pandas as pd

from kronos_rt.io.readers.reading import read_bars

_SAMPLE_FILE = "matplotlib/mpl-data/sample_data/goog.npz"


def sample_bars() -> pd.DataFrame:
    """Return Google's daily bars from August 2004 to October 2008, which come with matplotlib.

    Returns:
        A new frame as `read_bars` gives it, with the columns symbol ("GOOG"), timestamp, open, high, low, close,
        volume and adj_close.
    """
    # We find the file without importing matplotlib, which would take longer than the whole demo forecast.
    with np.load(str(distribution("matplotlib").locate_file(_SAMPLE_FILE))) as archive:
        return read_bars(pd.DataFrame(archive["price_data"]).assign(symbol="GOOG"))
