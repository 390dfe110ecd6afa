"""The option values that a chat template writes into the prompt as JSON, so that their keys and order matter."""

from collections.abc import Callable
from typing import Any

import msgspec

_VERBATIM_KEYS = ("tools", "arguments")


def map_verbatim_values(options: Any, function: Callable[[Any], Any]) -> Any:
    """Return a copy of `options` with `function` applied to `tools` and to each tool call's `arguments`."""
    if isinstance(options, list):
        return [map_verbatim_values(item, function) for item in options]
    if not isinstance(options, dict):
        return options
    return {
        key: function(value) if key in _VERBATIM_KEYS else map_verbatim_values(value, function)
        for key, value in options.items()
    }


def preserve_key_order(options: dict[str, Any]) -> Any:
    """Encode the verbatim values now, so that a digest that sorts keys still covers their order."""
    return map_verbatim_values(options, lambda value: msgspec.Raw(msgspec.json.encode(value)))
