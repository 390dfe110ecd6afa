"""`connect` and `aio.connect` in the same scenarios, against a fake server whose behaviour the prompt selects."""

import asyncio
import math
import select
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, suppress

import grpc
import pytest

import skerry
from skerry.errors import DeadlineExceeded
from skerry.rpc.client import KEEPALIVE_OPTIONS
from skerry.rpc.status import to_status
from skerry.v1 import explainer_pb2, explainer_pb2_grpc

TIMEOUT_S = 30  # For events that should be immediate.
ERRORS = {
    "invalid": skerry.InvalidRequest("too long", "text", "CONTEXT_LIMIT", 9, 8),
    "overloaded": skerry.Overloaded("busy", 2.5),
    "unauthenticated": skerry.Unauthenticated("no key"),
    "deadline": DeadlineExceeded("deadline exceeded"),
    "internal": skerry.SkerryError("internal error"),
}


class FakeServer(explainer_pb2_grpc.ExplainerServicer):
    """Echoes the prompt. The prompt "block" waits for `release`, and a key of `ERRORS` returns that error."""

    precision = "float32"

    def __init__(self):
        self.blocked, self.release, self.ended = threading.Event(), threading.Event(), threading.Event()
        self.server = grpc.server(ThreadPoolExecutor(4), options=[("grpc.http2.max_ping_strikes", 0)])
        explainer_pb2_grpc.add_ExplainerServicer_to_server(self, self.server)
        self.port = self.server.add_insecure_port("127.0.0.1:0")
        self.server.start()

    def Explain(self, request, context):
        if request.text in ERRORS:
            context.abort_with_status(to_status(ERRORS[request.text]))
        if request.text == "block":
            context.add_callback(self.ended.set)
            self.blocked.set()
            self.release.wait(TIMEOUT_S)
        enums = {"granularity": "GRANULARITY_WORD", "score": "SCORE_LOG_PROB", "offset_unit": "OFFSET_UNIT_UTF8"}
        usage = {"precision": self.precision}
        return explainer_pb2.ExplainResponse(text=request.text, usage=usage, **enums)

    def ExplainStream(self, request, context):
        for done in range(1, 31):
            yield explainer_pb2.ExplainUpdate(progress={"done": done, "total": 30})
        yield explainer_pb2.ExplainUpdate(result=self.Explain(request, context))

    def close(self):
        self.release.set()
        self.server.stop(0).wait()


class Relay:
    """Forwards one loopback connection to `port`. Once `drop_data` is set, it drops all data and stays open."""

    def __init__(self, port):
        self.drop_data, self._listener = threading.Event(), socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._forward_data, args=(port,), daemon=True).start()

    def _forward_data(self, port):
        with (
            self._listener,
            self._listener.accept()[0] as downstream,
            socket.create_connection(("127.0.0.1", port)) as upstream,
        ):
            peers = {downstream: upstream, upstream: downstream}
            with suppress(ConnectionError):
                while data := (source := select.select(peers, [], [])[0][0]).recv(1 << 16):
                    if not self.drop_data.is_set():
                        peers[source].sendall(data)


class BlockingAdapter:
    """A blocking wrapper of the asyncio client. Each call runs in a new event loop."""

    def __init__(self, address):
        self._model = skerry.aio.connect(address)

    def __getattr__(self, name):
        return lambda *arguments, **options: asyncio.run(getattr(self._model, name)(*arguments, **options))


@pytest.fixture
def fake_server():
    with closing(FakeServer()) as server:
        yield server


@pytest.fixture(params=[skerry.connect, BlockingAdapter], ids=["blocking", "asyncio"])
def connect(request):
    clients = []

    def create_client(port):
        clients.append(request.param(f"127.0.0.1:{port}"))
        return clients[-1]

    yield create_client
    for model in clients:
        model.close()


@pytest.fixture(params=[None, max], ids=["unary", "stream"])
def progress(request):
    return request.param


def start_blocked_call(model, fake_server, **options):
    """Return the future of a call, once it is blocked in the server."""
    fake_server.blocked.clear()
    pool = ThreadPoolExecutor(1)
    call = pool.submit(model.explain, "block", **options)
    pool.shutdown(wait=False)
    assert fake_server.blocked.wait(TIMEOUT_S)
    return call


@pytest.mark.parametrize(
    ("before", "during", "options", "error", "message"),
    [
        pytest.param("close", None, {}, skerry.Unavailable, "has been closed", id="closed before"),
        pytest.param(None, "close", {}, skerry.Unavailable, "has been closed", id="closed during"),
        pytest.param("stop", None, {}, skerry.Unavailable, "no response from", id="server stopped before"),
        pytest.param(None, "stop", {}, skerry.Unavailable, "no response from", id="server stopped during"),
        pytest.param(None, None, {"timeout": 0.1}, DeadlineExceeded, "(?i)deadline", id="deadline"),
        pytest.param(None, None, {"timeout": 0}, DeadlineExceeded, "within 0 s", id="zero timeout"),
        pytest.param(None, None, {"timeout": -1}, DeadlineExceeded, "within -1 s", id="negative timeout"),
        pytest.param(None, None, {"timeout": -math.inf}, DeadlineExceeded, "within -inf s", id="minus infinity"),
        pytest.param(None, None, {"top_k": "many"}, skerry.InvalidRequest, "top_k", id="bad option"),
        pytest.param(None, None, {"target": "a" * (9 << 20)}, skerry.InvalidRequest, "bytes", id="oversized"),
    ],
)
def test_both_clients_raise_the_same_error(connect, progress, fake_server, before, during, options, error, message):
    model = connect(fake_server.port)
    events = {"close": model.close, "stop": lambda: fake_server.server.stop(0).wait(), None: lambda: None}

    def run_scenario():
        events[before]()
        if during is None:
            return model.explain("block", progress=progress, **options)
        call = start_blocked_call(model, fake_server, progress=progress, **options)
        events[during]()
        return call.result(TIMEOUT_S)

    with pytest.raises(error, match=message):
        run_scenario()
    assert not fake_server.blocked.is_set() or fake_server.ended.wait(TIMEOUT_S)


def test_errors_keep_their_type_message_and_attributes(connect, progress, fake_server):
    model = connect(fake_server.port)
    for prompt, expected in ERRORS.items():
        with pytest.raises(skerry.SkerryError) as raised:
            model.explain(prompt, progress=progress)
        assert (type(raised.value), str(raised.value), vars(raised.value)) == (
            type(expected),
            str(expected),
            vars(expected),
        )


def test_info_and_predict_fail_as_explain_does(connect, fake_server):
    model = connect(fake_server.port)

    def assert_both_raise(error, message):
        with pytest.raises(error, match=message):
            model.info()
        with pytest.raises(error, match=message):
            model.predict("Hi")

    assert_both_raise(skerry.SkerryError, "does not implement this method")
    fake_server.close()
    assert_both_raise(skerry.Unavailable, "no response from")
    model.close()
    assert_both_raise(skerry.Unavailable, "has been closed")


def test_huge_timeout_sets_no_deadline(connect, progress, fake_server):
    model = connect(fake_server.port)
    for timeout in (math.inf, 1e10, 10**400, 1e7, math.nan):
        assert model.explain("Hi", timeout=timeout, progress=progress).text == "Hi"


@pytest.mark.parametrize("error", [KeyError(), ValueError(), TimeoutError(), grpc.RpcError()], ids=repr)
def test_callback_exception_propagates_and_cancels_the_call(connect, fake_server, error):
    def progress(done, total):
        fake_server.blocked.wait(TIMEOUT_S)
        raise error

    with pytest.raises(type(error)) as raised:
        connect(fake_server.port).explain("block", progress=progress)
    assert raised.value is error
    assert fake_server.ended.wait(TIMEOUT_S)


def test_slow_callback_skips_to_the_latest_progress(connect, fake_server):
    reports = []

    def progress(done, total):
        reports.append((done, threading.current_thread()))
        time.sleep(0.2)

    assert connect(fake_server.port).explain("Hi", progress=progress, timeout=4).text == "Hi"
    assert len(reports) < 10
    assert reports[-1] == (30, threading.current_thread())


def test_close_on_the_same_loop_raises_unavailable_in_running_tasks(progress, fake_server):
    async def run():
        async with skerry.aio.connect(f"127.0.0.1:{fake_server.port}") as model:
            task = asyncio.create_task(model.explain("block", progress=progress))
            await asyncio.to_thread(fake_server.blocked.wait, TIMEOUT_S)
        with pytest.raises(skerry.Unavailable, match="has been closed"):
            await task

    asyncio.run(run())


def test_cancellation_at_loop_shutdown_logs_no_traceback(progress, fake_server, caplog):
    model = skerry.aio.connect(f"127.0.0.1:{fake_server.port}")

    async def start_and_cancel(step_count):
        task = asyncio.create_task(model.explain("Hi", progress=progress))
        for _ in range(step_count):
            await asyncio.sleep(0)
        task.cancel()

    for index in range(60):
        asyncio.run(start_and_cancel(step_count=1 + index % 6))
    assert asyncio.run(model.explain("Hi")).text == "Hi"
    assert caplog.text == ""


def test_keepalive_fails_a_dead_connection_but_not_an_idle_one(connect, fake_server, monkeypatch):
    monkeypatch.setitem(KEEPALIVE_OPTIONS, "grpc.keepalive_time_ms", 100)
    monkeypatch.setitem(KEEPALIVE_OPTIONS, "grpc.http2.ping_timeout_ms", 1000)
    relay = Relay(fake_server.port)
    model = connect(relay.port)
    calls = [start_blocked_call(model, fake_server, progress=progress) for progress in (None, max)]
    assert not wait(calls, timeout=1.5).done  # Exceeds the ping timeout, and gRPC's default limit of two pings.
    relay.drop_data.set()
    for call in calls:
        with pytest.raises(skerry.Unavailable, match="no response"):
            call.result(10)


def test_ping_interval_exceeds_the_server_minimum():
    assert KEEPALIVE_OPTIONS["grpc.keepalive_time_ms"] >= 2 * 5000  # Its `min_ping_interval_without_data_ms`.


def test_response_without_precision_raises_a_version_error(connect, progress, fake_server):
    fake_server.precision = ""  # As before 0.3, when a zero `alone` was left unset too, and would now be read as None.
    with pytest.raises(skerry.SkerryError, match="incompatible versions; upgrade the older one"):
        connect(fake_server.port).explain("Hi", progress=progress)
