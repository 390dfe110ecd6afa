"""Parsing of messages, tools, template variables and stop sequences, in every interface."""

import json
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest

import skerry
from skerry.messages import Message
from skerry.options import parse_option_text, parse_options
from skerry.requests import ExplainRequest, PredictRequest
from skerry.rpc import wire
from skerry.v1 import explainer_pb2
from support import ROOT, run_cli
from template_support import TOOLS, build_transcript, convert_to_log

USER_MESSAGE = {"role": "user", "content": "the cat"}
VARIABLES = {"think": False, "budget": 2**53 + 1, "none": 0, "heat": 1.0, "date": "", "style": "brief"}


def build_text_part(text):
    return {"type": "text", "text": text}


@pytest.mark.parametrize(
    "message",
    [
        USER_MESSAGE | {"name": None, "tool_calls": None, "frozen": None, "refusal": None, "annotations": []},
        USER_MESSAGE | {"content": [build_text_part("the "), build_text_part("cat") | {"image_url": None}]},
        SimpleNamespace(model_dump=lambda: USER_MESSAGE | {"annotations": [{"type": "url_citation"}]}),
        MappingProxyType(USER_MESSAGE | {"content": np.array([build_text_part("the cat")])}),
    ],
)
def test_null_keys_and_text_parts_are_read(message):
    assert parse_options(ExplainRequest, {"messages": [message]}).messages == (Message("user", "the cat"),)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"tool_calls": [{"id": "secret"}]}, r"`function` \(at messages\[1\].tool_calls\[0\]"),
        ({"tool_calls": [{"type": "custom", "custom": {"input": "secret"}}]}, r"tool_calls\[0\] has 'custom'"),
        ({"tool_calls": [{"function": {"name": "a", "arguments": {"secret": float("nan")}}}]}, "JSON cannot encode"),
        ({"refusal": "secret"}, r"messages\[1\] has 'refusal'"),
        ({"role": "secret\n"}, r"messages\[1\].role"),
        ({"weight": 0}, "has 'weight'"),
        (
            {"content": [build_text_part("a"), {"type": "image_url", "image_url": "secret"}]},
            r"content\[1\] .* 'image_url'",
        ),
        ({"content": [build_text_part("secret") | {"cache_control": "a"}]}, "has 'cache_control'"),
        ({"content": [{"type": "text"}]}, r"messages\[1\].content\[0\] must be like"),
        ({"content": ["secret"]}, "must be like"),
    ],
)
def test_unsupported_message_content_is_rejected(change, problem):
    with pytest.raises(skerry.InvalidRequest, match=problem) as rejection:
        parse_options(ExplainRequest, {"messages": [USER_MESSAGE, USER_MESSAGE | change]})
    assert rejection.value.field == "messages"
    assert "secret" not in str(rejection.value)


@pytest.mark.parametrize("request_type", [ExplainRequest, PredictRequest])
def test_variables_keep_their_types_over_grpc(request_type):
    request = parse_options(
        request_type, {"messages": [USER_MESSAGE], "chat_template_kwargs": VARIABLES | {"unset": None}}
    )
    message = wire.to_message(getattr(explainer_pb2, request_type.__name__), request)
    received = parse_options(
        request_type, wire.decode_request_options(type(message), message.SerializeToString(), lambda fields: None)
    )
    assert json.dumps(received.chat_template_kwargs, sort_keys=True) == json.dumps(VARIABLES, sort_keys=True)


@pytest.mark.parametrize("request_type", [ExplainRequest, PredictRequest])
@pytest.mark.parametrize("content", [None, ""])
def test_tools_and_calls_keep_their_key_order_and_number_types_over_grpc(request_type, content):
    request = parse_options(
        request_type, {"messages": build_transcript(content=content), "tools": TOOLS, "target_message": -1}
    )
    message = wire.to_message(getattr(explainer_pb2, request_type.__name__), request)
    received = parse_options(
        request_type, wire.decode_request_options(type(message), message.SerializeToString(), lambda fields: None)
    )
    assert (received.messages, received.target_message) == (request.messages, -1)
    assert json.dumps(received.tools) == json.dumps(TOOLS)


@pytest.mark.parametrize("text", [json.dumps(TOOLS), str(TOOLS), [json.dumps(TOOLS)], [json.dumps(TOOLS[0])]])
def test_tools_parse_from_a_flag_or_a_cell(text):
    assert json.dumps(parse_option_text(ExplainRequest, "tools", text)) == json.dumps(TOOLS)


@pytest.mark.parametrize(
    ("tools", "problem"),
    [
        (TOOLS * 1025, "1025 tools"),
        ([{"name": "a" * (1 << 20)}], "bytes, over the limit"),
        (['{"a":' * 100_000 + "1" + "}" * 100_000], "more than 64 levels"),
        ([{"type": "web_search"}], r"tools\[0\] must be like"),
        (["secret"], r"tools\[0\] must be like"),
        ([{"name": "a", "default": b"secret"}], "JSON cannot encode"),
        (TOOLS[0], "expected `array`"),
    ],
    ids=["count", "bytes", "depth", "no name", "not JSON", "not encodable", "not a list"],
)
def test_invalid_tools_are_rejected(tools, problem):
    with pytest.raises(skerry.InvalidRequest, match=problem) as rejection:
        parse_options(ExplainRequest, {"messages": [USER_MESSAGE], "tools": tools})
    assert (rejection.value.field, "secret" in str(rejection.value)) == ("tools", False)


@pytest.mark.parametrize(
    ("request_type", "options"),
    [
        (ExplainRequest, {"target": "a"}),
        (ExplainRequest, {"target_token_ids": [1]}),
        (ExplainRequest, {"stop": ["a"]}),
        (ExplainRequest, {"max_new_tokens": 1}),
        (PredictRequest, {"targets": ["a"]}),
    ],
)
def test_target_message_excludes_other_targets(request_type, options):
    with pytest.raises(skerry.InvalidRequest, match="or target_message, not both"):
        parse_options(request_type, {"messages": convert_to_log(build_transcript()), "target_message": 0, **options})


def test_variables_are_counted_before_they_are_converted():
    data = explainer_pb2.ExplainRequest(chat_template_kwargs={f"v{n}": {} for n in range(65)}).SerializeToString()
    with pytest.raises(skerry.InvalidRequest, match="65 variables"):
        wire.decode_request_options(explainer_pb2.ExplainRequest, data, lambda fields: None)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"chat_template_kwargs": {"a": [1]}}, "got `array`"),
        ({"chat_template_kwargs": {"a": 2**63}}, "<="),
        ({"chat_template_kwargs": "a"}, "expected `object"),
        ({"chat_template_kwargs": {"a": "a" * 70_000}}, "bytes, over the limit"),
        ({"chat_template_kwargs": {f"v{n}": n for n in range(65)}}, "65 variables"),
        ({"chat_template_kwargs": {"a": 1}, "messages": None, "text": "Hi"}, "give messages"),
        ({"stop": ["a", ""]}, "is empty"),
    ],
)
def test_invalid_variables_and_stop_sequences_are_rejected(options, problem):
    with pytest.raises(skerry.InvalidRequest, match=problem) as rejection:
        parse_options(ExplainRequest, {"messages": [USER_MESSAGE]} | options)
    assert rejection.value.field == next(iter(options))


@pytest.mark.parametrize("serialize", [json.dumps, str], ids=["JSON", "pandas"])
def test_variables_parse_from_a_cell(serialize):
    assert parse_option_text(ExplainRequest, "chat_template_kwargs", serialize(VARIABLES)) == VARIABLES


def test_the_flag_reaches_the_template():
    flags = ["--model", ROOT / "tests/stored/model-2", "--messages", "user:the cat", "--chat-template-kwargs"]
    assert "'messages' is reserved" in run_cli("predict", *flags, '{"messages": 1}', check=False).stderr
    with pytest.raises(skerry.InvalidRequest, match="must be JSON like"):
        parse_option_text(ExplainRequest, "chat_template_kwargs", "a=1")


@pytest.mark.parametrize(
    ("text", "texts"),
    [
        ("The end, now", ["The end, now"]),
        ("[END]", ["[END]"]),
        ("[1]", ["[1]"]),
        ('"a"', ['"a"']),
        ('["\\n", "a b"]', ["\n", "a b"]),
        ("['\\n', 'a b']", ["\n", "a b"]),
        (['["a"]', "b c"], ['["a"]', "b c"]),
    ],
)
def test_a_flag_or_a_cell_is_one_stop_text_unless_the_cell_is_an_array(text, texts):
    assert parse_option_text(ExplainRequest, "stop", text) == texts
