"""In the base install, whatever needs an extra gives the command that installs it."""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.platforms.commands import run_command

BUNDLE = Path(__file__).parents[1] / "export" / "stored" / "format-1"


def test_torch_is_not_installed():
    assert find_spec("torch") is None


@pytest.mark.parametrize(
    ("arguments", "extra"),
    [
        (["forecast", "bars.csv", "--model", "demo", "--backend", "torch"], "torch"),
        (["forecast", "bars.csv", "--model", "demo", "--backend", "triton"], "torch"),
        (["forecast", "bars.csv", "--model", "demo", "--device", "cuda"], "torch"),
        (["train", "bars.csv", "--from", "demo", "--output", "tuned"], "torch"),
        (["bench", "--model", "demo", "--interface", "compat"], "torch"),
        (["verify", "--model", "demo"], "torch"),
        (["export", "--model", "demo", "--output", "bundle"], "onnx"),
        (["forecast", "bars.csv", "--model", BUNDLE, "--horizon", 2], "onnx"),
        (["evaluate", "bars.csv", "--model", "demo", "--scheduler", "inproc://none"], "dask"),
    ],
)
def test_a_command_names_its_extra(arguments, extra, bars_file):
    message = run_command(*arguments, status=2).stderr
    assert f'pip install ".[{extra}]"' in message and "Traceback" not in message
    assert [file.name for file in Path().iterdir()] == [bars_file]


@pytest.mark.parametrize(
    "module", ["kronos_rt.compat", "kronos_rt.model.predictor", "kronos_rt.model.tokenizer", "kronos_rt.training.run"]
)
def test_an_import_names_its_extra(module):
    with pytest.raises(ImportError, match=r'pip install "\.\[torch\]"'):
        import_module(module)
