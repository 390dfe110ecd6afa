"""Dispatches the calls of both frontends to the model, and records their statuses."""

import asyncio
import traceback
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import ExitStack, contextmanager
from io import BytesIO
from typing import Any, Literal, NamedTuple

from skerry.call import Call
from skerry.errors import Cancelled, DeadlineExceeded, InvalidRequest, SkerryError, Unavailable
from skerry.explainer.limits import SizeLimits
from skerry.explainer.local import LocalModel
from skerry.requests import ExplainRequest, PredictRequest
from skerry.results import Explanation, Info, Prediction
from skerry.serving.connections import Connection
from skerry.serving.limiter import RequestLimiter
from skerry.serving.monitor import CallMetadata, Monitor, describe_failure
from skerry.serving.status import OK, STATUSES
from skerry.threads import await_call

Phase = Literal["loading", "serving", "draining", "stopping"]  # A draining server is unhealthy but accepts calls.

_DEADLINE_TOLERANCE_S = 0.05  # A client cancels at its deadline, slightly before the server's timeout expires.


class Codec(NamedTuple):
    """A frontend's request decoder and result encoder. Both run in the call's worker thread."""

    decode: Callable[[bytes, SizeLimits], ExplainRequest | PredictRequest | None]  # Info has no request.
    encode: Callable[[Explanation | Prediction | Info], bytes]


class Dispatcher:
    """Runs each call's work in `pool` and the rest on the event loop, so health checks need no thread."""

    def __init__(self, pool: Executor, monitor: Monitor) -> None:
        self.monitor = monitor
        self.phase: Phase = "loading"
        self._model: LocalModel | None = None
        self._pool, self._limiter = pool, RequestLimiter()
        self._running_call_count = 0

    @property
    def model(self) -> LocalModel:
        """The model. Raises `Unavailable` while the server is loading or stopping."""
        if self.phase == "stopping":
            raise Unavailable("the server is stopping")
        if self._model is None:
            raise Unavailable("the model is still loading")
        return self._model

    def start_serving(self, model: LocalModel) -> None:
        self._model, self.phase = model, "serving"
        self.monitor.register_backlog_gauges(model.backend.queue.get_backlog)

    async def drain_calls(self) -> None:
        """Reject new calls, and wait for the running ones."""
        self.phase = "stopping"
        while self._running_call_count:
            await asyncio.sleep(0.1)

    @contextmanager
    def track_call(self, metadata: CallMetadata, call: Call) -> Iterator[None]:
        """Count the block as a running call, and record its status. Replace an unexpected error by a generic one."""
        with self.monitor.start_span(metadata):
            self._running_call_count += 1
            try:
                yield
            except asyncio.CancelledError:
                is_expired = call.timeout is not None and call.get_elapsed_s() > call.timeout - _DEADLINE_TOLERANCE_S
                self.monitor.record_call(metadata, STATUSES[DeadlineExceeded if is_expired else Cancelled], call)
                raise
            except Exception as error:
                traceback.clear_frames(error.__traceback__)  # They would keep the message until the next GC.
                if isinstance(error, SkerryError) and type(error) in STATUSES:
                    self.monitor.record_call(metadata, STATUSES[type(error)], call, **_get_log_fields(error))
                    raise
                self.monitor.record_call(metadata, STATUSES[SkerryError], call, **describe_failure(error))
                raise SkerryError(f"internal error; the server's log has request id {call.request_id}") from None
            else:
                self.monitor.record_call(metadata, OK, call)
            finally:
                self._running_call_count -= 1

    async def dispatch_call(
        self, read: Callable[[], Awaitable[bytes]], connection: Connection, codec: Codec, call: Call
    ) -> bytes:
        """Receive a call's message with `read`, and return its encoded result. Cancelling this stops the work."""
        model = self.model
        with ExitStack() as stack:
            try:
                data = await self._limiter.read_message(read, connection)
                stack.enter_context(connection.track_call())
                message, permit = await self._limiter.acquire_parse_permit(data)
                del data  # Closing `message` must free it.
            finally:
                call.queue_s = call.get_elapsed_s()
            call.on_admission = permit.close

            def submit_work() -> Future[bytes]:
                future = self._pool.submit(_run_call, model, message, codec, call)
                future.add_done_callback(lambda _: permit.close())  # Not earlier, even if the client disconnects.
                return future

            return await await_call(submit_work, call)


def _run_call(model: LocalModel, message: BytesIO, codec: Codec, call: Call) -> bytes:
    try:
        call.check()
        match codec.decode(message.read(), model.backend.parser.limits):
            case ExplainRequest() as request:
                return codec.encode(model.run_explain(request, call))
            case PredictRequest() as request:
                return codec.encode(model.run_predict(request, call))
        return codec.encode(model.info())
    except SkerryError as error:
        traceback.clear_frames(error.__traceback__)  # Frees the parsed message before the next one is parsed.
        raise


def _get_log_fields(error: SkerryError) -> dict[str, Any]:
    """Return the log fields of a rejected request."""
    return {"reason": error.reason, "field": error.field} if isinstance(error, InvalidRequest) else {}
