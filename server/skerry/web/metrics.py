"""The metrics port."""

from functools import partial

from aiohttp import web
from prometheus_client.aiohttp import make_aiohttp_handler

from skerry.errors import Unavailable
from skerry.serving.access import resolve_host
from skerry.serving.connections import ConnectionPool, Listener
from skerry.serving.monitor import Monitor
from skerry.web.protocol import serve_connection, track_request


async def serve_metrics(host: str, port: int, monitor: Monitor, connections: ConnectionPool) -> Listener:
    """Serve Prometheus metrics at every path, until the event loop ends."""
    app = web.Application(middlewares=[track_request])
    app.router.add_get("/{path:.*}", make_aiohttp_handler(monitor.registry))
    runner = web.AppRunner(app)
    await runner.setup()
    ip = resolve_host("metrics_host", host)
    try:
        listener = Listener(connections, ip, port, partial(serve_connection, runner, None))
    except OSError as error:
        raise Unavailable(f"cannot serve metrics on port {port}: {error.strerror}") from None
    listener.start()
    return listener
