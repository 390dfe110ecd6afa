"""The OpenAPI document in Ajv, a JavaScript validator, against what a real server accepts and returns."""

import json
import re
import shutil
import subprocess
from dataclasses import fields

import pytest

from http_client import HttpClient
from launch import Server
from skerry.requests import ExplainRequest, PredictRequest
from support import ROOT, find_program
from template_support import TOOLS, build_transcript, convert_to_log

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    "{% for m in messages %}{{ m.role }} {{ m.name }} {{ m.tool_call_id }}: {{ m.content or '' }}"
    "{% for call in m.tool_calls %}{{ call.id }} {{ call.function | tojson }}{% endfor %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant  :{% endif %}"
)
SCHEMAS = {"/v1/explain": ("ExplainRequest", "Explanation"), "/v1/predict": ("PredictRequest", "Prediction")}
TEXT_PART = {"type": "text", "text": "Hi"}
TOOL_CALL = {"id": None, "type": None, "index": 0, "function": {"name": "f", "arguments": None, "parsed_arguments": {}}}


def build_chat(**message):
    return {"messages": [{"role": "user", "content": "Hi"} | message]}


def build_call_chat(call):
    return {"messages": [*build_chat()["messages"], {"role": "assistant", "tool_calls": [call]}], "target_message": 1}


VALID_REQUESTS = [
    build_chat(),
    build_chat(
        content=[TEXT_PART, TEXT_PART | {"cache_control": None}], frozen=None, name=None, refusal=None, images=[]
    ),
    build_chat(role="tool_user", name="Ann") | {"chat_template_kwargs": {"a": True, "b": 1.5, "c": None}},
    {"messages": build_transcript()[:4], "tools": TOOLS},
    {"messages": convert_to_log(build_transcript()), "tools": TOOLS, "target_message": 2},
    {"messages": convert_to_log(build_transcript()), "tools": [json.dumps(TOOLS[0])], "target_message": -1},
    build_call_chat(TOOL_CALL),
    {"token_ids": [1, 2], "max_new_tokens": 2, "stop": ["."], "offset_unit": "utf16"},
]
INVALID_REQUESTS = [
    {"prompt": "Hi"},
    {"text": "Hi", "offset_unit": "letter"},
    {"text": "Hi", "max_new_tokens": 0},
    *(build_chat(role=role) for role in ("User", "user\n", "AuserZ", "", "a" * 33, None)),
    build_chat(content=5),
    build_chat(content=[{"type": "image_url", "image_url": {"url": "a.png"}}]),
    build_chat(content=[TEXT_PART | {"text": None}]),
    build_chat(refusal="No."),
    build_chat() | {"tools": [5]},
    build_call_chat(TOOL_CALL | {"function": {}}),
    build_call_chat(TOOL_CALL | {"type": "custom"}),
]


@pytest.fixture(scope="module")
def http(tiny_directory, tmp_path_factory):
    directory = shutil.copytree(tiny_directory, tmp_path_factory.mktemp("tools") / "model")
    manifest = json.loads((directory / "skerry.json").read_text())
    manifest["generation"]["chat_template"] = TEMPLATE
    (directory / "skerry.json").write_text(json.dumps(manifest))
    with Server("--model", directory, "--http-port", 0) as server, HttpClient(server.url) as client:
        yield client


@pytest.fixture(scope="module")
def list_errors(http, tmp_path_factory):
    """A function from a list of (schema name, value) to Ajv's error for each, or None."""
    directory = shutil.copytree(ROOT / "tests/openapi", tmp_path_factory.mktemp("ajv") / "package")
    subprocess.run(
        [find_program("npm"), "install", "--silent", "--no-audit", "--ignore-scripts"], cwd=directory, check=True
    )
    components = http.call("/openapi.json").body["components"]

    def run_validator(cases):
        data = json.dumps({"components": components, "cases": cases}).encode()
        return json.loads(subprocess.check_output([find_program("node"), "validate.js"], input=data, cwd=directory))

    return run_validator


def test_the_document_accepts_what_the_server_accepts_and_returns(http, list_errors):
    calls = [("/v1/explain", body | {"quick": True}) for body in VALID_REQUESTS] + [
        ("/v1/predict", body) for body in VALID_REQUESTS
    ]
    for path, request_type in [("/v1/explain", ExplainRequest), ("/v1/predict", PredictRequest)]:
        calls.append((path, dict.fromkeys(field.name for field in fields(request_type)) | {"text": "Salt and"}))
    manual = (ROOT / "docs/http.md").read_text()
    calls += [("/v1/explain", json.loads(body)) for body in re.findall(r"--json '(.*)'", manual)]
    calls.append(("/v1/explain", {"text": "a b c", "features": [[0, 1], [2, 3]], "frozen": [[4, 5]], "levels": True}))

    cases = [("Info", http.call("/v1/info").body)]
    for path, body in calls:
        response = http.call(path, body)
        assert response.status == 200, (body, response.body)
        cases += zip(SCHEMAS[path], (body, response.body), strict=True)
    assert [(case, error) for case, error in zip(cases, list_errors(cases), strict=True) if error] == []


def test_the_document_rejects_what_the_server_rejects(http, list_errors):
    responses = [http.call("/v1/predict", body) for body in INVALID_REQUESTS]
    assert [response.status for response in responses] == [400] * len(INVALID_REQUESTS)
    errors = list_errors([("PredictRequest", body) for body in INVALID_REQUESTS])
    assert [body for body, error in zip(INVALID_REQUESTS, errors, strict=True) if not error] == []
    assert not any(list_errors([("Failure", response.body) for response in responses]))


def test_a_logged_tool_call_is_explained_over_http(http):
    request = {"messages": convert_to_log(build_transcript()), "tools": TOOLS, "target_message": 2, "quick": True}
    result = http.call("/v1/explain", request).body
    assert ("Forecast" in result["text"], "Dry." in result["text"]) == (True, False)
    assert "get_weather" in result["target"]
