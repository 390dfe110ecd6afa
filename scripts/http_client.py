"""A minimal client of the HTTP frontend, for the tests and the benchmarks. It uses only the standard library."""

import json
import ssl
from collections.abc import Iterable, Iterator
from http.client import HTTPConnection, HTTPResponse, HTTPSConnection
from typing import Any, NamedTuple, Self
from urllib.parse import urlsplit

EVENTS = {"Accept": "text/event-stream"}


class Response(NamedTuple):
    status: int
    body: Any
    headers: Any


class HttpClient:
    """A client with one keep-alive connection."""

    def __init__(self, url: str, key: str | None = None, tls: ssl.SSLContext | None = None, timeout: float = 900):
        host = urlsplit(url).netloc
        self.connection = (
            HTTPSConnection(host, timeout=timeout, context=tls) if tls else HTTPConnection(host, timeout=timeout)
        )
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}

    def send(
        self,
        path: str,
        body: dict[str, Any] | bytes | Iterable[bytes] | None = None,
        headers: dict[str, str] | None = None,
        method: str | None = None,
    ) -> None:
        """Send a request without waiting for the response. `method` defaults to POST, or to GET if `body` is None."""
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        default_headers = self._headers | ({} if body is None else {"Content-Type": "application/json"})
        self.connection.request(
            method or ("GET" if body is None else "POST"), path, data, default_headers | (headers or {})
        )

    def open(self, *arguments: Any, **options: Any) -> HTTPResponse:
        """Send a request, and return the response once its headers have arrived."""
        self.send(*arguments, **options)
        return self.connection.getresponse()

    def call(self, *arguments: Any, **options: Any) -> Response:
        """Send a request, and read the whole response. Its body is parsed JSON, or a list of server-sent events."""
        response = self.open(*arguments, **options)
        is_stream = response.headers.get_content_type() == EVENTS["Accept"]
        return Response(response.status, list(events(response)) if is_stream else json.load(response), response.headers)

    def close(self) -> None:
        self.connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def events(response: HTTPResponse) -> Iterator[tuple[str, Any]]:
    """Yield the name and data of each server-sent event as it arrives."""
    for line in response:
        field, _, value = line.decode().rstrip("\n").partition(": ")
        if field == "event":
            name = value
        elif field == "data":
            yield name, json.loads(value)
