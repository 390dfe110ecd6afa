"""Converts between protobuf messages and Python values with the same field names, using the messages' descriptors."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import msgspec
from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet

from skerry.errors import SkerryError, make_field_error
from skerry.requests import check_variable_count

Converter = Callable[[Any], Any]
Converters = Mapping[str, Converter | None]  # By field name. None leaves the value unchanged.

_MAX_BYTES_TO_LIST_FIELDS = 4096
_SPAN_TYPE = "skerry.v1.Span"  # In Python, (start, end) or (message, start, end).


def to_message[M: Message](message_type: type[M], value: Any) -> M:
    return message_type(**_convert_fields(msgspec.to_builtins(value), _build_writers(message_type.DESCRIPTOR)))


def to_result[T](result_type: type[T], message: Message | None) -> T:
    if message is None:
        raise SkerryError("the server's stream ended without a result")
    try:
        return msgspec.convert(_build_message_reader(message.DESCRIPTOR)(message), result_type)
    except msgspec.ValidationError as error:
        # A newer server may send an unknown enum value. One before 0.3 leaves `precision` empty in every response.
        advice = "the client and the server have incompatible versions; upgrade the older one"
        raise SkerryError(f"cannot decode the response: {advice} ({error})") from None


def decode_request_options(
    message_type: type[Message], data: bytes, check_counts: Callable[[Mapping[str, Any]], None]
) -> dict[str, Any]:
    """Return the options that the request in `data` sets. `check_counts` runs before any becomes a Python list."""
    try:
        message = message_type.FromString(data)
    except DecodeError:
        raise make_field_error("request", f"the bytes are not a valid {message_type.DESCRIPTOR.name}") from None
    fields = {field.name: value for field, value in message.ListFields()}
    check_counts(fields)
    _reject_unknown_fields(message)
    return _convert_fields(fields, _build_readers(message_type.DESCRIPTOR))


def _reject_unknown_fields(message: Message) -> None:
    """Reject unknown fields at any depth. Name one only in a small request: listing allocates an object per field."""
    size = message.ByteSize()
    unknown: Any = UnknownFieldSet(message) if size <= _MAX_BYTES_TO_LIST_FIELDS else []
    message.DiscardUnknownFields()
    if message.ByteSize() < size:
        field = f"field {unknown[0].field_number}" if len(unknown) else "a field"
        raise make_field_error("request", f"{field} is unknown to this server; upgrade servers before clients")


def _convert_fields(fields: dict[str, Any], converters: Converters) -> dict[str, Any]:
    return {name: convert(value) if (convert := converters.get(name)) else value for name, value in fields.items()}


def _read_message(readers: Converters, optional_fields: Sequence[str], message: Message) -> dict[str, Any]:
    values = {name: read(getattr(message, name)) if read else getattr(message, name) for name, read in readers.items()}
    for name in optional_fields:
        if not message.HasField(name):
            values[name] = None
    return values


@cache
def _build_message_reader(descriptor: Any) -> Converter:
    optional_fields = [field.name for field in descriptor.fields if field.containing_oneof]
    return partial(_read_message, _build_readers(descriptor), optional_fields)


def _get_enum_names(field: Any) -> dict[int, str]:
    prefix = field.enum_type.values[0].name.removesuffix("UNSPECIFIED")
    return {value.number: value.name.removeprefix(prefix).lower() for value in field.enum_type.values}


@cache
def _build_writers(descriptor: Any) -> Converters:
    """Return converters for the fields whose Python values protobuf does not accept. All of them are top-level."""
    writers: dict[str, Converter] = {}
    for field in descriptor.fields:
        if field.enum_type:
            writers[field.name] = {name: number for number, name in _get_enum_names(field).items()}.get
        elif field.message_type and field.message_type.full_name == _SPAN_TYPE:
            writers[field.name] = lambda spans: [
                dict(zip(("end", "start", "message"), span[::-1], strict=False)) for span in spans
            ]
        elif field.name == "tools":
            writers[field.name] = lambda tools: [json.dumps(tool, ensure_ascii=False) for tool in tools]
        elif field.name == "chat_template_kwargs":
            writers[field.name] = lambda values: {
                name: {f"{type(value).__name__}_value": value} for name, value in (values or {}).items()
            }
    return writers


@cache
def _build_readers(descriptor: Any) -> Converters:
    return {field.name: _build_reader(field) for field in descriptor.fields}


def _build_reader(field: Any) -> Converter | None:
    if field.enum_type:
        names = _get_enum_names(field)
        return lambda number: names.get(number, "unknown")
    if field.name == "chat_template_kwargs":
        return _read_variables
    if not field.message_type:
        return (lambda items: items[:]) if field.is_repeated else None
    is_span = field.message_type.full_name == _SPAN_TYPE
    read_item: Converter = _read_span if is_span else _build_message_reader(field.message_type)
    return (lambda items: list(map(read_item, items))) if field.is_repeated else read_item


def _read_variables(variables: Any) -> dict[str, Any]:
    check_variable_count(variables)
    return {name: value for name in variables for _, value in variables[name].ListFields()}


def _read_span(span: Any) -> tuple[int, ...]:
    return (span.message, span.start, span.end) if span.HasField("message") else (span.start, span.end)
