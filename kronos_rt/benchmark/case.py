"""What is timed."""

from typing import NamedTuple

from kronos_rt.errors import OptionError


class Case(NamedTuple):
    lookback: int
    horizon: int
    samples: int
    series: int = 1
    interface: str = "forecast"  # or "compat", or "stream" for one update of each series

    @classmethod
    def parse(cls, text: str, interface: str = "forecast") -> "Case":
        parts = text.split("/")
        if len(parts) not in (3, 4) or not all(part.isdecimal() and int(part) for part in parts):
            raise OptionError(f"a case is lookback/horizon/samples[/series], such as 400/24/10, not {text!r}")
        lookback, horizon, samples, series, *_ = *map(int, parts), 1
        return cls(lookback, horizon, samples, series, interface)

    def __str__(self) -> str:
        name = "/".join(map(str, self[: 4 if self.series > 1 else 3]))
        return name if self.interface == "forecast" else f"{self.interface} {name}"
