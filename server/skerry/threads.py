"""Waits for a call whose work is in another thread, and runs the call's callbacks in the waiting thread or task."""

import asyncio
import inspect
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

from skerry.call import POLL_S, Call

Callback = Callable[..., object]


class _CallbackQueue:
    """Buffers a call's updates until its caller drains them, so that the work never waits for a callback.

    It replaces each of the call's callbacks by one that stores its arguments and calls `notify`.
    """

    def __init__(self, call: Call, notify: Callable[[], object]) -> None:
        self._notify = notify
        self._queues: list[tuple[Callback, deque[tuple[object, ...]]]] = []
        call.partial = self._defer_callback(call.partial, max_length=None)
        call.progress = self._defer_callback(call.progress, max_length=1)
        call.callbacks_may_block = False

    def drain(self) -> Iterator[Callable[[], object]]:
        """Yield, for each buffered update, a function that passes it to the caller's callback."""
        for callback, queue in self._queues:
            for _ in range(len(queue)):
                yield partial(callback, *queue.popleft())

    def _defer_callback(self, callback: Callback | None, max_length: int | None) -> Callback | None:
        """Return the replacement for `callback`. It keeps the latest `max_length` updates, or all if `None`."""
        if callback is None:
            return None
        queue: deque[tuple[object, ...]] = deque(maxlen=max_length)
        self._queues.append((callback, queue))

        def enqueue(*update: object) -> None:
            queue.append(update)
            self._notify()

        return enqueue


def wait_for_call[T](start: Callable[[], Future[T]], call: Call) -> T:
    """Start the work of `call`, and block until its result. If the wait ends early, the future is cancelled."""
    notifications: SimpleQueue[None] = SimpleQueue()
    callbacks = _CallbackQueue(call, lambda: notifications.put(None))
    future = start()
    try:
        future.add_done_callback(lambda _: notifications.put(None))
        is_done = False
        while not is_done:
            with suppress(Empty):
                notifications.get(timeout=POLL_S)  # Nothing wakes this thread when `call.cancel` is set.
            is_done = future.done()  # Read first, so that the last updates are delivered.
            for deliver in callbacks.drain():
                deliver()
            if call.cancel is not None and call.cancel.is_set():
                call.check()
        return future.result()
    finally:
        future.cancel()


async def await_call[T](start: Callable[[], Future[T]], call: Call) -> T:
    """Start the work of `call`, and await its result. A callback may be a coroutine function.

    If the wait ends early, the future is cancelled and `call.cancel` is set.
    """
    loop, changed = asyncio.get_running_loop(), asyncio.Event()

    def notify() -> None:
        with suppress(RuntimeError):  # The work has outlived the loop.
            loop.call_soon_threadsafe(changed.set)

    call.cancel = cancel = threading.Event()
    callbacks = _CallbackQueue(call, notify)
    future = start()
    try:
        future.add_done_callback(lambda _: notify())
        is_done = False
        while not is_done:
            await changed.wait()
            changed.clear()
            is_done = future.done()  # Read first, so that the last updates are delivered.
            for deliver in callbacks.drain():
                if inspect.isawaitable(returned := deliver()):
                    await returned
        return future.result()
    finally:
        cancel.set()
        future.cancel()
