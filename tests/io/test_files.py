"""Paths as users write them, and what a write leaves in place."""

import os
import stat

import pytest

import kronos_rt
from kronos_rt.cli.main import main
from kronos_rt.errors import DataError, OptionError
from kronos_rt.io.files import atomic, folder_entries
from kronos_rt.io.writers import FORMATS, save_table
from tests.data.bars import known_bars


@pytest.fixture
def home(tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))  # Windows finds the home folder here.
    known_bars(60).to_csv(tmp_path / "bars.csv", index=False)
    return tmp_path


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_a_private_file_stays_private(tmp_path):
    (target := tmp_path / "signals.csv").touch(0o600)
    with atomic(target) as staged:
        staged.write_text("new")
    assert (target.read_text(), stat.S_IMODE(target.stat().st_mode)) == ("new", 0o600)


@pytest.mark.skipif(os.name != "posix", reason="needs a named pipe")
def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(target := tmp_path / "feed.csv")
    with pytest.raises(OptionError, match="a device or a pipe"), atomic(target):
        pass
    assert target.is_fifo()


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_the_staging_folder_is_not_made_with_the_mode_that_windows_passes_on(tmp_path, monkeypatch):
    modes, mkdir = [], os.mkdir
    monkeypatch.setattr(os, "mkdir", lambda path, mode=0o777: (modes.append(mode), mkdir(path, mode)))
    with atomic(tmp_path / "signals.csv") as staged:
        staged.write_text("new")
        assert stat.S_IMODE(staged.parent.stat().st_mode) == 0o700
    assert set(modes) == {0o777}


def test_what_a_file_manager_leaves_is_no_entry(tmp_path):
    for name in (".DS_Store", "._notes.txt", "Thumbs.db", "desktop.ini", ".env", "notes.txt"):
        (tmp_path / name).touch()
    assert [entry.name for entry in folder_entries(tmp_path)] == [".env", "notes.txt"]


@pytest.mark.parametrize("form", FORMATS)
def test_a_write_with_no_room_names_the_file_and_keeps_the_old_one(form, tmp_path):
    resource = pytest.importorskip("resource")
    (target := tmp_path / f"signals.{form}").write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError) as raised:
            save_table(known_bars(200), target)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (raised.value.filename, raised.value.strerror) == (str(target), "File too large")
    assert (list(tmp_path.iterdir()), target.read_text()) == ([target], "old")


def test_a_tilde_is_the_home_folder_in_both_directions(home):
    rt = kronos_rt.load("demo", threads=1)
    live = rt.stream("~/bars.csv", samples=2)
    live.save("~/live.snapshot")
    assert (rt.restore("~/live.snapshot").forecast().paths == live.forecast().paths).all()
    assert (home / "live.snapshot").is_file() and not any((home / "elsewhere").iterdir())
    with pytest.raises(OptionError, match="would destroy it"):
        live.save("~/bars.csv")


def test_a_tilde_that_names_no_user_is_part_of_the_name(home):
    with pytest.raises(DataError, match="No such file"):
        kronos_rt.read_bars("~$bars.xlsx")


@pytest.mark.parametrize(
    "arguments, words",
    [
        (["forecast", "../bars.csv", "--output=~/bars.csv"], "it is an input"),
        (["evaluate", "../bars.csv", "--output=../bars.csv/report.json"], "not a folder that can be written to"),
        (["stream", "../bars.csv", "--snapshot=../bars.csv/live"], "not a folder that can be written to"),
    ],
)
def test_an_output_is_refused_before_the_model_is_loaded(arguments, words, home, capsys):
    assert main([*arguments, "--model", "./missing"]) == 2
    assert words in capsys.readouterr().err
