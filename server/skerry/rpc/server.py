"""The gRPC frontend: the Explainer service, health and reflection on one port."""

import asyncio
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from skerry.errors import Unavailable
from skerry.rpc import service
from skerry.rpc.auth import ApiKeyInterceptor
from skerry.rpc.credentials import read_pem
from skerry.rpc.relay import UPSTREAM_HOST, Relay
from skerry.serving.access import AccessPolicy, format_address
from skerry.serving.config import ServerConfig
from skerry.serving.connections import HEADER_TIMEOUT_S, ConnectionPool, Listener
from skerry.serving.dispatcher import Dispatcher
from skerry.serving.limiter import MAX_REQUEST_BYTES, READ_BUFFER_BYTES

_SERVER_OPTIONS = [
    ("grpc.so_reuseport", 0),  # Otherwise a second server could silently bind the same port.
    ("grpc.server_handshake_timeout_ms", 1000 * HEADER_TIMEOUT_S),
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 5000),  # Clients send pings during a long Explain.
    ("grpc.http2.bdp_probe", 0),  # Otherwise `lookahead_bytes` grows with the connection's bandwidth.
    ("grpc.http2.lookahead_bytes", READ_BUFFER_BYTES),
]
_FLUSH_TIMEOUT_S = 1  # For the last responses to pass through the relay.


class GrpcFrontend:
    """The gRPC server. The constructor binds its port."""

    def __init__(
        self, config: ServerConfig, access: AccessPolicy, dispatcher: Dispatcher, connections: ConnectionPool
    ) -> None:
        interceptors = [ApiKeyInterceptor(access, dispatcher.monitor)] if access.needs_key else []
        self._server = grpc.aio.server(interceptors=interceptors, options=_SERVER_OPTIONS)
        self._health = health.aio.HealthServicer()
        self._relay = relay = Relay(_bind_upstream_port(self._server, config))
        try:
            self._listener = Listener(connections, access.ip, config.port, relay.serve_connection)
        except OSError:
            address = format_address(access.ip, config.port)
            raise Unavailable(f"cannot listen on {address}: the port is in use or not allowed") from None
        self.address = self._listener.address
        self._server.add_generic_rpc_handlers([service.create_handler(dispatcher, relay)])
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection(
            [service.SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server
        )

    async def start(self) -> None:
        await self.set_health(is_healthy=False)
        await self._server.start()
        self._listener.start()

    async def set_health(self, is_healthy: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for name in ("", service.SERVICE_NAME):
            await self._health.set(name, statuses.SERVING if is_healthy else statuses.NOT_SERVING)

    async def stop(self, drained: asyncio.Future[Any], timeout_s: float) -> None:
        """Reject new calls, and close once `drained` is done. Health watches never end, so they get only 1 s more."""
        self._listener.stop()
        stop_task = asyncio.ensure_future(self._server.stop(timeout_s))
        await asyncio.wait([stop_task, drained], return_when=asyncio.FIRST_COMPLETED)
        await self._server.stop(1)
        await stop_task
        await self._relay.wait_closed(_FLUSH_TIMEOUT_S)


def _bind_upstream_port(server: Any, config: ServerConfig) -> int:
    address = f"{UPSTREAM_HOST}:0"
    try:
        if not config.tls_cert:
            return int(server.add_insecure_port(address))
        key_pair = read_pem("tls_key", config.tls_key), read_pem("tls_cert", config.tls_cert)
        client_ca = read_pem("tls_client_ca", config.tls_client_ca)
        credentials = grpc.ssl_server_credentials([key_pair], client_ca, require_client_auth=bool(client_ca))
        return int(server.add_secure_port(address, credentials))
    except RuntimeError:
        cause = "tls_key does not match tls_cert" if config.tls_cert else "no loopback port is available"
        raise Unavailable(f"cannot serve gRPC: {cause}") from None
