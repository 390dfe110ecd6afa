"""A model's queue of admitted calls, and each call's handle for submitting batches to the engine loop."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from queue import Empty, SimpleQueue
from typing import Any, Self

from skerry.call import POLL_S, Call
from skerry.contract import BatchOutput
from skerry.errors import Overloaded, SkerryError, check_limit
from skerry.scheduling.resources import PASS_COST, ResourceRequest

_CONTENTION_S = 5.0


@dataclass(eq=False)
class Batch[T = Any]:
    """One job's input for a forward pass. Mergeable batches with equal `forward` may run in the same pass."""

    job: Job
    forward: Callable[[list[Any]], Sequence[BatchOutput[T]]]  # Returns one output for each input.
    input: Any
    positions: int
    is_mergeable: bool
    reply: SimpleQueue[BatchOutput[T] | BaseException] = field(default_factory=SimpleQueue)
    submitted_at: float = 0.0
    started_at: float | None = None


@dataclass
class RequestQueue:
    """It needs no lock: each change is one atomic dict operation, and `Call.is_finished` marks a job as gone."""

    submit: Callable[[Batch | None], None]  # To the engine loop.
    kv_budget: int
    max_cost: int | None = None
    max_requests: int | None = None
    contended_until: float = 0.0
    _seconds_per_position: float = 1e-3
    _jobs: dict[Job, None] = field(default_factory=dict)

    def get_jobs(self) -> list[Job]:
        """Return the unfinished jobs, oldest first, and forget the others."""
        for job in list(self._jobs):
            if job.call.is_finished:
                self._jobs.pop(job, None)
        return list(self._jobs)

    def get_backlog(self) -> tuple[int, int]:
        """Return the number of unfinished jobs, and their remaining cost."""
        jobs = self.get_jobs()
        return len(jobs), sum(job.remaining_cost for job in jobs)

    def check_memory(self, resources: ResourceRequest) -> None:
        unit = "bytes of KV cache"
        check_limit("text", "SIZE_LIMIT", resources.kv_bytes, self.kv_budget, unit, "shorten the prompt")

    def admit(self, call: Call, resources: ResourceRequest) -> Job:
        """Return the call's job, for a `with` block, or raise `Overloaded`."""
        call.check()
        self.check_memory(resources)
        job = Job(self, call, resources)
        self._jobs[job] = None  # Before the check, so that of two concurrent calls the later one sees the earlier.
        if earlier := list(takewhile(lambda other: other is not job, self.get_jobs())):
            self._check_capacity(job, earlier)
            self.contended_until = time.monotonic() + _CONTENTION_S
        call.cost = resources.cost
        if call.on_admission is not None:
            call.on_admission()
        return job

    def record_pass(self, positions: int, seconds: float) -> None:
        if positions:
            self._seconds_per_position += 0.05 * (seconds / max(positions, PASS_COST) - self._seconds_per_position)

    def _check_capacity(self, job: Job, earlier: list[Job]) -> None:
        """Short and long jobs have separate limits, so that a flood of one kind leaves capacity for the other."""
        costs = [other.remaining_cost for other in earlier if other.resources.is_short == job.resources.is_short]
        is_full = self.max_requests is not None and len(costs) >= self.max_requests
        excess = 0 if self.max_cost is None else sum(costs) + job.resources.cost - self.max_cost
        if costs and (is_full or excess > 0):
            job.call.is_finished = True
            cost_to_drain = min(max(excess, min(costs)), sum(costs))
            message = f"the server is overloaded: {len(costs)} requests with {sum(costs)} positions are queued"
            raise Overloaded(message, retry_after=max(cost_to_drain * self._seconds_per_position, 0.05))


class Job:
    """An admitted call. It implements `BatchExecutor`, and holds no lock while it waits or calls back."""

    def __init__(self, queue: RequestQueue, call: Call, resources: ResourceRequest) -> None:
        self.queue, self.call, self.resources = queue, call, resources
        self._reserved_bytes = min(resources.kv_bytes + resources.optional_bytes, queue.kv_budget)
        self._is_in_callback = False
        # The engine loop sets these.
        self.is_allocated = False
        self.last_pass_s = self.grace_until = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.call.is_finished = True
        self.queue.submit(None)

    @property
    def remaining_cost(self) -> int:
        positions, length, small_passes, reply_items, *_ = self.resources
        remaining = max(positions - self.call.positions, 0), length, max(small_passes - self.call.runs, 0)
        return ResourceRequest(*remaining, reply_items).cost

    def can_allocate(self) -> bool:
        """Whether the job has its memory, or may take it. No job takes memory that the oldest one waits for."""
        if self.is_allocated or not self._reserved_bytes:
            return True
        jobs = self.queue.get_jobs()
        holders = [job for job in jobs if job.is_allocated and job._reserved_bytes]
        if all(job._is_in_callback and time.monotonic() > job.grace_until for job in holders):
            return True  # Their callbacks may be waiting for this call.
        free_bytes = self.queue.kv_budget - sum(job._reserved_bytes for job in holders)
        return all(job.is_allocated or job._reserved_bytes <= free_bytes for job in (self, *jobs[:1]))

    def set_position_bound(self, positions: int) -> None:
        """Replace the admitted bound, once the call's plan is known."""
        self.resources = self.resources._replace(positions=positions)

    def get_chunk_size(self, max_size: int) -> int:
        """Halve chunks while calls compete. That is a few percent slower, and halves the wait for the device."""
        return max_size // 2 if time.monotonic() < self.queue.contended_until else max_size

    def run[T](self, forward: Callable[[], T], positions: int = 0, head_rows: int = 0) -> T:
        return self._run(Batch(self, lambda _: [BatchOutput(forward(), positions, head_rows)], None, positions, False))

    def run_merged[I, T](self, forward: Callable[[list[I]], Sequence[BatchOutput[T]]], input: I, positions: int) -> T:
        return self._run(Batch(self, forward, input, positions, is_mergeable=True))

    def run_callback(self, callback: Callable[..., object], *arguments: object) -> None:
        self._is_in_callback = self.call.callbacks_may_block
        callback(*arguments)
        self._is_in_callback = False
        self.call.check()

    def _run[T](self, batch: Batch[T]) -> T:
        """Wait for the batch's output, count its work against the bound, and report progress."""
        call, bound = self.call, self.resources.positions
        output = self._wait_for_output(batch)
        call.runs += 1
        call.positions += output.positions
        call.head_rows += output.head_rows
        if call.positions > bound + self.resources.input_length:  # With `delete`, a walk may rerun the prompt once.
            raise SkerryError(f"internal error: the call ran {call.positions} positions, but was admitted with {bound}")
        if output.positions and call.progress is not None:
            self.run_callback(call.progress, min(call.positions, bound - 1), bound)
        return output.value

    def _wait_for_output[T](self, batch: Batch[T]) -> BatchOutput[T]:
        self.call.check()
        output, batch.submitted_at = None, time.monotonic()
        self.queue.submit(batch)
        try:
            while output is None:
                with suppress(Empty):
                    output = batch.reply.get(timeout=POLL_S)
                if output is None:  # An abandoned call leaves the queue at once, even during its pass.
                    self.call.check()
        finally:
            self.call.queue_s += (batch.started_at or time.monotonic()) - batch.submitted_at
        if isinstance(output, BaseException):
            raise output
        return output
