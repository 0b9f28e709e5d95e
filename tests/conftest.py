import os
from pathlib import Path

import pytest

import kronos_rt
from kronos_rt.model.checkpoint import random_checkpoint, save_checkpoint
from tests.oracle import TINY


@pytest.fixture(scope="session")
def tiny():
    """A random two-layer Checkpoint with a context of 32. It is shared, so don't change it."""
    return random_checkpoint(TINY, seed=0)


@pytest.fixture(scope="session")
def tiny_folder(tiny, tmp_path_factory):
    """`tiny`, saved with its tokenizer and context."""
    folder = tmp_path_factory.mktemp("models") / "tiny"
    save_checkpoint(tiny, folder)
    return folder


@pytest.fixture(scope="session")
def test_data():
    """The folder of real data, which holds corpus/, formats/ and reference-regression/."""
    folder = os.environ.get("KRONOS_RT_TEST_DATA")
    if not folder:
        pytest.skip("KRONOS_RT_TEST_DATA is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def rt(tiny_folder):
    """A runtime of `tiny` on one thread."""
    return kronos_rt.load(tiny_folder, threads=1)
