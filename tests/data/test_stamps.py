import numpy as np
import pandas as pd

from kronos_rt.data.stamps import calendar_fields


def test_the_fields_are_those_of_pandas_on_every_day():
    times = pd.date_range("1678-01-01", "2262-01-01", freq="1439min", unit="ns")
    expected = np.column_stack([times.minute, times.hour, times.day_of_week, times.day, times.month])
    np.testing.assert_array_equal(calendar_fields(times.asi8), expected)
