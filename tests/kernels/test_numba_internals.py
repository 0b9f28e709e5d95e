"""The CPU kernels lean on private parts of Numba and llvmlite in one file, and only in versions that they know."""

import re
import tomllib
from pathlib import Path

import pytest

from kronos_kernels.cpu import numba_internals
from kronos_kernels.cpu.numba_internals import SUPPORTED_VERSIONS, check_version


@pytest.mark.parametrize(("library", "version"), [("numba", "0.62.0"), ("numba", "0.68.12"), ("llvmlite", "0.45.0rc1")])
def test_a_supported_version_passes(library, version):
    assert check_version(library, version) is None


@pytest.mark.parametrize(
    ("library", "version"),
    [("numba", "0.61.2"), ("numba", "0.7.0"), ("numba", "1.0.0dev0"), ("numba", "0+unknown"), ("llvmlite", "0.100.0")],
)
def test_an_unsupported_version_is_named_with_the_remedy(library, version):
    with pytest.raises(ImportError, match=f'{library} {re.escape(version)}: run `pip install "numba>=.*" "llvmlite>='):
        check_version(library, version)


def test_the_supported_versions_are_those_that_pip_installs():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    declared = {requirement for requirement in project["dependencies"] if requirement.startswith(("numba", "llvmlite"))}
    assert declared == {f"{name}>={oldest},<{too_new}" for name, (oldest, too_new) in SUPPORTED_VERSIONS.items()}


def test_no_other_file_uses_the_private_parts():
    private = re.compile(r"numba\.core|cgutils|_nrt|\bcontext\.|register_model|@intrinsic|MDValue")
    files = Path(numba_internals.__file__).parent.glob("*.py")
    assert [file.name for file in files if private.search(file.read_text())] == ["numba_internals.py"]
