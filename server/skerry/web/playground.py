"""The playground's static files, and the encoding of its results."""

from functools import partial
from importlib.resources import files
from pathlib import PurePath

import msgspec
from aiohttp import web

from skerry.results import Explanation
from skerry.view import page

_CONTENT_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


def build_routes() -> list[web.RouteDef]:
    """Return a route for each static file. The picture's script and style are those of the stand-alone page."""
    directory = files("skerry.web").joinpath("static")
    texts = {
        file.name: file.read_text("utf-8")
        for file in directory.iterdir()
        if PurePath(file.name).suffix in _CONTENT_TYPES
    }
    texts |= {"picture.js": page.script(), "picture.css": page.style()}
    return [
        web.get("/" if name == "index.html" else f"/playground/{name}", partial(_serve_file, name, text))
        for name, text in texts.items()
    ]


def encode_result(result: Explanation) -> bytes:
    """Encode a partial or final result as an HTML fragment, with the flag that the status line needs."""
    return msgspec.json.encode({"html": page.to_fragment(result), "has_sources": bool(result.parts)})


async def _serve_file(name: str, text: str, request: web.Request) -> web.Response:
    content_type = _CONTENT_TYPES[PurePath(name).suffix]
    return web.Response(
        text=text, content_type=content_type, headers={"Content-Security-Policy": _CONTENT_SECURITY_POLICY}
    )
