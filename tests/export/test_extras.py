"""What exporting and running a bundle say when an optional package is missing."""

import subprocess
import sys

import pytest

import kronos_rt
from kronos_export import export, verify
from kronos_rt.errors import MissingExtraError


@pytest.fixture
def uninstall(monkeypatch):
    def uninstall(*names):
        for name in names:
            monkeypatch.setitem(sys.modules, name, None)

    return uninstall


def install_command(extra):
    return rf'pip install "\.\[{extra}\]"'


def test_importing_the_package_imports_no_optional_one():
    script = "import sys, kronos_export; print({'torch', 'onnx', 'onnxruntime'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


@pytest.mark.parametrize(("package", "extra"), [("onnx", "onnx"), ("onnxruntime", "onnx"), ("torch", "torch")])
def test_exporting(tiny, tmp_path, uninstall, package, extra):
    uninstall(package)
    with pytest.raises(MissingExtraError, match=f"needs {package}, .*{install_command(extra)}"):
        export(tiny, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_exporting_engines(tiny, tmp_path, uninstall):
    uninstall("tensorrt", "tensorrt_rtx", "tensorrt_rtx_bindings")
    with pytest.raises(MissingExtraError, match=rf"{install_command('tensorrt')}.*\[tensorrt-rtx\]"):
        export(tiny, tmp_path / "out", format="tensorrt")


@pytest.mark.parametrize(("device", "extra"), [("auto", "onnx"), ("cpu", "onnx"), ("cuda", "onnx-gpu")])
def test_running_a_bundle(bundle, uninstall, device, extra):
    uninstall("onnxruntime")
    with pytest.raises(MissingExtraError, match=install_command(extra)):
        kronos_rt.load(bundle, device=device)


def test_verifying(tiny, bundle, uninstall, monkeypatch):
    uninstall("torch")
    for name in ("kronos_export.oracle", "kronos_export.onnx.single_call"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    for model in (tiny, bundle):
        with pytest.raises(MissingExtraError, match=install_command("torch")):
            verify(model, device="cpu", threads=1)
