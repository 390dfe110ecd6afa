"""The server process: listen, warm up, serve, drain."""

import asyncio
import os
import signal
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any

from skerry.explainer.local import LocalModel, load
from skerry.models.memory import limit_malloc_arenas
from skerry.rpc.server import GrpcFrontend
from skerry.serving.access import AccessPolicy
from skerry.serving.config import ServerConfig
from skerry.serving.connections import ConnectionPool
from skerry.serving.dispatcher import Dispatcher
from skerry.serving.limiter import PARSER_THREAD_COUNT
from skerry.serving.monitor import Monitor, log_event

if TYPE_CHECKING:
    from skerry.web.server import HttpFrontend

_EXTRA_THREAD_COUNT = PARSER_THREAD_COUNT + 8  # For calls that are parsing requests or encoding responses.
_EXIT_TIMEOUT_S = 3  # To close connections and send the last traces.


async def serve(config: ServerConfig, api_key: str | None, on_url: Callable[[str], object] | None = None) -> None:
    """Serve until SIGTERM or SIGINT. `on_url` is called with the HTTP URL once that accepts requests."""
    limit_malloc_arenas()
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # By default, grpcio logs every failed TLS handshake.
    monitor, access = Monitor(config.tracing), AccessPolicy(config, api_key)
    signals: asyncio.Queue[int] = asyncio.Queue()
    for signum in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(signum, signals.put_nowait, signum)
    stop_signal: asyncio.Future[Any] = asyncio.ensure_future(signals.get())

    with ThreadPoolExecutor(2 * config.max_queued_requests + _EXTRA_THREAD_COUNT, "skerry-call") as pool:
        dispatcher = Dispatcher(pool, monitor)
        connections = ConnectionPool(config.max_connections, monitor)
        grpc = GrpcFrontend(config, access, dispatcher, connections)
        http = _create_http_frontend(config, access, dispatcher, connections)
        metrics_port = await _serve_metrics(config, monitor, connections)
        addresses = {"address": grpc.address, "url": http.url if http else None}
        async with _run_frontends([grpc, http] if http else [grpc], dispatcher, config.drain_timeout_s):
            log_event("loading", **addresses)
            if http and on_url:
                on_url(http.url)
            model_future: asyncio.Future[Any] = asyncio.wrap_future(_start_loading_model(config))
            await asyncio.wait([model_future, stop_signal], return_when=asyncio.FIRST_COMPLETED)
            if not stop_signal.done():
                dispatcher.start_serving(model_future.result())
                await grpc.set_health(is_healthy=True)
                listener_fields = addresses | {
                    "metrics_port": metrics_port,
                    "max_connections": connections.max_connections,
                }
                log_event("serving", **listener_fields, **vars(dispatcher.model.info()))
                delay_s = config.drain_delay_s if await stop_signal == signal.SIGTERM else 0
                _schedule_exit(delay_s + config.drain_timeout_s + _EXIT_TIMEOUT_S)
                dispatcher.phase = "draining"
                await grpc.set_health(is_healthy=False)
                log_event("draining")
                await asyncio.sleep(delay_s)
    log_event("stopped")
    _schedule_exit(_EXIT_TIMEOUT_S)


def _create_http_frontend(
    config: ServerConfig, access: AccessPolicy, dispatcher: Dispatcher, connections: ConnectionPool
) -> HttpFrontend | None:
    if config.http_port is None:
        return None
    from skerry.web.server import HttpFrontend  # Importing aiohttp is slow, so only HTTP servers do it.

    return HttpFrontend(config, config.http_port, access, dispatcher, connections)


@asynccontextmanager
async def _run_frontends(
    frontends: list[GrpcFrontend | HttpFrontend], dispatcher: Dispatcher, timeout_s: float
) -> AsyncIterator[None]:
    """Accept calls during the block. On exit, wait up to `timeout_s` for the running ones."""
    for frontend in frontends:
        await frontend.start()
    try:
        yield
    finally:
        drained = asyncio.ensure_future(dispatcher.drain_calls())
        await asyncio.gather(*(frontend.stop(drained, timeout_s) for frontend in frontends))


def _schedule_exit(timeout_s: float) -> None:
    """Exit after `timeout_s`. Python would otherwise wait for a loading model or an unresponsive trace collector."""
    timer = threading.Timer(timeout_s, os._exit, [0])
    timer.daemon = True
    timer.start()


def _start_loading_model(config: ServerConfig) -> Future[LocalModel]:
    """Load and warm up the model in a thread that no executor joins, so that a signal need not wait for a download."""
    future: Future[LocalModel] = Future()

    def load_and_warm_up() -> None:
        try:
            model = load(config.model, **config.get_model_settings())
            model.backend.warm_up()
            future.set_result(model)
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=load_and_warm_up).start()  # A daemon thread in onnxruntime aborts the process at exit.
    return future


async def _serve_metrics(config: ServerConfig, monitor: Monitor, connections: ConnectionPool) -> int | None:
    if config.metrics_port is None:
        return None
    from skerry.web.metrics import serve_metrics

    return (await serve_metrics(config.metrics_host, config.metrics_port, monitor, connections)).port
