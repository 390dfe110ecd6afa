"""A command's progress bar, on standard error."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from tqdm import tqdm


class ProgressBar:
    """A `progress` callback that draws a bar."""

    def __init__(self, bar: tqdm[NoReturn]) -> None:
        self._bar = bar

    def __call__(self, done: int, total: int) -> None:
        self._bar.total = total
        self._bar.update(done - self._bar.n)

    def print_above(self, line: str) -> None:
        """Replace the bar with `line`. The next update redraws the bar below it."""
        self._bar.clear()  # `tqdm.write` would draw it before its delay, and such a bar is never erased.
        print(line, file=sys.stderr)


@contextmanager
def open_progress_bar(unit: str, show_in_logs: bool = False) -> Iterator[ProgressBar | None]:
    """Yield a bar that appears after one second. Without a terminal, yield None unless `show_in_logs` is set."""
    is_terminal = sys.stderr.isatty()
    if not (is_terminal or show_in_logs):
        yield None
        return
    from tqdm import tqdm

    with tqdm(unit=f" {unit}", delay=1, leave=False, mininterval=0.1 if is_terminal else 10) as bar:
        yield ProgressBar(bar)
