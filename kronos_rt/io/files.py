"""Users' paths, and atomic writes: a reader sees the old file or the new one, never a part."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kronos_rt.errors import OptionError


def user_path(path: str | os.PathLike[str]) -> Path:
    """With ~ as the home folder."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's own raises on a name such as ~$bars.xlsx)


def _replaceable(path: str | os.PathLike[str]) -> Path:
    target = user_path(path).resolve()
    if target.exists() and not (target.is_file() or target.is_dir()):
        raise OptionError(f"can't write {path}: it is a device or a pipe, which a new file would replace")
    return target


def check_writable(path: str | os.PathLike[str]) -> Path:
    """Say now what would stop `atomic` when the work is done. Returns the path that it would write."""
    target = _replaceable(path)
    folder = next((parent for parent in target.parents if parent.exists()), target)
    if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        raise OptionError(f"can't write {path}: {folder} is not a folder that can be written to")
    return target


@contextmanager
def atomic(target: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a path with the target's name to write a file or a folder at; it becomes the target on success."""
    target = _replaceable(target)
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as staging:
        new, old = Path(staging) / target.name, Path(staging) / f"{target.name}.old"
        yield new
        for file in [new, *new.rglob("*")]:
            if file.is_file():
                with file.open("rb+") as written:
                    os.fsync(written.fileno())
        if target.exists():
            shutil.copymode(target, new)  # what was private stays so
        # A rename can't replace a folder that holds files, so the old one steps aside first.
        try:
            if new.is_dir() and target.is_dir():
                target.rename(old)
            new.replace(target)
        except BaseException:
            if old.exists() and not target.exists():
                old.rename(target)
            raise
