"""Protection against cross-site request forgery and DNS rebinding.

A page may send a form to any server, but cross-origin JSON only if CORS allows it. This server allows no origin.
With DNS rebinding, a site's name resolves to this machine and shares the server's origin. The Host header reveals that.
"""

import ipaddress
import re

from aiohttp import hdrs, web

from skerry.serving.status import Forbidden, UnsupportedMediaType

_HOST_PATTERN = re.compile(r"(?:\[(?P<v6>[^\]]*)\]|(?P<name>[^:]*))(?::\d*)?")


def check_host(request: web.Request) -> None:
    """Reject a request whose Host header is not a loopback name or address."""
    match = _HOST_PATTERN.fullmatch(request.host)
    if not (match and _is_loopback(match["v6"] or match["name"] or "")):
        raise Forbidden("the Host header must be localhost, unless the server has an API key or --allow-anonymous")


def check_origin(request: web.Request) -> None:
    """Reject a browser's cross-origin request. Other clients send neither of these headers."""
    if (site := request.headers.get("Sec-Fetch-Site")) is not None:  # Valid even if a proxy rewrites Host.
        is_same_origin = site in ("same-origin", "none")
    else:  # Browsers send that header only to HTTPS and to loopback.
        origin = request.headers.get(hdrs.ORIGIN)
        is_same_origin = origin is None or origin.partition("://")[2].lower() == request.host.lower()
    if not is_same_origin:
        raise Forbidden("a page from another origin cannot call this server; call it from that page's backend")


def check_json(request: web.Request) -> None:
    if request.content_type != "application/json":
        raise UnsupportedMediaType("request: send JSON, with the header Content-Type: application/json", "request")
    if request.headers.get(hdrs.CONTENT_ENCODING, "identity").lower() != "identity":
        raise UnsupportedMediaType("request: send the body uncompressed, with no Content-Encoding", "request")


def _is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name.lower() == "localhost"
