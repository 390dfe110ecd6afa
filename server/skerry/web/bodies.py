"""The JSON bodies of HTTP requests and errors."""

import json
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from skerry.errors import InvalidRequest, Overloaded, Reason, SkerryError, check_limit, make_field_error
from skerry.explainer.limits import SizeLimits
from skerry.options import get_option_types, parse_options
from skerry.serving.status import STATUSES

MAX_JSON_VALUES = 500_000  # Each becomes a Python object. Over twice the token count of the longest prompt.


@dataclass(frozen=True)
class Error:
    """Why a call failed. An invalid request has `field` and `reason`, and for a limit `amount` and `limit`."""

    code: str
    message: str
    field: str | None = None
    reason: Reason | None = None
    amount: int | None = None
    limit: int | None = None
    retry_after: float | None = None


@dataclass(frozen=True)
class Failure:
    """The body of every response that is not a result."""

    error: Error


def describe_error(error: SkerryError) -> Failure:
    details = vars(error) if isinstance(error, InvalidRequest | Overloaded) else {}
    return Failure(Error(STATUSES[type(error)].code, str(error), **details))


def read_request[T](request_type: type[T], data: bytes, limits: SizeLimits) -> T:
    """Parse a JSON object of options, and validate it as a `request_type`."""
    try:
        options = _decode_json(data)
        option_types = get_option_types(cast(type, request_type))
        for name in options:
            if name not in option_types:  # `parse_options` would use it as the error's field, which is logged.
                raise make_field_error("request", f"{name[:40]!r} is not an option; use {', '.join(option_types)}")
        if isinstance(messages := options.get("messages"), list):  # Before `parse_options` converts each one.
            limits.check_counts({"messages": messages})
        return parse_options(request_type, options)
    except RecursionError:
        raise make_field_error("request", "the JSON is nested too deeply") from None


def _decode_json(data: bytes) -> dict[str, Any]:
    if len(data) > MAX_JSON_VALUES:
        check_limit("request", "SIZE_LIMIT", count_json_values(data), MAX_JSON_VALUES, "JSON values")
    try:
        options = json.loads(data.decode("utf-8-sig"))  # msgspec misreports a lone surrogate.
    except UnicodeDecodeError:
        raise make_field_error("request", "the body is not UTF-8") from None
    except ValueError as error:
        raise make_field_error("request", f"the body is not valid JSON: {error}") from None
    if not isinstance(options, dict):
        raise make_field_error("request", 'the body must be a JSON object, such as {"text": "Hi"}')
    return options


def count_json_values(data: bytes) -> int:
    """Return an upper bound on the nested JSON values in `data`, without parsing. Each follows a `[`, `{` or `,`."""
    characters = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    is_outside_strings = ~np.logical_xor.accumulate(characters == ord('"'))
    return sum(int(np.count_nonzero((characters == delimiter) & is_outside_strings)) for delimiter in b"[{,")
