"""Builds a template's `messages` and `tools` variables, and detects the tool data that a template drops."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from skerry.errors import make_field_error
from skerry.messages import FunctionCall, Message, Tool, ToolCall, decode_json_object

Variables = dict[str, Any]

_PROBE_PREFIX = "Qz7x"  # With 5 hex digits, a probe has the 9 alphanumeric characters that Mistral requires of an id.
_PROBE = re.compile(_PROBE_PREFIX + "[0-9a-f]{5}")


class CallFormat(NamedTuple):
    """How a template receives a message that has tool calls."""

    null_content: str | None
    decodes_arguments: bool


# In order of preference. Some templates fail on a null content, and some concatenate `arguments` as a string.
CALL_FORMATS = CallFormat(None, True), CallFormat("", True), CallFormat(None, False), CallFormat("", False)


def build_variables(messages: Sequence[Message], tools: Sequence[Tool], call_format: CallFormat) -> Variables:
    """Return `messages` and `tools` as a caller of transformers' `apply_chat_template` passes them."""
    return {"messages": [_build_message(message, call_format) for message in messages], "tools": list(tools) or None}


def map_strings(function: Callable[[str], str], value: Any) -> Any:
    """Return a copy of a JSON value with `function` applied to every string and key."""
    if isinstance(value, dict):
        return {function(key): map_strings(function, item) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(function, item) for item in value]
    return function(value) if isinstance(value, str) else value


def check_nothing_dropped(variables: Variables, render: Callable[[Variables], str]) -> None:
    """Render with a unique probe string in each tool, call and name, and reject the first one that is missing."""
    probed, paths = map_strings(str, variables), dict[str, str]()

    def create_probe(path: str) -> str:
        probe = f"{_PROBE_PREFIX}{len(paths):05x}"
        paths[probe] = path
        return probe

    for index, tool in enumerate(probed["tools"] or ()):
        tool.get("function", tool)["name"] = create_probe(f"tools[{index}]")
    follows_call = False
    for index, message in enumerate(probed["messages"]):
        for call_index, call in enumerate(message.get("tool_calls", ())):
            function, path = call["function"], f"messages[{index}].tool_calls[{call_index}]"
            function["name"], follows_call = create_probe(path), True
            probe = create_probe(f"{path}.function.arguments")
            function["arguments"] = {probe: probe} if isinstance(function["arguments"], dict) else probe
        # A result's id and name only link it to its call. Most templates express that link by order alone.
        if not (follows_call and message["role"] == "tool"):
            keys = [key for key in ("tool_call_id", "name") if key in message]
            message |= {key: create_probe(f"messages[{index}].{key}") for key in keys}
    rendered = set(_PROBE.findall(render(probed))) if paths else set()
    for probe, path in paths.items():
        if probe not in rendered:
            field = path.partition("[")[0]
            raise make_field_error(
                field, f"the model's template drops {path}; remove it, or use a model that supports it"
            )


def _build_message(message: Message, call_format: CallFormat) -> Variables:
    is_null = message.content is None and bool(message.tool_calls)
    calls = [_build_call(call, call_format) for call in message.tool_calls]
    optional = {"tool_calls": calls, "tool_call_id": message.tool_call_id, "name": message.name}
    required = {"role": message.role, "content": call_format.null_content if is_null else message.text}
    return required | {key: value for key, value in optional.items() if value}  # Templates test for a key's presence.


def _build_call(call: ToolCall, call_format: CallFormat) -> Variables:
    arguments = _decode_arguments(call.function) if call_format.decodes_arguments else call.function.arguments
    function = {"name": call.function.name, "arguments": arguments}
    return ({"id": call.id} if call.id else {}) | {"type": call.type, "function": function}


def _decode_arguments(function: FunctionCall) -> Variables | str:
    """Arguments that are not a JSON object, as a model may write them, stay a string."""
    decoded = decode_json_object(function.arguments or "{}", "messages")
    return function.arguments if decoded is None else decoded
