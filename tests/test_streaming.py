"""`ExplainStream`, and `skerry.aio`."""

import asyncio
import threading

import grpc
import pytest

import skerry
from skerry.v1 import explainer_pb2, explainer_pb2_grpc
from support import SENTENCE, STORED_MODEL, assert_same, fetch_metric, make_words, wait_until

LONG_REQUEST = {"text": make_words(60), "granularity": "word"}  # 75,000 positions.


def test_remote_model_reports_progress(remote, model):
    reports = []
    result = remote.explain(make_words(14), progress=lambda *report: reports.append(report))
    assert_same(result, model.explain(make_words(14)))
    done = [done for done, _ in reports]
    assert len(done) > 2
    assert done == sorted(done)
    assert reports[-1][0] == reports[-1][1] >= result.usage.positions
    with pytest.raises(skerry.InvalidRequest, match="empty"):
        remote.explain(" ", progress=print)


@pytest.mark.parametrize("error", [skerry.Cancelled, KeyError, TimeoutError])
def test_ending_a_stream_early_cancels_the_call(remote, server, error):
    cancel, previous_count = threading.Event(), len(server.events("request"))
    stop = {skerry.Cancelled: cancel.set, KeyError: {}.popitem, TimeoutError: int}[error]
    with pytest.raises(error):
        remote.explain(
            **LONG_REQUEST, progress=lambda *_: stop(), cancel=cancel, timeout=0.5 if error is TimeoutError else None
        )
    (event,) = wait_until(lambda: server.events("request")[previous_count:])
    assert (event["method"], event["positions"] < 20_000) == ("ExplainStream", True)
    assert event["code"] == ("DEADLINE_EXCEEDED" if error is TimeoutError else "CANCELLED")
    wait_until(lambda: fetch_metric(server, "skerry_queued_requests") == 0)


def test_stalled_stream_reader_does_not_block_other_calls(server, remote):
    tiny_window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1)]
    with grpc.insecure_channel(server.address, tiny_window) as channel:
        stream = explainer_pb2_grpc.ExplainerStub(channel).ExplainStream(
            explainer_pb2.ExplainRequest(text=make_words(22))
        )
        assert next(stream).HasField("progress")
        assert remote.explain(make_words(10)).islands
        wait_until(lambda: fetch_metric(server, "skerry_queued_requests") == 0)  # The stream's call has finished too.
        *progress, last = stream
    assert len(progress) < 6  # Of more than 16 chunks.
    assert len(last.result.features) == 22


@pytest.fixture(params=["load", "connect"])
def model_and_counter(request, model, server):
    """An asyncio model, and a function that counts its admitted requests."""
    if request.param == "connect":
        return skerry.aio.connect(server.address), lambda: fetch_metric(server, "skerry_queued_requests")
    return skerry.aio.local.AsyncLocalModel(model), lambda: model.backend.queue.get_backlog()[0]


def test_results_and_errors_match_the_blocking_model_on_any_loop(model_and_counter, model):
    async_model, reports = model_and_counter[0], []

    async def progress(done, total):
        await asyncio.sleep(0.01)
        reports.append((done == total, threading.current_thread()))

    async def run_calls():
        calls = [async_model.explain(SENTENCE), async_model.explain(SENTENCE, progress=progress), async_model.info()]
        return await asyncio.gather(*calls, *(async_model.predict(make_words(n)) for n in range(1, 40)))

    for _ in range(2):
        plain, with_progress, info, *predictions = asyncio.run(run_calls())
    assert_same(plain, model.explain(SENTENCE))
    assert_same(with_progress, plain)
    assert_same(predictions[4], model.predict(make_words(5)))
    assert (info, reports[-1]) == (model.info(), (True, threading.main_thread()))
    for progress in (None, print):
        with pytest.raises(skerry.InvalidRequest, match="context"):
            asyncio.run(async_model.explain(make_words(1024), progress=progress))
    with pytest.raises(TimeoutError):
        asyncio.run(async_model.explain(**LONG_REQUEST, timeout=0.2))


@pytest.mark.parametrize("progress", [None, max])
def test_task_cancellation_stops_the_call_and_short_calls_preempt_long_ones(model_and_counter, progress):
    async_model, count_admitted = model_and_counter
    wait_until(lambda: count_admitted() == 0)  # The ten calls nearly fill the server's queue.

    async def run():
        tasks = [
            asyncio.create_task(async_model.explain(make_words(35), target=" a", progress=progress)) for _ in range(10)
        ]
        await asyncio.to_thread(wait_until, lambda: count_admitted() == 10 or any(task.done() for task in tasks))
        assert [task.exception() for task in tasks if task.done()] == []
        assert (await async_model.predict("Hi")).candidates
        assert not any(task.done() for task in tasks)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        assert all(task.cancelled() for task in tasks)
        await asyncio.to_thread(wait_until, lambda: count_admitted() == 0, 10)  # Their work would take longer.

    asyncio.run(run())


def test_call_that_outlives_its_loop_is_cancelled_without_logging(caplog):
    model, loop_ended = skerry.load(STORED_MODEL), threading.Event()
    explain, started, errors = model.run_explain, threading.Event(), []

    def explain_after_loop_ends(request, call):
        started.set()
        loop_ended.wait()
        try:
            call.progress(1, 2)
            explain(request, call)
        except Exception as error:
            errors.append(type(error))

    async def start_and_cancel():
        task = asyncio.create_task(skerry.aio.local.AsyncLocalModel(model).explain("the cat", progress=max))
        await asyncio.to_thread(started.wait)
        task.cancel()

    model.run_explain = explain_after_loop_ends
    asyncio.run(start_and_cancel())
    loop_ended.set()
    assert (wait_until(lambda: errors), caplog.text) == ([skerry.Cancelled], "")


def test_local_and_remote_models_close_as_context_managers(tiny_directory, server):
    async def run():
        for async_model in (await skerry.aio.load(tiny_directory, threads=1), skerry.aio.connect(server.address)):
            async with async_model:
                assert (await async_model.predict("Hi")).candidates
            with pytest.raises(skerry.Unavailable, match="closed"):
                await async_model.predict("Hi")

    asyncio.run(run())
