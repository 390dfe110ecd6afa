"""The request limiter's permits and queues. `test_admission.py` tests the bounds on a real server's memory."""

import asyncio
import time

import pytest

import skerry
from skerry.serving.connections import Connection
from skerry.serving.limiter import PARSER_THREAD_COUNT, RequestLimiter


async def request_permit(limiter, size):
    """Return the task that acquires a permit for a message of `size` bytes, once it is done or blocked."""
    task = asyncio.create_task(limiter.acquire_parse_permit(bytes(size)))
    await run_pending_tasks()
    return task


async def run_pending_tasks():
    for _ in range(20):
        await asyncio.sleep(0)


def test_large_messages_are_serialised_and_do_not_block_small_ones():
    async def run():
        limiter = RequestLimiter()
        large = [await request_permit(limiter, 5000) for _ in range(3)]
        small = [await request_permit(limiter, 10) for _ in range(PARSER_THREAD_COUNT)]
        assert [task.done() for task in large] == [True, False, False]
        assert [task.done() for task in small] == [True] * (PARSER_THREAD_COUNT - 1) + [False]

        message, permit = large[0].result()
        assert message.read() == bytes(5000)
        for _ in range(2):  # Once at admission, and once at completion.
            await asyncio.to_thread(permit.close)
        await large[1]
        await run_pending_tasks()
        assert (message.closed, large[2].done(), small[-1].done()) == (True, False, False)

    asyncio.run(run())


@pytest.mark.parametrize(("size", "capacity"), [(8 << 20, 4), (5000, 512)])
def test_queue_is_bounded_in_bytes_and_calls_and_cancellation_frees_capacity(size, capacity):
    async def run():
        limiter = RequestLimiter()
        _, *waiting, rejected = [await request_permit(limiter, size) for _ in range(capacity + 2)]
        assert not any(task.done() for task in waiting)
        assert isinstance(rejected.exception(), skerry.Overloaded)
        waiting[0].cancel()
        assert not (await request_permit(limiter, size)).done()

    asyncio.run(run())


def test_event_loop_stall_does_not_reject_received_messages():
    async def read():
        await run_pending_tasks()  # grpcio needs several iterations of the event loop to deliver a message.
        return b"message"

    async def run():
        limiter, connection = RequestLimiter(), Connection()
        reads = [asyncio.create_task(limiter.read_message(read, connection)) for _ in range(10)]
        await asyncio.sleep(0)
        time.sleep(1.1)
        return await asyncio.gather(*reads)

    assert asyncio.run(run()) == [b"message"] * 10
