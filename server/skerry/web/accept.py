"""Content negotiation by the Accept header (RFC 9110, section 12.5.1)."""

import re

from aiohttp import hdrs, web

from skerry.web.responses import EVENT_STREAM

_JSON_RANGES = ("application/json", "application/*", "*/*")  # Most specific first.
_QUALITY = re.compile(r"(?:^|;)\s*q=([01](?:\.\d*)?|\.\d+)")


def prefers_event_stream(request: web.Request) -> bool:
    """Return whether the request names text/event-stream with a quality above 0, and not below that of JSON."""
    qualities = {}
    for item in ",".join(request.headers.getall(hdrs.ACCEPT, ())).lower().split(","):
        media_range, _, parameters = item.partition(";")
        quality = _QUALITY.search(parameters)
        qualities[media_range.strip()] = float(quality[1]) if quality else 1.0
    stream_quality = qualities.get(EVENT_STREAM, 0)
    json_quality = next((qualities[name] for name in _JSON_RANGES if name in qualities), 0)
    return stream_quality > 0 and stream_quality >= json_quality
