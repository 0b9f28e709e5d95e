"""Users' paths, and atomic writes: a reader sees the old file or the new one, never a part."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kronos_rt.errors import OptionError

_SYSTEM_FILES = {".ds_store", ".localized", "__macosx", "icon\r", "thumbs.db", "desktop.ini", ".directory"}
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def user_path(path: str | os.PathLike[str]) -> Path:
    """Return `path` with a leading ~ replaced by the home folder."""
    # Path.expanduser raises an error on a name such as ~$bars.xlsx, which Excel gives its lock files.
    return Path(os.path.expanduser(path))  # noqa: PTH111


def is_system_file(name: str) -> bool:
    """Return whether a file manager makes files of this `name` by itself, as with .DS_Store and Thumbs.db."""
    return name.lower() in _SYSTEM_FILES or name.startswith("._")


def folder_entries(folder: Path) -> list[Path]:
    """Return the files and folders in `folder`, sorted, without system files. Raises OSError if it can't be read."""
    return sorted(entry for entry in folder.iterdir() if not is_system_file(entry.name))


def _replaceable(path: str | os.PathLike[str]) -> Path:
    target = user_path(path).resolve()
    if target.exists() and not (target.is_file() or target.is_dir()):
        raise OptionError(f"can't write {path}: it is a device or a pipe, which a new file would replace")
    return target


def check_writable(path: str | os.PathLike[str]) -> Path:
    """Check, before long work begins, that `atomic` will be able to write `path`.

    Returns:
        The absolute path that `atomic` would write.

    Raises:
        OptionError: if the path is a device or a pipe, or its folder can't be written to.
    """
    target = _replaceable(path)
    folder = next((parent for parent in target.parents if parent.exists()), target)
    if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        raise OptionError(f"can't write {path}: {folder} is not a folder that can be written to")
    return target


@contextmanager
def atomic(target: str | os.PathLike[str]) -> Iterator[Path]:
    """Write a file or a folder that replaces `target` only if the block succeeds.

    Args:
        target: the final path. Missing parent folders are made.

    Yields:
        A temporary path with the target's name, where nothing exists yet. Write the file or the folder there.

    Raises:
        OptionError: if the target is a device or a pipe.
        OSError: if the write fails. The target is then as it was.
    """
    target = _replaceable(target)
    target.parent.mkdir(parents=True, exist_ok=True)
    with _staging_folder(target) as staging:
        new, old = staging / target.name, staging / f"{target.name}.old"
        yield new
        for file in [new, *new.rglob("*")]:
            if file.is_file():
                with file.open("rb+") as written:
                    os.fsync(written.fileno())
        if target.exists():
            shutil.copymode(target, new)  # A private file stays private.
        # A rename can't replace a folder that holds files, so the old folder is moved away first.
        try:
            if new.is_dir() and target.is_dir():
                target.rename(old)
            new.replace(target)
        except BaseException:
            if old.exists() and not target.exists():
                old.rename(target)
            raise


@contextmanager
def _staging_folder(target: Path) -> Iterator[Path]:
    """Yield a temporary folder beside `target`. If the disk fills up meanwhile, the error names the target."""
    staging = target.with_name(f".{target.name}.{secrets.token_hex(6)}")
    try:
        # On Windows, what is made inside a folder of `tempfile` stays private to its creator even after a move. A
        # plain folder inherits its parent's permissions there, and `chmod` makes it private only on POSIX.
        staging.mkdir()
        with suppress(OSError):  # Some network drives and memory cards have no permissions to set.
            staging.chmod(0o700)
        yield staging
    except OSError as error:
        if error.errno in _NO_ROOM:
            raise OSError(error.errno, os.strerror(error.errno), str(target)) from error
        raise
    finally:
        shutil.rmtree(staging, ignore_errors=True)
