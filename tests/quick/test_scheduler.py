"""The engine loop and the request queue, with forward passes that only record their order and advance a fake clock."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

import skerry
from skerry.call import Call
from skerry.contract import BatchOutput
from skerry.scheduling.jobs import RequestQueue
from skerry.scheduling.loop import EngineLoop
from skerry.scheduling.resources import ResourceRequest
from support import wait_until

KV_BUDGET = 100
CHUNK = 300


class Engine:
    """A loop and a queue of their own."""

    def __init__(self, **limits):
        self.submitted, self._loop = [], EngineLoop()
        self.queue = RequestQueue(self._submit, KV_BUDGET, **limits)

    def admit(self, positions, kv_bytes=0, call=None):
        return self.queue.admit(call or Call(), ResourceRequest(positions, kv_bytes=kv_bytes))

    @contextmanager
    def hold_device(self):
        """Keep the loop inside a pass. Yield a function that starts a call, and waits until it submits a batch."""
        is_running, release = threading.Event(), threading.Event()

        def block():
            with self.admit(1) as job:
                job.run(lambda: is_running.set() or release.wait())

        def start(work, *arguments):
            count = len(self.submitted)
            future = pool.submit(work, *arguments)
            wait_until(lambda: len(self.submitted) > count)
            return future

        with ThreadPoolExecutor(20) as pool:
            start(block)
            is_running.wait()
            try:
                yield start
            finally:
                release.set()

    def wait_for_other_jobs(self):
        """From inside a pass, wait until every other job has submitted its next batch."""

        def count_waiting():
            return sum(batch.started_at is None for batch in list(self.submitted) if batch)

        wait_until(lambda: count_waiting() == len(self.queue.get_jobs()) - 1)

    def _submit(self, batch):
        self._loop.submit(batch)
        self.submitted.append(batch)


@pytest.fixture
def clock(monkeypatch):
    """Time passes only in forward passes, so no grace period expires, however busy the machine is."""
    fake = SimpleNamespace(now=100.0, monotonic=lambda: fake.now)
    for module in ("loop", "jobs"):
        monkeypatch.setattr(f"skerry.scheduling.{module}.time", fake)
    return fake


def get_pass_order(clock, jobs, progress=None):
    """Queue jobs of (name, passes, KV bytes, seconds a pass), and return the order of their passes."""
    engine, order = Engine(), []

    def run_job(name, pass_count, kv_bytes, seconds):
        def forward():
            engine.wait_for_other_jobs()
            order.append(name)
            clock.now += seconds

        with engine.admit(CHUNK * pass_count, kv_bytes, Call(progress=progress)) as job:
            for _ in range(pass_count):
                job.run(forward, CHUNK)

    with engine.hold_device() as start:
        futures = [start(run_job, *job) for job in jobs]
    for future in futures:
        future.result()
    return "".join(order)


@pytest.mark.parametrize("progress", [None, max])
def test_short_jobs_overtake_a_long_one(clock, progress):
    assert get_pass_order(clock, [("L", 4, 1, 1), ("m", 2, 1, 1), ("s", 1, 1, 1)], progress) == "LsmmLLL"


def test_the_oldest_job_gets_a_fifth_of_the_time_under_a_flood_of_short_ones(clock):
    order = get_pass_order(clock, [("L", 5, 1, 1.0), *[("s", 1, 1, 0.9)] * 16])
    assert order == "L" + "sssssL" * 3 + "sL"


def test_a_job_with_short_passes_runs_many_of_them_between_two_long_ones(clock):
    order = get_pass_order(clock, [("L", 40, 1, 1.0), ("g", 30, 1, 0.15)])
    assert order == "L" + "g" * 27 + "L" + "ggg" + "L" * 38


@pytest.mark.parametrize("progress", [None, max])
def test_kv_caches_stay_within_the_budget(clock, progress):
    assert "Ls" in get_pass_order(clock, [("L", 9, 50, 1), ("s", 6, 50, 1)], progress)
    assert get_pass_order(clock, [("L", 9, 60, 1), ("s", 6, 60, 1)], progress) == "L" * 9 + "s" * 6
    with pytest.raises(skerry.InvalidRequest, match="KV cache"):
        Engine().admit(1, KV_BUDGET + 1)


def test_no_job_takes_the_memory_that_the_oldest_waits_for():
    engine = Engine()
    with engine.admit(1, 90) as oldest, engine.admit(1, 20) as small, engine.admit(1, 0) as stateless:
        with engine.admit(1, 20) as holder:
            holder.run(int)
            assert [job.can_allocate() for job in (oldest, small, stateless)] == [False, False, True]
        assert oldest.can_allocate()


def test_waiting_batches_share_a_pass_and_a_faulty_one_fails_alone():
    engine, passes = Engine(), []

    def forward(texts):
        passes.append(texts)
        if "bad" in texts:
            raise RuntimeError
        return [BatchOutput(text.upper(), 1, 1) for text in texts]

    def run_job(text, positions):
        with engine.admit(positions) as job:
            return job.run_merged(forward, text, positions)

    with engine.hold_device() as start:
        futures = [start(run_job, *each) for each in [("bad", 1), ("a", 100), ("b", 100), ("c", 100), ("d", 100)]]
    assert isinstance(futures[0].exception(), RuntimeError)
    assert [future.result() for future in futures[1:]] == ["A", "B", "C", "D"]
    assert passes == [["bad", "a", "b"], ["bad"], ["a"], ["b"], ["c", "d"]]
    assert engine.queue.get_backlog() == (0, 0)


def test_passes_run_in_one_thread_and_callbacks_in_the_callers():
    engine, callback_threads = Engine(), []

    def run_job(_):
        with engine.admit(2, call=Call(progress=lambda *_: callback_threads.append(threading.get_ident()))) as job:
            return job.run(threading.get_ident, 1), threading.get_ident()

    with ThreadPoolExecutor(8) as pool:
        pass_threads, caller_threads = map(set, zip(*pool.map(run_job, range(40)), strict=True))
    assert len(pass_threads) == 1
    assert set(callback_threads) == caller_threads - pass_threads


def test_a_lowered_bound_counts_from_then_on_and_is_enforced():
    engine, reports = Engine(), []
    with engine.admit(5000, call=Call(progress=lambda *report: reports.append(report))) as job:
        job.run(int, 100)
        job.set_position_bound(700)
        assert engine.queue.get_backlog() == (1, 600)
        job.run(int, 100)
        with pytest.raises(skerry.SkerryError, match=r"701 positions.*700"):
            job.run(int, 501)
    assert reports == [(100, 5000), (200, 700)]


def test_a_queue_that_is_full_of_long_jobs_admits_a_short_one():
    engine = Engine(max_cost=1000)
    with engine.admit(5000):
        with pytest.raises(skerry.Overloaded) as rejection:
            engine.admit(300)
        with engine.admit(10) as short:
            assert short.run(lambda: "x") == "x"
        assert engine.queue.get_backlog() == (1, 5000)
    assert rejection.value.retry_after > 0


def test_a_waiting_call_times_out_and_never_runs():
    engine, passes = Engine(), []
    with engine.hold_device():
        with pytest.raises(TimeoutError), engine.admit(1, call=(late := Call())) as job:  # noqa: PT012
            late.timeout = late.get_elapsed_s() + 0.2
            job.run(lambda: passes.append("late"))
        assert engine.queue.get_backlog() == (1, 1)
    with engine.admit(1) as job:
        job.run(lambda: passes.append("next"))
    assert passes == ["next"]


def test_a_cancelled_call_frees_its_queue_capacity_before_its_pass_ends():
    engine, cancel, release = Engine(max_cost=6000), threading.Event(), threading.Event()
    with pytest.raises(skerry.Cancelled), engine.admit(5000, call=Call(cancel=cancel)) as job:
        job.run(lambda: cancel.set() or release.wait())
    with engine.admit(5000) as job:
        release.set()
        assert job.run(lambda: "next") == "next"


@pytest.mark.parametrize("in_another_thread", [False, True])
def test_a_callback_may_wait_for_a_call_that_needs_its_memory(in_another_thread):
    engine, queued_counts = Engine(), []

    def run_inner():
        with engine.admit(CHUNK, 60, Call(timeout=30)) as job:
            queued_counts.append(job.run(engine.queue.get_backlog)[0])

    with ThreadPoolExecutor(1) as pool:
        outer = Call(progress=lambda *_: pool.submit(run_inner).result() if in_another_thread else run_inner())
        with engine.admit(CHUNK, 60, outer) as job:
            job.run(int, 100)
    assert queued_counts == [2]
