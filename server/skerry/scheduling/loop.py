"""The engine loop: one thread for each device, which runs the forward passes that calls submit.

Only that thread schedules. Callers reach it through `SimpleQueue`s and single dict operations, so a KeyboardInterrupt
can leave no lock held and no state half updated.
"""

import atexit
import os
import threading
import time
from contextlib import suppress
from queue import Empty, SimpleQueue

from skerry.contract import BatchOutput
from skerry.scheduling.jobs import Batch, Job

_GRACE_S = 0.005  # The time that a job has to submit its next batch, before one of lower priority starts.
_MAX_WAIT_RATIO = 4  # The oldest job waits at most this multiple of its last pass, so it gets 20% of the device.
_MAX_MERGED_POSITIONS = 256


class EngineLoop:
    def __init__(self) -> None:
        self._reset()
        atexit.register(self._wait_for_pass)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def submit(self, batch: Batch | None) -> None:
        """Queue `batch`, and start the thread if necessary. `None` only makes the loop schedule again."""
        if not self._thread_lock.locked():
            threading.Thread(target=self._run, name="skerry-engine", daemon=True).start()
        self._inbox.put(batch)

    def _reset(self) -> None:
        self._inbox: SimpleQueue[Batch | None] = SimpleQueue()
        self._pending: dict[Job, Batch | None] = {}  # Each unfinished job's waiting batch, oldest job first.
        self._thread_lock, self._pass_lock = threading.Lock(), threading.Lock()
        self._merge_until = self._last_event = 0.0

    def _wait_for_pass(self) -> None:
        with self._pass_lock:  # A daemon thread that is inside onnxruntime at exit aborts the process.
            pass

    def _run(self) -> None:
        is_only_thread = self._thread_lock.acquire(blocking=False)  # Two callers may each have started one.
        while is_only_thread:
            with self._pass_lock:
                has_run = self._execute(self._schedule())
            self._receive(timeout=0 if has_run else _GRACE_S if any(self._pending.values()) else None)

    def _receive(self, timeout: float | None) -> None:
        """Wait up to `timeout` seconds for a message, and take all that have arrived."""
        with suppress(Empty):
            while True:
                if batch := self._inbox.get(timeout=timeout):
                    self._pending[batch.job], self._last_event = batch, batch.submitted_at
                timeout = 0
        self._pending = {job: batch for job, batch in self._pending.items() if not job.call.is_finished}

    def _schedule(self) -> list[Batch]:
        """Select the next pass: the job with the least remaining cost, unless the oldest has waited too long."""
        now = time.monotonic()
        ready = {job: batch for job, batch in self._pending.items() if batch and job.can_allocate()}
        jobs = [job for job in self._pending if not job.call.is_finished and (job in ready or now < job.grace_until)]
        if not jobs:
            return []
        is_starved = jobs[0] in ready and now - jobs[0].grace_until > _MAX_WAIT_RATIO * jobs[0].last_pass_s
        first = ready.pop(jobs[0] if is_starved else min(jobs, key=lambda job: job.remaining_cost), None)
        if first is None or not first.is_mergeable:
            return [first] if first else []
        peers = [batch for batch in ready.values() if batch.forward == first.forward]
        merged, capacity = [first], _MAX_MERGED_POSITIONS - first.positions
        for batch in peers:
            if batch.positions <= capacity:
                merged.append(batch)
                capacity -= batch.positions
        # The callers of a merged pass tend to return in a burst, which is worth a short wait.
        is_in_burst = now < min(self._merge_until, self._last_event + _GRACE_S)
        return [] if is_in_burst and len(merged) > len(peers) else merged

    def _execute(self, batches: list[Batch]) -> bool:
        """Run `batches` in one pass and reply to their callers. Return whether there were any."""
        if not batches:
            return False
        started_at = time.monotonic()
        for batch in batches:
            batch.started_at, batch.job.is_allocated, self._pending[batch.job] = started_at, True, None
        try:
            outputs: list[BatchOutput[object] | BaseException] = [*batches[0].forward([each.input for each in batches])]
        except BaseException as error:
            if len(batches) > 1:  # Retry separately, so that only the faulty batch fails.
                return all(self._execute([batch]) for batch in batches)
            outputs = [error]
        self._last_event = ended_at = time.monotonic()
        self._merge_until = ended_at + (ended_at - started_at) / 4 if len(batches) > 1 else 0
        batches[0].job.queue.record_pass(sum(batch.positions for batch in batches), ended_at - started_at)
        for batch, output in zip(batches, outputs, strict=True):
            batch.job.last_pass_s, batch.job.grace_until = ended_at - started_at, ended_at + _GRACE_S
            batch.reply.put(output)
        return True


ENGINE_LOOPS = {"cpu": EngineLoop(), "cuda": EngineLoop()}
