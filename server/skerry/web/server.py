"""The HTTP frontend: its listener, TLS context and shutdown."""

import asyncio
import ssl
from functools import partial
from typing import Any

from aiohttp import web

from skerry.errors import Unavailable, make_field_error
from skerry.serving.access import AccessPolicy, format_address
from skerry.serving.config import ServerConfig
from skerry.serving.connections import ConnectionPool, Listener
from skerry.serving.dispatcher import Dispatcher
from skerry.web.app import make_app
from skerry.web.protocol import serve_connection

_SHUTDOWN_TIMEOUT_S = 0.5  # For the last responses, after draining. aiohttp may wait twice as long.


class HttpFrontend:
    """The HTTP server. The constructor binds its port."""

    def __init__(
        self, config: ServerConfig, port: int, access: AccessPolicy, dispatcher: Dispatcher, connections: ConnectionPool
    ) -> None:
        tls = _create_tls_context(config) if config.tls_cert else None
        self._runner = web.AppRunner(
            make_app(access, dispatcher),
            handler_cancellation=True,  # A closed connection stops the work.
            shutdown_timeout=_SHUTDOWN_TIMEOUT_S,
        )
        try:
            self._listener = Listener(connections, access.ip, port, partial(serve_connection, self._runner, tls))
        except OSError:
            address = format_address(access.ip, port)
            raise Unavailable(f"cannot serve HTTP on {address}: the port is in use or not allowed") from None
        self.url = f"{'https' if tls else 'http'}://{self._listener.address}"

    async def start(self) -> None:
        await self._runner.setup()
        self._listener.start()

    async def stop(self, drained: asyncio.Future[Any], timeout_s: float) -> None:
        """Reject new connections, and close the others once `drained` is done, or after `timeout_s`."""
        self._listener.stop()
        await asyncio.wait([drained], timeout=timeout_s)
        await self._runner.cleanup()


def _create_tls_context(config: ServerConfig) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(config.tls_cert, config.tls_key)
        if config.tls_client_ca:
            context.load_verify_locations(config.tls_client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
    except OSError as error:
        raise make_field_error("tls_cert", f"HTTPS cannot use these TLS files: {error}") from None
    return context
