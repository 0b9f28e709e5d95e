"""A forecast's table for people, as a terminal and a notebook show it."""

from collections.abc import Sequence
from html import escape

import pandas as pd

from kronos_rt.io.writers import format_table

_SHORT_NAMES = {"expected_return": "return", "standard_error": "std_error"}
_PERCENT_COLUMNS = (
    *("prob_up", "return", "std_error", "volatility", "value_at_risk", "expected_shortfall"),
    *("prob_stop", "prob_target", "prob_stop_first", "prob_target_first"),
)
_MOST_HTML_ROWS = 60


def _with_short_names(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.rename(columns=lambda name: _SHORT_NAMES.get(name, name.removeprefix("close_")))


def _cells(frame: pd.DataFrame) -> pd.DataFrame:
    """Each cell of `frame` as the text that `format_table` shows for it."""

    def texts(name: str) -> list[str]:
        return [line.strip() for line in format_table(frame[[name]], _PERCENT_COLUMNS).split("\n")[1:]]

    return pd.DataFrame({name: texts(name) for name in frame.columns})


def as_text(frame: pd.DataFrame) -> str:
    """Return one of a forecast's frames as aligned text, with short column names and percentages."""
    return format_table(_with_short_names(frame), _PERCENT_COLUMNS)


def as_column(row: pd.DataFrame) -> str:
    """Return a frame of one row as text, with a line for each of its columns."""
    return _cells(row).iloc[0].to_string()


def as_html(heading: Sequence[str], frame: pd.DataFrame, notes: Sequence[str]) -> str:
    """Return the lines of a `heading`, the first rows of `frame` and the `notes` as HTML. All text is escaped."""
    cells = _cells(_with_short_names(frame.head(_MOST_HTML_ROWS)))
    parts = [f"<p>{'<br>'.join(map(escape, heading))}</p>", cells.to_html(index=False, border=0)]
    if len(frame) > len(cells):
        parts.append(f"<p>... and {len(frame) - len(cells):,} more rows</p>")
    if notes:
        parts.append(f"<ul>{''.join(f'<li>{escape(note)}</li>' for note in notes)}</ul>")
    # These classes keep a notebook from reading the text between two dollar signs as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
