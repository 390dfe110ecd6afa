"""A gRPC interceptor that checks the API key of every call except health checks."""

from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from skerry.call import Call
from skerry.errors import Unauthenticated
from skerry.rpc.status import to_status
from skerry.serving.access import AccessPolicy
from skerry.serving.monitor import CallMetadata, Monitor
from skerry.serving.status import STATUSES

_HEALTH_METHOD_PREFIX = "/grpc.health.v1.Health/"


class ApiKeyInterceptor(grpc.aio.ServerInterceptor):
    def __init__(self, access: AccessPolicy, monitor: Monitor) -> None:
        self._access, self._monitor = access, monitor

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        try:
            if not details.method.startswith(_HEALTH_METHOD_PREFIX):
                self._access.check_key(dict(details.invocation_metadata or ()).get("authorization", ""))
        except Unauthenticated as error:
            status = to_status(error)
        else:
            return await continuation(details)

        async def reject_call(requests: Any, context: Any) -> None:
            metadata = CallMetadata("grpc", details.method.rpartition("/")[2])
            self._monitor.record_call(metadata, STATUSES[Unauthenticated], Call())
            await context.abort_with_status(status)

        return grpc.stream_stream_rpc_method_handler(reject_call)  # It does not read the request.
