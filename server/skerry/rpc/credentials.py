"""Reads API keys and PEM files, for the server and the client."""

import re
from os import PathLike
from pathlib import Path

from skerry.errors import make_field_error

FileName = str | PathLike[str]


def read_pem(setting: str, path: FileName | None) -> bytes | None:
    if not path:
        return None
    content = _read_file(setting, path)
    if b"-----BEGIN " not in content:
        raise make_field_error(setting, f"{path} is not a PEM file")
    return content


def read_key(key: str | None, path: FileName | None = None) -> str | None:
    """Return the validated API key from `key` or the file at `path`, or None if neither is set."""
    if key is not None and path:
        raise make_field_error("api_key", "set SKERRY_API_KEY or api_key_file, not both")
    if path:
        key = _read_file("api_key_file", path).decode("utf-8-sig", "replace")
    if key is not None and not re.fullmatch("[!-~]{1,4096}", key := key.strip()):
        raise make_field_error(
            "api_key",
            "must be printable ASCII without spaces, not empty, at most 4096 characters; save key files as UTF-8",
        )
    return key


def _read_file(setting: str, path: FileName) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise make_field_error(setting, f"cannot read {path}: {error.strerror}") from None
