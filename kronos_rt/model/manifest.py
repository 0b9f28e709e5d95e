"""`kronos_rt.json`: what a checkpoint folder records beside its weights."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

from kronos_rt.data.clock import format_instant, to_instant
from kronos_rt.errors import ModelError
from kronos_rt.io.versioned import StoredFormat
from kronos_rt.model import storage
from kronos_rt.model.storage import MANIFEST

FORMAT = StoredFormat(version=2, error=ModelError)
TRAINING_RECORD = "training.json"
MAX_CONTEXT = 65_536
_SECOND = 10**9


@dataclass(frozen=True)
class TrainingDates:
    """The period of the bars that a model was trained and validated on, as ISO 8601 text.

    Attributes:
        first: no such bar is earlier. It is None if the start is not known.
        last: no such bar is later.
    """

    first: str | None
    last: str


def joined_dates(periods: Iterable[TrainingDates | None]) -> TrainingDates | None:
    """Return the shortest period that holds all the known `periods`, or None if none is known."""
    known = [period for period in periods if period]
    if not known:
        return None
    firsts = [period.first for period in known if period.first]
    first = min(firsts, key=_instant) if len(firsts) == len(known) else None
    return TrainingDates(first, max((period.last for period in known), key=_instant))


def _instant(text: str) -> int:
    return to_instant(text, "UTC")


@dataclass(frozen=True)
class CheckpointManifest:
    """The content of `kronos_rt.json`. `Checkpoint` documents the attributes."""

    context: int
    is_demo: bool
    training_dates: TrainingDates | None


def is_context(value: Any) -> bool:
    """Return whether `value` is a valid context length."""
    return isinstance(value, Integral) and not isinstance(value, bool) and 1 <= int(value) <= MAX_CONTEXT


def write_manifest(folder: Path, manifest: CheckpointManifest) -> None:
    """Atomically write `manifest`, with its checksum, into `folder`."""
    dates = asdict(manifest.training_dates) if manifest.training_dates else None
    content = FORMAT.stamp({"context": manifest.context, "demo": manifest.is_demo, "training_dates": dates})
    storage.write_json(folder / MANIFEST, content | {"crc32": storage.json_checksum(content)})


def read_manifest(folder: Path) -> CheckpointManifest | None:
    """Return a folder's manifest, or None for a folder that has none, such as one that the reference saved.

    Raises:
        ModelError: if the manifest is damaged, or a later release wrote it.
    """
    file = folder / MANIFEST
    if not file.exists():
        return None
    content = storage.read_json(file)
    version = FORMAT.check(content, file)
    if not is_context(content.get("context")):
        raise ModelError(f"{file} has no valid context. Copy the checkpoint again.")
    if version == 1:
        dates = _dates_of_run(folder)
    else:
        stored_checksum = content.pop("crc32", None)
        if stored_checksum != storage.json_checksum(content):
            raise ModelError(f"{file} was edited or damaged: its checksum does not match. Copy the checkpoint again.")
        dates = TrainingDates(**content["training_dates"]) if content["training_dates"] else None
    return CheckpointManifest(content["context"], content.get("demo") is True, dates)


def recorded_dates(folder: Path) -> TrainingDates | None:
    """Return the training dates of a checkpoint, or of a run that trained only a tokenizer, or None if it has none.

    Raises:
        ModelError: if the manifest is damaged, or a later release wrote it.
    """
    manifest = read_manifest(folder)
    return manifest.training_dates if manifest else _dates_of_run(folder)


def _dates_of_run(folder: Path) -> TrainingDates | None:
    """Return the dates in a folder's `training.json`. A model does not need that file, so a bad one gives None."""
    try:
        record = json.loads((folder / TRAINING_RECORD).read_bytes())
        if "training_dates" in record:
            return TrainingDates(**record["training_dates"])
        # An older record has no first date. Without `until` it has no last one either, and the best that is known is
        # where training ended and validation began.
        until = record["recipe"]["until"]
        last = format_instant(to_instant(until, None) - _SECOND, None) if until else record["bars"]["cutoff"]
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return TrainingDates(None, last)
