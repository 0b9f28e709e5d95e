"""The C library of a native export, through ctypes. `kronos_rt.h` documents each call."""

import ctypes
import weakref
from ctypes import POINTER, byref, c_char_p, c_double, c_int, c_int64, c_size_t, c_void_p
from os import fsencode
from pathlib import Path
from typing import Any

import numpy as np

from kronos_rt.backends.native.folder import LIBRARY, read_manifest
from kronos_rt.data.checks import reject_unknown
from kronos_rt.data.clock import to_wall
from kronos_rt.data.series import COLUMNS, Series
from kronos_rt.errors import BackendError, DataError, ModelError, OptionError

BAR = np.dtype([("time", np.int64), *((name, np.float64) for name in COLUMNS)])
_CPU_STATUS = 5
_ERRORS = {1: OptionError, 2: OptionError, 3: DataError, 4: ModelError}


class UnsuitableCpuError(BackendError):
    """This CPU lacks instructions that a library was built with."""


class NativeOptions(ctypes.Structure):
    """A `kronos_options`."""

    _fields_ = (
        ("symbol", c_char_p),
        ("lookback", c_int),
        ("horizon", c_int),
        ("samples", c_int),
        ("temperature", c_double),
        ("top_p", c_double),
        ("top_k", c_int),
        ("seed", c_int64),
        ("independent", c_int),
    )


class NativeHealth(ctypes.Structure):
    """A `kronos_health`."""

    _fields_ = (("reliable", c_int), ("clipped", c_int), ("bars", c_int), ("stats_age", c_int))


_ARGUMENTS = {
    "kronos_model_open": (c_char_p, c_int, c_void_p),
    "kronos_model_close": (c_void_p,),
    "kronos_forecast_with_health": (c_void_p, POINTER(NativeOptions), c_void_p, c_size_t, c_void_p, c_void_p, c_void_p),
    "kronos_stream_open": (c_void_p, POINTER(NativeOptions), c_void_p, c_size_t, c_void_p),
    "kronos_stream_update": (c_void_p, c_void_p, c_void_p, c_void_p),
    "kronos_stream_amend": (c_void_p, c_void_p, c_void_p, c_void_p),
    "kronos_stream_retract": (c_void_p, c_int64, c_void_p, c_void_p),
    "kronos_stream_refresh": (c_void_p,),
    "kronos_stream_health": (c_void_p, c_void_p),
    "kronos_stream_close": (c_void_p,),
}


def native_bars(series: Series) -> np.ndarray:
    """Return the bars of `series` as an array of `kronos_bar`, on its wall clock."""
    bars = np.empty(len(series.instants), BAR)
    bars["time"] = to_wall(series.instants, series.zone)
    for name, column in zip(COLUMNS, series.columns, strict=True):
        bars[name] = column
    return bars


class NativeModel:
    """A `kronos_model`. A failed call raises our error for its status, with the library's message.

    Args:
        folder: a native export. Its files are checked before its library is loaded.
        threads: as for `kronos_model_open`.
    """

    def __init__(self, folder: Path, threads: int = 0) -> None:
        self.manifest = read_manifest(folder)
        try:
            self.library = library = ctypes.CDLL(str(folder.resolve() / LIBRARY))
        except OSError as error:
            raise BackendError(f"this machine can't load the library of {folder}: {error}") from None
        for name, arguments in _ARGUMENTS.items():
            getattr(library, name).argtypes = arguments
        library.kronos_last_error.restype = c_char_p
        library.kronos_default_options.restype = NativeOptions
        self.handle = c_void_p()
        self.check(library.kronos_model_open(fsencode(folder), threads, byref(self.handle)))
        weakref.finalize(self, library.kronos_model_close, self.handle)

    def check(self, status: int) -> None:
        """Raise the error for a `kronos_status`, unless it is KRONOS_OK."""
        if status:
            error = UnsuitableCpuError if status == _CPU_STATUS else _ERRORS.get(status, BackendError)
            raise error(self.library.kronos_last_error().decode(errors="replace"))

    def options(self, **given: Any) -> NativeOptions:
        """Return the default options with the `given` fields. None leaves a field as it is."""
        options = self.library.kronos_default_options()
        reject_unknown(given, [field[0] for field in NativeOptions._fields_])
        for name, value in given.items():
            if value is not None:
                setattr(options, name, value.encode() if isinstance(value, str) else value)
        return options

    def forecast(self, bars: np.ndarray, future: np.ndarray, **given: Any) -> tuple[np.ndarray, NativeHealth]:
        """Return the paths [samples, horizon, 6] that follow `bars` at the times `future`, and their health."""
        options, health = self.options(horizon=len(future), **given), NativeHealth()
        bars, future = np.ascontiguousarray(bars, BAR), np.ascontiguousarray(future, np.int64)
        paths = np.empty((max(options.samples, 0), len(future), len(COLUMNS)))
        arrays = bars.ctypes.data, len(bars), future.ctypes.data, paths.ctypes.data
        self.check(self.library.kronos_forecast_with_health(self.handle, options, *arrays, byref(health)))
        return paths, health


class NativeStream:
    """A `kronos_stream`. Each call returns the same array of paths, which the next call overwrites.

    Args:
        model: the model.
        history: an array of `kronos_bar`.
        **given: fields of `kronos_options`.
    """

    def __init__(self, model: NativeModel, history: np.ndarray, **given: Any) -> None:
        self._model, self._library, self._handle = model, model.library, c_void_p()
        options, history = model.options(**given), np.ascontiguousarray(history, BAR)
        opening = model.handle, options, history.ctypes.data, len(history), byref(self._handle)
        model.check(self._library.kronos_stream_open(*opening))
        weakref.finalize(self, self._library.kronos_stream_close, self._handle)
        self._bar, self._future = np.empty(1, BAR), np.empty(options.horizon, np.int64)
        self._paths = np.empty((options.samples, options.horizon, len(COLUMNS)))
        # Asking NumPy for an address takes a microsecond, which a benchmark would count.
        self._bar_address, *self._outputs = (array.ctypes.data for array in (self._bar, self._future, self._paths))

    def update(self, bar: Any, future: Any) -> np.ndarray:
        """Add or replace a `bar`, and return the paths at the times `future`."""
        self._bar[0] = bar
        return self._call(self._library.kronos_stream_update, self._bar_address, future)

    def amend(self, bar: Any, future: Any) -> np.ndarray:
        """Put an earlier `bar` right or insert it, and return the paths at the times `future`."""
        self._bar[0] = bar
        return self._call(self._library.kronos_stream_amend, self._bar_address, future)

    def retract(self, time: int, future: Any) -> np.ndarray:
        """Take back the bar at `time`, and return the paths at the times `future`."""
        return self._call(self._library.kronos_stream_retract, int(time), future)

    def _call(self, function: Any, bar_or_time: int, future: Any) -> np.ndarray:
        self._future[:] = future
        self._model.check(function(self._handle, bar_or_time, *self._outputs))
        return self._paths

    def refresh(self) -> None:
        """Do now the work that later updates would share."""
        self._model.check(self._library.kronos_stream_refresh(self._handle))

    @property
    def health(self) -> NativeHealth:
        """How far the last forecast can be trusted."""
        health = NativeHealth()
        self._model.check(self._library.kronos_stream_health(self._handle, byref(health)))
        return health
