"""Skerry's errors. They are the same in process and through `connect`, and never quote a prompt."""

from typing import Literal

Reason = Literal["BAD_FIELD", "CONTEXT_LIMIT", "WORK_LIMIT", "SIZE_LIMIT"]


class SkerryError(Exception):
    """The base of every error that Skerry raises."""


class InvalidRequest(SkerryError, ValueError):
    """The request is invalid. `amount` and `limit` are set if it exceeds a limit."""

    def __init__(
        self,
        message: str,
        field: str = "",
        reason: Reason = "BAD_FIELD",
        amount: int | None = None,
        limit: int | None = None,
    ) -> None:
        super().__init__(message)
        self.field, self.reason, self.amount, self.limit = field, reason, amount, limit


class Overloaded(SkerryError):
    """Too much work is queued. Try again in `retry_after` seconds."""

    def __init__(self, message: str, retry_after: float = 1.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class Unavailable(SkerryError):
    """The server cannot be reached, or cannot start."""


class Unauthenticated(SkerryError):
    """The key is missing or wrong."""


class Cancelled(SkerryError):
    """The caller cancelled the call."""


class DeadlineExceeded(SkerryError, TimeoutError):
    """The call's timeout expired."""


class ModelError(SkerryError):
    """The model cannot be found, exported or run."""


def make_field_error(field: str, problem: str) -> InvalidRequest:
    return InvalidRequest(f"{field}: {problem}", field)


def check_limit(field: str, reason: Reason, amount: int, limit: int, unit: str, advice: str = "") -> None:
    """Reject an `amount` above `limit`. `unit` is a plural noun phrase, such as "bytes of text"."""
    if amount > limit:
        message = f"{field}: {amount} {unit}, over the limit of {limit}" + (f"; {advice}" if advice else "")
        raise InvalidRequest(message, field, reason, amount, limit)
