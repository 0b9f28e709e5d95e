"""`bundle.json`: what a bundle holds, how much it can be asked, and what built it."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from kronos_rt.backends.bundle.layout import BUNDLE_MANIFEST, GRAPH_FILES, OPSET, WEIGHTS, Signature, Stage, signature
from kronos_rt.engine.stages import Model
from kronos_rt.errors import ModelError
from kronos_rt.model.config import PredictorConfig, TokenizerConfig
from kronos_rt.model.storage import write_json

KIND = "kronos-rt bundle"
FORMAT_VERSION = 1
FILES = (WEIGHTS, *GRAPH_FILES.values())
_REPLACE = "Copy the bundle again, or export it again."
_SPARE_HISTORY = 128  # a session's room is rounded up, and a stream leaves positions free


class Limits(NamedTuple):
    batch: int  # series in one call of a stage; more take several calls
    paths: int
    horizon: int
    lookback: int


@dataclass(frozen=True)
class Manifest:
    model: Model
    format: str
    precision: str
    limits: Limits
    source: Mapping[str, str | None]  # model, tokenizer and revision; a folder is named from the bundle's
    built_with: Mapping[str, str]
    files: Mapping[str, Mapping[str, Any]]  # as `describe` gives them

    def signature(self, graph: str) -> Signature:
        return signature(self.model, self.precision, graph)

    def capacity(self, stage: Stage) -> int:
        """The most positions that the stage's own caches can be asked to hold."""
        if stage.of_paths:
            return self.limits.horizon
        return self.limits.lookback + _SPARE_HISTORY if stage.stack == "encoder" else self.model.context

    def content(self) -> dict[str, Any]:
        graphs = {
            file: {
                side: {name: f"{dtype}[{', '.join(map(str, shape))}]" for name, (dtype, shape) in tensors.items()}
                for side, tensors in self.signature(graph)._asdict().items()
            }
            for graph, file in GRAPH_FILES.items()
        }
        head = {"kind": KIND, "version": FORMAT_VERSION, "opset": OPSET}
        return head | asdict(self) | {"limits": self.limits._asdict(), "graphs": graphs}


def checksum(content: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def describe(file: Path) -> dict[str, Any]:
    with file.open("rb") as opened:
        return {"bytes": file.stat().st_size, "sha256": hashlib.file_digest(opened, "sha256").hexdigest()}


def write_manifest(folder: Path, manifest: Manifest) -> None:
    content = manifest.content()
    write_json(folder / BUNDLE_MANIFEST, content | {"checksum": checksum(content)})


def read_manifest(folder: Path) -> Manifest:
    """The manifest, once it and every file that it lists are found whole."""
    file = folder / BUNDLE_MANIFEST
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise ModelError(f"{file} is truncated, damaged or unreadable ({error}). {_REPLACE}") from error
    if not isinstance(content, dict) or content.get("kind") != KIND:
        raise ModelError(f"{file} is not the manifest of a bundle that `kronos-rt export` made.")
    if isinstance(version := content.get("version"), int) and version > FORMAT_VERSION:
        raise ModelError(
            f"{file} has format version {version}; this release reads {FORMAT_VERSION}. Upgrade kronos-rt."
        )
    if content.pop("checksum", None) != checksum(content):
        raise ModelError(f"{file} was edited or damaged: its checksum does not match. {_REPLACE}")
    for name in FILES:
        _check_file(folder / name, content["files"][name])
    model = content["model"]
    model |= {"predictor": PredictorConfig(**model["predictor"]), "tokenizer": TokenizerConfig(**model["tokenizer"])}
    plain = {key: content[key] for key in ("format", "precision", "source", "built_with", "files")}
    return Manifest(model=Model(**model), limits=Limits(**content["limits"]), **plain)


def _check_file(file: Path, expected: Mapping[str, Any]) -> None:
    try:
        found = describe(file)
    except OSError as error:
        raise ModelError(f"{file} is missing or unreadable ({error.strerror}). {_REPLACE}") from error
    if found["bytes"] < expected["bytes"]:
        raise ModelError(f"{file} is truncated: it has {found['bytes']:,} of {expected['bytes']:,} bytes. {_REPLACE}")
    if found != expected:
        raise ModelError(f"{file} is damaged: its checksum does not match. {_REPLACE}")
