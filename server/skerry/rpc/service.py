"""The handlers of the Explainer service. They decode a request, dispatch it, and encode its result or error."""

import asyncio
from functools import partial
from typing import Any

import grpc

from skerry.call import Call
from skerry.errors import SkerryError, make_field_error
from skerry.explainer.limits import SizeLimits
from skerry.options import parse_options
from skerry.requests import ExplainRequest, PredictRequest
from skerry.results import Explanation, Info, Prediction
from skerry.rpc import wire
from skerry.rpc.relay import Relay
from skerry.rpc.status import to_status
from skerry.serving.dispatcher import Codec, Dispatcher
from skerry.serving.monitor import CallMetadata
from skerry.v1 import explainer_pb2

SERVICE_NAME = explainer_pb2.DESCRIPTOR.services_by_name["Explainer"].full_name

_STREAM_METHOD = "ExplainStream"
_REQUEST_TYPES: dict[str, type[ExplainRequest | PredictRequest] | None] = {
    "Explain": ExplainRequest,
    "Predict": PredictRequest,
    "Info": None,
}


def create_handler(dispatcher: Dispatcher, relay: Relay) -> Any:
    """Return the grpcio handler of all the service's methods.

    Messages are passed as bytes, because grpcio reports a malformed one as UNKNOWN with an exception's text. Requests
    are declared as streams, which is the same on the wire, because grpcio reads every unary request immediately.
    """
    handle = partial(_handle_call, dispatcher, relay)
    methods = {name: grpc.stream_unary_rpc_method_handler(partial(handle, name)) for name in _REQUEST_TYPES}
    methods[_STREAM_METHOD] = grpc.stream_stream_rpc_method_handler(partial(handle, _STREAM_METHOD))
    return grpc.method_handlers_generic_handler(SERVICE_NAME, methods)


async def _handle_call(dispatcher: Dispatcher, relay: Relay, method: str, _: object, context: Any) -> bytes:
    """Return the serialised response to one call, or set its error status on `context`."""
    call = Call(context.time_remaining())
    if method == _STREAM_METHOD:
        call.progress, call.partial = partial(_send_progress, context), partial(_send_partial, context)
    codec = Codec(partial(_decode_request, method, call), partial(_encode_response, method))
    metadata = CallMetadata("grpc", method, f"{SERVICE_NAME}/{method}", dict(context.invocation_metadata()))
    try:
        with dispatcher.track_call(metadata, call):
            response = await dispatcher.dispatch_call(
                partial(_read_message, context), relay.get_connection(context.peer()), codec, call
            )
            if method == _STREAM_METHOD:
                await _send_update(context, response)
    except SkerryError as error:
        status = to_status(error)
        context.set_code(status.code)
        context.set_details(status.details)
        context.set_trailing_metadata(status.trailing_metadata)
        return b""
    return response


async def _read_message(context: Any) -> bytes:
    data: bytes = await context.read()
    if data is grpc.aio.EOF:
        raise make_field_error("request", "the call has no request message")
    return data


def _decode_request(method: str, call: Call, data: bytes, limits: SizeLimits) -> ExplainRequest | PredictRequest | None:
    """Parse a request, and unset `call.partial` unless the request sets `partials`."""
    name = method.removesuffix("Stream")
    options = wire.decode_request_options(getattr(explainer_pb2, f"{name}Request"), data, limits.check_counts)
    if not options.pop("partials", False):
        call.partial = None
    elif method != _STREAM_METHOD:
        raise make_field_error("partials", f"only {_STREAM_METHOD} can send partial results")
    request_type = _REQUEST_TYPES[name]
    return parse_options(request_type, options) if request_type else None


def _encode_response(method: str, result: Explanation | Prediction | Info) -> bytes:
    """Serialise `result` as a response, or for a stream as its last update."""
    response = wire.to_message(getattr(explainer_pb2, f"{method.removesuffix('Stream')}Response"), result)
    if method == _STREAM_METHOD:
        response = explainer_pb2.ExplainUpdate(result=response)
    return bytes(response.SerializeToString())


async def _send_progress(context: Any, done: int, total: int) -> None:
    update = explainer_pb2.ExplainUpdate(progress={"done": done, "total": total})
    await _send_update(context, update.SerializeToString())


async def _send_partial(context: Any, result: Explanation) -> None:
    response = await asyncio.to_thread(wire.to_message, explainer_pb2.ExplainResponse, result)
    await _send_update(context, explainer_pb2.ExplainUpdate(partial=response).SerializeToString())


async def _send_update(context: Any, update: bytes) -> None:
    try:
        await context.write(update)
    except grpc.aio.BaseError, asyncio.InvalidStateError:  # The client has disconnected.
        raise asyncio.CancelledError from None
