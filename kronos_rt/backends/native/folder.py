"""The folder that `kronos-rt export --format native` writes, and its manifest."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from kronos_rt.backends.bundle.manifest import check_file, model_from_json
from kronos_rt.backends.native import LIBRARY
from kronos_rt.engine.stages import Model
from kronos_rt.errors import ModelError
from kronos_rt.io.versioned import StoredFormat
from kronos_rt.model.checkpoint import Checkpoint
from kronos_rt.model.sources import Source, local_folder
from kronos_rt.model.storage import write_json

KIND = "kronos-rt native library"
FORMAT = StoredFormat(1, ModelError)
MANIFEST = "manifest.json"
MODEL_FILE = "model.bin"
HEADER = "include/kronos_rt.h"
CMAKE_PACKAGE = "lib/cmake/kronos_rt/kronos_rt-config.cmake"
FILES = (MODEL_FILE, HEADER, LIBRARY, CMAKE_PACKAGE)


@dataclass(frozen=True)
class NativeManifest:
    """What `manifest.json` holds. The library itself reads only its version and the first two of these.

    Attributes:
        model_bytes: the size of the model file.
        model_checksum: its fast checksum, in hexadecimal.
        model: the model's description.
        precision: float32, int16 or int8.
        max_paths: the most paths of a forecast.
        max_horizon: its longest horizon.
        cpu: the name of the CPU that the library is for.
        cpu_features: the features of that CPU that it may use.
        source: the model, tokenizer and revision that were exported. A folder is named from this one.
        built_with: the versions of the packages that made it.
        files: the size and the SHA-256 of each file.
    """

    model_bytes: int
    model_checksum: str
    model: Model
    precision: str
    max_paths: int
    max_horizon: int
    cpu: str
    cpu_features: Sequence[str]
    source: Mapping[str, str | None]
    built_with: Mapping[str, str]
    files: Mapping[str, Mapping[str, Any]]


def native_folder(model: Source | Checkpoint) -> Path | None:
    """Return the folder of `model` if it is a native export, and otherwise None."""
    folder = None if isinstance(model, Checkpoint) else local_folder(model)
    return folder if folder and (folder / LIBRARY).exists() else None


def write_manifest(folder: Path, manifest: NativeManifest) -> None:
    """Write the `manifest` of `folder`."""
    write_json(folder / MANIFEST, FORMAT.stamp({"kind": KIND, **asdict(manifest)}))


def read_manifest(folder: Path) -> NativeManifest:
    """Return the manifest of `folder`. Raises ModelError if it is too new, or it or any of its files is damaged."""
    file = folder / MANIFEST
    try:
        content = json.loads(file.read_bytes())
        FORMAT.check(content, file)
        for name in FILES:
            check_file(folder / name, content["files"][name])
        stored = {field.name: content[field.name] for field in fields(NativeManifest)}
        stored["model"] = model_from_json(stored["model"])
        return NativeManifest(**stored)
    except ModelError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ModelError(f"{file} is damaged or unreadable. Copy the folder again, or export it again.") from error
