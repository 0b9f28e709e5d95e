import shutil

import pytest

from kronos_export import export
from kronos_rt.backends.opening import open_engine


@pytest.fixture(scope="session")
def bundle(tiny_folder, tmp_path_factory):
    """`tiny`, exported. It is shared, so change only `copied`."""
    folder = tmp_path_factory.mktemp("bundles") / "tiny"
    export(tiny_folder, folder, max_batch=3, max_paths=40, max_lookback=100)
    return folder


@pytest.fixture
def copied(bundle, tmp_path):
    return shutil.copytree(bundle, tmp_path / "copy")


@pytest.fixture(scope="session")
def onnx_engine(bundle):
    return open_engine(bundle, device="cpu", threads=1)


@pytest.fixture(scope="session")
def cpu_engine(tiny):
    return open_engine(tiny, backend="cpu", threads=1)
