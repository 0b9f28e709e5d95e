"""How results name the model that made them. This is the only place that words the demo model's mark."""

from typing import NamedTuple

_DEMO_MARK = "demonstration model, not for trading"


class ModelLabel(NamedTuple):
    """A model's name, and the mark that all output of the demo model carries.

    For any other model the mark is empty, so callers use these properties without asking which model it is.
    """

    name: str
    is_demo: bool = False

    @property
    def title(self) -> str:
        """The name for a heading or a caption, with the mark in brackets."""
        return f"{self.name} ({_DEMO_MARK})" if self.is_demo else self.name

    @property
    def notes(self) -> list[str]:
        """The mark as lines for a list of notes."""
        return [f"{self.name} is a {_DEMO_MARK}"] if self.is_demo else []

    @property
    def fields(self) -> dict[str, str]:
        """The mark as columns to add to a frame, or keys to add to a JSON object."""
        return {"note": _DEMO_MARK} if self.is_demo else {}
