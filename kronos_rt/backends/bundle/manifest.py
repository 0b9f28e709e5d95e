"""`bundle.json`: what a bundle holds, how much it can be asked, and what built it."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kronos_rt.backends.bundle.layout import (
    BUNDLE_MANIFEST,
    GRAPH_FILES,
    OPSET,
    WEIGHTS,
    Signature,
    Stage,
    TensorSpec,
    signature,
)
from kronos_rt.engine.stages import Model
from kronos_rt.engine.token_order import TokenOrder
from kronos_rt.errors import ModelError
from kronos_rt.io.versioned import StoredFormat
from kronos_rt.model.config import PredictorConfig, TokenizerConfig
from kronos_rt.model.manifest import TrainingDates
from kronos_rt.model.storage import write_json

KIND = "kronos-rt bundle"
FORMAT = StoredFormat(version=2, error=ModelError)
FILES = (WEIGHTS, *GRAPH_FILES.values())
_REPLACE = "Copy the folder again, or export it again."


class Limits(NamedTuple):
    """The most that a bundle can be asked for.

    Attributes:
        batch: series in one call of a stage graph. More take several calls.
        paths: paths for each series.
        horizon: bars ahead.
        lookback: bars of history. Whatever it says, a history is cut to the context.
    """

    batch: int
    paths: int
    horizon: int
    lookback: int


@dataclass(frozen=True)
class Manifest:
    """The content of `bundle.json`.

    Attributes:
        model: the exported model, apart from its weights.
        format: "onnx" or "tensorrt".
        precision: "float32" or "float16".
        limits: the most that the bundle can be asked for.
        source: the "model", "tokenizer" and "revision" that were exported. A folder is named relative to the bundle.
        built_with: the versions of the libraries that made it, by name.
        token_order: the order in which the graphs sample each vocabulary. In version 1 it is that of the ids.
        files: what `describe` gave for each file, by name.
    """

    model: Model
    format: str
    precision: str
    limits: Limits
    source: Mapping[str, str | None]
    built_with: Mapping[str, str]
    token_order: TokenOrder
    files: Mapping[str, Mapping[str, Any]]

    def signature(self, graph: str) -> Signature:
        """Return the inputs and outputs of `graph`, which is a key of GRAPH_FILES."""
        return signature(self.model, self.precision, graph)

    def capacity(self, stage: Stage) -> int:
        """Return the most positions that the caches which `stage` writes can be asked to hold."""
        return self.limits.horizon if stage.is_suffix else self.model.context

    def content(self) -> dict[str, Any]:
        """Return the JSON object to store, without its checksum."""
        graphs = {}
        for graph, file in GRAPH_FILES.items():
            inputs, outputs = self.signature(graph)
            graphs[file] = {"inputs": _spelled_out(inputs), "outputs": _spelled_out(outputs)}
        head = FORMAT.stamp({"kind": KIND, "opset": OPSET})
        order = {subtoken: ids.tolist() for subtoken, ids in self.token_order._asdict().items()}
        return head | asdict(self) | {"limits": self.limits._asdict(), "token_order": order, "graphs": graphs}


def _spelled_out(specs: Mapping[str, TensorSpec]) -> dict[str, str]:
    return {name: f"{dtype}[{', '.join(map(str, shape))}]" for name, (dtype, shape) in specs.items()}


def checksum(content: Mapping[str, Any]) -> str:
    """Return the SHA-256 of the JSON object `content`, which does not depend on the order of its keys."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def describe(file: Path) -> dict[str, Any]:
    """Return the size and the SHA-256 of `file`, or raise an OSError if it can't be read."""
    with file.open("rb") as opened:
        return {"bytes": file.stat().st_size, "sha256": hashlib.file_digest(opened, "sha256").hexdigest()}


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Write `manifest`, with its checksum, as the `bundle.json` of `folder`."""
    content = manifest.content()
    write_json(folder / BUNDLE_MANIFEST, content | {"checksum": checksum(content)})


def read_manifest(folder: Path) -> Manifest:
    """Return the manifest of the bundle in `folder`, after checking it and every file that it lists.

    Raises:
        ModelError: if a file is missing or damaged, or a later release wrote the bundle.
    """
    file = folder / BUNDLE_MANIFEST
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise ModelError(f"{file} is truncated, damaged or unreadable ({error}). {_REPLACE}") from error
    if not isinstance(content, dict) or content.get("kind") != KIND:
        raise ModelError(f"{file} is not the manifest of a bundle that `kronos-rt export` made.")
    version = FORMAT.check(content, file)
    stored_checksum = content.pop("checksum", None)
    if stored_checksum != checksum(content):
        raise ModelError(f"{file} was edited or damaged: its checksum does not match. {_REPLACE}")
    for name in FILES:
        check_file(folder / name, content["files"][name])
    model = model_from_json(content["model"])
    if version == 1:
        order = TokenOrder.identity(model.predictor)
    else:
        order = TokenOrder(**{subtoken: np.array(ids, np.int32) for subtoken, ids in content["token_order"].items()})
    unchanged = {key: content[key] for key in ("format", "precision", "source", "built_with", "files")}
    return Manifest(model=model, limits=Limits(**content["limits"]), token_order=order, **unchanged)


def model_from_json(stored: Mapping[str, Any]) -> Model:
    """Return the Model whose fields a manifest has `stored`."""
    dates = stored.get("training_dates")
    parsed = {
        "predictor": PredictorConfig(**stored["predictor"]),
        "tokenizer": TokenizerConfig(**stored["tokenizer"]),
        "training_dates": TrainingDates(**dates) if dates else None,
    }
    return Model(**{**stored, **parsed})


def check_file(file: Path, expected: Mapping[str, Any]) -> None:
    """Raise ModelError unless `file` has the size and the checksum that `describe` gave as `expected`."""
    try:
        found = describe(file)
    except OSError as error:
        raise ModelError(f"{file} is missing or unreadable ({error.strerror}). {_REPLACE}") from error
    if found["bytes"] < expected["bytes"]:
        raise ModelError(f"{file} is truncated: it has {found['bytes']:,} of {expected['bytes']:,} bytes. {_REPLACE}")
    if found != expected:
        raise ModelError(f"{file} is damaged: its checksum does not match. {_REPLACE}")
