import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") == "1", reason="that folder is collected directly")
@pytest.mark.parametrize("marks", ["not exhaustive", pytest.param("exhaustive", marks=pytest.mark.exhaustive)])
def test_the_interpreted_folder(marks):
    command = [sys.executable, "-m", "pytest", "-q", "-m", marks, str(Path(__file__).parent / "interpreted")]
    run = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
