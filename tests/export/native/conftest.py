import shutil
import sys

import pytest

import kronos_export
import kronos_rt
from kronos_rt.backends.native.library import NativeModel

CONTEXT = 256


@pytest.fixture(scope="session", autouse=True)
def _needs_linux_and_a_compiler():
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("a native export needs Linux and a C compiler")


@pytest.fixture(scope="session")
def folder(tiny_folder, tmp_path_factory):
    """`tiny` as a library for this machine. It is shared, so don't change it."""
    output = tmp_path_factory.mktemp("native") / "tiny"
    assert kronos_export.export(tiny_folder, output, format="native", max_context=CONTEXT).passed
    return output


@pytest.fixture(scope="session")
def model(folder):
    return NativeModel(folder, threads=1)


@pytest.fixture(scope="session")
def rt(tiny):
    return kronos_rt.load(tiny, backend="cpu", threads=1, max_context=CONTEXT)
