"""Writes a call's response: one JSON document, or a stream of server-sent events."""

import asyncio
import json
import math
import re
from collections.abc import Awaitable

import msgspec
from aiohttp import hdrs, web

from skerry.errors import Overloaded, SkerryError, Unauthenticated
from skerry.serving.status import STATUSES
from skerry.web.bodies import describe_error

EVENT_STREAM = "text/event-stream"
COMMON_HEADERS = {hdrs.CACHE_CONTROL: "no-store", hdrs.SERVER: "skerry", "X-Content-Type-Options": "nosniff"}

_WRITE_TIMEOUT_S = 60  # A slower client is disconnected, so that the response's memory is freed.


def build_json_response(body: bytes, status: int = 200) -> web.Response:
    return web.Response(body=body, status=status, content_type="application/json")


def build_error_response(error: SkerryError) -> web.Response:
    response = build_json_response(msgspec.json.encode(describe_error(error)), STATUSES[type(error)].http)
    if isinstance(error, Overloaded):
        response.headers[hdrs.RETRY_AFTER] = str(math.ceil(error.retry_after))
    elif isinstance(error, Unauthenticated):
        response.headers[hdrs.WWW_AUTHENTICATE] = "Bearer"
    return response


def _escape_non_ascii(document: bytes) -> bytes:
    """Return equivalent JSON in ASCII. Clients' line iterators split at U+2028 and U+0085, or assume Latin-1."""
    return re.sub(rb"[\x80-\xff]+", lambda match: json.dumps(match[0].decode())[1:-1].encode(), document)


class JsonWriter:
    """Writes a response of one JSON document."""

    def __init__(self, request: web.Request) -> None:
        self._request = request

    async def send_result(self, result: bytes) -> web.StreamResponse:
        response = build_json_response(result)
        await self._await_write(response.prepare(self._request))
        await self._await_write(response.write_eof())
        return response

    async def send_error(self, error: SkerryError) -> web.StreamResponse:
        return build_error_response(error)

    async def _await_write(self, write: Awaitable[object]) -> None:
        try:
            async with asyncio.timeout(_WRITE_TIMEOUT_S):
                await write
        except ConnectionError, TimeoutError:  # The client has disconnected or is not reading.
            if self._request.transport is not None:
                self._request.transport.abort()
            raise asyncio.CancelledError from None


class EventStreamWriter(JsonWriter):
    """Writes server-sent events. Headers are sent with the first event, so that a rejection keeps its HTTP status."""

    def __init__(self, request: web.Request) -> None:
        super().__init__(request)
        no_buffering = {"X-Accel-Buffering": "no"}  # For nginx.
        self._response = web.StreamResponse(
            headers={hdrs.CONTENT_TYPE: f"{EVENT_STREAM}; charset=utf-8", **no_buffering}
        )

    async def send_event(self, event: str, data: bytes) -> None:
        """Send one event. `data` is JSON on one line."""
        await self._await_write(self._response.prepare(self._request))
        await self._await_write(
            self._response.write(b"event: %b\ndata: %b\n\n" % (event.encode(), _escape_non_ascii(data)))
        )

    async def send_result(self, result: bytes) -> web.StreamResponse:
        await self.send_event("result", result)
        return self._response

    async def send_error(self, error: SkerryError) -> web.StreamResponse:
        if not self._response.prepared:
            return build_error_response(error)
        await self.send_event("error", msgspec.json.encode(describe_error(error)))
        return self._response
