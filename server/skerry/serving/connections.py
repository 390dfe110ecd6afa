"""Accepts the connections of all ports, under one limit.

At the limit, a new connection replaces an inactive one. So no number of inactive connections can lock a client out.
"""

import asyncio
import resource
import socket
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Literal

from skerry.serving.access import IpAddress, format_address
from skerry.serving.monitor import Monitor

HEADER_TIMEOUT_S = 10  # For each of a connection's first byte, its handshake, and an HTTP request's headers.

_FILES_PER_CONNECTION = 3  # A gRPC connection has its own socket and both ends of its relay's.
_RESERVED_FILES = 128  # For model files, listening sockets, and sockets that are being closed.
_ACCEPT_RETRY_S = 0.05
_BACKLOG = 65_535  # The kernel lowers it to its maximum. A client that overflows it retries only after a second.

# `silent`: no byte received. `started`: no complete request yet. `idle`: between calls. `active`: a call is running.
type State = Literal["silent", "started", "idle", "active"]
type Handler = Callable[[socket.socket, Connection], Awaitable[None]]


class Connection:
    """The activity of one client connection, as its frontend reports it."""

    def __init__(self, on_state: Callable[[Connection, State], None] = lambda *_: None) -> None:
        self.data_callbacks: set[Callable[[int], None]] = set()
        self._on_state = on_state
        self._call_count = 0

    def record_data(self, byte_count: int) -> None:
        for callback in self.data_callbacks:
            callback(byte_count)

    @contextmanager
    def track_call(self) -> Iterator[None]:
        """Exempt the connection from eviction during the block. Enter it only once the request is complete."""
        self._call_count += 1
        self._on_state(self, "active")
        try:
            yield
        finally:
            self._call_count -= 1
            if not self._call_count:
                self._on_state(self, "idle")


class ConnectionPool:
    """Runs one task for each open connection. Cancelling the task closes the connection."""

    def __init__(self, max_connections: int, monitor: Monitor) -> None:
        file_limit = _raise_file_limit(_FILES_PER_CONNECTION * max_connections + _RESERVED_FILES)
        self.max_connections = max(1, min(max_connections, (file_limit - _RESERVED_FILES) // _FILES_PER_CONNECTION))
        self._tasks: dict[Connection, asyncio.Task[None]] = {}
        self._evictable: dict[State, OrderedDict[Connection, None]] = {  # Oldest first.
            "silent": OrderedDict(),
            "started": OrderedDict(),
            "idle": OrderedDict(),
        }
        self._monitor = monitor
        monitor.register_connection_gauge(self._tasks.__len__)

    async def accept_connections(self, listener: socket.socket, handler: Handler) -> None:
        """Accept until cancelled, then close `listener`. `handler` gets each socket once it is readable."""
        with listener:
            while True:
                await _wait_readable(listener)
                try:
                    client, _ = listener.accept()
                except BlockingIOError, ConnectionError:  # The client has already disconnected.
                    continue
                except OSError:  # Out of file descriptors or memory. The client stays in the backlog.
                    self._evict_connection()
                    await asyncio.sleep(_ACCEPT_RETRY_S)
                    continue
                if len(self._tasks) < self.max_connections or self._evict_connection():
                    self._add_connection(client, handler)
                else:
                    client.close()
                    self._monitor.dropped_connections.labels("active").inc()

    def _add_connection(self, client: socket.socket, handler: Handler) -> None:
        connection = Connection(self._set_state)
        self._tasks[connection] = task = asyncio.create_task(self._serve_connection(client, connection, handler))
        task.add_done_callback(lambda _: self._remove_connection(connection))
        task.add_done_callback(lambda _: client.close())
        self._set_state(connection, "silent")

    async def _serve_connection(self, client: socket.socket, connection: Connection, handler: Handler) -> None:
        with suppress(OSError):  # A timeout, a reset or a failed TLS handshake. Logging them would flood the log.
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            async with asyncio.timeout(HEADER_TIMEOUT_S):
                await _wait_readable(client)
            self._set_state(connection, "started")
            await handler(client, connection)

    def _evict_connection(self) -> bool:
        """Close the oldest connection in the most common inactive state, if there is one.

        A flood of connections in one state thus evicts itself, not a new client that is about to send its request.
        """
        state, connections = max(self._evictable.items(), key=lambda item: len(item[1]))
        if not connections:
            return False
        oldest = next(iter(connections))
        self._tasks[oldest].cancel()
        self._remove_connection(oldest)
        self._monitor.dropped_connections.labels(state).inc()
        return True

    def _remove_connection(self, connection: Connection) -> None:
        self._set_state(connection, "active")
        self._tasks.pop(connection, None)

    def _set_state(self, connection: Connection, state: State) -> None:
        for connections in self._evictable.values():
            connections.pop(connection, None)
        if state != "active" and connection in self._tasks:
            self._evictable[state][connection] = None


class Listener:
    """One port. The constructor binds it, or raises OSError."""

    def __init__(self, pool: ConnectionPool, ip: IpAddress, port: int, handler: Handler) -> None:
        is_ipv6 = ip.version == 6
        listener = socket.create_server(
            (str(ip), port),
            family=socket.AF_INET6 if is_ipv6 else socket.AF_INET,
            backlog=_BACKLOG,
            dualstack_ipv6=is_ipv6 and socket.has_dualstack_ipv6(),
        )
        listener.setblocking(False)
        self.port: int = listener.getsockname()[1]
        self.address = format_address(ip, self.port)
        self._accept_connections = partial(pool.accept_connections, listener, handler)

    def start(self) -> None:
        self._task = asyncio.create_task(self._accept_connections())

    def stop(self) -> None:
        """Reject new connections. Open ones stay open."""
        self._task.cancel()


async def _wait_readable(readable: socket.socket) -> None:
    loop, event = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(readable, event.set)
    try:
        await event.wait()
    finally:
        loop.remove_reader(readable)


def _raise_file_limit(required: int) -> int:
    """Raise the soft limit on open files to `required`, as far as the hard limit allows. Return the usable count."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft, hard = (required if limit == resource.RLIM_INFINITY else min(limit, required) for limit in limits)
    if soft < hard:
        with suppress(ValueError):  # macOS has a maximum below its hard limit.
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, limits[1]))
            return hard
    return soft
