"""A stream on disk: a safetensors file of bars, with the settings as JSON in its header.

Version 1 also held each symbol's window and statistics. They now follow from the bars, so they are not read.
"""

import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from kronos_rt.data.series import COLUMNS, Series
from kronos_rt.engine.job import Sampling
from kronos_rt.engine.stages import Model
from kronos_rt.errors import DataError, ModelError, OptionError
from kronos_rt.forecast.calibration import Calibration
from kronos_rt.forecast.settings import Settings
from kronos_rt.io.files import atomic, check_writable, user_path
from kronos_rt.io.versioned import StoredFormat
from kronos_rt.stream.state import StreamRules, SymbolState

_STORED = StoredFormat(2, DataError)
_KEY = "kronos-rt stream"
_FACTORS = ("adj_close", "pre_close")


class Snapshot(NamedTuple):
    """All that a stream's forecasts depend on, apart from the model."""

    rules: StreamRules
    states: Sequence[SymbolState]
    calibration: Calibration | None


def _checksum(header: str, arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(header.encode())
    for name in sorted(arrays):
        digest.update(arrays[name].tobytes())
    return digest.hexdigest()


def _arrays_of(state: SymbolState) -> dict[str, np.ndarray]:
    series = state.series
    arrays = {
        "instants": series.instants,
        "values": np.transpose(series.columns),
        "timetable": state.earlier,
        "adj_close": series.adj_close,
        "pre_close": series.pre_close,
    }
    return {name: np.array(array, order="C") for name, array in arrays.items() if array is not None}


def _describe(series: Series) -> dict[str, Any]:
    factors = [name for name in _FACTORS if getattr(series, name) is not None]
    return {"symbol": series.symbol, "zone": series.zone, "factors": factors}


def write(path: str | os.PathLike[str], model: Model, snapshot: Snapshot) -> None:
    """Write a `snapshot` of a stream of `model` to `path` atomically. Raises as `Stream.save` does."""
    check_target(path)
    rules, states = snapshot.rules, snapshot.states
    arrays = {f"{i}.{name}": array for i, state in enumerate(states) for name, array in _arrays_of(state).items()}
    content = {
        "model": {"name": Path(model.name).name, "fingerprint": model.fingerprint},
        "settings": asdict(rules.settings),
        "rules": {"capacity": rules.geometry.capacity, "clean": rules.clean, "calendar": rules.calendar},
        "tracks": [_describe(state.series) for state in states],
        "calibration": snapshot.calibration and snapshot.calibration.to_json(),
    }
    header = json.dumps(_STORED.stamp(content))
    with atomic(path) as staged:
        staged.write_bytes(save(arrays, {_KEY: header, "sha256": _checksum(header, arrays)}))


def check_target(path: str | os.PathLike[str]) -> None:
    """Raise OptionError unless `path` is new, an empty file or a snapshot, even a damaged one."""
    target = check_writable(path)
    if target.is_file():
        with target.open("rb") as file:
            head = file.read(256)
        if not head or _KEY.encode() in head:
            return
    if target.exists():
        raise OptionError(f"{path} is not a stream's snapshot, and saving there would destroy it: name another file")


def read(path: str | os.PathLike[str], model: Model) -> Snapshot:
    """Return the snapshot at `path`, for `model`. Raises as `Runtime.restore` does."""
    try:
        with safe_open(user_path(path), "numpy") as file:
            metadata = file.metadata() or {}
            header = metadata[_KEY]
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
        content = json.loads(header)
        _STORED.check(content, path)
        if metadata.get("sha256") != _checksum(header, arrays):
            raise DataError(f"{path} is damaged: its checksum is wrong")
        return _parse(content, arrays, model, path)
    except (DataError, ModelError, OptionError):
        raise
    except OSError as error:
        raise DataError(f"can't read the snapshot {path}: {error}") from None
    except (SafetensorError, KeyError, TypeError, ValueError):
        # The checksum does not cover the arrays' names, types and shapes.
        raise DataError(f"{path} is not a stream's snapshot, or is damaged") from None


def _parse(content: Any, arrays: dict[str, np.ndarray], model: Model, path: object) -> Snapshot:
    if content["model"]["fingerprint"] != model.fingerprint:
        raise ModelError(f"{path} was saved with another model ({content['model']['name']}) than {model.name}")
    settings = Settings(**content["settings"] | {"sampling": Sampling(**content["settings"]["sampling"])})
    stored = content["rules"]
    if (needed := stored["capacity"] + settings.horizon) > model.context:
        raise ModelError(f"{path} needs a context of {needed} bars, and the model was loaded with {model.context}")
    # The stored capacity gives the same windows as before, even if the model is now loaded with a longer context.
    rules = StreamRules.of(settings, needed, stored["clean"], stored["calendar"])
    states = [_parse_state(rules, track, arrays, f"{i}.") for i, track in enumerate(content["tracks"])]
    calibration = content["calibration"] and Calibration.from_json(content["calibration"], f"the calibration in {path}")
    return Snapshot(rules, states, calibration)


def _parse_state(rules: StreamRules, track: Any, arrays: dict[str, np.ndarray], prefix: str) -> SymbolState:
    instants, timetable = (arrays[prefix + name].view(np.int64).ravel() for name in ("instants", "timetable"))
    columns = arrays[prefix + "values"].view(np.float64).reshape(len(instants), len(COLUMNS)).T
    adj_close, pre_close = (
        arrays[prefix + name].view(np.float64).reshape(len(instants)) if name in track.get("factors", ()) else None
        for name in _FACTORS
    )
    series = Series(track["symbol"], instants, columns, track["zone"], adj_close, pre_close)
    # Version 1 listed the held bars in the timetable too.
    return SymbolState(rules, series, timetable[timetable < instants[0]])
