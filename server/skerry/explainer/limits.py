"""The limits on a request's size that can be checked without a tokenizer."""

import json
from collections.abc import Mapping, Sized
from dataclasses import dataclass
from typing import Any

from skerry.errors import check_limit
from skerry.messages import MAX_TOOLS
from skerry.requests import Request

_BYTES_PER_TOKEN = 64
_MAX_SCOPE_BYTES = 4096
_MAX_STOPS = 64
_MAX_STOPS_BYTES = 1024
_MAX_TARGETS = 10_000
_MAX_TARGETS_BYTES = 1 << 20


@dataclass(frozen=True)
class SizeLimits:
    context_tokens: int

    def check_counts(self, fields: Mapping[str, Any]) -> None:
        """Reject a request by its sizes alone. `fields` may be JSON, protobuf fields or a converted request's."""
        for field, items in fields.items():
            if field.endswith("token_ids"):
                self.check_context(field, len(items), "tokens")
            elif field in ("features", "frozen", "masked"):
                check_limit(field, "SIZE_LIMIT", len(items), self.context_tokens, "spans")
            elif field == "messages":
                check_limit(field, "SIZE_LIMIT", len(items), self.context_tokens, "messages")
                check_limit(field, "SIZE_LIMIT", sum(map(_count_tool_calls, items)), self.context_tokens, "tool calls")
            elif field == "tools":
                check_limit(field, "SIZE_LIMIT", len(items), MAX_TOOLS, "tools")
            elif field == "targets":
                check_limit(field, "SIZE_LIMIT", len(items), _MAX_TARGETS, "continuations")
            elif field == "stop":
                check_limit(field, "SIZE_LIMIT", len(items), _MAX_STOPS, "texts")
                check_limit(field, "SIZE_LIMIT", sum(map(_count_bytes, items)), _MAX_STOPS_BYTES, "bytes")
            elif field in ("text", "text_pair", "target", "contrast", "baseline"):
                self._check_bytes(field, items or "")
            elif field == "cache_scope":
                check_limit(field, "SIZE_LIMIT", _count_bytes(items), _MAX_SCOPE_BYTES, "bytes")

    def check_request(self, request: Request) -> None:
        """Check a converted request's counts, and then the bytes in its lists of texts."""
        fields = vars(request)
        self.check_counts(fields)
        self._check_bytes("messages", "".join(text for message in request.messages for text in message.list_strings()))
        self._check_bytes("tools", "".join(json.dumps(tool, ensure_ascii=False) for tool in request.tools))
        targets = fields.get("targets", ())
        check_limit("targets", "SIZE_LIMIT", sum(map(_count_bytes, targets)), _MAX_TARGETS_BYTES, "bytes")
        self._check_bytes("targets", max(targets, key=_count_bytes, default=""))

    def check_context(self, field: str, length: int, unit: str) -> None:
        check_limit(field, "CONTEXT_LIMIT", length, self.context_tokens, unit, "that is the model's context")

    def check_masked_context(self, length: int) -> None:
        self.check_context("baseline", length, "tokens of masked prompt and target")

    def _check_bytes(self, field: str, text: str) -> None:
        check_limit(field, "SIZE_LIMIT", _count_bytes(text), _BYTES_PER_TOKEN * self.context_tokens, "bytes")


def _count_tool_calls(message: Any) -> int:
    """`message` is a `Message`, its protobuf form, or unchecked JSON."""
    calls = message.get("tool_calls") if isinstance(message, dict) else getattr(message, "tool_calls", None)
    return len(calls) if isinstance(calls, Sized) else 0


def _count_bytes(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())
