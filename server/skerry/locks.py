"""A lock that is always released after a KeyboardInterrupt."""

import _thread
from contextlib import suppress


class Lock(_thread.RLock):  # type: ignore[misc]
    """A reentrant lock, for `with`.

    Python 3.14 may raise a signal's exception between a built-in lock's `__enter__` and the block, and then never calls
    `__exit__`. It raises none as a Python function returns, so here that window falls inside the `try`.

    It also skips `__exit__` if the signal arrives at the backward jump of a loop with an `if`. So a `with` block on
    this lock must contain no loop or comprehension: call a function instead.
    """

    def __enter__(self) -> bool:  # type: ignore[override]
        try:
            return self.acquire()
        except BaseException:
            with suppress(RuntimeError):  # The interrupt came during the wait, so the lock was not acquired.
                self.release()
            raise
