"""The HTTP handlers that call the model."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
from aiohttp import web

from skerry.call import Call
from skerry.errors import SkerryError, make_field_error
from skerry.requests import ExplainRequest, PredictRequest
from skerry.serving.dispatcher import Codec, Dispatcher
from skerry.serving.limiter import MAX_REQUEST_BYTES
from skerry.serving.monitor import CallMetadata
from skerry.serving.status import PayloadTooLarge
from skerry.web.accept import prefers_event_stream
from skerry.web.bodies import read_request
from skerry.web.protocol import CONNECTION
from skerry.web.responses import EventStreamWriter, JsonWriter, build_json_response

Encoder = Callable[[Any], bytes]

_METHODS = {"/v1/explain": "Explain", "/v1/predict": "Predict", "/v1/info": "Info", "/playground/explain": "Explain"}


def describe_request(request: web.Request) -> CallMetadata:
    """Describe `request` with the proto's method names, so that both frontends share log values and metric labels."""
    method = _METHODS.get(request.path, "other")
    if method == "Explain" and prefers_event_stream(request):
        method = "ExplainStream"
    return CallMetadata("http", method, f"{request.method} {request.path}", request.headers)


async def handle_info(dispatcher: Dispatcher, request: web.Request) -> web.StreamResponse:
    with dispatcher.track_call(describe_request(request), Call()):
        return build_json_response(msgspec.json.encode(dispatcher.model.info()))


async def handle_predict(dispatcher: Dispatcher, request: web.Request) -> web.StreamResponse:
    codec = Codec(partial(read_request, PredictRequest), msgspec.json.encode)
    return await _handle_call(dispatcher, request, codec, Call(), JsonWriter(request))


async def handle_explain(
    dispatcher: Dispatcher, request: web.Request, encode: Encoder = msgspec.json.encode
) -> web.StreamResponse:
    """Respond with JSON, or with events if the request prefers them. `encode` also encodes partial results."""
    codec = Codec(partial(read_request, ExplainRequest), encode)
    if not prefers_event_stream(request):
        return await _handle_call(dispatcher, request, codec, Call(), JsonWriter(request))
    stream = EventStreamWriter(request)

    async def send_progress(done: int, total: int) -> None:
        await stream.send_event("progress", msgspec.json.encode({"done": done, "total": total}))

    async def send_partial(result: object) -> None:
        await stream.send_event("partial", await asyncio.to_thread(encode, result))

    return await _handle_call(dispatcher, request, codec, Call(progress=send_progress, partial=send_partial), stream)


async def _handle_call(
    dispatcher: Dispatcher, request: web.Request, codec: Codec, call: Call, writer: JsonWriter
) -> web.StreamResponse:
    try:
        with dispatcher.track_call(describe_request(request), call):
            call.timeout = _parse_timeout(request)
            _check_body_size(request.content_length or 0)
            result = await dispatcher.dispatch_call(partial(_read_body, request), request[CONNECTION], codec, call)
            return await writer.send_result(result)
    except SkerryError as error:
        return await writer.send_error(error)


def _parse_timeout(request: web.Request) -> float | None:
    if request.query.keys() - {"timeout"}:
        raise make_field_error("request", "the only query parameter is timeout; send options in the body")
    try:
        timeout_s = float(request.query.get("timeout", "inf"))
    except ValueError:
        timeout_s = 0
    if not timeout_s > 0:
        raise make_field_error("timeout", "must be a number of seconds above 0")
    return timeout_s


async def _read_body(request: web.Request) -> bytes:
    """Receive the body. `request.read` would keep a copy of it until the call ends."""
    body = bytearray()
    try:
        async for chunk in request.content.iter_any():
            body += chunk
            _check_body_size(len(body))
    except web.RequestPayloadError, ConnectionError:
        raise make_field_error("request", "the body is truncated, or its chunked encoding is malformed") from None
    return bytes(body)


def _check_body_size(size: int) -> None:
    if size > MAX_REQUEST_BYTES:
        message = f"request: the body is over the limit of {MAX_REQUEST_BYTES} bytes"
        raise PayloadTooLarge(message, "request", "SIZE_LIMIT", size, MAX_REQUEST_BYTES)
