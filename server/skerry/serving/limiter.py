"""The request limiter, which bounds the memory and the threads of calls before their admission.

Connections receive their messages independently, within one byte budget. A message then needs a permit to be parsed.
Large messages have a separate queue and one permit, because parsing may allocate 30 times their size.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial
from io import BytesIO
from itertools import count
from weakref import WeakKeyDictionary

from skerry.errors import Overloaded
from skerry.serving.connections import Connection

MAX_REQUEST_BYTES = 8 << 20
READ_BUFFER_BYTES = 64 << 10  # A frontend's buffer for a message that is not being read yet.
PARSER_THREAD_COUNT = 5

_READS_PER_CONNECTION = 8
_READ_TIMEOUT_S = 60
_POLL_S, _MAX_CONTENDED_POLLS = 0.1, 10
_MAX_INCOMPLETE_BYTES = 128 << 20
_MAX_SMALL_MESSAGE_BYTES = 4096
_MAX_WAITERS = 512
_MAX_WAITER_BYTES = 32 << 20


class _BoundedQueueSemaphore(asyncio.Semaphore):
    """A semaphore that raises `Overloaded` if the count or the total size of its waiters is at the limit."""

    def __init__(self, permit_count: int) -> None:
        super().__init__(permit_count)
        self.waiter_sizes: list[int] = []  # In bytes.

    async def acquire_or_reject(self, size: int = 0) -> None:
        if len(self.waiter_sizes) >= _MAX_WAITERS or sum(self.waiter_sizes) + size > _MAX_WAITER_BYTES:
            raise Overloaded("the server is overloaded: too many requests are waiting to be read")
        self.waiter_sizes.append(size)
        try:
            await self.acquire()
        finally:
            self.waiter_sizes.remove(size)


class _ReadBudget:
    """Bounds the bytes of incomplete messages. Each is identified by the timeout of its read."""

    def __init__(self) -> None:
        self._sizes: dict[asyncio.Timeout, int] = {}
        self._total_bytes = 0

    def add_read(self, read: asyncio.Timeout) -> None:
        self._sizes[read] = 0
        self.add_bytes(read, READ_BUFFER_BYTES)

    def add_bytes(self, read: asyncio.Timeout, byte_count: int) -> None:
        """Add to a message's size. While over the budget, expire the largest messages, oldest first."""
        if read in self._sizes:
            byte_count = min(byte_count, MAX_REQUEST_BYTES - self._sizes[read])
            self._sizes[read] += byte_count
            self._total_bytes += byte_count
        while self._total_bytes > _MAX_INCOMPLETE_BYTES:
            largest = max(self._sizes, key=self._sizes.__getitem__)
            self.remove_read(largest)
            if not largest.expired():
                largest.reschedule(0)

    def remove_read(self, read: asyncio.Timeout) -> None:
        self._total_bytes -= self._sizes.pop(read, 0)


class RequestLimiter:
    def __init__(self) -> None:
        self._small_semaphore = _BoundedQueueSemaphore(PARSER_THREAD_COUNT - 1)
        self._large_semaphore = _BoundedQueueSemaphore(1)
        self._read_slots: WeakKeyDictionary[Connection, _BoundedQueueSemaphore] = WeakKeyDictionary()
        self._read_budget = _ReadBudget()

    async def read_message(self, read: Callable[[], Awaitable[bytes]], connection: Connection) -> bytes:
        """Return the message that `read` receives from `connection`."""
        try:
            async with asyncio.timeout(_READ_TIMEOUT_S) as timeout:
                self._read_budget.add_read(timeout)
                try:
                    return await self._read_in_slot(read, connection, partial(self._read_budget.add_bytes, timeout))
                finally:
                    self._read_budget.remove_read(timeout)
        except TimeoutError:
            raise Overloaded("timed out while receiving the request message") from None

    async def acquire_parse_permit(self, data: bytes) -> tuple[BytesIO, ExitStack]:
        """Wait for a permit to parse `data`, and return the message and the permit.

        Closing the permit, from any thread, frees the message and releases the semaphore.
        """
        semaphore = self._small_semaphore if len(data) <= _MAX_SMALL_MESSAGE_BYTES else self._large_semaphore
        await semaphore.acquire_or_reject(len(data))
        loop, start_time = asyncio.get_running_loop(), time.monotonic()

        def schedule_release() -> None:
            # Parsing holds the GIL. After a large message, wait as long as it took, so that other calls can run.
            delay_s = time.monotonic() - start_time if semaphore is self._large_semaphore else 0
            loop.call_later(delay_s, semaphore.release)

        permit = ExitStack()
        permit.callback(loop.call_soon_threadsafe, schedule_release)
        return permit.enter_context(BytesIO(data)), permit

    async def _read_in_slot(
        self, read: Callable[[], Awaitable[bytes]], connection: Connection, on_data: Callable[[int], None]
    ) -> bytes:
        """Raise TimeoutError after a second if other calls on the same connection wait for a slot.

        grpcio does not report a message's progress, so `on_data` gets all of the connection's bytes: an upper bound.
        """
        slots = self._read_slots.setdefault(connection, _BoundedQueueSemaphore(_READS_PER_CONNECTION))
        await slots.acquire_or_reject()
        connection.data_callbacks.add(on_data)
        read_task = asyncio.ensure_future(read())
        try:
            # Count polls, not elapsed time: a stall of the server itself must not time a client out.
            for poll_count in count(1):
                await asyncio.wait([read_task], timeout=_POLL_S)
                if read_task.done():
                    break
                if slots.waiter_sizes and poll_count >= _MAX_CONTENDED_POLLS:
                    raise TimeoutError
            return read_task.result()
        finally:
            read_task.cancel()
            connection.data_callbacks.remove(on_data)
            slots.release()
