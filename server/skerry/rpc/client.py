"""`skerry.connect`: the gRPC client. `skerry.aio.connect` wraps it for asyncio."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import grpc

from skerry.call import Call
from skerry.errors import Unavailable, check_limit, make_field_error
from skerry.model import Model
from skerry.requests import ExplainRequest, PredictRequest, Request
from skerry.results import Explanation, Info, Prediction
from skerry.rpc import wire
from skerry.rpc.credentials import FileName, read_key, read_pem
from skerry.rpc.status import to_error
from skerry.serving.limiter import MAX_REQUEST_BYTES
from skerry.settings import DEFAULT_ADDRESS
from skerry.threads import wait_for_call
from skerry.v1 import explainer_pb2, explainer_pb2_grpc

INFO_TIMEOUT_S = 30
KEEPALIVE_OPTIONS = {
    "grpc.keepalive_time_ms": 10_000,  # Idle time in a call before a ping. The server's minimum is 5 s.
    "grpc.http2.ping_timeout_ms": 20_000,  # grpcio's core replies to pings without the server's GIL.
    "grpc.http2.max_pings_without_data": 0,  # No limit. By default, pings stop after two.
}
_CHANNEL_OPTIONS = {"grpc.max_receive_message_length": -1, "grpc.max_reconnect_backoff_ms": 2000}
_MAX_TIMEOUT_S = 365 * 86_400  # A longer timeout could overflow gRPC's clock, so it sets no deadline.


def connect(
    address: str = DEFAULT_ADDRESS,
    api_key: str | None = None,
    *,
    tls: bool = False,
    tls_ca: FileName | None = None,
    tls_cert: FileName | None = None,
    tls_key: FileName | None = None,
) -> RemoteModel:
    """Return a client for the model of the `skerry serve` process at `address`.

    `tls` trusts the public certificate authorities, and `tls_ca` those in a PEM file. `tls_cert` and `tls_key` are
    the client's certificate and private key, for mutual TLS. Any of these options enables TLS.
    """
    if bool(tls_cert) != bool(tls_key):
        raise make_field_error("tls_key", "tls_cert and tls_key must be set together")
    key, options = read_key(api_key), list((_CHANNEL_OPTIONS | KEEPALIVE_OPTIONS).items())
    if not (tls or tls_ca or tls_cert):
        return RemoteModel(address, key, grpc.insecure_channel(address, options))
    pems = read_pem("tls_ca", tls_ca), read_pem("tls_key", tls_key), read_pem("tls_cert", tls_cert)
    return RemoteModel(address, key, grpc.secure_channel(address, grpc.ssl_channel_credentials(*pems), options))


class RemoteModel(Model):
    def __init__(self, address: str, key: str | None, channel: Any) -> None:
        self._address, self._channel, self._is_closed = address, channel, False
        self._metadata = [("authorization", f"Bearer {key}")] if key else []
        self._stub = explainer_pb2_grpc.ExplainerStub(channel)

    def info(self) -> Info:
        return self._call_method("Info", None, Call(INFO_TIMEOUT_S), Info)

    def run_explain(self, request: ExplainRequest, call: Call) -> Explanation:
        return self._call_method("Explain", request, call, Explanation)

    def run_predict(self, request: PredictRequest, call: Call) -> Prediction:
        return self._call_method("Predict", request, call, Prediction)

    def close(self) -> None:
        self._is_closed = True
        self._channel.close()

    def start_call(self, method: str, request: Request | None, call: Call) -> Future[Any]:
        """Send a request, and return the future of its response. Cancelling that future stops the server's work."""
        arguments = self._build_arguments(method, request, call)
        response: Future[Any] = Future()
        with self._convert_errors():
            if not (call.progress or call.partial):
                rpc = getattr(self._stub, method).future(**arguments)
                rpc.add_done_callback(lambda _: self._resolve_future(response, rpc.result))
            else:
                arguments["request"].partials = call.partial is not None
                rpc = self._stub.ExplainStream(**arguments)
                read = partial(_read_stream, rpc, call)
                threading.Thread(target=self._resolve_future, args=(response, read), daemon=True).start()
        response.add_done_callback(lambda _: rpc.cancel())
        return response

    def _call_method[T](self, method: str, request: Request | None, call: Call, result_type: type[T]) -> T:
        if call.progress or call.partial or call.cancel:
            return wire.to_result(result_type, wait_for_call(partial(self.start_call, method, request, call), call))
        arguments = self._build_arguments(method, request, call)
        with self._convert_errors():
            response = getattr(self._stub, method)(**arguments)  # Faster than `.future`.
        return wire.to_result(result_type, response)

    def _build_arguments(self, method: str, request: Request | None, call: Call) -> dict[str, Any]:
        """Return the keyword arguments for the stub's `method`. `request` is None for Info."""
        call.check()
        message = wire.to_message(getattr(explainer_pb2, f"{method}Request"), request or {})
        check_limit("request", "SIZE_LIMIT", message.ByteSize(), MAX_REQUEST_BYTES, "bytes")
        has_deadline = call.timeout is not None and call.timeout <= _MAX_TIMEOUT_S
        return {"request": message, "timeout": call.timeout if has_deadline else None, "metadata": self._metadata}

    def _resolve_future(self, response: Future[Any], receive: Callable[[], Any]) -> None:
        """Complete `response` with what `receive` returns or raises, unless the caller has cancelled it."""
        with suppress(InvalidStateError):
            try:
                with self._convert_errors():
                    message = receive()
            except Exception as error:
                response.set_exception(error)
            else:
                response.set_result(message)

    @contextmanager
    def _convert_errors(self) -> Iterator[None]:
        """Convert a gRPC error in the block into a `SkerryError`."""
        try:
            yield
        except (grpc.RpcError, ValueError) as error:  # A closed channel raises `ValueError`.
            if self._is_closed:
                raise Unavailable("the connection has been closed") from None
            if isinstance(error, ValueError):
                raise
            raise to_error(error, self._address) from None


def _read_stream(stream: Any, call: Call) -> Any:
    """Pass each update to the call's callback as it arrives, and return the result."""
    result = None
    for update in stream:
        if update.HasField("progress") and call.progress is not None:
            call.progress(update.progress.done, update.progress.total)
        elif update.HasField("partial") and call.partial is not None:
            call.partial(wire.to_result(Explanation, update.partial))
        elif update.HasField("result"):
            result = update.result
    return result
