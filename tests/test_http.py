"""The HTTP frontend of real servers on loopback. `test_security.py` tests API keys and TLS."""

import asyncio
import gzip
import json
import re
import shlex
import socket
import subprocess
from dataclasses import asdict, fields

import httpx
import jsonschema
import openapi_spec_validator
import pytest
import requests
from aiohttp.test_utils import RawTestServer
from hypothesis import given, settings
from hypothesis import strategies as st

import skerry
from http_client import EVENTS, HttpClient, events
from launch import Server
from skerry.requests import ExplainRequest, PredictRequest
from skerry.serving.limiter import MAX_REQUEST_BYTES
from skerry.web.bodies import count_json_values
from skerry.web.responses import JsonWriter
from support import ROOT, assert_matches, fetch_metric, find_program, make_words, wait_until

SHORT_REQUEST = {"text": "Hi"}
LONG_REQUEST = {"text": make_words(60), "granularity": "word"}  # 75,000 positions.
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": [{"type": "text", "text": "Hi 😀"}]}]


@pytest.fixture(scope="module")
def tiny_server(tiny_directory):
    with Server("--model", tiny_directory, "--http-port", 0, "--metrics-port", 0) as server:
        yield server
    assert [line for line in server.log if not line.startswith('{"time"')] == []  # No library logs a traceback.


@pytest.fixture(scope="module")
def http(tiny_server):
    with HttpClient(tiny_server.url) as client:
        yield client


def get_error(response):
    return response.status, response.body["error"]["code"], response.body["error"]["message"]


def assert_is_json_of(actual, result):
    """Assert that `actual` has exactly the keys and values that `--json` prints for `result`."""
    expected = json.loads(json.dumps(asdict(result)))
    assert_matches(expected, actual | {"usage": {"positions": actual["usage"]["positions"]}})
    assert_matches(actual, expected | {"usage": {"model": result.usage.model}})


@pytest.mark.parametrize(
    "options",
    [
        {"text": "Salt and", "target": " pepper", "contrast": " vinegar", "levels": True, "top_k": None},
        {"text": "We 😀 love cats", "frozen": [[0, 2]], "offset_unit": "utf16", "max_new_tokens": 3},
        {"messages": CHAT, "quick": True, "max_new_tokens": 3},
    ],
)
def test_explain_returns_the_same_json_as_the_cli(http, tiny, options):
    assert_is_json_of(http.call("/v1/explain", options).body, tiny.explain(**options))


def test_predict_info_and_health(http, tiny, tiny_server):
    options = {"text": "Salt and", "targets": [" pepper"], "max_new_tokens": 2}
    assert_is_json_of(http.call("/v1/predict", options).body, tiny.predict(**options))
    assert http.call("/v1/info").body == json.loads(json.dumps(asdict(tiny.info())))
    assert http.call("/health")[:2] == (200, {"status": "serving"})
    assert tiny_server.url.startswith("http://127.0.0.1:")


def test_stream_sends_the_target_then_the_sources_then_the_result(http, tiny):
    options = {"text": make_words(100), "max_new_tokens": 3, "max_positions": 3000}
    *updates, (last, result) = http.call("/v1/explain", options, EVENTS).body
    generated, traced = (data for name, data in updates if name == "partial")
    assert (generated["target"], generated["parts"]) == (result["target"], [])
    assert (bool(traced["parts"][0]["sources"]), traced["features"]) == (True, [])
    assert last == "result"
    assert_is_json_of(result, tiny.explain(**options))
    done = [data["done"] for name, data in updates if name == "progress"]
    assert (done == sorted(done), updates[-1]) == (True, ("progress", {"done": done[-1], "total": done[-1]}))


def test_both_frontends_share_the_log_and_the_metrics(http, tiny_server):
    counter, previous_count = 'skerry_requests_total{code="OK",method="Predict"}', len(tiny_server.events("request"))
    with skerry.connect(tiny_server.address) as remote:
        remote.predict("Hi")
    count = fetch_metric(tiny_server, counter)
    usage = http.call("/v1/predict", SHORT_REQUEST).body["usage"]
    logged = tiny_server.wait_for("request", skip=previous_count, request_id=usage["request_id"])
    assert (logged["protocol"], logged["method"], logged["code"], logged["positions"]) == ("http", "Predict", "OK", 1)
    assert fetch_metric(tiny_server, counter) == count + 1


@pytest.mark.parametrize("headers", [{}, EVENTS], ids=["plain", "stream"])
def test_rejection_has_its_status_and_details(http, headers):
    response = http.call("/v1/explain", {"text": make_words(256)}, headers)
    details = {"code": "INVALID_ARGUMENT", "field": "text", "reason": "CONTEXT_LIMIT", "amount": 257, "limit": 256}
    assert (response.status, response.body["error"].items() >= details.items()) == (400, True)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"", "not valid JSON"),
        (b"{'text': 'Hi'}", "double quotes: line 1 column 2"),
        (b'["Salt and"]', "must be a JSON object"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        ('{"text": "Hi"}'.encode("utf-16"), "not UTF-8"),
        (rb'{"text": "a \ud83d b"}', "surrogate"),
        (b'{"prompt": "Hi"}', "'prompt' is not an option"),
        (b'{"text": 5}', "text: expected `str`"),
        (b'{"text": "Hi", "top_k": 1e999}', "top_k: expected `int"),
        (b'{"text": "Hi", "score": "best"}', "score: must be one of log_odds, log_prob, logit, probability"),
        (b'{"text": ' + b"[" * 100_000, "nested too deeply"),
        (b'{"text": [' + b"[[]]," * 1_500_000 + b"0]}", "JSON values, over the limit"),
        (b'{"messages": [' + b"{}," * 1000 + b"{}]}", "1001 messages"),
        (b'{"text": "' + b",[" * 1_000_000 + b'"}', "text: 2000000 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_body_error_names_the_cause(http, body, message):
    status, code, text = get_error(http.call("/v1/explain", body))
    assert (status, code) == (400, "INVALID_ARGUMENT")
    assert message in text


def test_body_with_bom_crlf_or_chunked_encoding_is_accepted(http):
    with_bom = b'\xef\xbb\xbf{\r\n "text": "Hi"\r\n}\r\n'
    for body in (with_bom, iter([with_bom[:9], with_bom[9:]])):
        assert http.call("/v1/predict", body, {"Content-Type": "Application/JSON; charset=utf-8"}).body["text"] == "Hi"


def test_oversized_body_is_rejected_with_or_without_content_length(http):
    for body in (bytes(MAX_REQUEST_BYTES + 1), iter([bytes(1 << 20)] * 9)):
        response = http.call("/v1/predict", body)
        assert (response.status, response.body["error"]["reason"]) == (413, "SIZE_LIMIT")


def test_invalid_path_method_or_query_is_rejected(http):
    assert get_error(http.call("/v1/explian", SHORT_REQUEST))[:2] == (404, "NOT_FOUND")
    response = http.call("/v1/explain")
    assert (*get_error(response), response.headers["Allow"]) == (
        405,
        "UNIMPLEMENTED",
        "this path allows only POST",
        "POST",
    )
    for query in ("timeout=soon", "timeout=nan", "timeout=0", "top_k=1"):
        assert "timeout" in get_error(http.call(f"/v1/explain?{query}", SHORT_REQUEST))[2]


ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 6) | st.integers() | st.floats() | st.text('a"\\,[{ '),
    lambda children: (
        st.lists(children, max_size=3)
        | st.dictionaries(st.sampled_from(["role", "content", "type", "text", "a.`["]), children, max_size=3)
    ),
    max_leaves=6,
)


@settings(max_examples=300)
@given(st.sampled_from([("explain", ExplainRequest), ("predict", PredictRequest)]), st.data())
def test_any_value_of_any_option_is_served_or_invalid(http, route, data):
    path, request_type = route
    names = st.sampled_from([field.name for field in fields(request_type)] + ["messages"] * 5)
    response = http.call(f"/v1/{path}", SHORT_REQUEST | data.draw(st.dictionaries(names, ANY_JSON, max_size=2)))
    assert response.status in (200, 400), response.body


@given(ANY_JSON)
def test_values_are_counted_without_parsing(value):
    def count_nested(node):
        if not isinstance(node, list | dict):
            return 0
        return max(len(node), 1) + sum(map(count_nested, node.values() if isinstance(node, dict) else node))

    assert count_json_values(json.dumps(value).encode()) == count_nested(value)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Content-Type": "text/plain"}, 415),
        ({"Content-Type": "text/plain; x=application/json"}, 415),
        ({"Content-Type": "application/x-www-form-urlencoded"}, 415),
        ({"Origin": "https://shop.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://localhost:1", "Host": "localhost:2"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Host": "shop.example", "Origin": "http://shop.example", "Sec-Fetch-Site": "same-origin"}, 403),
        ({"Host": "localhost.example"}, 403),
        ({"Host": "127.0.0.1.example:80"}, 403),
        ({"Host": "localhost:80@shop.example"}, 403),
        ({"Host": "LOCALHOST:2", "Origin": "http://localhost:2"}, 200),
        ({"Host": "[::1]:2", "Sec-Fetch-Site": "same-origin"}, 200),
    ],
    ids=str,
)
def test_only_same_origin_json_with_a_loopback_host_is_accepted(http, headers, status):
    response = http.call("/v1/predict", SHORT_REQUEST, headers)
    assert (response.status, "Access-Control-Allow-Origin" in response.headers) == (status, False)


def test_preflight_and_compressed_body_are_rejected(http):
    preflight_headers = {"Origin": "https://shop.example", "Access-Control-Request-Method": "POST"}
    assert http.call("/v1/explain", headers=preflight_headers, method="OPTIONS").status == 403
    assert http.call("/v1/predict", gzip.compress(b"{}"), {"Content-Encoding": "gzip"}).status == 415


def test_client_input_is_never_logged(http, tiny_server):
    host, port = tiny_server.url.removeprefix("http://").split(":")
    with socket.create_connection((host, int(port))) as client:
        client.sendall(b"GET /secret HTTP/1.1\r\nAuthorization: Bearer secret\x01\r\n\r\n")
        assert b" 400 " in client.recv(100)
    http.call("/secret", {"text": "secret"})
    http.call("/v1/predict?secret=1", SHORT_REQUEST, {"Origin": "http://secret.example"})
    http.call("/v1/predict", {"secret": 1})
    tiny_server.wait_for("request", request_id=http.call("/v1/predict", SHORT_REQUEST).body["usage"]["request_id"])
    assert [line for line in tiny_server.log if "secret" in line] == []


def test_the_openapi_document_is_valid_and_describes_real_calls(http):
    document = http.call("/openapi.json").body
    openapi_spec_validator.validate(document)

    def validate_body(value, specification):
        schema = specification["content"]["application/json"]["schema"] | {"components": document["components"]}
        jsonschema.validate(value, schema)

    chat = {"messages": CHAT[:1], "max_new_tokens": 2, "levels": True, "all_pairs": True}
    calls = [("/v1/explain", chat), ("/v1/explain", {"text": " "}), ("/v1/predict", SHORT_REQUEST), ("/v1/info", None)]
    for path, body in [*calls, ("/health", None)]:
        response, (operation,) = http.call(path, body), document["paths"][path].values()
        validate_body(response.body, operation["responses"][str(response.status)])
        if body:
            validate_body(body, operation["requestBody"])
    for invalid in ({"prompt": "Hi"}, {"top_k": -1}, {"granularity": "letter"}):
        with pytest.raises(jsonschema.ValidationError):
            validate_body(invalid, document["paths"]["/v1/explain"]["post"]["requestBody"])
    properties = document["components"]["schemas"]["ExplainRequest"]["properties"]
    assert {name: schema["description"] for name, schema in properties.items()} == {
        field.name: field.metadata["help"] for field in fields(ExplainRequest)
    }


def test_an_event_stream_keeps_its_text_in_the_line_iterators_of_requests_and_httpx(tiny_server):
    text = "café ✅ 😀 a\u2028b\u2029c\x85d\x1ce \\é"
    url, options = f"{tiny_server.url}/v1/explain", {"json": {"text": text, "quick": True}, "headers": EVENTS}
    with (
        requests.post(url, stream=True, **options) as first,
        httpx.stream("POST", url, timeout=60, **options) as second,
    ):
        for lines in (first.iter_lines(decode_unicode=True), second.iter_lines()):
            data = [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: ")]
            assert [event["text"] for event in data if "text" in event] == [text] * 3


@pytest.mark.parametrize(
    ("accept", "expected"),
    [
        ("application/json, text/event-stream;q=0", "application/json"),
        ("text/event-stream; charset=utf-8; Q=0.000", "application/json"),
        ("text/event-stream;q=0.5, */*", "application/json"),
        ("text/event-streams", "application/json"),
        ("*/*", "application/json"),
        ("application/json, Text/Event-Stream", "text/event-stream"),
        ("text/event-stream;q=0.5, application/json;q=0.1, */*", "text/event-stream"),
    ],
)
def test_the_accept_header_selects_the_format_by_quality(http, accept, expected):
    assert http.call("/v1/explain", SHORT_REQUEST, {"Accept": accept}).headers.get_content_type() == expected


@pytest.mark.parametrize(
    ("path", "headers", "message"),
    [
        ("/health", {"Authorization": "secret" * 1500}, "a header is over the limit of 8190 bytes"),
        ("/" + "secret" * 1500, {}, "the URL or a header is over"),
        ("/health", {"Authorization": "secret\x01"}, "not valid HTTP"),
        ("/health", {"Content-Length": "secret"}, "not valid HTTP"),
        ("/health", {f"Secret-{index}": "secret" for index in range(200)}, "over 128 headers"),
        ("/health", {"Expect": "secret"}, "Expect header must be 100-continue"),
    ],
    ids=["long header", "long URL", "control character", "bad length", "many headers", "expect"],
)
def test_a_malformed_request_gets_a_json_error_that_does_not_quote_it(tiny_server, path, headers, message):
    with HttpClient(tiny_server.url) as client:
        response = client.call(path, headers=headers)
    assert (*get_error(response)[:2], message in get_error(response)[2]) == (400, "INVALID_ARGUMENT", True)
    assert "secret" not in f"{response.body} {response.headers}".lower()


@pytest.mark.parametrize("headers", [{}, EVENTS], ids=["plain", "stream"])
def test_disconnect_cancels_the_call(server, headers):
    previous_count = len(server.events("request"))
    with HttpClient(server.url) as client:
        client.send("/v1/explain", LONG_REQUEST, headers)
        wait_until(lambda: fetch_metric(server, "skerry_queued_requests") == 1)
    assert server.wait_for("request", skip=previous_count, protocol="http")["code"] == "CANCELLED"
    wait_until(lambda: fetch_metric(server, "skerry_queued_requests") == 0, 10)


def test_write_timeout_disconnects_a_client_that_does_not_read(monkeypatch):
    monkeypatch.setattr("skerry.web.responses._WRITE_TIMEOUT_S", 0.05)
    size = 32 << 20  # Exceeds the socket buffers.

    async def run():
        ended = asyncio.Event()

        async def handle_request(request):
            try:
                return await JsonWriter(request).send_result(bytes(size))
            finally:
                ended.set()

        async with RawTestServer(handle_request) as server:
            reader, writer = await asyncio.open_connection(server.host, server.port)
            writer.write(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
            await asyncio.wait_for(ended.wait(), 60)
            assert 0 < len(await reader.read()) < size
            writer.close()

    asyncio.run(run())


def test_documented_examples_run(server):
    page = (ROOT / "docs/http.md").read_text().replace("localhost:8080", server.url.removeprefix("http://"))
    plain, stream = (
        subprocess.check_output([find_program("curl"), "--silent", *shlex.split(arguments)], text=True)
        for arguments in re.findall(r"^\$ curl (.*)", page, re.MULTILINE)
    )
    assert skerry.Explanation.from_json(plain).target == " pepper"
    assert [name for name in re.findall(r"^event: (.*)", stream, re.MULTILINE) if name != "progress"] == [
        "partial",
        "partial",
        "result",
    ]
    (script,) = re.findall(r"```js\n(.*?)```", page, re.DOTALL)
    assert "'Bob'" in subprocess.check_output([find_program("node"), "--input-type=module", "-e", script], text=True)
    with HttpClient(server.url) as client:
        (documented,) = re.findall(r"```json\n(.*?)```", page, re.DOTALL)
        assert client.call("/v1/explain", {"text": make_words(1024)}).body == json.loads(documented)


def test_timeout_cancels_the_call(server):
    with HttpClient(server.url) as client:
        assert get_error(client.call("/v1/explain?timeout=0.05", LONG_REQUEST))[:2] == (504, "DEADLINE_EXCEEDED")


# A server whose Explain calls block before scoring until a file exists.
BLOCKING_SERVER = """
import os, sys
from skerry.cli.main import main
from skerry.explainer import explain

def score_features(context, *rest, original=explain.score_features):
    context.call.wait_until(lambda: os.path.exists(os.environ["RESUME_FILE"]))
    return original(context, *rest)

explain.score_features = score_features
sys.exit(main())
"""


def test_stream_error_then_overload_on_both_frontends_then_draining(tiny_directory, tmp_path):
    flags = ("--model", tiny_directory, "--http-port", 0, "--max-queued-positions", 1000, "--drain-delay-s", 0.2)
    server = Server(*flags, env={"RESUME_FILE": str(tmp_path / "resume")}, program=("-c", BLOCKING_SERVER))
    with server, HttpClient(server.url) as first, HttpClient(server.url) as second:
        expired = first.call("/v1/explain?timeout=1", SHORT_REQUEST, EVENTS)
        name, data = expired.body[-1]
        assert (expired.status, name, data["error"]["code"]) == (200, "error", "DEADLINE_EXCEEDED")

        stream = events(first.open("/v1/explain", {"text": make_words(20)}, EVENTS))
        overloaded = second.call("/v1/explain", {"text": make_words(20)})
        assert (
            overloaded.status,
            int(overloaded.headers["Retry-After"]) >= overloaded.body["error"]["retry_after"],
        ) == (429, True)
        with skerry.connect(server.address) as remote, pytest.raises(skerry.Overloaded):
            remote.explain(make_words(20))

        server.process.terminate()
        server.wait_for("draining")
        assert second.call("/health").status == 503
        wait_until(lambda: second.call("/health").body["status"] == "stopping")
        assert get_error(second.call("/v1/predict", SHORT_REQUEST)) == (503, "UNAVAILABLE", "the server is stopping")
        (tmp_path / "resume").touch()
        *_, (name, result) = stream
        assert (name, len(result["features"]), server.wait_for_exit()) == ("result", 20, 0)


def test_a_port_in_use_is_an_error(tiny_server):
    second = Server("--http-port", tiny_server.url.rpartition(":")[2])
    assert second.wait_for_exit() == 1
    assert "cannot serve HTTP" in second.log[-1]
