"""Serves one HTTP connection with aiohttp, adding a header timeout and JSON errors for malformed requests."""

import asyncio
import logging
import socket
import ssl
from collections.abc import Callable
from contextlib import nullcontext
from typing import cast

from aiohttp import hdrs, web
from aiohttp.http_exceptions import LineTooLong
from aiohttp.typedefs import Handler

from skerry.errors import InvalidRequest, SkerryError, make_field_error
from skerry.serving.connections import HEADER_TIMEOUT_S, Connection
from skerry.serving.limiter import READ_BUFFER_BYTES
from skerry.web.responses import COMMON_HEADERS, build_error_response

CONNECTION = web.RequestKey("connection", Connection)

_KEEPALIVE_TIMEOUT_S = 620  # Load balancers keep idle connections for up to 600 s, and must close first.
_MAX_LINE_BYTES = 8190
_MAX_HEADER_COUNT = 128
_DISABLED_LOGGER = logging.Logger("aiohttp", logging.CRITICAL)  # It would quote malformed requests, keys included.


async def serve_connection(
    runner: web.AppRunner, tls: ssl.SSLContext | None, client: socket.socket, connection: Connection
) -> None:
    """Serve requests until the connection closes. The runner's application needs the `track_request` middleware."""
    if runner.server is None:  # It has been cleaned up.
        return
    protocol = _Protocol(runner.server, connection)
    transport, _ = await asyncio.get_running_loop().connect_accepted_socket(
        lambda: protocol, client, ssl=tls, ssl_handshake_timeout=HEADER_TIMEOUT_S if tls else None
    )
    try:
        await protocol.closed.wait()
    finally:
        transport.abort()


@web.middleware
async def track_request(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Stop the header timeout, and set `request[CONNECTION]`."""
    protocol = cast(_Protocol, request.protocol)
    request[CONNECTION] = protocol.connection
    protocol.stop_header_timeout(is_body_complete=request.content.is_eof)
    with nullcontext() if request.body_exists else protocol.connection.track_call():  # A body may never arrive.
        return await handler(request)


class _Protocol(web.RequestHandler):
    def __init__(self, server: web.Server, connection: Connection) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            logger=_DISABLED_LOGGER,
            auto_decompress=False,
            read_bufsize=READ_BUFFER_BYTES // 2,  # It stops reading at twice this.
            keepalive_timeout=_KEEPALIVE_TIMEOUT_S,
            max_line_size=_MAX_LINE_BYTES,
            max_field_size=_MAX_LINE_BYTES,
            max_headers=_MAX_HEADER_COUNT,
        )
        self.connection, self.closed = connection, asyncio.Event()
        self._header_timer: asyncio.TimerHandle | None = None
        self._expects_headers: Callable[[], bool] = lambda: True
        self._is_handling = False

    def stop_header_timeout(self, is_body_complete: Callable[[], bool]) -> None:
        """Call this when a request's headers are complete. The next request's first byte restarts the timeout."""
        self._cancel_header_timer()
        self._expects_headers, self._is_handling = is_body_complete, True

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._start_header_timer()

    def data_received(self, data: bytes) -> None:
        self.connection.record_data(len(data))
        if data and not self._is_handling and self._expects_headers():
            self._start_header_timer()
        super().data_received(data)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._cancel_header_timer()
        self.closed.set()
        super().connection_lost(exc)

    def handle_error(
        self, request: web.BaseRequest, status: int = 500, exc: BaseException | None = None, message: str | None = None
    ) -> web.StreamResponse:
        """Replace aiohttp's plain-text error, whose `message` quotes the request."""
        super().handle_error(request, status)  # Raises if a response has already begun.
        return _build_final_response(_convert_parse_error(exc) if status == 400 else SkerryError("internal error"))

    async def finish_response(
        self, request: web.BaseRequest, resp: web.StreamResponse, start_time: float | None
    ) -> tuple[web.StreamResponse, bool]:
        if isinstance(resp, web.HTTPExpectationFailed):  # Raised before any middleware, and quotes the header.
            resp = _build_final_response(make_field_error("request", f"the {hdrs.EXPECT} header must be 100-continue"))
        self._is_handling = False
        return await super().finish_response(request, resp, start_time)

    def _start_header_timer(self) -> None:
        if self._header_timer is None:
            self._header_timer = asyncio.get_running_loop().call_later(HEADER_TIMEOUT_S, self.force_close)

    def _cancel_header_timer(self) -> None:
        if self._header_timer is not None:
            self._header_timer.cancel()
            self._header_timer = None


def _convert_parse_error(error: BaseException | None) -> InvalidRequest:
    if isinstance(error, LineTooLong):
        message = f"request: the URL or a header is over the limit of {_MAX_LINE_BYTES} bytes"
        return InvalidRequest(message, "request", "SIZE_LIMIT", limit=_MAX_LINE_BYTES)
    return make_field_error(
        "request", f"the bytes are not valid HTTP/1.1, or there are over {_MAX_HEADER_COUNT} headers"
    )


def _build_final_response(error: SkerryError) -> web.Response:
    """Return an error response after which the connection is closed."""
    response = build_error_response(error)
    response.headers.update(COMMON_HEADERS)
    response.force_close()
    return response
