"""What imports, and what says how to install torch, when it is missing."""

import subprocess
import sys
from pathlib import Path

NEED_TORCH = ["kronos_rt.compat", "kronos_rt.model.predictor", "kronos_rt.model.tokenizer", "kronos_rt.training.run"]
NEED_NO_TORCH = ["kronos_rt.model.checkpoint", "kronos_rt.training.recipe", "tests.oracle", "tests.conftest"]

SCRIPT = """
import importlib, sys
from kronos_rt.errors import MissingExtraError
sys.modules["torch"] = None  # importing it now fails as if it were not installed
for name in sys.argv[1:]:
    try:
        importlib.import_module(name)
        print("imported")
    except MissingExtraError as error:
        print(error)
"""


def test_only_the_pytorch_parts_need_torch_and_they_give_the_install_command():
    command = [sys.executable, "-c", SCRIPT, *NEED_NO_TORCH, *NEED_TORCH]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    outcomes = dict(zip(NEED_NO_TORCH + NEED_TORCH, result.stdout.splitlines(), strict=True))
    for name in NEED_NO_TORCH:
        assert outcomes[name] == "imported", name
    for name in NEED_TORCH:
        assert "needs torch" in outcomes[name] and 'pip install ".[torch]"' in outcomes[name], name
