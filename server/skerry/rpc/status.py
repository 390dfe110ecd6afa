"""Converts errors to gRPC statuses and back."""

from typing import Any

import grpc
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from skerry.errors import Cancelled, InvalidRequest, Overloaded, SkerryError, Unavailable
from skerry.serving.status import HTTP_ONLY_ERRORS, STATUSES

_GRPC_CODES = {
    error_type: grpc.StatusCode[status.code]
    for error_type, status in STATUSES.items()
    if error_type not in HTTP_ONLY_ERRORS
}
_ERROR_TYPES = {code: error_type for error_type, code in _GRPC_CODES.items()}
_ERROR_DOMAIN = "skerry"


def to_status(error: SkerryError) -> Any:
    status = status_pb2.Status(code=_GRPC_CODES[type(error)].value[0], message=str(error))
    if isinstance(error, InvalidRequest):
        attributes = {"field": error.field, "amount": error.amount, "limit": error.limit}
        metadata = {key: str(value) for key, value in attributes.items() if value is not None}
        status.details.add().Pack(
            error_details_pb2.ErrorInfo(reason=error.reason, domain=_ERROR_DOMAIN, metadata=metadata)
        )
    elif isinstance(error, Overloaded):
        retry = error_details_pb2.RetryInfo()
        retry.retry_delay.FromMilliseconds(round(error.retry_after * 1e3))
        status.details.add().Pack(error_details_pb2.ErrorInfo(reason="OVERLOADED", domain=_ERROR_DOMAIN))
        status.details.add().Pack(retry)
    return rpc_status.to_status(status)


def to_error(rpc_error: Any, address: str) -> SkerryError:
    """Return the `SkerryError` for a failed call to the server at `address`."""
    if rpc_error.code() is grpc.StatusCode.UNIMPLEMENTED:
        return SkerryError(f"{address} does not implement this method: it is an older Skerry or another service")
    info, retry = error_details_pb2.ErrorInfo(), error_details_pb2.RetryInfo()
    for detail in getattr(rpc_status.from_call(rpc_error), "details", ()):
        detail.Unpack(info if detail.Is(info.DESCRIPTOR) else retry)
    error_type, message = _ERROR_TYPES.get(rpc_error.code(), SkerryError), rpc_error.details()
    if error_type is InvalidRequest:
        amount, limit = (int(info.metadata[key]) if key in info.metadata else None for key in ("amount", "limit"))
        return InvalidRequest(message, info.metadata["field"], info.reason or "BAD_FIELD", amount, limit)
    if error_type is Overloaded:
        return Overloaded(message, retry.retry_delay.ToMilliseconds() / 1e3 or 1.0)
    if error_type in (Unavailable, Cancelled):  # A stopping server cancels the calls that it has not started.
        return Unavailable(f"no response from {address}; check the server and the TLS options: {message}")
    return error_type(message)
