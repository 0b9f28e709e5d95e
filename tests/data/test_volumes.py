import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from kronos_rt.data.volumes import fill_volumes


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 9), min_size=1, max_size=30), st.lists(st.integers(100, 200), max_size=3))
def test_an_unknown_volume_becomes_the_median_of_the_reference_rows(known, later):
    values = np.full((len(known) + len(later) + 1, 6), 2.0)
    values[:, 4] = [*known, *later, np.nan]
    values[:, 5] = values[:, 4] * 200  # in lots of 100
    assert fill_volumes(values, len(known)) == 1
    assert values[-1, 4] == np.median(known) and values[-1, 5] == 200 * np.median(known)
