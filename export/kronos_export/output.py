"""Whether an export may be written to a folder."""

from pathlib import Path

from kronos_rt.backends.bundle import manifest as bundle
from kronos_rt.backends.bundle.layout import BUNDLE_MANIFEST, ENGINES
from kronos_rt.backends.bundle.trt_cache import ENGINE_FILES
from kronos_rt.backends.native import folder as native
from kronos_rt.errors import OptionError
from kronos_rt.io.files import is_system_file


def check_output(folder: Path, overwrite: bool) -> None:
    """Raise OptionError unless `folder` is new or empty, or may be overwritten.

    That takes `overwrite`, and an earlier export that holds no files of the user's.
    """
    contents = [path for path in folder.rglob("*") if not is_system_file(path.name)]
    if not folder.exists() or (folder.is_dir() and not contents):
        return
    if _has_manifest(folder / BUNDLE_MANIFEST, bundle.KIND):
        kind, belongs = "bundle", _belongs_to_bundle
    elif _has_manifest(folder / native.MANIFEST, native.KIND):
        kind, belongs = "native export", _belongs_to_native_export
    else:
        raise OptionError(f"{folder} exists and is not a bundle, so it is never replaced. Name a new folder.")
    for path in contents:
        if not belongs(path, folder):
            raise OptionError(f"{path} is no part of a {kind}, and replacing {folder} would delete it.")
    if not overwrite:
        raise OptionError(f"{folder} holds a {kind} already: name a new folder, or replace it with `overwrite`")


def _has_manifest(file: Path, kind: str) -> bool:
    # The manifest is searched and not parsed, so that a damaged export can be replaced too.
    return file.is_file() and kind.encode() in file.read_bytes()


def _belongs_to_native_export(path: Path, folder: Path) -> bool:
    files = [folder / name for name in (native.MANIFEST, *native.FILES)]
    return path in files if path.is_file() else any(path in file.parents for file in files)


def _belongs_to_bundle(path: Path, folder: Path) -> bool:
    parts = path.relative_to(folder).parts
    if parts[0] != ENGINES:
        return len(parts) == 1 and path.is_file() and path.name in (BUNDLE_MANIFEST, *bundle.FILES)
    # Engines are stored as engines/TARGET/FILE.
    if len(parts) < 3:
        return path.is_dir()
    return len(parts) == 3 and path.name in ENGINE_FILES
