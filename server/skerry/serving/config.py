"""The settings of `skerry serve`."""

from dataclasses import dataclass, fields
from typing import Annotated, Any

import msgspec

from skerry.errors import make_field_error
from skerry.options import Positive, option
from skerry.settings import DEFAULT_MODEL, DEFAULT_PORT, QUEUED_POSITIONS_HELP, QUEUED_REQUESTS_HELP, Settings

Port = Annotated[int, msgspec.Meta(ge=0, le=65535)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=86_400)]

_DEFAULT_HOST = "127.0.0.1"


@dataclass(frozen=True)
class ServerConfig(Settings):
    model: str = option(DEFAULT_MODEL, "an alias, a hub id or a directory")
    host: str = option(_DEFAULT_HOST, "the address to listen on")
    port: Port = option(DEFAULT_PORT, "the port for gRPC; 0 picks a free one")
    http_port: Port | None = option(None, "also serve JSON over HTTP, and the playground, on this port")
    max_queued_positions: Positive = option(200_000, QUEUED_POSITIONS_HELP)
    max_queued_requests: Positive = option(64, QUEUED_REQUESTS_HELP)
    max_connections: Positive = option(4096, "open connections on all ports; at the limit, inactive ones are closed")
    api_key_file: str = option("", "a file with the API key, instead of SKERRY_API_KEY")
    tls_cert: str = option("", "the server's certificate chain (PEM); enables TLS")
    tls_key: str = option("", "the certificate's private key (PEM)")
    tls_client_ca: str = option("", "the CA certificates (PEM) that must sign client certificates")
    allow_anonymous: bool = option(False, "listen beyond loopback with neither a key nor mutual TLS")
    metrics_port: Port | None = option(None, "serve Prometheus metrics on this port")
    metrics_host: str = option(_DEFAULT_HOST, "the address for the metrics, which need no key")
    tracing: bool = option(False, "export OpenTelemetry traces, configured by the OTEL_* variables")
    drain_delay_s: Seconds = option(
        2.0, "after SIGTERM, accept calls this much longer, until proxies have seen NOT_SERVING"
    )
    drain_timeout_s: Seconds = option(120.0, "then wait this long for running calls")

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.tls_cert) != bool(self.tls_key) or (self.tls_client_ca and not self.tls_cert):
            raise make_field_error("tls_cert", "TLS needs both tls_cert and tls_key")

    def get_model_settings(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(Settings)}
