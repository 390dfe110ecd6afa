"""Inactive connections and incomplete requests, on all three ports of a server that may open 1,024 files."""

import resource
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import skerry
from http_client import HttpClient
from launch import Server
from support import STORED_MODEL, fetch_metric, wait_until

FLOOD_SIZE = 1100
PROMPT = {"text": "the fox"}
INCOMPLETE_POST = (
    b"POST /v1/predict HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n{"
)
HTTP2_HANDSHAKE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"

# No timeout expires unless the test sets a short one, so no test passes by waiting. Explain blocks until a file exists.
PROGRAM = """
import os, resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 1024))
from skerry.serving import connections
connections.HEADER_TIMEOUT_S = int(os.environ["HEADER_TIMEOUT_S"])
from skerry.cli.main import main
from skerry.explainer.local import LocalModel
from skerry.serving import limiter
limiter._READ_TIMEOUT_S = 3600

def run_explain(self, request, call, original=LocalModel.run_explain):
    print("explain started", file=sys.stderr, flush=True)
    call.wait_until(lambda: os.path.exists(request.cache_scope))
    return original(self, request, call)

LocalModel.run_explain = run_explain
sys.exit(main())
"""


def start_server(*extra_flags, header_timeout_s):
    flags = "--model", STORED_MODEL, "--http-port", 0, "--metrics-port", 0, *extra_flags
    return Server(*flags, env={"HEADER_TIMEOUT_S": str(header_timeout_s)}, program=("-c", PROGRAM))


@pytest.fixture(scope="module")
def limited_server():
    with start_server(header_timeout_s=3600) as server:
        yield server
    assert {line for line in server.log if not line.startswith('{"time"')} <= {"explain started\n"}


@pytest.fixture
def connect():
    """A function that opens a socket to one of a server's ports, and sends `data`."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 2 * FLOOD_SIZE), limits[1]))
    with ExitStack() as stack:

        def open_socket(server, port_name, data=b""):
            address = {"grpc": server.address, "http": server.url, "metrics": f":{server.serving['metrics_port']}"}
            port = int(address[port_name].rpartition(":")[2])
            client = stack.enter_context(socket.create_connection(("127.0.0.1", port), timeout=60))
            client.sendall(data)
            return client

        yield open_socket
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def open_channel(server):
    return grpc.insecure_channel(server.address, [("grpc.use_local_subchannel_pool", 1)])  # A separate connection.


def assert_new_clients_are_served(server):
    with open_channel(server) as channel:
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=60)
        assert health.status == health.SERVING
    with skerry.connect(server.address) as remote:
        assert remote.predict(**PROMPT, timeout=60).candidates
    with HttpClient(server.url, timeout=60) as http:
        assert (http.call("/health").status, http.call("/v1/predict", PROMPT).status) == (200, 200)
    assert fetch_metric(server, "skerry_connections") <= server.serving["max_connections"]


def read_until_closed(client):
    with suppress(ConnectionResetError):
        while client.recv(65536):
            pass


def has_response(client):
    client.setblocking(False)
    with suppress(BlockingIOError):
        return client.recv(12, socket.MSG_PEEK)


@pytest.mark.parametrize(
    ("port_name", "data"),
    [
        ("http", b""),
        ("http", b"GET /hea"),
        ("http", b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"),
        ("http", INCOMPLETE_POST % 100),
        ("grpc", b""),
        ("grpc", b"PRI"),
        ("grpc", HTTP2_HANDSHAKE),
        ("metrics", b""),
        ("metrics", b"GET /met"),
    ],
    ids=lambda value: value if isinstance(value, str) else f"{len(value)} bytes",
)
def test_flood_of_inactive_connections_does_not_block_new_clients(limited_server, connect, port_name, data):
    log_length = len(limited_server.log)
    flood = [connect(limited_server, port_name, data) for _ in range(FLOOD_SIZE)]
    assert_new_clients_are_served(limited_server)
    read_until_closed(flood[0])
    assert limited_server.serving["max_connections"] == 298
    if b"POST" not in data:  # A call logs one line, even if its body never arrives.
        assert len([line for line in limited_server.log[log_length:] if '"CANCELLED"' not in line]) <= 2


def test_a_flood_closes_neither_running_calls_nor_the_connections_of_other_clients(limited_server, connect, tmp_path):
    request = PROMPT | {"cache_scope": str(tmp_path / "continue")}
    with (
        skerry.connect(limited_server.address) as remote,
        HttpClient(limited_server.url) as running_http,
        HttpClient(limited_server.url) as idle_http,
        ThreadPoolExecutor(1) as pool,
    ):
        running_grpc = pool.submit(remote.explain, **request, timeout=60)
        running_http.send("/v1/explain", request)
        wait_until(lambda: limited_server.log.count("explain started\n") == 2)
        assert idle_http.call("/health").status == 200
        for data in (b"", b"GET /hea"):
            for _ in range(400):
                connect(limited_server, "http", data)
        assert_new_clients_are_served(limited_server)
        assert idle_http.call("/health").status == 200
        for _ in range(400):  # These do evict idle connections.
            connect(limited_server, "http", b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n").recv(1)
        (tmp_path / "continue").touch()
        assert running_grpc.result().features
        assert running_http.connection.getresponse().status == 200
    assert fetch_metric(limited_server, 'skerry_dropped_connections_total{state="silent"}') > 0


def test_new_connection_is_closed_if_every_open_one_has_a_running_call(connect, tmp_path):
    request = PROMPT | {"cache_scope": str(tmp_path / "continue")}
    with (
        start_server("--max-connections", 2, header_timeout_s=3600) as server,
        skerry.connect(server.address) as remote,
        HttpClient(server.url) as http,
        ThreadPoolExecutor(1) as pool,
    ):
        running_grpc = pool.submit(remote.explain, **request, timeout=60)
        http.send("/v1/explain", request)
        try:
            wait_until(lambda: server.log.count("explain started\n") == 2)
            assert [connect(server, name).recv(1) for name in ("http", "grpc", "metrics")] == [b""] * 3
        finally:
            (tmp_path / "continue").touch()
        assert running_grpc.result().features
        assert http.connection.getresponse().status == 200
        assert fetch_metric(server, 'skerry_dropped_connections_total{state="active"}') == 3
        assert_new_clients_are_served(server)


def test_running_out_of_file_descriptors_below_the_limit_evicts_too(limited_server, connect):
    flood = [connect(limited_server, "http") for _ in range(200)]
    wait_until(lambda: fetch_metric(limited_server, "skerry_connections") > len(flood))
    limits = resource.prlimit(limited_server.process.pid, resource.RLIMIT_NOFILE, (150, 1024))
    try:
        flood += [connect(limited_server, "http") for _ in range(3)]
        with HttpClient(limited_server.url, timeout=60) as http:
            assert http.call("/health").status == 200
    finally:
        resource.prlimit(limited_server.process.pid, resource.RLIMIT_NOFILE, limits)
    read_until_closed(flood[0])


def test_incomplete_messages_do_not_delay_other_clients(limited_server, connect):
    """The other calls finish while all incomplete ones are pending, so they waited for none of them."""
    uploads = [connect(limited_server, "http", INCOMPLETE_POST % 100) for _ in range(100)]
    end_streams = threading.Event()
    with ExitStack() as stack:
        stack.callback(end_streams.set)
        channels = [stack.enter_context(open_channel(limited_server)) for _ in range(5)]
        methods = [channel.stream_unary("/skerry.v1.Explainer/Predict") for channel in channels]
        calls = [method.future(iter(end_streams.wait, True)) for method in methods for _ in range(4)]
        assert_new_clients_are_served(limited_server)
        assert not any(call.done() for call in calls)
    assert not any(map(has_response, uploads))


def test_incomplete_messages_are_bounded_in_bytes(limited_server, connect):
    size = 7 << 20
    small = connect(limited_server, "http", INCOMPLETE_POST % 18)
    large = [connect(limited_server, "http", INCOMPLETE_POST % (size + 2) + bytes(size)) for _ in range(22)]
    wait_until(lambda: [has_response(client) for client in large].count(b"HTTP/1.1 429") == 22 - (128 << 20) // size)
    small.sendall(b'"text":"the fox"}')
    assert small.recv(12) == b"HTTP/1.1 200"


def test_the_header_timeout_closes_only_connections_without_a_complete_request(connect):
    request = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
    with start_server(header_timeout_s=1) as server, HttpClient(server.url) as http, open_channel(server) as channel:
        assert http.call("/health").status == 200
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        next(watch)
        slow_body = connect(server, "http", INCOMPLETE_POST % 18)
        second_request = connect(server, "http", request)
        assert second_request.recv(12) == b"HTTP/1.1 200"
        second_request.sendall(request[:10])
        inactive = [connect(server, name, data) for name in ("http", "grpc", "metrics") for data in (b"", b"P")]
        for client in [second_request, *inactive]:
            read_until_closed(client)

        slow_body.sendall(b'"text":"the fox"}')
        assert (slow_body.recv(12), http.call("/health").status, watch.done()) == (b"HTTP/1.1 200", 200, False)
    assert [line for line in server.log if not line.startswith('{"time"')] == []
