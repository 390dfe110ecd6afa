"""Shows an export's progress on standard error."""

import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from huggingface_hub.utils.tqdm import tqdm  # This one obeys HF_HUB_DISABLE_PROGRESS_BARS.

_MIN_BAR_BYTES = 256 << 20  # A smaller export takes seconds, and shows no progress bar.
_STAGE_COUNT = 5


class Progress:
    """One bar, in which each stage has an equal share."""

    def __init__(self, bar: Any) -> None:
        self._bar, self._stage_index = bar, 0

    def begin_stage(self, stage: str) -> None:
        self._bar.n = self._stage_index
        self._bar.set_postfix_str(stage)
        self._stage_index += 1

    def track_stage[T](self, stage: str, items: Collection[T]) -> Iterator[T]:
        """Begin `stage`, and yield `items`, advancing the bar after each."""
        self.begin_stage(stage)
        for item in items:
            yield item
            self._bar.update(1 / len(items))


@contextmanager
def show_export_progress(name: str, byte_count: int) -> Iterator[Progress]:
    with tqdm(
        desc=f"Exporting {name}",
        total=_STAGE_COUNT,
        bar_format="{desc}: {percentage:.0f}% [{elapsed}{postfix}]",
        mininterval=0.1 if sys.stderr.isatty() else 10,
        leave=False,
        disable=byte_count < _MIN_BAR_BYTES,
    ) as bar:
        yield Progress(bar)
