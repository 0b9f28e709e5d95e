"""The examples in the README and the guides, and the notebook, run as a reader would run them.

A page's Python and shell blocks run in order in one empty folder. Commands that install or build the project are left
out. A comment on the line before a block marks it: `<!-- test: slow -->` leaves it to `make exhaustive`, and
`<!-- test: skip, because ... -->` never runs it.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from kronos_rt.cli.main import build_parser

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^(?:<!-- test: (\w+).*-->\n)?```(python|sh)\n((?s:.*?))^```$", re.MULTILINE)
SET_UP = re.compile(r"^(make|pip install) .*\n", re.MULTILINE)

pytestmark = pytest.mark.skipif(not (ROOT / "README.md").exists(), reason="the tests were copied out of the checkout")


def run_page(page, folder, marks=("",)):
    """Run the blocks of `page` that have one of `marks`, and return what they print."""
    path = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    printed, names = "", {}
    for mark, language, code in BLOCK.findall((ROOT / page).read_text(encoding="utf-8")):
        assert mark in ("", "slow", "skip")
        if mark not in marks:
            continue
        if language == "python":
            exec(compile(code, page, "exec"), names)
            continue
        if (folder / "demo-native").exists():  # Three guides make this same export, which takes half a minute.
            code = code.replace("kronos-rt export --model demo --format native --output demo-native\n", "")
        command = [shutil.which("bash"), "-e", "-o", "pipefail", "-c", SET_UP.sub("", code)]
        done = subprocess.run(command, cwd=folder, env=os.environ | {"PATH": path}, capture_output=True, text=True)
        assert done.returncode == 0, f"{code}\n{done.stdout}\n{done.stderr}"
        printed += done.stdout
    return printed


@pytest.fixture
def folder(tmp_path, monkeypatch):
    if not shutil.which("bash"):
        pytest.skip("the examples need bash")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_the_readme(folder, capsys):
    run_page("README.md", folder)
    assert "close_q90" in capsys.readouterr().out
    assert {file.name for file in folder.iterdir()} == {"forecast.csv", "forecast.png"}


def test_the_guide_to_embedding(folder, capsys):
    first, after_restart = map(json.loads, run_page("docs/embedding.md", folder).splitlines())
    assert first["forecasts"] == after_restart["forecasts"]
    assert {"expected_return", "close_q10", "close_q90", "reliable"} <= first["forecasts"][0].keys()
    assert "expected return" in capsys.readouterr().out


def test_the_guide_to_exporting(folder, capsys):
    pytest.importorskip("onnx")
    run_page("docs/export.md", folder)
    assert (folder / "demo-onnx" / "forecast.onnx").exists()
    assert "GOOG" in capsys.readouterr().out


def test_the_guide_to_latency(folder):
    assert "over floor" in run_page("docs/benchmarking.md", folder)


def test_every_command_in_the_manual_has_valid_options():
    """This covers the examples that can't run here, such as those on the published weights."""
    pages = [ROOT / "README.md", ROOT / "kronos_rt" / "model" / "demo" / "README.md", *ROOT.glob("docs/*.md")]
    text = "\n".join(page.read_text(encoding="utf-8") for page in pages).replace("\\\n", "")
    blocks = re.findall(r"^```(?:sh|bash|console)\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)
    commands = re.findall(r"(?:^ *|[$|] )kronos-rt (.*)", "".join(blocks), re.MULTILINE)
    assert len(commands) > 20
    for command in commands:
        assert build_parser().parse_args(shlex.split(command, comments=True)).run


def test_the_page_on_forecasting(folder):
    run_page("docs/forecasting.md", folder)
    assert (folder / "forecast.png").exists()


@pytest.mark.exhaustive
@pytest.mark.skipif(sys.platform != "linux", reason="the C library is built on Linux")
def test_the_guides_to_the_c_library(folder):
    shutil.copytree(ROOT / "export" / "examples", folder / "export" / "examples")
    assert "p50" in run_page("docs/embedding.md", folder, ("", "slow"))
    assert "passed" in run_page("docs/export.md", folder, ("slow",))
    assert "p99.9" in run_page("docs/benchmarking.md", folder, ("slow",))


def test_the_notebook(tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbformat.read(ROOT / "docs" / "examples" / "tutorial.ipynb", as_version=4)
    stored = kinds_of_output(notebook)
    nbclient.execute(notebook, cwd=tmp_path)
    assert kinds_of_output(notebook) == stored
    assert any("image/png" in kinds for kinds in stored)


def kinds_of_output(notebook):
    """Return the media types that each cell displays. The numbers may differ between machines."""
    return [{kind for output in cell.get("outputs", []) for kind in output.get("data", {})} for cell in notebook.cells]
