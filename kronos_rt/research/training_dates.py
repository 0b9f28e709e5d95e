"""Which of a study's dates a model has learnt, as far as its folder records them."""

from typing import NamedTuple

from kronos_rt.data.clock import to_instant
from kronos_rt.io.writers import printable
from kronos_rt.research.market import Market, format_time
from kronos_rt.runtime import Runtime


class TrainingOverlap(NamedTuple):
    """The start of a market's timeline, up to the end of a model's training dates.

    Attributes:
        model: the model's name.
        bars: the number of bars in that part, which is also the position of the first later bar.
        last: the time of the last of them, as text.
    """

    model: str
    bars: int = 0
    last: str = ""

    @classmethod
    def of(cls, runtime: Runtime, market: Market) -> "TrainingOverlap":
        """Return the overlap of `runtime` and `market`. It has no bars if the training dates are not known."""
        name, dates, timeline = printable(runtime.name), runtime.engine.model.training_dates, market.timeline
        if dates is None or (dates.first and timeline[-1] < to_instant(dates.first, market.zone)):
            return cls(name)
        bars = int(timeline.searchsorted(to_instant(dates.last, market.zone), "right"))
        return cls(name, bars, format_time(timeline[bars - 1], market.zone)) if bars else cls(name)

    def is_scored_by(self, positions: range) -> bool:
        """Return whether a bar of the overlap comes after one of the cutoffs at these `positions` in the timeline."""
        return positions.start + 1 < self.bars

    @property
    def warning(self) -> str:
        """The line at the top of a report that is in-sample."""
        return f"IN-SAMPLE: {self.model} was trained on these dates up to {self.last}, so no result here shows skill."

    @property
    def note(self) -> str:
        """The note of a study that began after the overlap of its own accord."""
        return f"the cutoffs begin after {self.last}, since {self.model} was trained on the dates up to then"
