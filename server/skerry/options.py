"""Declares options as the fields of a dataclass, checks their values, and reads them from text.

Flags and batch columns are derived from such a declaration. A request's options are also written out in `keywords.py`,
in the docstrings of `model.py` and in the proto; a test checks that those match it.
"""

import ast
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import field
from functools import cache
from typing import Annotated, Any, cast

import msgspec
import msgspec.inspect

from skerry.errors import InvalidRequest, make_field_error

Count = Annotated[int, msgspec.Meta(ge=0, le=2**31 - 1)]
Positive = Annotated[int, msgspec.Meta(ge=1, le=2**63 - 1)]


_BOOLS = dict.fromkeys(["true", "yes", "on", "1"], True) | dict.fromkeys(["false", "no", "off", "0"], False)
_PARSE_ERRORS = (KeyError, ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


def option[T](default: T, description: str, read: Callable[[Any], Any] | None = None) -> T:
    """Return a dataclass field. `read` converts alternative forms of a value to the declared type before validation."""
    return field(default=default, metadata={"help": description, "read": read})


@cache
def get_option_types(declaration: type) -> dict[str, msgspec.inspect.Type]:
    """Return each option's type, without the `None` that means "not given"."""
    type_info = msgspec.inspect.type_info(declaration)
    assert isinstance(type_info, msgspec.inspect.DataclassType | msgspec.inspect.StructType)
    return {
        item.name: item.type.types[0] if isinstance(item.type, msgspec.inspect.UnionType) else item.type
        for item in type_info.fields
    }


def parse_options[T](declaration: type[T], values: Mapping[str, Any]) -> T:
    """Validate `values` against a dataclass of options. `None` gives an option its default."""
    option_types = get_option_types(cast(type, declaration))
    provided = {}
    for name, value in values.items():
        if name not in option_types:
            raise make_field_error(name, f"no such option; the options are {', '.join(option_types)}")
        if value is not None:
            read = cast(Any, declaration).__dataclass_fields__[name].metadata.get("read")
            provided[name] = read(_convert_to_builtins(name, value)) if read else _convert_to_builtins(name, value)
    try:
        return msgspec.convert(provided, declaration)
    except msgspec.ValidationError as error:
        if isinstance(error.__cause__, InvalidRequest):  # From the dataclass's own checks.
            raise error.__cause__ from None
        problem, _, path = str(error).rpartition(" - at `$.")
        name = path.split("[")[0].rstrip("`")
        if isinstance(option_type := option_types[name], msgspec.inspect.LiteralType):
            problem = f"must be one of {', '.join(map(str, option_type.values))}"
        location = f" (at {path.rstrip('`')})" if "." in path else ""
        raise make_field_error(name, problem[0].lower() + problem[1:] + location) from None


def _convert_to_builtins(name: str, value: Any) -> Any:
    """Convert arrays, array scalars, sequences and mappings to built-in types. Reject text that is invalid Unicode."""

    def unwrap(item: Any) -> Any:
        if isinstance(item, Mapping):
            return dict(item)
        if hasattr(item, "model_dump"):  # A Pydantic model, such as a message that OpenAI's client returned.
            return item.model_dump()
        return list(item) if isinstance(item, Sequence) else item.tolist()

    try:
        value = msgspec.to_builtins(value, builtin_types=[bytes], enc_hook=unwrap)
        msgspec.msgpack.encode(value)
    except UnicodeEncodeError:
        raise make_field_error(name, "contains a lone surrogate, which is not valid Unicode") from None
    except RecursionError:
        raise make_field_error(name, "is nested too deeply") from None
    except AttributeError, TypeError, OverflowError:
        raise make_field_error(name, f"cannot take this {type(value).__name__}") from None
    return value


def parse_option_text(declaration: type, name: str, text: str | list[str]) -> Any:
    """Parse an option from a flag, an environment variable or a table cell: `3`, `yes`, `1 2 3`, `0:4 5:9`, or JSON.

    Tools are JSON. Messages are JSON, or as flags `ROLE:CONTENT` each. For an option that takes several strings,
    each flag is one string, and so is a cell, unless it is a JSON array of strings.
    """
    option_type = get_option_types(declaration)[name]
    try:
        return _parse_value(option_type, text)
    except _PARSE_ERRORS:
        descriptions = {
            msgspec.inspect.BoolType: "true or false",
            msgspec.inspect.IntType: "a whole number without separators",
            msgspec.inspect.VarTupleType: "like 1 2 3, or 0:4 5:9",
        }
        if name == "messages":
            raise make_field_error(
                name, 'must be ROLE:CONTENT, or JSON like [{"role": "user", "content": "Hi"}]'
            ) from None
        if name == "tools":
            raise make_field_error(
                name, 'must be JSON like [{"type": "function", "function": {"name": "add"}}]'
            ) from None
        if isinstance(option_type, msgspec.inspect.DictType):
            raise make_field_error(name, 'must be JSON like {"enable_thinking": false}') from None
        raise make_field_error(
            name, f"must be {descriptions.get(type(option_type), 'a number')}, not {text!r}"
        ) from None


def _parse_value(option_type: msgspec.inspect.Type, text: Any) -> Any:
    match option_type:
        case msgspec.inspect.StrType():
            return text
        case msgspec.inspect.VarTupleType(item_type=msgspec.inspect.StructType()):
            return [
                message for flag in ([text] if isinstance(text, str) else text) for message in _parse_messages(flag)
            ]
        case msgspec.inspect.VarTupleType(item_type=msgspec.inspect.DictType()):
            decoded = map(_decode_literal, [text] if isinstance(text, str) else text)
            return [item for value in decoded for item in (value if isinstance(value, list) else [value])]
        case msgspec.inspect.VarTupleType(min_length=2):
            return [int(number) for number in text.split(":")]
        case msgspec.inspect.VarTupleType(item_type=msgspec.inspect.StrType()):
            return _parse_strings(text) if isinstance(text, str) else text
        case msgspec.inspect.VarTupleType(item_type=item):
            text = (text if isinstance(text, str) else " ".join(text)).strip()
            if text.startswith("["):
                return msgspec.json.decode(text)
            return [_parse_value(item, word) for word in text.replace(",", " ").split()]
        case msgspec.inspect.DictType():
            return _decode_literal(text)
        case msgspec.inspect.BoolType():
            return _BOOLS[text.strip().lower()]
        case msgspec.inspect.LiteralType():
            return text.strip().lower()
        case msgspec.inspect.IntType():
            number = float(text.replace(",", "."))  # Spreadsheets write 3 as 3.0, 3,00 or 3E+00.
            if not number.is_integer() or re.search(r"[.,]\d{3}\s*$", text):  # 16.000 may be sixteen thousand.
                raise ValueError
            return int(number)
        case _:
            return float(text)


def _decode_literal(text: str) -> Any:
    """Decode JSON, or a Python list or dict literal as pandas writes one into a table cell."""
    if re.match(r"\s*[\[{][\s{]*'", text):
        return ast.literal_eval(text.strip())
    return msgspec.json.decode(text)


def _parse_strings(cell: str) -> list[str]:
    with suppress(*_PARSE_ERRORS):
        return msgspec.convert(_decode_literal(cell), list[str])
    return [cell]


def _parse_messages(text: str) -> Any:
    if text.lstrip().startswith("["):
        return _decode_literal(text)
    role, content = text.split(":", 1)
    return [{"role": role, "content": content.removeprefix(" ")}]
