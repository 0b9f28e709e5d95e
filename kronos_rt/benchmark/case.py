"""What is timed."""

from typing import NamedTuple

from kronos_rt.data.checks import whole_number
from kronos_rt.data.series import MIN_BARS
from kronos_rt.errors import OptionError


class Case(NamedTuple):
    """The size of one timed call, and the interface through which it is made."""

    lookback: int
    horizon: int
    samples: int
    series: int = 1
    interface: str = "forecast"  # or "compat", or "stream" for one update of each series

    @classmethod
    def parse(cls, text: str, interface: str = "forecast") -> "Case":
        """Return the case that `text` writes as lookback/horizon/samples[/series], for this `interface`.

        Raises:
            OptionError: if the text is not three or four positive whole numbers, or the lookback is too short.
        """
        parts = text.split("/")
        if len(parts) not in (3, 4) or not all(part.isdecimal() and int(part) > 0 for part in parts):
            raise OptionError(f"a case is lookback/horizon/samples[/series], such as 400/24/10, not {text!r}")
        lookback, horizon, samples = map(int, parts[:3])
        series = int(parts[3]) if len(parts) == 4 else 1
        return cls(whole_number("lookback", lookback, MIN_BARS), horizon, samples, series, interface)

    def __str__(self) -> str:
        name = f"{self.lookback}/{self.horizon}/{self.samples}"
        if self.series > 1:
            name += f"/{self.series}"
        return name if self.interface == "forecast" else f"{self.interface} {name}"
