"""A fast inference runtime for Kronos, the foundation model for financial candlesticks.

rt = kronos_rt.load("kronos-small")
fc = rt.forecast(kronos_rt.read_bars("btc.csv"), horizon=24)
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kronos_rt.errors import BackendError, DataError, KronosError, ModelError, OptionError

if TYPE_CHECKING:
    from kronos_rt.forecast.result import Forecast
    from kronos_rt.io.readers.reading import read_bars
    from kronos_rt.io.samples import sample_bars
    from kronos_rt.runtime import Runtime, load

__all__ = [
    "BackendError",
    "DataError",
    "Forecast",
    "KronosError",
    "ModelError",
    "OptionError",
    "Runtime",
    "load",
    "read_bars",
    "sample_bars",
]

# Each is imported on first use, so that `kronos-rt --help` waits for neither NumPy nor pandas.
_MODULES = {
    "Forecast": "forecast.result",
    "Runtime": "runtime",
    "load": "runtime",
    "read_bars": "io.readers.reading",
    "sample_bars": "io.samples",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("kronos-rt")
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
