"""Atomic writes: a reader sees the old file or the new one, never a part."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def atomic(target: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a path with the target's name to write a file or a folder at; it becomes the target on success."""
    target = Path(target).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as staging:
        new, old = Path(staging) / target.name, Path(staging) / f"{target.name}.old"
        yield new
        for file in [new, *new.rglob("*")]:
            if file.is_file():
                with file.open("rb+") as written:
                    os.fsync(written.fileno())
        # A rename can't replace a folder that holds files, so the old one steps aside first.
        try:
            if new.is_dir() and target.is_dir():
                target.rename(old)
            new.replace(target)
        except BaseException:
            if old.exists() and not target.exists():
                old.rename(target)
            raise
