"""The checkpoint behind a bundle: reading it, recording where it was, and finding it again."""

import os
from dataclasses import replace
from pathlib import Path

from kronos_rt.backends.bundle.layout import BUNDLE_MANIFEST
from kronos_rt.backends.bundle.manifest import Manifest
from kronos_rt.backends.native.folder import NativeManifest
from kronos_rt.engine.weights import fingerprint
from kronos_rt.errors import ModelError
from kronos_rt.model.checkpoint import Checkpoint, load_checkpoint
from kronos_rt.model.sources import DEMO_FOLDER, Source, local_folder

_RELATIVE = "./"  # This marks a folder in the manifest, since no alias or hub id can begin with it.


def bundle_folder(model: Source | Checkpoint) -> Path | None:
    """Return the folder of `model` if it is a bundle, and otherwise None."""
    folder = None if isinstance(model, Checkpoint) else local_folder(model)
    return folder if folder and (folder / BUNDLE_MANIFEST).exists() else None


def checkpoint_of(
    model: Source | Checkpoint, tokenizer: Source | None, revision: str | None = None, max_context: int | None = None
) -> Checkpoint:
    """Return the checkpoint of a model, which is loaded unless it is one already.

    Args:
        model: a checkpoint, or its source.
        tokenizer: the tokenizer's source, or None for the model's own.
        revision: the revision of a model on the hub.
        max_context: the context length, or None for the model's own.

    Raises:
        ModelError: if the model can't be had or read.
    """
    if isinstance(model, Checkpoint):
        return replace(model, context=max_context or model.context)
    return load_checkpoint(model, tokenizer, revision=revision, max_context=max_context)


def locate(source: Source | Checkpoint | None, bundle: Path) -> str | None:
    """Return the name under which the manifest of `bundle` records `source`, or None if it has no name.

    A folder's name is relative to the bundle, so that it is valid from any working directory.
    """
    if source is None or isinstance(source, Checkpoint):
        return None
    folder = local_folder(source)
    if folder is None or folder == DEMO_FOLDER:
        return os.fspath(source)
    try:
        return _RELATIVE + Path(os.path.relpath(folder.resolve(), bundle.resolve())).as_posix()
    except ValueError:  # On Windows, there is no relative path to another drive.
        return None


def _recorded_source(name: str | None, bundle: Path) -> Source | None:
    """Return the source that `locate` gave this name."""
    return bundle / name if name and name.startswith(_RELATIVE) else name


def exported_from(
    bundle: Path, manifest: Manifest | NativeManifest, against: Source | Checkpoint | None, tokenizer: Source | None
) -> Checkpoint:
    """Return the checkpoint that a bundle was exported from.

    Args:
        bundle: the bundle's folder.
        manifest: its manifest.
        against: the checkpoint or its source, or None for the source that the manifest records.
        tokenizer: the tokenizer of `against`, or None for its own.

    Raises:
        ModelError: if the checkpoint can't be had, or holds other weights than the bundle.
    """
    advice = "name it with `against`"
    if against is not None:
        checkpoint = checkpoint_of(against, tokenizer)
    else:
        model = _recorded_source(manifest.source["model"], bundle)
        tokenizer = _recorded_source(manifest.source["tokenizer"], bundle)
        if model is None:
            raise ModelError(f"{bundle} does not record the checkpoint that it was exported from: {advice}.")
        try:
            checkpoint = checkpoint_of(model, tokenizer, manifest.source["revision"])
        except ModelError as error:
            raise ModelError(f"The checkpoint of {bundle} can't be had, so {advice}. {error}") from error
    if fingerprint(checkpoint) != manifest.model.fingerprint:
        raise ModelError(f"{checkpoint.name} holds other weights than {bundle}. Find the right one, and {advice}.")
    return checkpoint
