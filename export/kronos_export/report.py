"""The result of checking a model or an export."""

from dataclasses import dataclass, field
from typing import NamedTuple

from kronos_rt.engine.compare import Comparison, Figures

_COLUMN_GAP = 2


class SingleCallResult(NamedTuple):
    """How `forecast.onnx` compares with the stage graphs.

    Attributes:
        error: the largest forecast error, in standard deviations of the history.
        limit: the most that it may be.
    """

    error: float
    limit: float


@dataclass
class Report:
    """What was compared with the PyTorch modules, and how it came out. `str` gives it as a table.

    Attributes:
        subject: the model, precision and backend.
        comparisons: the figures for each window, by its description.
        single_call: for a bundle, the result for `forecast.onnx`.
        notes: what could not be checked.
    """

    subject: str
    comparisons: dict[str, Comparison] = field(default_factory=dict)
    single_call: SingleCallResult | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def failures(self) -> list[str]:
        """A phrase for each figure that is outside its limit. NaN is outside."""
        found = [f"{case}: {failure}" for case, result in self.comparisons.items() for failure in result.failures]
        if self.single_call:
            error, limit = self.single_call
            if not error <= limit:
                found.append(f"forecast.onnx: forecast error is {error:.3g} (limit {limit:g})")
        return found

    @property
    def passed(self) -> bool:
        """Whether every figure is within its limit."""
        return not self.failures

    def __str__(self) -> str:
        rows = [["", "token agreement", "coarse KL", "fine KL", "logit error", "forecast error"]]
        rows += [_row(case, result.figures) for case, result in self.comparisons.items()]
        if self.single_call:
            rows.append(["forecast.onnx", "", "", "", "", f"{self.single_call.error:.1e}"])
        rows.append(_row("limit", next(iter(self.comparisons.values())).limits))
        verdict = [f"FAILED {failure}" for failure in self.failures] or ["passed"]
        return "\n".join([f"{self.subject}, against the PyTorch modules", *_aligned(rows), *verdict, *self.notes])


def _row(title: str, figures: Figures) -> list[str]:
    agreement, *errors = figures
    return [title, f"{agreement:.2%}", *(f"{error:.1e}" for error in errors)]


def _aligned(rows: list[list[str]]) -> list[str]:
    """Return the lines of a table, with the first column aligned left and the others right."""
    title_width, *widths = (max(map(len, column)) + _COLUMN_GAP for column in zip(*rows, strict=True))
    return [title.ljust(title_width) + "".join(map(str.rjust, cells, widths)) for title, *cells in rows]


@dataclass
class NativeReport:
    """How a native export's library compares with the Python runtime. `str` gives it as a table.

    Attributes:
        subject: the model, precision and CPU.
        differing: for each case, the number of paths that differ in any bit, and the number that were compared.
        notes: what could not be checked.
    """

    subject: str
    differing: dict[str, tuple[int, int]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def failures(self) -> list[str]:
        """A phrase for each case in which a path differs, or one that says that nothing was compared."""
        if not self.differing:
            return ["nothing was compared"]
        return [f"{case}: {count} of {total} paths differ" for case, (count, total) in self.differing.items() if count]

    @property
    def passed(self) -> bool:
        """Whether paths were compared, and all were the same to the bit."""
        return not self.failures

    def __str__(self) -> str:
        lines = [f"{self.subject}, against the Python runtime"]
        if self.differing:
            rows = [[case, str(total), str(total - count)] for case, (count, total) in self.differing.items()]
            lines += _aligned([["", "paths", "same to the bit"], *rows])
            lines += [f"FAILED {failure}" for failure in self.failures] or ["passed"]
        return "\n".join([*lines, *self.notes])
