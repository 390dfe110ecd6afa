"""A chat's messages and tool definitions, and their parsers for the formats of OpenAI's clients."""

import json
from typing import Annotated, Any, Literal

import msgspec

from skerry.errors import check_limit, make_field_error

MAX_TOOLS = 1024
_MAX_TOOLS_BYTES = 1 << 20
_MAX_JSON_DEPTH = 64

# Templates write a role among their own text. Without the lookahead, Python's `$` accepts a trailing newline.
Role = Annotated[str, msgspec.Meta(pattern=r"^[a-z_]{1,32}$(?!\n)")]
Tool = dict[str, Any]  # Its key order and number types determine the tokens.

# Keys that OpenAI's client derives from the other keys. No model reads them.
DERIVED_KEYS = ("annotations", "parsed", "parsed_arguments", "index")


class FunctionCall(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A function's name, and its arguments as the text of a JSON object."""

    name: Annotated[str, msgspec.Meta(min_length=1)]
    arguments: str = ""


class ToolCall(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One call in an assistant's message."""

    function: FunctionCall
    id: str = ""
    type: Literal["function"] = "function"


class Message(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One turn of a chat."""

    role: Role
    content: str | None = None
    frozen: bool = False
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""
    name: str = ""

    @property
    def text(self) -> str:
        return self.content or ""

    def list_strings(self) -> list[str]:
        """Return every string that the message can add to a prompt, except its role."""
        calls = (text for call in self.tool_calls for text in (call.id, call.function.name, call.function.arguments))
        return [self.text, self.tool_call_id, self.name, *calls]


def read_messages(messages: Any) -> Any:
    """Convert messages as OpenAI's clients and Parquet write them into `Message`'s form. Types are checked later."""
    if not isinstance(messages, list | tuple):
        return messages
    return [_read_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def read_tools(tools: Any) -> Any:
    """Convert each tool, an object or its JSON text, into an object of JSON values."""
    if not isinstance(tools, list | tuple):
        return tools
    check_limit("tools", "SIZE_LIMIT", len(tools), MAX_TOOLS, "tools")
    texts = [_encode_json(tool, "tools", f"tools[{index}]") for index, tool in enumerate(tools)]
    check_limit("tools", "SIZE_LIMIT", sum(len(text.encode()) for text in texts), _MAX_TOOLS_BYTES, "bytes")
    return [_read_tool(text, f"tools[{index}]") for index, text in enumerate(texts)]


def decode_json_object(text: str, field: str) -> dict[str, Any] | None:
    """Return the object that `text` encodes, or `None` if it is not a valid JSON object."""
    depth_error = make_field_error(field, f"a JSON object is nested more than {_MAX_JSON_DEPTH} levels deep")
    try:
        decoded = msgspec.json.decode(text, type=dict[str, Any])
    except msgspec.DecodeError:
        return None
    except RecursionError:
        raise depth_error from None
    level: list[Any] = [decoded]
    for _ in range(_MAX_JSON_DEPTH):
        children = (
            child for container in level for child in (container.values() if isinstance(container, dict) else container)
        )
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return decoded
    raise depth_error


def _encode_json(value: Any, field: str, path: str) -> str:
    """Return the JSON text of `value`. A string is taken to be JSON text already."""
    try:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, allow_nan=False)
    except TypeError, ValueError:
        raise make_field_error(
            field, f"{path} contains a value that JSON cannot encode, such as NaN or bytes"
        ) from None


def _read_tool(text: str, path: str) -> Tool:
    tool = decode_json_object(text, "tools") or {}
    match tool.get("function", tool):
        case {"name": str()}:
            return tool
    raise make_field_error(
        "tools", f'{path} must be like {{"type": "function", "function": {{"name": "get_weather"}}}}'
    )


def _read_message(message: Any, path: str) -> Any:
    if not isinstance(message, dict):
        return message
    message = _select_keys(Message.__struct_fields__, message, path)
    if isinstance(parts := message.get("content"), list | tuple):
        message["content"] = "".join(_read_part(part, f"{path}.content[{index}]") for index, part in enumerate(parts))
    if isinstance(calls := message.get("tool_calls"), list | tuple):
        message["tool_calls"] = [_read_call(call, f"{path}.tool_calls[{index}]") for index, call in enumerate(calls)]
    return message


def _read_call(call: Any, path: str) -> Any:
    if not isinstance(call, dict):
        return call
    call = _select_keys(ToolCall.__struct_fields__, call, path)
    call["type"] = call.get("type") or "function"
    if isinstance(function := call.get("function"), dict):
        function = _select_keys(FunctionCall.__struct_fields__, function, f"{path}.function")
        arguments = _encode_json(function.get("arguments", ""), "messages", f"{path}.function.arguments")
        call["function"] = function | {"arguments": arguments}
    return call


def _read_part(part: Any, path: str) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            _select_keys(("type", "text"), part, path)
            return text
        case {"type": str(part_type)} if part_type != "text":
            raise make_field_error(
                "messages", f"{path} is of the type {part_type[:40]!r}, but only text can be explained"
            )
    raise make_field_error("messages", f'{path} must be like {{"type": "text", "text": "Hi"}}')


def _select_keys(keys: tuple[str, ...], entries: dict[Any, Any], path: str) -> dict[str, Any]:
    """Return the non-null entries among `keys`. Reject any other entry, unless it is empty or derived."""
    for key, value in entries.items():
        if key not in keys and key not in DERIVED_KEYS and value not in (None, [], ()):
            raise make_field_error("messages", f"{path} has {str(key)[:40]!r}, but Skerry reads only {', '.join(keys)}")
    return {key: entries[key] for key in keys if entries.get(key) is not None}
