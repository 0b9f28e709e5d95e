import pytest

import kronos_rt


@pytest.fixture(scope="session")
def rt(tiny):
    """Room for a window of 40 to grow, or to fill the cache."""
    return kronos_rt.load(tiny, backend="cpu", threads=1, max_context=80)
