"""Maps each error type to its gRPC and HTTP status."""

from typing import NamedTuple

from skerry.errors import (
    Cancelled,
    DeadlineExceeded,
    InvalidRequest,
    Overloaded,
    SkerryError,
    Unauthenticated,
    Unavailable,
)


class Forbidden(SkerryError):
    """An HTTP request is cross-origin, or its Host header is not allowed."""


class RouteNotFound(SkerryError):
    """The HTTP frontend has no route for the request's path."""


class MethodNotAllowed(SkerryError):
    """The route does not allow the request's HTTP method."""


class UnsupportedMediaType(InvalidRequest):
    """An HTTP request's body is not declared as uncompressed JSON."""


class PayloadTooLarge(InvalidRequest):
    """An HTTP request's body exceeds `MAX_REQUEST_BYTES`."""


class Status(NamedTuple):
    code: str  # The name of the gRPC code, which logs, metrics and HTTP error bodies use too.
    http: int


OK = Status("OK", 200)
STATUSES: dict[type[SkerryError], Status] = {
    InvalidRequest: Status("INVALID_ARGUMENT", 400),
    Unauthenticated: Status("UNAUTHENTICATED", 401),
    Overloaded: Status("RESOURCE_EXHAUSTED", 429),
    Cancelled: Status("CANCELLED", 499),
    SkerryError: Status("INTERNAL", 500),
    Unavailable: Status("UNAVAILABLE", 503),
    DeadlineExceeded: Status("DEADLINE_EXCEEDED", 504),
    Forbidden: Status("PERMISSION_DENIED", 403),
    RouteNotFound: Status("NOT_FOUND", 404),
    MethodNotAllowed: Status("UNIMPLEMENTED", 405),
    PayloadTooLarge: Status("INVALID_ARGUMENT", 413),
    UnsupportedMediaType: Status("INVALID_ARGUMENT", 415),
}
HTTP_ONLY_ERRORS = (Forbidden, RouteNotFound, MethodNotAllowed, PayloadTooLarge, UnsupportedMediaType)
