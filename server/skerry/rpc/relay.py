"""Relays the gRPC port's connections to grpcio, which listens on a private loopback port.

grpcio cannot adopt an accepted socket, and at its own connection limit it rejects every new client, however many of
the open connections are inactive. The relay copies bytes unchanged, so TLS and the key check stay in grpcio.
"""

import asyncio
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import cast

from skerry.serving.connections import Connection

UPSTREAM_HOST = "127.0.0.1"


class Relay:
    def __init__(self, upstream_port: int) -> None:
        self._upstream_port = upstream_port
        self._connections: dict[str, Connection] = {}  # By the peer name that grpcio reports.

    def get_connection(self, peer: str) -> Connection:
        """Return the connection of a call's `context.peer()`, or a detached one if that has been closed."""
        return self._connections.get(peer) or Connection()

    async def wait_closed(self, timeout_s: float) -> None:
        """Wait until every connection has been flushed and closed, or for `timeout_s`."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while self._connections:
                    await asyncio.sleep(0.01)

    async def serve_connection(self, client: socket.socket, connection: Connection) -> None:
        loop = asyncio.get_running_loop()
        downstream, upstream = _Endpoint(connection.record_data), _Endpoint(lambda _: None)
        downstream.peer, upstream.peer = upstream, downstream
        with ExitStack() as cleanup:
            await loop.create_connection(lambda: upstream, UPSTREAM_HOST, self._upstream_port)
            cleanup.callback(upstream.transport.abort)
            await loop.connect_accepted_socket(lambda: downstream, client)
            cleanup.callback(downstream.transport.abort)

            peer = f"ipv4:{UPSTREAM_HOST}:{upstream.transport.get_extra_info('sockname')[1]}"
            self._connections[peer] = connection
            cleanup.callback(self._connections.pop, peer, None)

            for endpoint in (downstream, upstream):
                endpoint.transport.resume_reading()
            await downstream.closed.wait()


class _Endpoint(asyncio.Protocol):
    """One side of a relayed connection. It writes what it receives to `peer`, with backpressure."""

    peer: _Endpoint

    def __init__(self, on_data: Callable[[int], None]) -> None:
        self.closed = asyncio.Event()
        self._on_data = on_data

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.transport.pause_reading()  # Until both sides are connected.

    def data_received(self, data: bytes) -> None:
        self._on_data(len(data))
        if not self.peer.transport.is_closing():  # asyncio logs writes to a closed transport.
            self.peer.transport.write(data)

    def pause_writing(self) -> None:
        self.peer.transport.pause_reading()

    def resume_writing(self) -> None:
        self.peer.transport.resume_reading()

    def connection_lost(self, error: Exception | None) -> None:
        self.closed.set()
        if hasattr(self.peer, "transport"):
            self.peer.transport.close()  # It first sends what it has buffered.
