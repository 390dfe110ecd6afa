"""Access control: the listen address and the API key."""

import hashlib
import hmac
import ipaddress
import socket

from skerry.errors import Unauthenticated, make_field_error
from skerry.serving.config import ServerConfig

type IpAddress = ipaddress.IPv4Address | ipaddress.IPv6Address


class AccessPolicy:
    """The constructor rejects a non-loopback host unless there is authentication or `allow_anonymous`."""

    def __init__(self, config: ServerConfig, key: str | None) -> None:
        self.needs_key = key is not None
        self.is_local_only = not (self.needs_key or config.tls_client_ca or config.allow_anonymous)
        self.ip = resolve_host("host", config.host)
        self._key_hash = _hash_key(key or "")
        if self.is_local_only and not self.ip.is_loopback:
            options = "SKERRY_API_KEY, --api-key-file, --tls-client-ca or --allow-anonymous"
            raise make_field_error("host", f"listening beyond loopback needs {options}")

    def check_key(self, authorization: str) -> None:
        """Raise `Unauthenticated` if the server needs a key and the `authorization` header value lacks it."""
        scheme, _, key = authorization.partition(" ")
        is_match = hmac.compare_digest(_hash_key(key.strip()), self._key_hash)  # Hides the length too.
        if self.needs_key and not (is_match and scheme.lower() == "bearer"):
            raise Unauthenticated("the API key is wrong" if key else "an API key is needed, as a Bearer token")


def format_address(ip: IpAddress, port: int) -> str:
    return f"[{ip}]:{port}" if ip.version == 6 else f"{ip}:{port}"


def resolve_host(setting: str, host: str) -> IpAddress:
    """Return one address of `host`, IPv4 first. An error names `setting`."""
    try:
        addresses = socket.getaddrinfo(host.strip("[]"), 0, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise make_field_error(setting, f"cannot resolve {host!r}: {error}") from None
    return ipaddress.ip_address(min(addresses)[4][0])


def _hash_key(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
