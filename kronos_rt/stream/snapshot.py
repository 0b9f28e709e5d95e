"""A stream on disk: a safetensors file of bars and statistics, with the rest as JSON in its header."""

import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from kronos_rt.data.scaling import Statistics
from kronos_rt.data.schedule import infer_schedule
from kronos_rt.engine.job import Sampling
from kronos_rt.engine.stages import Model
from kronos_rt.errors import DataError, ModelError, OptionError
from kronos_rt.forecast.calibration import Calibration
from kronos_rt.forecast.settings import Settings
from kronos_rt.io.files import atomic, check_writable, user_path
from kronos_rt.io.versioned import StoredFormat
from kronos_rt.stream.window import Rules, SymbolWindow

_STORED = StoredFormat(1, DataError)
_KEY = "kronos-rt stream"
_SCALARS = ("symbol", "zone", "begins", "refreshed")
_ARRAYS = ("instants", "values", "timetable")


class Snapshot(NamedTuple):
    settings: Settings
    rules: Rules
    tracks: Sequence[SymbolWindow]
    calibration: Calibration | None


def _checksum(header: str, arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(header.encode())
    for name in sorted(arrays):
        digest.update(arrays[name].tobytes())
    return digest.hexdigest()


def write(path: str | os.PathLike[str], model: Model, snapshot: Snapshot) -> None:
    check_target(path)
    arrays = {
        f"{i}.{name}": np.array(array, order="C")
        for i, track in enumerate(snapshot.tracks)
        for name, array in ({name: getattr(track, name) for name in _ARRAYS} | track.stats._asdict()).items()
    }
    content = {
        "version": _STORED.version,
        "model": {"name": Path(model.name).name, "fingerprint": model.fingerprint},
        "settings": asdict(snapshot.settings),
        "rules": snapshot.rules._asdict(),
        "tracks": [{name: getattr(track, name) for name in _SCALARS} for track in snapshot.tracks],
        "calibration": snapshot.calibration and snapshot.calibration.to_json(),
    }
    header = json.dumps(content)
    with atomic(path) as staged:
        save_file(arrays, staged, {_KEY: header, "sha256": _checksum(header, arrays)})


def check_target(path: str | os.PathLike[str]) -> None:
    """Only a snapshot, even a damaged one, or an empty file may be saved over."""
    target = check_writable(path)
    if target.is_file():
        with target.open("rb") as file:
            head = file.read(256)
        if not head or _KEY.encode() in head:
            return
    if target.exists():
        raise OptionError(f"{path} is not a stream's snapshot, and saving there would destroy it: name another file")


def read(path: str | os.PathLike[str], model: Model) -> Snapshot:
    try:
        with safe_open(user_path(path), "numpy") as file:
            metadata = file.metadata() or {}
            header = metadata[_KEY]
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
        content = json.loads(header)
    except OSError as error:
        raise DataError(f"can't read the snapshot {path}: {error}") from None
    except (SafetensorError, KeyError, TypeError, ValueError):
        raise DataError(f"{path} is not a stream's snapshot, or is damaged") from None
    _STORED.check(content, path)
    if metadata.get("sha256") != _checksum(header, arrays):
        raise DataError(f"{path} is damaged: its checksum is wrong")
    if content["model"]["fingerprint"] != model.fingerprint:
        raise ModelError(f"{path} was saved with another model ({content['model']['name']}) than {model.name}")

    settings = Settings(**content["settings"] | {"sampling": Sampling(**content["settings"]["sampling"])})
    rules, tracks = Rules(**content["rules"]), []
    if (needed := rules.capacity + settings.horizon) > model.context:
        raise ModelError(f"{path} needs a context of {needed} bars, and the model was loaded with {model.context}")
    for i, scalars in enumerate(content["tracks"]):
        held = {name: arrays[f"{i}.{name}"] for name in _ARRAYS}
        stats = Statistics(*(arrays[f"{i}.{name}"] for name in Statistics._fields))
        schedule = infer_schedule(held["timetable"], scalars["zone"], rules.calendar)
        tracks.append(SymbolWindow(rules, stats=stats, schedule=schedule, **scalars, **held))
    calibration = content["calibration"] and Calibration.from_json(content["calibration"], f"the calibration in {path}")
    return Snapshot(settings, rules, tracks, calibration)
