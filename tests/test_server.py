"""Real server processes on loopback."""

import contextlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.rpc import error_details_pb2
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_status import rpc_status
from hypothesis import given, settings
from hypothesis import strategies as st
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from opentelemetry.semconv.attributes.rpc_attributes import RPC_METHOD, RPC_STATUS_CODE, RPC_SYSTEM_NAME

import skerry
from http_client import HttpClient
from launch import Server
from skerry.v1 import explainer_pb2, explainer_pb2_grpc
from support import STORED_MODEL, fetch_metric, fetch_metrics, make_words, wait_until

SERVING, NOT_SERVING = health_pb2.HealthCheckResponse.SERVING, health_pb2.HealthCheckResponse.NOT_SERVING
LONG_REQUEST = {"text": make_words(60), "granularity": "word"}


def fetch_health(address):
    with grpc.insecure_channel(address) as channel:
        return health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=60).status


def capture_rpc_error(call, *arguments, **options):
    with pytest.raises(grpc.RpcError) as error:
        call(*arguments, **options)
    return error.value


@pytest.fixture(scope="module")
def channel(server):
    with grpc.insecure_channel(server.address) as channel:
        yield channel


@pytest.fixture(scope="module")
def tiny_stub(tiny_directory):
    with Server("--model", tiny_directory) as server, grpc.insecure_channel(server.address) as channel:
        yield explainer_pb2_grpc.ExplainerStub(channel)


def test_info_and_health(server, remote, model):
    assert server.address.startswith("127.0.0.1:")
    assert remote.info() == model.info()
    assert (remote.info().context_tokens, remote.info().position_limit) == (1024, 200_000)
    assert fetch_health(server.address) == SERVING


def test_flags_override_environment_variables(tiny_directory):
    env = {"SKERRY_MODEL": str(tiny_directory), "SKERRY_MAX_POSITIONS": "500", "SKERRY_POSITION_LIMIT": "600"}
    with Server("--position-limit", 700, env=env) as server:
        assert (server.serving["default_max_positions"], server.serving["position_limit"]) == (500, 700)
        assert server.url is None  # HTTP is off by default.
    misconfigured = Server(env={"SKERRY_THREADS": "many"})
    assert misconfigured.wait_for_exit() == 2
    assert "threads" in misconfigured.log[-1]


def test_error_details_include_the_limit(channel):
    request = explainer_pb2.ExplainRequest(text=make_words(1024))
    error = capture_rpc_error(explainer_pb2_grpc.ExplainerStub(channel).Explain, request)
    info = error_details_pb2.ErrorInfo()
    rpc_status.from_call(error).details[0].Unpack(info)
    assert (error.code(), info.reason) == (grpc.StatusCode.INVALID_ARGUMENT, "CONTEXT_LIMIT")
    assert dict(info.metadata) == {"field": "text", "amount": "1025", "limit": "1024"}


@pytest.mark.parametrize(
    ("data", "code", "message"),
    [
        (b"\xff\xff\xff", "INVALID_ARGUMENT", "not a valid ExplainRequest"),
        (b"\x0a\x02\xc3\x28", "INVALID_ARGUMENT", "not a valid ExplainRequest"),  # Text that is not UTF-8.
        (b"\x0a\x01a\xf8\x06\x01", "INVALID_ARGUMENT", "field 111"),
        (b"\x0a\x01a\x40\x63", "INVALID_ARGUMENT", "granularity"),
        (bytes(9 << 20), "RESOURCE_EXHAUSTED", "larger than max"),
    ],
    ids=["garbage", "bad text", "unknown field", "unknown enum", "oversized"],
)
def test_malformed_message_error_names_the_cause(channel, remote, data, code, message):
    error = capture_rpc_error(channel.unary_unary("/skerry.v1.Explainer/Explain"), data)
    assert error.code().name == code
    assert message in error.details()
    assert remote.predict("Hi").candidates


def test_client_rejects_an_oversized_request(remote):
    with pytest.raises(skerry.InvalidRequest) as raised:
        remote.explain("a" * (9 << 20))
    assert raised.value.reason == "SIZE_LIMIT"


def build_request_strategy(message_type):
    """Return a strategy for requests with a prompt and up to six other fields, with valid or invalid values."""
    small, any_int = st.integers(0, 6), st.integers(-(2**31), 2**31 - 1)
    numbers = st.one_of(small, small, small, any_int)
    text = st.text(st.characters(exclude_categories=["Cs"]) | st.sampled_from("ab .\n"), max_size=10)

    def build_values(field):
        if field.name == "chat_template_kwargs":
            value = st.fixed_dictionaries({}, optional={"int_value": numbers, "str_value": text})
            return st.dictionaries(text | st.just("messages"), value, max_size=3)
        if field.name == "messages":
            item = st.fixed_dictionaries({"role": st.sampled_from(["user", "assistant", "?"]), "content": text})
        elif field.message_type:
            item = st.fixed_dictionaries({"start": numbers, "end": numbers}, optional={"message": numbers})
        else:
            item = {field.TYPE_STRING: text | st.just("<|endoftext|>"), field.TYPE_BOOL: st.booleans()}.get(
                field.type, numbers
            )
        return st.lists(item, max_size=3) if field.is_repeated else item

    fields = {field.name: build_values(field) for field in message_type.DESCRIPTOR.fields}
    extra_names = st.lists(st.sampled_from(list(fields)), max_size=6, unique=True)
    names = st.tuples(st.sampled_from(["text", "text", "token_ids", "messages"]), extra_names).map(
        lambda pair: [pair[0], *pair[1]]
    )
    return names.flatmap(lambda chosen: st.fixed_dictionaries({name: fields[name] for name in chosen})).map(
        lambda chosen: message_type(**chosen)
    )


@settings(max_examples=500)
@given(build_request_strategy(explainer_pb2.ExplainRequest) | build_request_strategy(explainer_pb2.PredictRequest))
def test_generated_requests_are_served_or_invalid(tiny_stub, request):
    call = getattr(tiny_stub, request.DESCRIPTOR.name.removesuffix("Request")).future(request)
    assert call.code() in (grpc.StatusCode.OK, grpc.StatusCode.INVALID_ARGUMENT), call.details()


def test_expired_calls_leave_the_server_idle(server, remote, channel):
    stub = explainer_pb2_grpc.ExplainerStub(channel)
    request = explainer_pb2.ExplainRequest(text=make_words(60), granularity="GRANULARITY_WORD")
    previous_count = len(server.events("request"))
    codes = {call.code().name for call in [stub.Explain.future(request, timeout=0.5) for _ in range(200)]}
    assert "DEADLINE_EXCEEDED" in codes
    assert codes <= {"DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED"}
    wait_until(lambda: fetch_metric(server, "skerry_queued_requests") == 0)
    assert remote.explain("Salt and").islands
    position_count = sum(event["positions"] for event in server.events("request")[previous_count:])
    assert position_count < 20_000  # One complete call has 75,000.


def test_overload_rejects_long_calls_but_serves_health_and_short_calls():
    with (
        Server("--max-queued-positions", 1000, "--metrics-port", 0) as server,
        skerry.connect(server.address) as remote,
    ):
        cancel = threading.Event()
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(remote.explain, **LONG_REQUEST, cancel=cancel)
            wait_until(lambda: fetch_metric(server, "skerry_queued_positions") > 0)
            with pytest.raises(skerry.Overloaded) as raised:
                remote.explain(make_words(20))
            assert raised.value.retry_after > 1
            assert fetch_health(server.address) == SERVING
            assert remote.predict("Hi").candidates
            assert remote.explain("Salt and").islands
            assert not running.done()
            cancel.set()
        assert server.wait_for("request", code="CANCELLED")["positions"] < 20_000
        wait_until(lambda: fetch_metric(server, "skerry_queued_requests") == 0)
        assert fetch_metric(server, 'skerry_requests_total{code="RESOURCE_EXHAUSTED",method="Explain"}') == 1
        assert fetch_metric(server, 'skerry_positions_total{method="Predict"}') == 1
        assert fetch_metric(server, 'skerry_request_seconds_count{method="Predict"}') == 1


def test_sigterm_sets_not_serving_drains_and_exits_zero():
    with Server("--metrics-port", 0, "--drain-delay-s", 0) as server, skerry.connect(server.address) as remote:
        with grpc.insecure_channel(server.address) as channel, ThreadPoolExecutor(1) as pool:
            watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
            assert next(watch).status == SERVING
            running = pool.submit(remote.explain, make_words(26))
            wait_until(lambda: fetch_metric(server, "skerry_queued_requests") == 1)
            server.process.terminate()
            assert next(watch).status == NOT_SERVING
            assert len(running.result().features) == 26
            assert server.wait_for_exit() == 0
        with pytest.raises(skerry.Unavailable, match=server.address):
            remote.predict("Hi")


def test_loading_server_is_unhealthy_and_exits_on_sigterm(tmp_path):
    os.mkfifo(tmp_path / "skerry.json")  # Reading it blocks forever.
    server = Server("--model", tmp_path, "--http-port", 0)
    address = server.wait_for("loading")["address"]
    with HttpClient(server.wait_for("loading")["url"]) as http:
        assert http.call("/health")[:2] == (503, {"status": "loading"})
        assert http.call("/v1/predict", {"text": "Hi"}).status == 503
    assert fetch_health(address) == NOT_SERVING
    with pytest.raises(skerry.Unavailable, match="loading"):
        skerry.connect(address).predict("Hi")
    server.process.terminate()
    assert server.wait_for_exit() == 0


def test_a_port_in_use_is_an_error(server):
    for host in ("127.0.0.1", "localhost"):
        second = Server("--host", host, "--port", server.address.split(":")[1])
        assert second.wait_for_exit() == 1
        assert "in use" in second.log[-1]


FAILING_SERVER = """
import sys
from skerry.cli.main import main
from skerry.explainer.local import LocalModel
LocalModel.run_explain = lambda self, request, call: {}[request.text]
sys.exit(main())
"""


def test_prompts_and_keys_reach_no_log_metric_trace_or_error(tiny_directory):
    spans = []

    class Collector(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, context):
            spans.extend(s for batch in request.resource_spans for scope in batch.scope_spans for s in scope.spans)
            return trace_service_pb2.ExportTraceServiceResponse()

    collector = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Collector(), collector)
    endpoint = f"http://127.0.0.1:{collector.add_insecure_port('127.0.0.1:0')}"
    collector.start()
    env = {"SKERRY_API_KEY": "secret-key", "OTEL_EXPORTER_OTLP_ENDPOINT": endpoint}
    flags = ("--model", tiny_directory, "--metrics-port", 0, "--http-port", 0, "--tracing")
    with Server(*flags, env=env, program=("-c", FAILING_SERVER)) as server:
        remote = skerry.connect(server.address, "secret-key")
        with pytest.raises(skerry.SkerryError, match="internal error") as internal:
            remote.explain("secret prompt")
        with pytest.raises(skerry.InvalidRequest) as invalid:
            remote.predict("secret prompt", masked=[(0, 99)])
        with contextlib.suppress(skerry.Unauthenticated):
            skerry.connect(server.address, "secret-guess").predict("secret prompt")
        with grpc.insecure_channel(server.address) as channel:
            metadata = [("authorization", "Bearer secret-key"), ("traceparent", f"00-{'ab' * 16}-{'cd' * 8}-01")]
            response = explainer_pb2_grpc.ExplainerStub(channel).Predict(
                explainer_pb2.PredictRequest(text="secret prompt"), metadata=metadata
            )
        with HttpClient(server.url, "secret-key") as http:
            http_response = http.call("/v1/explain", {"text": "secret prompt"}, {"Traceparent": metadata[1][1]})
        metrics = fetch_metrics(server)
    collector.stop(0)

    requests = server.events("request")
    codes = [event["code"] for event in requests]
    assert codes == ["INTERNAL", "INVALID_ARGUMENT", "UNAUTHENTICATED", "OK", "INTERNAL"]
    assert (http_response.status, requests[4]["request_id"] in http_response.body["error"]["message"]) == (500, True)
    assert "secret" not in f"{server.log} {metrics} {spans} {internal.value} {invalid.value} {http_response.body}"
    *spans, http_span = spans
    assert (http_span.name, http_span.trace_id.hex()) == ("POST /v1/explain", "ab" * 16)
    assert {item.key: item.value.int_value for item in http_span.attributes}["http.response.status_code"] == 500
    assert requests[0]["request_id"] in str(internal.value)
    assert requests[0]["error"] == "KeyError"
    assert requests[3]["request_id"] == response.usage.request_id
    assert [span.name.split("/")[1] for span in spans] == ["Explain", "Predict", "Predict"]
    attributes = [{item.key: item.value.string_value for item in span.attributes} for span in spans]
    assert [values[RPC_STATUS_CODE] for values in attributes] == ["INTERNAL", "INVALID_ARGUMENT", "OK"]
    assert [values.get("error.type") for values in attributes] == ["INTERNAL", None, None]
    assert [span.status.code == span.status.STATUS_CODE_ERROR for span in spans] == [True, False, False]
    assert (attributes[2][RPC_SYSTEM_NAME], attributes[2][RPC_METHOD]) == ("grpc", "skerry.v1.Explainer/Predict")
    assert spans[2].trace_id.hex() == "ab" * 16


# A server whose Predict frees 20 MB, as a screen does. Twelve calls wait for each other, so each has its own thread.
ALLOCATING_SERVER = """
import sys, threading, time
from skerry.cli.main import main
from skerry.explainer.local import LocalModel

lock = threading.Lock()

def run_predict(self, request, call, original=LocalModel.run_predict):
    result = original(self, request, call)
    with lock:
        blocks = [b"x" * 100_000 for _ in range(200)]
        last = blocks.pop()  # It keeps the heap from shrinking.
        del blocks
    barrier.wait(60)
    return result

barrier = threading.Barrier(12)
LocalModel.run_predict = run_predict
sys.exit(main())
"""


def test_memory_freed_by_one_thread_is_reused_by_the_next():
    with (
        Server("--model", STORED_MODEL, program=("-c", ALLOCATING_SERVER)) as server,
        skerry.connect(server.address) as remote,
    ):
        initial_rss = server.read_memory("VmRSS")
        server.read_memory("VmHWM")
        with ThreadPoolExecutor(12) as pool:
            assert all(pool.map(remote.predict, ["the fox"] * 12))
        assert server.read_memory("VmHWM") - initial_rss < 60e6  # With a heap for each thread, it is over 160 MB.
