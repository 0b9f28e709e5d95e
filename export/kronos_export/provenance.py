"""The checkpoint behind a bundle: reading it, recording where it was, and finding it again."""

import os
from dataclasses import replace
from pathlib import Path

from kronos_rt.backends.bundle.layout import BUNDLE_MANIFEST
from kronos_rt.backends.bundle.manifest import Manifest
from kronos_rt.engine.weights import fingerprint
from kronos_rt.errors import ModelError
from kronos_rt.model.checkpoint import Checkpoint, load_checkpoint
from kronos_rt.model.sources import DEMO_FOLDER, Source, local_folder

_HERE = "./"  # begins a folder's name, which no alias or hub id can


def bundle_folder(model: Source | Checkpoint) -> Path | None:
    folder = None if isinstance(model, Checkpoint) else local_folder(model)
    return folder if folder and (folder / BUNDLE_MANIFEST).exists() else None


def checkpoint_of(
    model: Source | Checkpoint, tokenizer: Source | None, revision: str | None = None, max_context: int | None = None
) -> Checkpoint:
    if isinstance(model, Checkpoint):
        return replace(model, context=max_context or model.context)
    return load_checkpoint(model, tokenizer, revision=revision, max_context=max_context)


def locate(source: Source | Checkpoint | None, bundle: Path) -> str | None:
    """A source's name for the manifest. A folder's is relative to the bundle, so it holds from any directory."""
    if source is None or isinstance(source, Checkpoint):
        return None
    folder = local_folder(source)
    if folder is None or folder == DEMO_FOLDER:
        return os.fspath(source)
    try:
        return _HERE + Path(os.path.relpath(folder.resolve(), bundle.resolve())).as_posix()
    except ValueError:  # on another drive
        return None


def exported_from(
    bundle: Path, manifest: Manifest, against: Source | Checkpoint | None, tokenizer: Source | None
) -> Checkpoint:
    """`against`, or else the recorded source, once it is found to hold the bundle's weights."""
    advice = "name it with `against`"
    if against is not None:
        checkpoint = checkpoint_of(against, tokenizer)
    else:
        model, tokenizer = (
            bundle / name if name and name.startswith(_HERE) else name
            for name in (manifest.source["model"], manifest.source["tokenizer"])
        )
        if model is None:
            raise ModelError(f"{bundle} does not record the checkpoint that it was exported from: {advice}.")
        try:
            checkpoint = checkpoint_of(model, tokenizer, manifest.source["revision"])
        except ModelError as error:
            raise ModelError(f"The checkpoint of {bundle} can't be had, so {advice}. {error}") from error
    if fingerprint(checkpoint) != manifest.model.fingerprint:
        raise ModelError(f"{checkpoint.name} holds other weights than {bundle}. Find the right one, and {advice}.")
    return checkpoint
