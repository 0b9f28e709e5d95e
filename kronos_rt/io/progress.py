"""A progress bar for long work, on a terminal only."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

_PATIENCE = 1.0  # seconds: shorter work never pays for a bar


@contextmanager
def progress_bar(total: int, label: str, show: bool = True) -> Iterator[Callable[[int], None] | None]:
    """Yield a function that takes increments adding up to `total`, or None where no bar would be seen."""
    if not (show and sys.stderr and sys.stderr.isatty()):
        yield None
        return
    started, done, bar = time.monotonic(), 0, None

    def advance(count: int) -> None:
        nonlocal done, bar
        if bar is None and time.monotonic() - started > _PATIENCE:
            from tqdm import tqdm

            layout = "{desc} {percentage:3.0f}%|{bar}| {remaining} left"
            bar = stack.enter_context(tqdm(desc=label, total=total, initial=done, leave=False, bar_format=layout))
        done += count
        if bar is not None:
            bar.update(count)

    with ExitStack() as stack:
        yield advance
