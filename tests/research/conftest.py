import pytest

import kronos_rt


@pytest.fixture(scope="session")
def rt(tiny_folder):
    return kronos_rt.load(tiny_folder, threads=1)
