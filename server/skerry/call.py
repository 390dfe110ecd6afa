"""One call's deadline, cancellation and progress, and its usage counters."""

import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field

from skerry.errors import Cancelled, DeadlineExceeded
from skerry.results import Explanation

Progress = Callable[[int, int], object]
Partial = Callable[[Explanation], object]
POLL_S = 0.05


@dataclass
class Call:
    timeout: float | None = None
    cancel: threading.Event | None = None
    progress: Progress | None = None
    partial: Partial | None = None
    request_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    started: float = field(default_factory=time.monotonic)
    callbacks_may_block: bool = True
    on_admission: Callable[[], object] | None = None
    masks: int = 0
    positions: int = 0
    head_rows: int = 0
    runs: int = 0
    cost: int = 0  # As admitted.
    queue_s: float = 0.0
    is_finished: bool = False

    def get_elapsed_s(self) -> float:
        return time.monotonic() - self.started

    def check(self) -> None:
        """Raise if the call is cancelled or past its deadline."""
        if self.cancel is not None and self.cancel.is_set():
            raise Cancelled("the call was cancelled")
        if self.timeout is not None and self.get_elapsed_s() >= self.timeout:
            raise DeadlineExceeded(f"the call did not finish within {self.timeout:.3g} s")

    def wait_until(self, is_done: Callable[[], bool]) -> None:
        """Poll `is_done` until it is true, or until `check` raises."""
        while not is_done():
            self.check()
            time.sleep(POLL_S)
