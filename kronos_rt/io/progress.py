"""A progress bar for long work, on a terminal only."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

_PATIENCE = 1.0  # The bar appears after this many seconds, so short work never has to import tqdm.


@contextmanager
def progress_bar(total: int, label: str, show: bool = True) -> Iterator[Callable[[int], None] | None]:
    """Show a progress bar on standard error while the block runs.

    Args:
        total: the amount of work.
        label: the text before the bar.
        show: False hides the bar.

    Yields:
        A function to call with each amount of work done, or None if the bar is hidden or there is no terminal.
    """
    if not (show and sys.stderr and sys.stderr.isatty()):
        yield None
        return
    started = time.monotonic()
    done = 0
    bar = None

    def advance(count: int) -> None:
        nonlocal done, bar
        if bar is None and time.monotonic() - started >= _PATIENCE:
            from tqdm import tqdm

            layout = "{desc} {percentage:3.0f}%|{bar}| {remaining} left"
            bar = stack.enter_context(tqdm(desc=label, total=total, initial=done, leave=False, bar_format=layout))
        done += count
        if bar is not None:
            bar.update(count)

    with ExitStack() as stack:
        yield advance
